"""Standing test 4 through the public `Loader`, for stores, rows and mixtures. Every token of the data is unique."""

import json
from collections import Counter

import numpy as np
import pytest

import padless
from padless.planning import plan
from tests.support import counting, numbered, targets_of


def loaders(store, ranks, **options):
    return [padless.Loader(store, rank=rank, world_size=ranks, **options) for rank in range(ranks)]


def content(steps):
    """Of one step on all its ranks, which must make as many passes."""
    assert len({len(list(step)) for step in steps}) == 1
    found = sorted(target for step in steps for batch in step for target in targets_of(batch))
    assert len(found) == steps[0].targets > 0
    return found


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr("padless.data.store.store.BLOCK_EXAMPLES", 5)
    monkeypatch.setattr(plan, "WINDOW_SEQUENCES", 25)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("layout", ["flat", "rows"])
def test_each_target_comes_once_an_epoch_on_any_ranks_and_across_a_resume(seed, layout, small_windows):
    draws = np.random.default_rng(seed)
    store, expected = numbered(draws.integers(2, 60, draws.integers(1, 50)))
    length = int(draws.integers(3, 40))
    options = {"max_length": length, "step_tokens": length * int(draws.integers(1, 6)), "seed": seed, "layout": layout}
    options["shuffle"] = bool(seed % 3)
    (alone,) = loaders(store, 1, **options)
    whole = [content([step]) for _ in range(2) for step in alone]
    assert len(whole) == 2 * len(alone)
    for epoch in (whole[: len(alone)], whole[len(alone) :]):
        assert sorted(target for step in epoch for target in step) == expected

    stop, found = draws.integers(1, len(alone) + 1), []
    before, after = (loaders(store, draws.integers(1, 5), micro_tokens=length * n, **options) for n in (1, 2))
    for _, steps in zip(range(stop), zip(*before, strict=True), strict=False):
        found.append(content(steps))
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[-1].state_dict())))
    while after[0].epoch < 2:
        found += map(content, zip(*after, strict=True))
    assert found == whole


def test_a_batch_leads_back_to_its_examples():
    store, _ = numbered([3, 7, 2])
    (step,) = padless.Loader(store, max_length=4, step_tokens=99, micro_tokens=99, shuffle=False)
    (batch,) = step
    assert batch.input_ids.tolist() == [0, 1, 2, 3, 4, 5, 6, 6, 7, 8, 9, 10, 11]
    assert batch.labels.tolist() == [1, 2, -100, 4, 5, 6, -100, 7, 8, 9, -100, 11, -100]
    assert (batch.cu_seqlens.tolist(), batch.max_seqlen) == ([0, 3, 7, 11, 13], 4)
    assert (batch.example_ids.tolist(), batch.offsets.tolist()) == ([0, 1, 1, 2], [0, 0, 3, 0])
    assert [place.rpartition("/")[2] for place in batch.places] == [f"0.jsonl:{line}" for line in (1, 2, 2, 3)]


def test_fixed_rows_are_filled_or_dropped_and_counted():
    store, _ = numbered([5, 3, 4, 6])
    options = {"max_length": 8, "micro_tokens": 16, "step_tokens": 16, "layout": "rows", "shuffle": False}
    (first,), (last,) = padless.Loader(store, **options)
    assert first.input_ids.tolist() == [[0, 1, 2, 3, 4, 5, 6, 7], [8, 9, 10, 11, 0, 0, 0, 0]]
    assert first.segment_ids.tolist() == [[0] * 5 + [1] * 3, [2] * 4 + [-1] * 4]
    assert first.position_ids[0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2]
    assert (first.cu_seqlens.tolist(), last.cu_seqlens.tolist()) == ([0, 5, 8, 12, 16], [0, 6, 8, 16])
    assert last.labels.tolist() == [[13, 14, 15, 16, 17, -100, -100, -100], [-100] * 8]
    dropping = padless.Loader(store, drop_last=True, **options)
    assert (len(dropping), dropping.dropped()) == (1, {"pieces": 1, "tokens": 6})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("unit", ["tokens", "examples"])
