"""Standing test 4: every sequence, and every target, is planned once in each pass."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from padless.batching.assignment import BatchLayout, assign_to_ranks, filler_size, micro_batches
from padless.data.store.index import Index
from padless.planning import plan as planning
from padless.planning.draws import splitmix64
from padless.planning.plan import Plan
from padless.planning.selection import Selection
from padless.planning.sequences import split_examples
from padless.planning.splitter import SplitSettings
from padless.tasks.causal.data import CausalSplitter


def causal(max_length, start_id=None):
    return CausalSplitter(SplitSettings(max_length, start_id))


class Documents:
    def __init__(self, lengths, block=10**9):
        self.lengths, self.size, self.blocks = np.array(lengths), block, -(-len(lengths) // block)

    def index(self, block):
        lengths, none = self.lengths[block * self.size :][: self.size], np.zeros(0, int)
        return Index(
            block * self.size, lengths, np.ones(len(lengths), bool), np.zeros(len(lengths) + 1, int), none, none
        )


def planned_targets(steps):
    """How often each (example, position) is a target."""
    return Counter(
        (example, position)
        for step in steps
        for example, start, stored in zip(step.examples, step.starts, step.sizes - step.prefixed, strict=True)
        for position in range(start + 1, start + stored)
    )


def every_target(lengths):
    return Counter((example, position) for example, length in enumerate(lengths) for position in range(1, length))


@pytest.mark.parametrize("seed", range(25))
def test_every_target_is_planned_once_an_epoch(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(planning, "WINDOW_SEQUENCES", int(random.choice([15, 10**6])))
    lengths, limit = random.integers(2, 60, random.integers(1, 80)), int(random.integers(3, 40))
    selection = Selection(Documents(lengths, int(random.integers(1, 30))), causal(limit, 0 if seed % 2 else None))
    plan, tally = Plan(selection, int(random.integers(limit, 4 * limit)), seed), selection.tally
    for epoch in range(2):
        steps = [plan.step(epoch * plan.epoch_steps + number) for number in range(plan.epoch_steps)]
        assert planned_targets(steps) == every_target(lengths)
        assert all(len(step) and step.sizes.max() <= limit for step in steps)
        assert sum(step.targets.sum() for step in steps) == tally.targets == (lengths - 1).sum()
        assert sum(step.sizes.sum() for step in steps) == tally.tokens_planned == lengths.sum() + tally.tokens_added


def test_control_sequences_that_do_not_overlap_lose_a_target():
    sequences = Plan(Selection(Documents([11]), causal(4)), 100, 0).step(0)
    assert planned_targets([sequences]) == every_target([11])
    later = sequences.starts > 0
    assert planned_targets(
        [replace(sequences, starts=sequences.starts + later, sizes=sequences.sizes - later)]
    ) != every_target([11])


def test_control_a_repeated_step_is_seen():
    plan = Plan(Selection(Documents([10] * 8), causal(10)), 20, 0)
    assert planned_targets(map(plan.step, [0, 1, 2, 2])) != every_target([10] * 8)


def test_a_chat_is_cut_after_a_whole_answer_or_dropped():
    cuts, targets = np.array([4, 7, 11, 12, 7]), np.array([1, 3, 5, 2, 4])
    index = Index(0, np.array([12, 12, 8]), np.zeros(3, bool), np.array([0, 3, 4, 5]), cuts, targets)
    result = split_examples(index, np.ones(3, bool), 8, bos=True)
    assert (result.sequences.examples.tolist(), result.sequences.sizes.tolist()) == ([0, 2], [7, 8])
    assert (result.sequences.targets.tolist(), result.cut.tolist(), result.dropped.tolist()) == ([3, 4], [0], [1])
    assert (result.tally.tokens_stored, result.tally.tokens_cut, result.tally.tokens_dropped) == (32, 5, 12)


def test_steps_are_near_equal_and_differ_by_epoch_and_seed():
    selection = Selection(Documents(np.random.default_rng(0).integers(2, 50, 2000)), causal(50))
    plan = Plan(selection, 1000, seed=0)
    sizes = [plan.step(number).sizes.sum() for number in range(plan.epoch_steps)]
    assert len(sizes) == -(-sum(sizes) // 1000)
    assert np.abs(sizes - np.mean(sizes)).max() <= 50
    firsts = [plan.step(0), plan.step(plan.epoch_steps), Plan(selection, 1000, seed=1).step(0)]
    assert len({tuple(step.examples) for step in firsts}) == 3


def test_draws_are_the_published_splitmix64_sequence():
    states = np.array([(1234567 + n * 0x9E3779B97F4A7C15) % 2**64 for n in range(3)], np.uint64)
    assert splitmix64(states).tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_the_order_is_the_documented_hash_worked_in_plain_integers():
    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    expected = sorted(range(20), key=lambda example: mix(mix(mix(mix(mix(4) ^ 7) ^ 1) ^ example) ^ 0))
    assert Plan(Selection(Documents([5] * 20, 6), causal(5)), 100, seed=7).step(1).examples.tolist() == expected


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (BatchLayout(10), [[12], [6, 4], [3, 3, 2]]),
        (BatchLayout(10, padded=True), [[12], [6], [4, 3], [3, 2]]),
        (BatchLayout(100, barrier=4), [[12, 6], [4, 3, 3, 2]]),
    ],
)
def test_micro_batches_keep_to_their_layout(layout, expected):
    step = Plan(Selection(Documents([3, 12, 2, 6, 3, 4]), causal(12)), 100, 0).step(0)
    assert [step.sizes[lines].tolist() for lines in micro_batches(step, layout)] == expected


def test_fillers_leave_few_sizes():
    assert {size + filler_size(size) for size in range(1025, 2049)} == set(range(1152, 2049, 128))


@pytest.mark.parametrize("ranks", [2, 7, 64])
def test_a_step_is_dealt_whole_and_level_in_cost(ranks):
    lengths = np.random.default_rng(0).lognormal(6, 1.2, 3000).astype(int) + 2
    step = Plan(Selection(Documents(lengths), causal(8192)), 10**9, seed=0).step(0)
    shares = [step[lines] for lines in assign_to_ranks(step, BatchLayout(1, attention_par=4096), ranks)]
    costs = np.array([(share.sizes + share.sizes**2 / 4096).sum() for share in shares])
    assert sorted(
        sequence for share in shares for sequence in zip(share.examples, share.starts, strict=True)
    ) == sorted(zip(step.examples, step.starts, strict=True))
    assert costs.max() / costs.mean() < 1.02


def test_offsets_beyond_32_bits():
    plan = Plan(Selection(Documents([2**28] * 9), causal(2**28)), 2**28, seed=0)
    assert (plan.epoch_steps, sum(int(plan.step(n).sizes.sum()) for n in range(9))) == (9, 9 * 2**28)
