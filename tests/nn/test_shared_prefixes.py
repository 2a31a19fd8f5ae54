"""Shared equals alone, in loss and gradients, over random trees and on every attention back end."""

import weakref
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from padless.batching.assignment import BatchLayout
from padless.batching.sharing import Sharing
from padless.models.flops import sharing_costs
from padless.models.kinds import DECODER
from padless.models.layers import checkpoint_activations
from padless.models.packed import PackedModel
from padless.models.probing.measure import probe_loss
from padless.models.probing.probe import probe
from padless.nn import trunks
from padless.nn.attention import grouped, metadata, tree, varlen
from tests.support import PACKED, gradient, relative, stock_loss, tiny_model
from tests.trees import planned, random_tree, shared_loss, varlen_by_formula

EAGERLY = Sharing(least_prefix=1, least_saving=0)


@cache
def models(kind):
    """The stock model, and its copy as the probe leaves it."""
    stock = tiny_model(kind)
    stock.set_attn_implementation("eager")
    return stock, probe(tiny_model(kind), DECODER, "tiny", "fp32", BatchLayout(99, sharing=EAGERLY), 256)


def errors(kind, seed, micro_tokens, packed=None, **layout):
    stock, probed = models(kind)
    assert probed.result.shares_prefixes, probed.result
    packed = packed or probed.packed
    sequences = random_tree(seed)
    expected = stock_loss(stock, sequences)
    expected.backward()
    layout = replace(probed.layout, micro_tokens=micro_tokens, **layout)
    batches = planned(sequences, layout)
    assert sum(batch.tokens_saved for batch in batches) > 0
    assert any(batch.opens for batch in batches) == (micro_tokens < 100)
    loss = shared_loss(packed, batches, layout)
    return abs(loss / expected.item() - 1), relative(gradient(packed.model), gradient(stock))


def use_back_end(name, monkeypatch):
    if name != "tree":
        monkeypatch.setattr(tree, "supports", lambda *_: False)
    if name == "varlen":
        monkeypatch.setattr(varlen, "supports", lambda _query, _value, settings: not settings.needs_scores)
        monkeypatch.setattr(varlen, "varlen_attn", varlen_by_formula)
    if name == "blocks":
        monkeypatch.setattr(grouped, "QUERY_BLOCK", 5)
    if name == "wide groups":
        monkeypatch.setattr(metadata, "_ON_CPU", metadata._ON_GPU)


# Gemma 2 has soft caps, gpt-oss has sinks, and all but Llama have windows of 4, which cross every fork.
@pytest.mark.parametrize(
    ("kind", "back_end"),
    [("llama", "tree")]
    + [(kind, name) for kind in ("llama", "gemma3_text") for name in ("groups", "wide groups", "blocks", "varlen")]
    + [(kind, name) for kind in ("gemma2", "gpt_oss") for name in ("wide groups", "blocks")],
)
@pytest.mark.parametrize("micro_tokens", [24, 999])
def test_shared_equals_alone(kind, back_end, micro_tokens, monkeypatch):
    use_back_end(back_end, monkeypatch)
    for seed in range(12 if back_end == "tree" else 3):
        loss_error, gradient_error = errors(kind, seed, micro_tokens, few_sizes=seed % 2 == 1)
        assert (loss_error < 1e-6, gradient_error < 1e-5) == (True, True), seed


@pytest.mark.parametrize("kind", PACKED)
def test_every_packed_architecture_shares(kind):
    loss_error, gradient_error = errors(kind, 0, 24)
    assert (loss_error < 1e-6, gradient_error < 1e-5) == (True, True)


def test_activations_are_recomputed_in_trunks_and_branches():
    model = tiny_model()
    checkpoint_activations(model)
    packed = probe(model, DECODER, "tiny", "fp32", BatchLayout(99, sharing=EAGERLY), 256).packed.train()
    calls = []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    assert max(errors("llama", 1, 24, packed)) < 1e-5
    batches = planned(random_tree(1), BatchLayout(24, sharing=EAGERLY))
    assert len(calls) == 2 * sum(not batch.closes for batch in batches)


def _top_left_mask(monkeypatch):
    use_back_end("groups", monkeypatch)
    band_mask = grouped._band_mask
    monkeypatch.setattr(grouped, "_band_mask", lambda q, k, _offset, settings: band_mask(q, k, 0, settings))


def _trunk_gets_no_gradient(monkeypatch):
    monkeypatch.setattr(trunks._WithGradients, "apply", lambda loss, *_: loss)


@pytest.mark.parametrize("fault", [_top_left_mask, _trunk_gets_no_gradient])
def test_control_a_fault_fails_the_comparison_and_the_probe(fault, monkeypatch):
    models("llama")
    fault(monkeypatch)
    assert errors("llama", 0, 24)[1] > 0.01
    probed = probe(tiny_model(), DECODER, "tiny", "fp32", BatchLayout(99, sharing=EAGERLY), 256)
    assert (probed.result.path, probed.result.shares_prefixes, probed.layout.sharing) == ("packed", False, None)
    assert "differs from each example alone" in probed.result.sharing_failure


def peak_bytes(packed, batches, layout):
    """The most that is kept for backward passes at once, without the weights."""
    weights = {weight.untyped_storage().data_ptr() for weight in packed.parameters()}
    alive = weakref.WeakSet()
    peak = 0

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    for batch in batches:
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            loss = packed(batch.collated({"loss": 1}, layout, packed.model.device), probe_loss)["loss"]
        storages = {storage.data_ptr(): storage.nbytes() for storage in (s.tensor.untyped_storage() for s in alive)}
        peak = max(peak, sum(size for address, size in storages.items() if address not in weights))
        loss.backward()
    packed.zero_grad()
    return peak


@pytest.mark.parametrize(("kind", "has_chunked_head"), [("llama", True), ("mistral", True), ("llama", False)])
def test_a_large_tree_keeps_no_more_bytes_than_a_micro_batch_without_sharing(kind, has_chunked_head):
    probed = models(kind)[1]
    packed = PackedModel(probed.packed.model, DECODER, probed.packed.rule if has_chunked_head else None)
    prompt = np.arange(120)
    sequences = [(np.append(prompt, np.full(8, number)), np.ones(128, bool)) for number in range(24)]
    layout = BatchLayout(256, sharing=sharing_costs(packed.model, keeps_gathered_keys=False))
    unshared = replace(layout, sharing=None)
    limit = peak_bytes(packed, planned(sequences[:2], unshared), unshared)
    assert peak_bytes(packed, planned(sequences, layout), layout) < 1.1 * limit
