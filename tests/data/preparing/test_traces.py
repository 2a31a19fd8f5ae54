"""Logged calls that continue one another share a key, wherever they lie, and are held out together."""

import numpy as np
import pyarrow as pa
import pytest

from padless.planning.hold_out import HoldOut, Untrained
from tests.chats import TOOLS, assistant, user
from tests.logs import calls_of, trace
from tests.support import chat, documents, jsonl, stock_tokenizer, stored

TRACES = [trace(f"dog {number}", calls=3) for number in range(20)]
INTERLEAVED = [calls[turn] for turn in range(3) for calls in TRACES]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("padless.data.store.store.BLOCK_EXAMPLES", 16)
    monkeypatch.setattr("padless.data.preparing.build.BATCH_BYTES", 2000)
    monkeypatch.setattr("padless.data.preparing.groups.SHARD_BYTES", 8000)


def traces_of(store):
    return np.concatenate([store.index(block).traces for block in range(store.blocks)])


def held_in(hold_out):
    return np.concatenate([hold_out.held(block) for block in range(hold_out.store.blocks)])


def test_the_calls_of_a_trace_share_a_key_across_files_and_shards_and_other_examples_have_none():
    store = stored(jsonl("a.jsonl", documents([9] * 30) + INTERLEAVED[:25]), jsonl("b.jsonl", INTERLEAVED[25:]))
    traces = traces_of(store)
    assert len(store.manifest.shards) > 2
    assert not traces[:30].any()
    by_turn = traces[30:].reshape(3, 20)
    assert (by_turn == by_turn[0]).all()
    assert len(set(by_turn[0]) - {0}) == 20


def test_a_greeting_joins_no_traces_and_a_change_of_tools_parts_none():
    first, second = ([assistant("ping"), user(task), assistant("red"), user("cat"), assistant("blue")] for task in "ab")
    calls = [*calls_of(first)[1:], *calls_of(second)[1:]]
    calls[0]["request"]["tools"] = TOOLS
    a, b, c, d = traces_of(stored(jsonl("a.jsonl", calls), stock=stock_tokenizer(template=None)))
    assert a == b != c == d


def test_a_store_of_other_data_has_no_such_column():
    store = stored(jsonl("a.jsonl", [chat("cat", "red")]))
    assert "trace" not in pa.ipc.open_file(store.folder / store.manifest.shards[0].file).schema.names
    assert traces_of(store).tolist() == [0]


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_trace_is_held_out_whole(is_marked):
    store = stored(jsonl("a.jsonl", INTERLEAVED + INTERLEAVED[:20]), hold_out=0.25 if is_marked else 0)
    held = held_in(HoldOut(store, 0.25)).reshape(4, 20)
    assert (held == held[0]).all()
    assert 0 < held[0].sum() < 20 if is_marked else held[0].sum() == 5


def test_no_other_source_trains_a_later_call_of_a_held_out_trace():
    early = HoldOut(stored(jsonl("a.jsonl", INTERLEAVED[:20])), 0.25)
    late = stored(jsonl("b.jsonl", INTERLEAVED[40:]))
    untrained = Untrained.of([early, HoldOut(late)])
    covered = np.concatenate([untrained.covers(late, block) for block in range(late.blocks)])
    assert covered.tolist() == held_in(early).tolist()
    assert covered.sum() == 5
