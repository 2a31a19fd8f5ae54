"""Recurrent and convolutional layers: packed and shared equal the stock model on one example at a time."""

import copy
import json
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import padless
from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.batching.sharing import Sharing
from padless.models.flops import Work, sharing_costs
from padless.models.kinds import DECODER
from padless.models.layers import attention_par, checkpoint_activations
from padless.models.probing.probe import probe
from padless.nn.mixers import boundaries
from padless.nn.mixers.boundaries import Boundaries
from tests.runs import column
from tests.support import MIXERS, gradient, relative, save_model, stock_loss, tiny_model
from tests.training.test_ranks import SGD, command, error_against_plain_training
from tests.trees import host_batch, planned, prompted_chats, random_tree, shared_loss

EAGERLY = Sharing(least_prefix=1, least_saving=0)
SEQUENCES = random_tree(0, count=10)


def probed(model):
    return probe(model, DECODER, "tiny", "fp32", BatchLayout(99, sharing=EAGERLY), 256)


@cache
def packed(kind):
    """It recomputes its activations in training mode."""
    model = tiny_model(kind)
    checkpoint_activations(model)
    found = probed(model)
    assert (found.result.path, found.result.shares_prefixes) == ("packed", True), found.result
    return found.packed


@cache
def expected(kind):
    stock = tiny_model(kind)
    loss = stock_loss(stock, SEQUENCES)
    loss.backward()
    return loss.item(), gradient(stock)


def errors(kind, layout, training=False):
    model = packed(kind).train(training)
    batches = planned(SEQUENCES, layout)
    assert any(batch.opens for batch in batches) == (layout is TRUNKS)
    loss = shared_loss(model, batches, layout)
    return abs(loss / expected(kind)[0] - 1), relative(gradient(model.model), expected(kind)[1])


PLAIN = BatchLayout(999, few_sizes=True)
TREE = BatchLayout(999, sharing=EAGERLY)
TRUNKS = BatchLayout(24, sharing=EAGERLY, few_sizes=True)


@pytest.mark.parametrize("kind", MIXERS)
@pytest.mark.parametrize("block", [5, 2048])  # With the first, forks lie at and between a trunk's kept states.
def test_packed_and_shared_equal_alone(kind, block, monkeypatch):
    packed(kind)
    monkeypatch.setattr(boundaries, "LONGEST_BLOCK", block)
    for layout in (PLAIN, TREE, TRUNKS):
        loss_error, gradient_error = errors(kind, layout, training=block == 5)
        assert (loss_error < 1e-6, gradient_error < 1e-5) == (True, True), layout


@torch.no_grad()
def logits(kind, all_ids):
    batch = collate(host_batch([(ids, ids >= 0) for ids in all_ids]), {}, PLAIN, torch.device("cpu"))
    return packed(kind).eval().run(batch).map_logits(lambda logits, _: logits).split([len(ids) - 1 for ids in all_ids])


def moved_by_the_second(kind):
    first, second, third = np.split(np.arange(1, 31), [11, 21])
    pairs = zip(logits(kind, [first, second, third]), logits(kind, [first, second + 50, third]), strict=True)
    return [not before.equal(after) for before, after in pairs]


@pytest.mark.parametrize("kind", MIXERS)
def test_changing_one_example_moves_no_others_logits(kind):
    assert moved_by_the_second(kind) == [False, True, False]


@pytest.mark.parametrize(
    ("kind", "method"),
    [("lfm2", "windows"), ("qwen3_5_text", "schedule"), ("mamba", "schedule"), ("mamba2", "schedule")],
)
@pytest.mark.usefixtures("no_grouped_modules")
def test_control_a_kernel_without_the_boundaries_fails_the_comparison_and_the_probe(kind, method, monkeypatch):
    def as_one_sequence(self, size):
        whole = copy.copy(self)
        whole._lengths = self._lengths.sum(keepdims=True)
        return with_boundaries(whole, size)

    packed(kind)
    with_boundaries = getattr(Boundaries, method)
    monkeypatch.setattr(Boundaries, method, as_one_sequence)
    assert moved_by_the_second(kind) == [False, True, True]
    assert errors(kind, PLAIN)[1] > 1e-3
    result = probed(tiny_model(kind)).result
    assert (result.path, result.reason) == ("padded", "one example would read another")


