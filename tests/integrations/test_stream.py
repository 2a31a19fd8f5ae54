"""Standing test 4 for streams. Every token of the data is unique."""

import contextlib
import json
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import padless
from padless.data.readers.read import Reader
from tests.support import counting, jsonl, numbered_records, targets_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


def files_of(records, count):
    return [jsonl(f"{n}.jsonl", records[n::count]) for n in range(count)]


def alone(ours):
    """In place of the other ranks, which these tests run one after another."""
    return [ours]


def contents(steps):
    return [[target for batch in step for target in targets_of(batch)] for step in steps]


def in_turn(stream, workers):
    """What a `DataLoader` with so many workers yields, with no process started."""
    readers = [list(stream.worker_batches(worker, workers)) for worker in range(workers)]
    return filter(None, chain.from_iterable(zip_longest(*readers)))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("tokenizer")):
        return counting().absolute()


@pytest.mark.parametrize("seed", range(8))
def test_each_target_goes_to_one_reader_and_a_resume_is_exact(seed, tokenizer):
    draws = np.random.default_rng(seed)
    records, expected = numbered_records(draws.integers(2, 40, draws.integers(2, 70)))
    ranks, workers, count = int(draws.integers(1, 4)), (0, 0, 2, 3)[seed % 4], int(draws.choice([1, 2, 12]))
    options = {
        "max_length": int(draws.integers(3, 30)),
        "step_tokens": 60,
        "buffer_mb": draws.choice([0, 0.001, 1]).item(),
    }
    files, found = files_of([*records[:1], {"text": ""}, *records[1:]], count), []

    def steps(stream):
        return stream.steps_of(in_turn(stream, workers) if workers else stream.worker_batches(), alone)

    read = 0
    for rank in range(ranks):
        unbroken, broken, resumed = (
            padless.Stream(files, tokenizer=tokenizer, rank=rank, world_size=ranks, seed=seed, **options)
            for _ in range(3)
        )
        whole = contents(steps(unbroken))
        before = contents(islice(steps(broken), draws.integers(len(whole) + 1)))
        resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
        assert before + contents(steps(resumed)) == whole
        assert (resumed.ledger, resumed.dropped) == (unbroken.ledger, unbroken.dropped)
        found, read = found + list(chain(*whole)), read + unbroken.ledger.ledger.records_read
    assert (sorted(found), read) == (expected, len(records) + 1)


def test_a_data_loaders_workers_take_turns_also_after_a_resume(tokenizer):
    files = files_of(numbered_records([5] * 40)[0], 2)
    unbroken, broken, resumed = (padless.Stream(files, tokenizer=tokenizer, step_tokens=20) for _ in range(3))
    before = contents(islice(broken.steps(in_turn(broken, 2)), 3))
    resumed.load_state_dict(broken.state_dict())
    after = contents(resumed.steps(DataLoader(resumed, batch_size=None, num_workers=2)))
    assert before + after == contents(unbroken.steps(in_turn(unbroken, 2)))


def test_a_data_loader_without_workers_gives_the_streams_own_steps(tokenizer):
    files = files_of(numbered_records([5] * 40)[0], 2)
    plain, loaded = (padless.Stream(files, tokenizer=tokenizer, step_tokens=20) for _ in range(2))
    assert contents(loaded.steps(DataLoader(loaded, batch_size=None))) == contents(plain)


def test_each_pass_has_its_own_order_and_shuffling_can_be_turned_off():
    records, expected = numbered_records([5] * 60)
    stream = padless.Stream(files_of(records, 1), tokenizer=counting(), step_tokens=20)
    first, second = (list(chain(*contents(stream))) for _ in range(2))
    assert (sorted(second), first == second, first == expected) == (expected, False, False)
    assert list(chain(*contents(padless.Stream("0.jsonl", tokenizer=counting(), shuffle=False)))) == expected


def test_a_resume_opens_no_finished_file(monkeypatch):
    files, opened, records = files_of(numbered_records([5] * 200)[0], 20), [], Reader.records
    stream, resumed = (padless.Stream(files, tokenizer=counting(), step_tokens=50, buffer_mb=0.0005) for _ in range(2))
    done = {place.rpartition(":")[0] for step in islice(stream, 15) for batch in step for place in batch.places}
    resumed.load_state_dict(stream.state_dict())
    monkeypatch.setattr(Reader, "records", lambda self, file: opened.append(file.name) or records(self, file))
    list(resumed)
    assert (len(done), len(done & set(opened)) <= 1) == (15, True)


