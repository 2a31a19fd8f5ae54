"""Standing tests 1 and 4 for translation."""

from collections import Counter

import numpy as np
import pytest
import torch

import padless
from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.models.kinds import ENCODER_DECODER
from padless.models.patches import flat_seq2seq as flat
from padless.models.probing import probe as probing
from padless.nn.attention.metadata import Groups
from padless.planning import plan
from tests.support import gradient, relative
from tests.translators import (
    FLAT,
    PACKED,
    PADDED,
    hold_still,
    load_translator,
    pair_store,
    plain_loss,
    save_translator,
    sentences,
    tiny_translator,
)

SIDES = [sentences([20, 3, 9, 9, 1, 14, 2])[0], sentences([12, 5, 9, 2, 4, 19, 1], seed=1)[1]]


def errors(kind):
    model = load_translator(folder := save_translator("start", kind))
    (expected := plain_loss(model, SIDES, folder)).backward()
    hold_still(model)
    expected_gradient, share = gradient(model), padless.wrap(model)
    (step,) = padless.Loader(pair_store(SIDES, folder), step_tokens=999, micro_tokens=80)
    (loss := sum(map(share, step))).backward()
    return share.verdict.path, abs(loss.item() / expected.item() - 1), relative(gradient(model), expected_gradient)


@pytest.mark.parametrize("kind", PACKED + PADDED)
def test_together_equals_alone(kind):
    path, loss_error, gradient_error = errors(kind)
    assert (path, loss_error < 1e-6, gradient_error < 1e-5) == ("packed" if kind in PACKED else "padded", True, True)


def test_control_cross_attention_that_sees_padding_fails_the_probe_and_the_comparison(monkeypatch):
    monkeypatch.setattr(Groups, "token_masks", property(lambda self: [None] * len(self.shapes)))
    assert errors("marian")[0] == "padded"
    monkeypatch.setattr(probing, "TOLERANCE", np.inf)
    path, _, gradient_error = errors("marian")
    assert (path, gradient_error > 1e-3) == ("packed", True)


@pytest.mark.parametrize("kind", FLAT)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_changing_one_source_changes_no_other_pairs_loss(kind, precision):
    found = probing.probe(tiny_translator(kind), ENCODER_DECODER, kind, precision, BatchLayout(99, few_sizes=True), 60)
    pairs = ENCODER_DECODER.random_batch(found.packed.model, np.array([20, 18, 16, 4]), np.random.default_rng(0))

    def states():
        batch = collate(pairs, {}, found.layout, torch.device("cpu"))
        return flat.decoder_states(found.packed.model, batch.source, batch).split(batch.lengths.tolist())[:4]

    before, first = states(), pairs.source.lengths[0]
    pairs.source.ids[first : first + 3] = 1
    assert found.result.path == "packed"
    assert [one.equal(other) for one, other in zip(before, states(), strict=True)] == [True, False, True, True]


@pytest.mark.parametrize(
    "rate", ["dropout", "attention_dropout", "activation_dropout", "input_dropout", "embedding_dropout"]
)
def test_each_dropout_has_its_effect_in_training_alone(rate):
    share = padless.wrap(tiny_translator(**{"dropout": 0.0, rate: 0.5}))
    ((batch,),) = padless.Loader(pair_store(SIDES, save_translator("start")), step_tokens=999, micro_tokens=999)
    assert share.eval()(batch) == padless.wrap(tiny_translator(dropout=0.0)).train()(batch) != share.train()(batch)


def planned(store):
    """Each pair's two sides, in two epochs on three ranks; and the targets of each step."""
    found, sizes = Counter(), []
    for rank in range(3):
        loader = padless.Loader(store, max_length=12, step_tokens=60, micro_tokens=30, rank=rank, world_size=3)
        for step in (step for _ in range(2) for step in loader):
            sizes.append(step.targets)
            for batch in (batch for batch in step if len(batch.example_ids)):
                sides = ((batch.source.input_ids, batch.source.lengths), (batch.labels, batch.lengths))
                rows = zip(*(ids.split(lengths.tolist()) for ids, lengths in sides), strict=True)
                found.update((*source.tolist(), *target.tolist()) for source, target in rows)
    return found, sizes


def test_every_pair_that_fits_is_planned_once_an_epoch_in_steps_of_target_tokens(monkeypatch):
    draws = np.random.default_rng(0)
    sides = [sentences(draws.integers(1, 14, 99), seed)[seed] for seed in (0, 1)]
    store = pair_store(sides, save_translator("start"))
    fits = [max(len(line.split()) for line in pair) < 12 for pair in zip(*sides, strict=True)]
    expected = Counter([tuple(ids.tolist()) for (ids, _), kept in zip(store, fits, strict=True) if kept] * 2)
    found, sizes = planned(store)
    assert (found, min(sizes) > 40, max(sizes) < 72) == (expected, True, True)
    assert padless.Loader(store, max_length=12).ledger["store"].tally.examples_dropped == fits.count(False) > 0

    edges = plan.even_edges  # The control loses a sequence.
    monkeypatch.setattr(plan, "even_edges", lambda *given: edges(*given).clip(1))
    assert planned(store)[0] != expected
