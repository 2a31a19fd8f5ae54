"""Models that count their own positions, add a bias by distance, or compute attention themselves: one of each."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch

import padless
from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.models.kinds import kind_of
from padless.models.layers import checkpoint_activations
from padless.models.packed import PackedModel
from padless.models.probing import probe as probing
from padless.models.probing.measure import alone, together
from padless.nn.attention import grouped
from padless.nn.attention.metadata import AttentionMetadata
from tests.encoders import tiny_encoder
from tests.support import tiny_model
from tests.translators import tiny_translator

MODELS = {
    "t5": partial(tiny_translator, "t5"),
    "mbart": partial(tiny_translator, "mbart"),
    "deberta-v2": partial(tiny_encoder, "deberta-v2"),
    "bloom": partial(tiny_model, "bloom"),
    "stablelm": partial(tiny_model, "stablelm", head_dim=None),  # Its layers hand no boundaries on.
}
LENGTHS = [60, 57, 50, 22, 21, 9, 4, 2]
FILLED = BatchLayout(4096, few_sizes=True)


def probed(model):
    return probing.probe(model, kind_of(model), "tiny", "fp32", FILLED, 60)


def examples(model, lengths=LENGTHS):
    return kind_of(model).random_batch(model, np.array(lengths), np.random.default_rng(1))


def errors(model, lengths=LENGTHS):
    """The path, and its errors against an untouched copy that takes one example at a time."""
    sequences = examples(model, lengths)
    expected = alone(PackedModel(copy.deepcopy(model), kind_of(model), None), sequences, "fp32")
    found = probed(model)
    error = together(found.packed, sequences, found.layout).against(expected)
    return found.result.path, error.loss, error.gradient


@pytest.mark.parametrize("name", MODELS)
def test_together_equals_alone_in_blocks_of_queries(name, monkeypatch):
    monkeypatch.setattr(grouped, "QUERY_BLOCK", 16)
    path, loss_error, gradient_error = errors(MODELS[name]())
    assert (path, loss_error < 1e-6, gradient_error < 1e-5) == ("packed", True, True)


@pytest.mark.parametrize("name", ["mbart", "deberta-v2"])
def test_a_filler_may_be_longer_than_the_models_positions(name, monkeypatch):
    monkeypatch.setattr("padless.batching.collate.filler_size", lambda tokens: 100)
    path, loss_error, gradient_error = errors(MODELS[name](max_position_embeddings=64))
    assert (path, loss_error < 1e-6, gradient_error < 1e-5) == ("packed", True, True)


def moved_examples(found):
    """Change the second example's first tokens, and return the examples whose logits are not what they were."""
    sequences = examples(found.packed.model)
    changed = sequences.source or sequences

    @torch.no_grad()
    def logits():
        batch = collate(sequences, {}, found.layout, torch.device("cpu"))
        sums = found.packed(batch, lambda packed, _: {"logits": packed.run(batch).map_logits(lambda each, _: each)})
        return sums["logits"], batch.target_sequences

    before, owners = logits()
    first = changed.lengths[0]
    changed.ids[first : first + 3] = 5
    after, _ = logits()
    return set(owners[(before != after).any(1)].tolist())


@pytest.mark.parametrize("name", MODELS)
def test_changing_one_example_moves_no_others_logits(name):
    found = probed(MODELS[name]())
    assert (found.result.path, moved_examples(found)) == ("packed", {1})
    found.packed.precision = "bf16"
    assert moved_examples(found) == {1}


@pytest.mark.parametrize("name", MODELS)
def test_control_without_the_boundaries_it_does_and_the_probe_pads(name, monkeypatch):
    def as_one(batch, _context=None):
        return AttentionMetadata(batch.lengths.sum(keepdims=True), batch.cu_seqlens)

    make = partial(MODELS[name], max_position_embeddings=256)
    found = probed(make())
    monkeypatch.setattr(AttentionMetadata, "of", as_one)
    assert moved_examples(found) > {1}
    result = probed(make()).result
    assert result.path == "padded"
    assert result.reason == "one example would read another" or name == "stablelm"


@pytest.mark.parametrize("name", MODELS)
def test_recomputed_layers_get_their_boundaries_and_draw_the_same_dropout(name):
    dropouts = {"attention_dropout": 0.1, "hidden_dropout": 0.1}
    found = probed(MODELS[name](**dropouts))
    sequences = examples(found.packed.model)

    def measured():
        torch.manual_seed(0)
        return together(found.packed, sequences, found.layout)

    without_dropout = measured()
    found.packed.train()
    kept = measured()
    checkpoint_activations(found.packed.model)
    assert measured().against(kept).gradient < 1e-6 < 1e-3 < kept.against(without_dropout).gradient


@pytest.mark.parametrize("name", ["t5", "mbart", "bloom", "stablelm"])
def test_a_wrapped_model_generates_as_before_and_can_be_pickled(name):
    model = MODELS[name]()
    generate = {"input_ids": torch.arange(2, 12).view(2, 5), "max_new_tokens": 4, "do_sample": False}
    generate |= {"output_logits": True, "return_dict_in_generate": True}
    expected = torch.stack(model.generate(**generate).logits)
    assert padless.wrap(model).verdict.path == padless.wrap(model).verdict.path == "packed"
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert torch.stack(each.generate(**generate).logits).equal(expected)


def test_a_model_with_its_own_attention_may_skip_its_first_layer():
    found = probed(tiny_model("xglm", num_layers=8, ffn_dim=48, layerdrop=0.3, head_dim=None))
    sequences = examples(found.packed.model)
    torch.manual_seed(0)
    losses = {together(found.packed.train(), sequences, found.layout).loss for _ in range(4)}
    assert (found.result.path, len(losses)) == ("packed", 4)


def test_experts_with_a_capacity_are_padded_though_short_examples_never_fill_it():
    sizes = {"d_kv": 8, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2, "num_experts": 2}
    sizes |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    assert "capacity" in probed(tiny_translator("switch_transformers", **sizes)).result.reason
