"""A record's sequences, a trace's calls and, if asked, the questions on a document go into one step."""

import os
import tracemalloc
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from padless.config.options import PlanOptions
from padless.planning import plan as planning
from padless.planning import prefix_groups
from padless.planning.plan import Plan
from padless.planning.selection import Selection
from padless.planning.sequences import SplitResult
from padless.planning.step_size import room_for_groups
from tests.planning.grouped import Chats, epoch_of, questions, scattered, steps_by_owner, tree_size, words
from tests.planning.test_plan import Documents, causal


def examples_of(plan, epoch=0):
    return [step.examples.tolist() for step in epoch_of(plan, epoch)]


def random_chats(random, count):
    return [[words(random, random.integers(2, 20)) for _ in range(random.integers(1, 7))] for _ in range(count)]


def calls_of(random, count):
    history = words(random, 20 + 10 * count)
    return [history[: 20 + 10 * number] for number in range(1, count + 1)]


@pytest.mark.parametrize("seed", range(48))
def test_a_group_that_fits_is_in_one_step_and_each_sequence_is_planned_once(seed):
    random = np.random.default_rng(seed)
    records = random_chats(random, random.integers(1, 60))
    shuffle = seed % 4 > 0
    unit = "examples" if seed % 3 == 0 else "tokens"
    traces = (random.integers(-8, 8, len(records)) * random.integers(2, size=len(records)) << 40).tolist()
    if not shuffle:
        traces.sort()
    store = Chats(records, traces, block=int(random.integers(1, 30)))
    size = int(random.integers(1, 12) if unit == "examples" else random.integers(20, 200))
    plan = Plan(store.selection(), size, seed if shuffle else None, unit, by_prefix=seed % 5 == 0)

    owners = [trace or number for number, trace in enumerate(traces)]
    amounts = Counter()
    for owner, record in zip(owners, records, strict=True):
        amounts[owner] += len(record) if unit == "examples" else sum(map(len, record))
    assert plan.epoch_steps == -(-amounts.total() // size)
    for epoch in range(2):
        steps = epoch_of(plan, epoch)
        planned = [sequence for step in steps for sequence in store.ids_of(step)]
        assert sorted(planned) == sorted(sequence for record in records for sequence in record)
        assert all(0 < step.amounts(unit).sum() < 2 * size for step in steps)
        assert all(amounts[owner] > size for owner in scattered(examples_of(plan, epoch), owners))


def test_control_without_ties_records_are_scattered(monkeypatch):
    store = Chats(random_chats(np.random.default_rng(0), 50))
    assert not scattered(examples_of(Plan(store.selection(), 200, 0)))
    assert not store.reads
    monkeypatch.setattr(SplitResult, "tie_keys", lambda result: np.zeros(len(result.sequences), np.int64))
    assert len(scattered(examples_of(Plan(store.selection(), 200, 0)))) > 25


def test_records_are_whole_in_many_windows_and_shuffled_anew_in_each_epoch(monkeypatch):
    monkeypatch.setattr(planning, "WINDOW_SEQUENCES", 60)
    plan = Plan(Chats(random_chats(np.random.default_rng(0), 90), block=5).selection(), 150, 0)
    first, second = (examples_of(plan, epoch) for epoch in range(2))
    assert not scattered(first)
    assert not scattered(second)
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < len(first) / 4
    assert plan.count_groups().is_sample


def test_the_parts_of_a_long_document_are_not_tied():
    plan = Plan(Selection(Documents([40] * 20), causal(10)), 60, 0)
    assert len(scattered(examples_of(plan))) == 20
    assert not plan.count_groups().groups


def test_without_shuffling_interleaved_traces_keep_the_order_of_the_log():
    random = np.random.default_rng(0)
    store = Chats([[words(random, 10)] for _ in range(12)], [1, 2] * 6)
    assert sum(examples_of(Plan(store.selection(), 60, None)), []) == list(range(12))  # noqa: RUF017
    gathered = examples_of(Plan(store.selection(), 60, None, by_prefix=True))
    assert gathered == [list(range(0, 12, 2)), list(range(1, 12, 2))]


@pytest.mark.parametrize("opening_length", [10, 50])
def test_a_group_larger_than_a_step_is_cut_between_its_branches(opening_length):
    random = np.random.default_rng(0)
    opening = words(random, opening_length)
    calls = [(branch, opening + call) for branch in range(6) for call in calls_of(random, 5)]
    branches, sequences = zip(*(calls[place] for place in random.permutation(30)), strict=True)
    plan = Plan(Chats([[sequence] for sequence in sequences], [7] * 30).selection(), 1100, 0)
    assert plan.epoch_steps > 1
    assert not scattered(examples_of(plan), branches)


def test_a_long_trace_is_cut_into_runs_of_consecutive_calls():
    random = np.random.default_rng(0)
    calls = [call for _ in range(3) for call in calls_of(random, 30)]
    logged = random.permutation(90).tolist()
    store = Chats([[calls[place]] for place in logged], [1 + place // 30 for place in logged])
    plan = Plan(store.selection(), 1400, 0)
    # Calls of 30 to 320 tokens. Taken from the end in runs of up to 1,400, the longest have 320, 280, 230 and 160.
    assert sum(tree_size(store.ids_of(step)) for step in epoch_of(plan)) <= 3 * (320 + 280 + 230 + 160)
    assert (plan.count_groups().groups, plan.count_groups().cut) == (3, 3)


@pytest.mark.parametrize("prompts", [1, 2, 20])
@pytest.mark.parametrize("size", [2500, 10_000, 40_000])
def test_documents_are_found_behind_system_prompts(prompts, size):
    sequences, owners = questions(np.random.default_rng(0), 100, 8, prompts=prompts)
    selection = Chats([[sequence] for sequence in sequences], block=100).selection()
    plan = Plan(selection, size, 0, by_prefix=True)
    assert not scattered(examples_of(plan), owners)
    assert len(scattered(examples_of(Plan(selection, size, 0)), owners)) == 100
    if prompts == 1:
        assert (plan.count_groups().groups, plan.count_groups().cut) == (100, 0)
        assert {*map(frozenset, examples_of(plan, 0))} != {*map(frozenset, examples_of(plan, 1))}


@pytest.mark.parametrize("shape", [{"document_length": 0}, {"prompt_length": 0, "document_length": 5}])
def test_a_system_prompt_or_a_few_common_words_make_no_group(shape):
    sequences, _ = questions(np.random.default_rng(0), 30, 4, **shape)
    selection = Chats([[sequence] for sequence in sequences]).selection()
    assert examples_of(Plan(selection, 700, 0, by_prefix=True)) == examples_of(Plan(selection, 700, 0))


def test_a_short_prefix_before_long_answers_makes_no_group():
    random = np.random.default_rng(0)
    sequences, _ = questions(random, 10, 4, prompt_length=0, document_length=20)
    selection = Chats([[sequence + words(random, 300)] for sequence in sequences]).selection()
    assert not Plan(selection, 3000, 0, by_prefix=True).count_groups().groups


def test_a_document_with_more_questions_than_a_step_holds_fills_whole_steps():
    sequences, owners = questions(np.random.default_rng(0), 10, 100, prompt_length=30)
    plan = Plan(Chats([[sequence] for sequence in sequences]).selection(), 2000, 0, by_prefix=True)
    # Each fills five steps' worth, and at random would be in nearly all fifty.
    assert max(map(len, steps_by_owner(examples_of(plan), owners).values())) <= 8


def test_a_records_turns_follow_it_into_the_group_of_its_document():
    random = np.random.default_rng(0)
    sequences, owners = questions(random, 20, 3)
    records = [[sequence, words(random, 8)] for sequence in sequences]
    assert not scattered(examples_of(Plan(Chats(records).selection(), 2000, 0, by_prefix=True)), owners)


@pytest.mark.parametrize("at_once", [10**6, 50])
def test_sorting_a_little_at_a_time_gives_the_order_of_sorting_all(monkeypatch, at_once):
    monkeypatch.setattr(prefix_groups, "SORTED_AT_ONCE", at_once)
    monkeypatch.setattr(prefix_groups, "_PIVOTS", 4)
    random = np.random.default_rng(0)
    lists = [random.choice([1, 256, 70_000], random.integers(2, 7)).tolist() for _ in range(300)]
    selection = Chats([[ids] for ids in lists]).selection()
    order, common = selection.sorter.sort(selection.block(0).sequences, np.zeros(300, np.int64))
    assert order.tolist() == sorted(range(300), key=lists.__getitem__)
    assert common.tolist() == [0] + [len(os.path.commonprefix(pair)) for pair in pairwise(sorted(lists))]  # noqa: RUF071


def test_grouping_holds_a_small_part_of_the_tokens(monkeypatch):
    sequences, _ = questions(np.random.default_rng(0), 250, 8, prompt_length=1000)
    store = Chats([[sequence] for sequence in sequences])

    monkeypatch.setattr(prefix_groups, "_PIVOTS", 16)

    def peak(at_once):
        monkeypatch.setattr(prefix_groups, "SORTED_AT_ONCE", at_once)
        plan = Plan(store.selection(), 30_000, 0, by_prefix=True)
        tracemalloc.start()
        plan.step(0)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    stored_bytes = 4 * sum(map(len, sequences))
    assert peak(30_000) < stored_bytes / 3
    assert peak(10**9) > stored_bytes


def test_later_epochs_read_no_token_again():
    sequences, _ = questions(np.random.default_rng(0), 10, 4)
    store = Chats([[sequence] for sequence in sequences])
    plan = Plan(store.selection(), 3000, 0, by_prefix=True)
    for epoch in range(3):
        epoch_of(plan, epoch)
    assert store.reads == 40


def test_a_trace_whose_calls_share_only_their_example_turns_is_shuffled_like_any_data():
    sequences, _ = questions(np.random.default_rng(0), 1, 200)
    records = [[sequence] for sequence in sequences]
    one_trace = Chats(records, [7] * 200).selection()
    assert examples_of(Plan(one_trace, 3000, 0)) == examples_of(Plan(Chats(records).selection(), 3000, 0))
    assert not room_for_groups(one_trace, 300, PlanOptions())


@pytest.mark.parametrize("traces", [3, 40])
def test_the_default_step_has_room_for_a_whole_trace(traces):
    random = np.random.default_rng(0)
    records = [[call] for _ in range(traces) for call in calls_of(random, 30)]
    selection = Chats(records, np.arange(1, traces + 1).repeat(30).tolist()).selection()
    assert room_for_groups(selection, 320, PlanOptions()) == sum(range(30, 321, 10))