def test_shares_hold_and_no_source_repeats_before_it_is_exhausted(seed, unit, small_windows):
    draws = np.random.default_rng(seed)
    shares, sizes = draws.integers(1, 9, 3), draws.integers(3, 60, 3)
    stores = [numbered(draws.integers(2, 10 * n + 8, size), first=3000 * n)[0] for n, size in enumerate(sizes)]
    sources = [padless.Source(store, name=f"s{n}", share=int(shares[n])) for n, store in enumerate(stores)]
    options = {"step_tokens": 90, "steps": 160, "seed": seed, "shares_of": unit, "layout": ("flat", "rows")[seed % 2]}
    seen, amounts = [Counter() for _ in stores], []
    for steps in zip(*loaders(sources, 1 + seed % 3, max_length=30, **options), strict=True):
        amounts.append(np.zeros(3))
        for batch in (batch for step in steps for batch in step):
            sizes_here = np.bincount(batch.segment_ids[batch.segment_ids >= 0].numpy())
            for label, place, size in zip(batch.piece_labels, batch.places, sizes_here, strict=False):
                seen[int(label[1])][place] += 1
                amounts[-1][int(label[1])] += size if unit == "tokens" else 1
        for counts, size in zip(seen, sizes, strict=True):
            assert max(counts.values(), default=0) - (min(counts.values()) if len(counts) == size else 0) <= 1
    for start in range(61):
        total = np.sum(amounts[start : start + 100], axis=0)
        assert np.abs(total / total.sum() - shares / shares.sum()).max() < 0.01


def test_my_data_once_plus_a_fifth_of_replay_and_repeats():
    (mine, expected), (other, theirs) = numbered(range(2, 40)), numbered([9] * 500, first=1000)
    loader = padless.Loader([padless.Source(mine, "mine"), padless.Source(other, "web", share=0.2)], step_tokens=100)
    assert loader.stores == [mine, other]
    steps = list(loader)
    assert [t for t in sorted(t for step in steps for t in content([step])) if t < 1000] == expected
    assert sum(step.tokens for step in steps) == pytest.approx(sum(range(2, 40)) / 0.8, abs=9)
    twice = padless.Loader([padless.Source(mine, "mine", repeats=2), padless.Source(other, "web")], step_tokens=100)
    assert sorted(t for step in twice for t in content([step])) == sorted(2 * expected + theirs)


def test_no_step_of_a_mixture_is_empty(caplog):
    sources = [padless.Source(numbered([30] * 9, first=1000 * n)[0], f"s{n}", share=1) for n in range(3)]
    assert all(step.tokens for step in padless.Loader(sources, step_tokens=30, steps=50))
    assert "steps hold about 90 tokens" in caplog.text


def test_bad_input_is_named():
    (store, _), (other, _) = numbered([5, 6]), numbered([6, 5], first=50)
    state = padless.Loader(store).state_dict()
    for message, act in {
        "is from other data": lambda: padless.Loader(other).load_state_dict(state),
        "has seed 0, and this has 1": lambda: padless.Loader(store, seed=1).load_state_dict(state),
        "not what `state_dict` returned": lambda: padless.Loader(store).load_state_dict({}),
        "Source a: share is 0": lambda: padless.Loader([padless.Source(store, "a", share=0)]),
        "Source a: repeats is -1": lambda: padless.Loader([padless.Source(store, "a", repeats=-1)]),
        "has no epochs": lambda: padless.Loader([padless.Source(store, share=1)]),
        "Source a: has no share": lambda: padless.Loader([padless.Source(store, "a"), padless.Source(other, share=1)]),
        "rank is 2": lambda: padless.Loader(store, rank=2, world_size=2),
        "is not a store": lambda: padless.Loader(counting()),
        "longest sequence has 6": lambda: padless.Loader(store, step_tokens=5),
    }.items():
        with pytest.raises(padless.UserError, match=message):
            act()


def test_the_default_step_of_rows_does_not_depend_on_the_machine():
    store, _ = numbered([7] * 99)
    one, other = (padless.Loader(store, max_length=8, layout="rows", world_size=n, micro_tokens=8 * n) for n in (1, 3))
    assert (len(one), len(other), one.state_dict()) == (7, 7, other.state_dict())
