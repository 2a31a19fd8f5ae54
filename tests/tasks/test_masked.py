"""Standing test 1 for masked training: packed equals alone, with and without pairs."""

import math

import numpy as np
import pytest
import torch

import padless
from padless.batching.assignment import BatchLayout
from padless.models.kinds import ENCODER, encoder
from padless.models.probing import probe as probing
from padless.nn.attention import grouped
from padless.nn.attention.metadata import Groups
from padless.nn.dropout import dropout
from tests.encoders import PACKED, PADDED, articles, masked_store, plain_losses, sequences_of, tiny_encoder
from tests.support import gradient, relative


def errors(model, **masking):
    """The path taken, and the relative errors of a step's loss and gradient."""
    store = masked_store(articles([9, 1, 4, 7, 2, 3, 12]))
    (step,) = padless.Loader(store, max_length=40, step_tokens=9999, micro_tokens=120, **masking)
    model.set_attn_implementation("eager")
    (expected := sum(plain_losses(model, sequences_of(step)))).backward()
    expected_gradient, share = gradient(model), padless.wrap(model)
    (loss := sum(map(share, step))).backward()
    return share.verdict.path, abs(loss.item() / expected.item() - 1), relative(gradient(model), expected_gradient)


@pytest.mark.parametrize(
    ("kind", "pairs"), [*((kind, False) for kind in PACKED | PADDED), ("bert", True), ("nezha", True)]
)
@pytest.mark.parametrize("block", [512, 8])
def test_together_equals_alone(kind, pairs, block, monkeypatch):
    monkeypatch.setattr(grouped, "QUERY_BLOCK", block)
    path, loss_error, gradient_error = errors(tiny_encoder(kind), next_sentence=pairs)
    assert (path, loss_error < 1e-6, gradient_error < 1e-5) == ("packed" if kind in PACKED else "padded", True, True)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("kind", "changes"), [*((kind, {}) for kind in PACKED), ("modernbert", {"local_attention": 32})]
)
def test_the_probe_packs_them(kind, changes, precision):
    model = tiny_encoder(kind, **changes)
    before = model.config.to_dict()
    found = probing.probe(model, ENCODER, kind, precision, BatchLayout(99, few_sizes=True), 60).result
    assert (found.path, found.chunked_head, model.config.to_dict()) == ("packed", True, before), found.reason


BROKEN = {
    "padding is seen": ("bert", Groups, "token_masks", property(lambda self: [None] * len(self.shapes))),
    "positions from 0": ("roberta", encoder, "first_position", lambda model: 0),
}


@pytest.mark.parametrize("fault", BROKEN)
@pytest.mark.usefixtures("no_grouped_modules")
def test_control_a_broken_model_fails_the_probe_and_the_comparison(fault, monkeypatch):
    kind, *patch = BROKEN[fault]
    monkeypatch.setattr(*patch)
    assert errors(tiny_encoder(kind))[0] == "padded"
    monkeypatch.setattr(probing, "TOLERANCE", np.inf)
    path, _, gradient_error = errors(tiny_encoder(kind))
    assert (path, gradient_error > 1e-3) == ("packed", True)


def test_the_head_sees_the_masked_positions_alone():
    model, rows = tiny_encoder(), []
    share = padless.wrap(model)
    model.cls.predictions.transform.register_forward_pre_hook(lambda _, given: rows.append(given[0].shape[1]))
    ((batch,),) = padless.Loader(masked_store(articles([9, 5])), step_tokens=999, micro_tokens=999)
    share(batch)
    assert rows == [len(batch.targets)]


def test_nezhas_attention_follows_its_formula():
    attention = tiny_encoder("nezha").bert.encoder.layer[0].attention.self.double()
    hidden, table = torch.randn(1, 9, 32).double(), attention.relative.weight
    q, k, v = (layer(hidden)[0].view(9, 4, 8) for layer in (attention.query, attention.key, attention.value))
    expected = torch.zeros(9, 4, 8).double()
    for head, i in np.ndindex(4, 9):
        rows = [table[min(max(j - i, -3), 3) + 3] for j in range(9)]
        shares = torch.stack([q[i, head] @ (k[j, head] + rows[j]) / math.sqrt(8) for j in range(9)]).softmax(0)
        expected[i, head] = sum(shares[j] * (v[j, head] + rows[j]) for j in range(9))
    torch.testing.assert_close(attention(hidden)[0][0], expected.flatten(1))


def test_dropout_keeps_its_share_and_its_mean_and_follows_the_seed():
    def dropped():
        torch.manual_seed(1)
        return dropout(values, 0.1), dropout(values, 0.1)

    values = torch.ones(999, 1001, requires_grad=True)
    (first, second), (again, _) = dropped(), dropped()
    first.sum().backward()
    assert (first.equal(again), first.equal(values.grad)) == (True, True)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9], rel=1e-4)
    # Four standard deviations of a million draws.
    assert (first == 0).double().mean() == pytest.approx(0.1, abs=0.0012)
    assert ((first == 0) & (second == 0)).double().mean() == pytest.approx(0.01, abs=0.0004)


def test_attention_dropout_leaves_the_mean_as_it_is():
    model = tiny_encoder(hidden_dropout_prob=0, attention_probs_dropout_prob=1e-4)
    (step,) = padless.Loader(masked_store(articles([3, 2, 4])), step_tokens=999)
    share = padless.wrap(model)
    exact = sum(map(share, step)).item()
    assert sum(map(share.train(), step)).item() == pytest.approx(exact, rel=1e-3)
