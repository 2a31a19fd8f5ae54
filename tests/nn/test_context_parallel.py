"""Ranks that each compute a slice of every micro-batch, against the stock model on one sequence at a time."""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from padless.batching.assignment import BatchLayout
from padless.batching.planned_batch import PlannedBatch
from padless.batching.sharing import Sharing
from padless.distributed.ranks import joined
from padless.models.balance import BALANCE_LOSS, EXPERT_LOAD
from padless.models.devices import HOST
from padless.models.kinds import DECODER, ENCODER
from padless.models.layers import checkpoint_activations
from padless.models.packed import PackedModel
from padless.models.probing.measure import alone, probe_loss
from padless.models.probing.probe import probe
from padless.nn.context_parallel import ContextGroup
from tests import processes
from tests.encoders import tiny_encoder
from tests.support import VOCABULARY, flat, gradient, relative, stock_loss, tiny_model
from tests.trees import FILLER, host_batch, planned

pytestmark = pytest.mark.slow

WHOLE = BatchLayout(999)
SHARED = BatchLayout(999, sharing=Sharing(least_prefix=1))
DEPTH_FIRST = replace(SHARED, micro_tokens=48)
# The models have four query heads and two key heads, unless they are given others.
DECODERS = {
    "sequences that straddle ranks": ("llama", {}, WHOLE),
    "one key head": ("qwen3", {"num_key_value_heads": 1}, WHOLE),
    "key heads that do not divide": ("qwen2", {"num_attention_heads": 12, "num_key_value_heads": 3}, WHOLE),
    "learnt positions, and a filler": ("gpt2", {}, replace(WHOLE, few_sizes=True)),
    "shared prefixes": ("llama", {}, SHARED),
    "a tree over several micro-batches": ("llama", {}, DEPTH_FIRST),
    "such a tree with fillers, windows, sinks and experts": ("gpt_oss", {}, replace(DEPTH_FIRST, few_sizes=True)),
}
ENCODERS = ("bert", "modernbert")


def tree_of_two_levels():
    """Pairs of ids and target flags. Each has targets of its own in the prefixes, and one shares nothing."""
    draws = np.random.default_rng(0)
    root, left, right = (draws.integers(VOCABULARY, size=size) for size in (19, 14, 11))
    suffixes = [draws.integers(VOCABULARY, size=size) for size in (9, 3, 8, 7, 1, 10, 6, 9, 5, 8)]
    all_ids = [np.concatenate([root, (left, right)[n % 2], suffix]) for n, suffix in enumerate(suffixes)]
    all_ids.append(draws.integers(VOCABULARY, size=13))
    return [(ids, draws.random(len(ids)) < 0.6) for ids in all_ids]


def probed_model(model, ranks, kind=DECODER):
    packed = probe(model, kind, "tiny", "fp32", WHOLE, 64, require_packed=True).packed
    packed.context = ranks.context
    return packed


def summed_over_ranks(packed, batches, layout, loss_function=probe_loss):
    """Return the loss and the gradient."""
    total = torch.zeros(())
    for batch in batches:
        loss = sum(packed(batch.collated({}, layout, HOST), loss_function).values())
        loss.backward()
        total += loss.detach()
    weight_gradient = gradient(packed.model)
    for tensor in (total, weight_gradient):
        dist.all_reduce(tensor)
    return total.item(), weight_gradient


def loss_by_logprobs(packed, batch):
    return {"loss": -packed.sum_by_sequence(batch, packed.run(batch).token_logprobs()).sum()}


def decoder_errors(ranks, kind, changes, layout):
    model = tiny_model(kind, initializer_range=0.2, **changes)
    sequences = tree_of_two_levels()
    expected = stock_loss(model, sequences) * host_batch(sequences).counts()["loss"]
    expected.backward()
    expected_gradient = gradient(model)
    packed = probed_model(model, ranks)
    batches = [*planned(sequences, layout), FILLER]  # That has fewer tokens than there are ranks.
    assert any(batch.tree for batch in batches) == bool(layout.sharing)
    assert any(batch.opens and batch.opens.parent for batch in batches) == (layout.micro_tokens < 999)
    errors = []
    for loss_function in (probe_loss, loss_by_logprobs):
        loss, weight_gradient = summed_over_ranks(packed, batches, layout, loss_function)
        errors += [abs(loss / expected.item() - 1), relative(weight_gradient, expected_gradient)]
    return errors