@pytest.mark.usefixtures("no_grouped_modules")
def test_control_a_scan_that_drops_its_first_state_fails_the_probe(monkeypatch):
    monkeypatch.setattr("padless.nn.mixers.kernels._with_first_state", lambda _given, _first, *results: results)
    assert probed(tiny_model("mamba")).result.path == "padded"


def test_a_shared_token_is_projected_and_scanned_once(monkeypatch):
    def counting(self, block):
        found = schedule(self, block)
        scanned.append(sum(len(row) for call in found.calls for row in call.rows))
        return found

    projected, scanned = [], []
    mixer = packed("qwen3_5_text").model.model.layers[0].linear_attn
    schedule = Boundaries.schedule
    monkeypatch.setattr(Boundaries, "schedule", counting)
    sequences = [(np.r_[np.arange(30), np.arange(8) + 40 * number], np.arange(38) >= 30) for number in range(1, 7)]
    layout = replace(TREE, micro_tokens=40)
    batches = planned(sequences, layout)
    with mixer.in_proj_qkv.register_forward_pre_hook(lambda _, inputs: projected.append(inputs[0].shape[:2].numel())):
        shared_loss(packed("qwen3_5_text").eval(), batches, layout)
    packed("qwen3_5_text").zero_grad()
    assert batches[0].opens
    assert sum(projected) == sum(scanned) == 30 + 6 * 8


ROLLOUTS = ([[1, 2, 3], [4, 5]], [[0, 1, 1], [0, 1]])


def test_ordinary_calls_are_as_before_even_on_another_thread_during_a_packed_one():
    def ask(model):
        answers.append(model(input_ids=torch.arange(14).view(2, 7)).logits)

    def ask_on_another_thread(*_):
        thread = threading.Thread(target=ask, args=[stock])
        thread.start()
        thread.join()

    stock, model = tiny_model("mamba2"), tiny_model("mamba2")
    answers = []
    ask(stock)
    padless.logprobs(model, *ROLLOUTS)
    with model.backbone.layers[0].mixer.in_proj.register_forward_hook(ask_on_another_thread):
        padless.logprobs(model, *ROLLOUTS)
    ask(model)
    assert [answer.equal(answers[0]) for answer in answers] == [True] * 3


def test_a_layer_whose_forward_another_library_has_replaced_is_refused():
    model = tiny_model("mamba")
    layer = model.backbone.layers[0]
    layer.forward = layer.forward  # The probe's copy does not have it.
    with pytest.raises(padless.UserError, match="do not reach the kernels of MambaBlock"):
        padless.logprobs(model, *ROLLOUTS)


def test_the_command_trains_a_hybrid_as_plain_training_does(cli):
    # With larger weights, the stock model in fp32 is itself 1e-5 from its result in fp64 after these steps.
    model = save_model("hybrid", "qwen3_5_text", initializer_range=0.1)
    records = prompted_chats(6)
    cli(*command(model, *SGD, "--epochs", 3, "--step-tokens", 9999, "--require-packed", records=records))
    assert json.loads(Path("run/run.json").read_text())["probe"]["shares_prefixes"]
    assert column("computed_tokens")[0] < 0.7 * column("tokens")[0]
    assert error_against_plain_training(model, records) < 1e-5


def test_an_adapter_trains_the_layers_that_a_mixer_calls_and_peft_allows(cli):
    model = save_model("mamba", "mamba")
    flags = ("--steps", 1, "--lora-rank", 2, "--frozen-dtype", "bf16", "--require-packed")
    cli(*command(model, *SGD, *flags, records=prompted_chats(2)))
    weights = load_file("run/adapter/adapter_model.safetensors")
    trained = {name.split(".")[-3]: bool(weight.any()) for name, weight in weights.items() if "lora_B" in name}
    assert trained == {"in_proj": True, "x_proj": True}


def test_only_layers_with_attention_are_charged_for_it():
    assert attention_par(tiny_model("mamba")) == np.inf
    assert sharing_costs(tiny_model("mamba"), keeps_gathered_keys=True).key_memory == 0
    hybrid = tiny_model("lfm2")
    weights = sum(weight.numel() for name, weight in hybrid.named_parameters() if "embedding_norm" not in name)
    assert attention_par(hybrid) == weights / 32  # One layer of this width attends.
    both = tiny_model("falcon_h1", mamba_d_ssm=64, mamba_n_heads=8, mamba_d_head=8, mamba_d_state=4)
    assert Work.of(both, causal=True, frozen=False).windows == [np.inf, np.inf]