def test_a_users_function_supplies_each_readers_records():
    records, expected = numbered_records([4] * 30)
    streams = (
        padless.Stream(lambda reader, readers: records[reader::readers], tokenizer=counting(), rank=rank, world_size=2)
        for rank in range(2)
    )
    steps = (stream.steps_of(in_turn(stream, 2), alone) for stream in streams)
    assert sorted(chain(*contents(chain(*steps)))) == expected


def test_the_filters_and_the_ledger_are_those_of_prepare():
    jsonl("a.jsonl", [*numbered_records([2, 9, 30])[0], {"text": " "}, {"other": 1}])
    options = {"tokenizer": counting(), "min_tokens": 3, "on_error": "skip"}
    list(stream := padless.Stream("a.jsonl", **options))
    ours, theirs = vars(stream.ledger.ledger), vars(padless.prepare("a.jsonl", out="store", **options).ledger)
    assert ours | {"formats": theirs["formats"]} == theirs
    assert stream.dropped == list(map(json.loads, Path("store/dropped.jsonl").read_text().splitlines()))


def test_a_state_from_other_readers_or_data_is_refused():
    files = files_of(numbered_records([5] * 40)[0], 2)
    stream, same = (padless.Stream(files, tokenizer=counting(), step_tokens=10) for _ in range(2))
    next(stream.steps(in_turn(stream, 2)))
    with pytest.raises(padless.UserError, match="has world_size 1, and this has 2"):
        padless.Stream(files, tokenizer=counting(), step_tokens=10, world_size=2).load_state_dict(stream.state_dict())
    with pytest.raises(padless.UserError, match="from other data"):
        padless.Stream(files[:1], tokenizer=counting()).load_state_dict(stream.state_dict())
    same.load_state_dict(stream.state_dict())
    with pytest.raises(padless.UserError, match="saved with 2 readers a rank"):
        list(same)


def test_steps_hold_their_tokens_on_average():
    stream = padless.Stream(files_of(numbered_records([60] * 99)[0], 1), tokenizer=counting(), step_tokens=65)
    assert 80 * 65 <= sum(step.tokens for step in islice(stream, 80)) < 81 * 65


def test_ranks_that_cannot_agree_and_a_bare_data_loader_are_refused():
    files = files_of(numbered_records([5] * 9)[0], 1)
    with pytest.raises(padless.UserError, match="init_process_group"):
        list(padless.Stream(files, tokenizer=counting(), rank=1, world_size=2))
    with pytest.raises(padless.UserError, match=r"stream\.steps"):
        [list(step) for step in DataLoader(padless.Stream(files, tokenizer=counting()), None, num_workers=1)]


@pytest.mark.parametrize(("workers", "steps"), [(1, 3), (2, 3), (2, 99)])
def test_a_state_of_other_encoding_rules_goes_on_only_if_its_records_count_the_same(workers, steps, monkeypatch):
    files = files_of(numbered_records([5] * 60)[0], 3)
    stream, resumed = (padless.Stream(files, tokenizer=counting(), step_tokens=20, buffer_mb=0.0005) for _ in range(2))
    list(islice(stream.steps(in_turn(stream, workers)), steps))
    state = stream.state_dict()
    resumed.load_state_dict(state | {"rules": 1})
    assert resumed.state_dict() == state
    state["counts"]["stored/targets"] -= 1
    resumed.load_state_dict(state)
    with pytest.raises(padless.UserError, match="encoded its records otherwise"):
        resumed.load_state_dict(state | {"rules": 1})


def test_what_every_rank_has_read_is_counted_again(tokenizer):
    files = files_of(numbered_records(range(2, 60))[0], 2)
    options = {"tokenizer": tokenizer, "world_size": 2, "step_tokens": 90, "buffer_mb": 0.001}
    first, second, resumed = (padless.Stream(files, rank=rank, **options) for rank in (0, 1, 1))
    reports = []
    list(second.steps_of(second.worker_batches(), lambda report: reports.append(report) or [report]))
    list(islice(first.steps_of(first.worker_batches(), lambda report: [report, reports.pop(0)]), 7))
    state = first.state_dict() | {"rules": 1}
    resumed.load_state_dict(state)
    with pytest.raises(padless.UserError, match="encoded its records otherwise"):
        resumed.load_state_dict(state, alone)  # A control: the first rank's counts are missing.