def encoder_errors(ranks, kind):
    model = tiny_encoder(kind)
    packed = probed_model(model, ranks, ENCODER)
    sequences = ENCODER.random_batch(model, np.array([30, 11, 4]), np.random.default_rng(0))
    expected = alone(PackedModel(tiny_encoder(kind), ENCODER, rule=None), sequences, "fp32")
    loss, weight_gradient = summed_over_ranks(packed, [PlannedBatch(sequences)], WHOLE)
    pairs = zip(model.parameters(), expected.gradients, strict=True)
    expected_gradient = flat(torch.zeros_like(weight) if own is None else own for weight, own in pairs)
    return [abs(loss / expected.loss - 1), relative(weight_gradient, expected_gradient)]


def balance_error(ranks):
    """Each rank's slice is one sequence, but for the last rank's, which is a filler."""
    model = tiny_model("mixtral", output_router_logits=True, initializer_range=0.2)
    rows = np.random.default_rng(0).integers(VOCABULARY, size=(ranks.size - 1, 16 // ranks.size))
    expected = model(input_ids=torch.tensor(rows)).aux_loss.item()
    batch = PlannedBatch(host_batch([(ids, np.ones(len(ids), bool)) for ids in rows]))
    batch = batch.collated({}, replace(WHOLE, few_sizes=True), HOST)
    assert len(batch.input_ids) == 16
    packed = probed_model(model, ranks).train()
    sums = packed(batch, probe_loss)
    dist.all_reduce(sums[EXPERT_LOAD])
    total = packed.with_balance_loss(sums, sums[EXPERT_LOAD], 1)[BALANCE_LOSS].detach()
    dist.all_reduce(total)
    return [abs(total.item() / expected - 1)]


def activation_bytes(packed):
    """Return the bytes that are kept for the backward pass, for 192 more tokens of one sequence."""

    def kept(tokens):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        batch = PlannedBatch(host_batch([(np.arange(tokens), np.ones(tokens, bool))])).collated({}, WHOLE, HOST)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            sums = packed(batch, probe_loss)
        sums["loss"].backward()
        return sum(storages.values())

    return kept(256) - kept(64)


def memory_shares(ranks):
    """Return this rank's activations over one process's, without and with activation checkpointing."""
    shares = []
    for checkpointing in (False, True):
        packed = probed_model(tiny_model(num_key_value_heads=4), ranks).train()
        if checkpointing:
            checkpoint_activations(packed.model)
        own = activation_bytes(packed)
        packed.context = ContextGroup()
        shares.append(own / activation_bytes(packed))
    return shares


def measure_on_a_rank(size, rank):
    with joined(HOST, size) as ranks:
        results = {name: decoder_errors(ranks, *case) for name, case in DECODERS.items()}
        results |= {kind: encoder_errors(ranks, kind) for kind in ENCODERS}
        results["balance loss"] = balance_error(ranks)
        results["memory"] = ranks.all_gather_object(memory_shares(ranks))
        # The control: ranks that keep their heads, as if each slice were all the tokens.
        dist.all_to_all_single = lambda received, sent, group: received.copy_(sent)
        results["control"] = decoder_errors(ranks, "llama", {}, WHOLE)
    if rank == 0:
        Path("results.json").write_text(json.dumps(results))
    sys.exit(0)


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_give_the_loss_and_gradients_of_one_process_in_their_share_of_its_memory(size):
    processes.run(ranks=size, before=partial(measure_on_a_rank, size))
    results = json.loads(Path("results.json").read_text())
    # Attention's output is kept on both sides of its exchange, which adds about a sixteenth.
    assert np.array(results.pop("memory")) == pytest.approx(1 / size, rel=0.08)
    assert results.pop("control")[1] > 0.1
    assert {name: errors for name, errors in results.items() if not all(error < 1e-5 for error in errors)} == {}
