"""A batch's input and output files give the examples of the same calls in a log."""

import gzip
import tracemalloc
from pathlib import Path

import fsspec
import pytest

import padless
from padless.config.options import DataOptions
from padless.data.preparing.prepare import raw_inputs
from padless.data.readers.read import Reader
from padless.errors import UserError
from padless.files.inputs import TRAINING
from tests.chats import assistant, user
from tests.logs import logged, trace
from tests.support import documents, examples, jsonl, read_jsonl, stored

CALLS = trace("dog", calls=3) + trace("cat", calls=3)


def request(name, call):
    return {"custom_id": str(name), "method": "POST", "url": "/v1/chat/completions", "body": call["request"]}


def response(name, call):
    envelope = {"status_code": 200, "request_id": "req_1", "body": call["response"]}
    return {"id": "batch_req_1", "custom_id": str(name), "response": envelope, "error": None}


def expired(name):
    return {"id": "batch_req_2", "custom_id": str(name), "response": None, "error": {"code": "batch_expired"}}


REQUESTS = [request(*pair) for pair in enumerate(CALLS)]
RESPONSES = [response(*pair) for pair in enumerate(CALLS)]


def dropped(store):
    return [(entry["file"], entry["line"], entry["reason"]) for entry in read_jsonl(store.folder / "dropped.jsonl")]


@pytest.mark.parametrize("paths", [("in.jsonl", "out.jsonl"), ("out.jsonl", "in.jsonl"), ("batch",)])
def test_the_files_are_joined_in_any_order_and_number(paths):
    jsonl("in.jsonl", REQUESTS)
    jsonl("out.jsonl", RESPONSES[::-1])
    Path("batch").mkdir()
    for number in range(6):
        jsonl(f"batch/in-{number}.jsonl", [REQUESTS[number]])
    jsonl("batch/file-abc", RESPONSES[1::2])
    Path("batch/out.jsonl.gz").write_bytes(gzip.compress(Path(jsonl("rest.jsonl", RESPONSES[::2])).read_bytes()))
    store = stored(*paths)
    log = stored(jsonl("log.jsonl", CALLS))
    assert examples(store) == examples(log)
    assert store.index(0).traces.tolist() == log.index(0).traces.tolist()
    assert store.ledger.records_read == 6


def test_remote_files_are_joined_if_one_is_named_for_a_batch():
    urls = ["memory://calls/in.jsonl", "memory://calls/batch_1_output.jsonl"]
    for url, lines in zip(urls, (REQUESTS, RESPONSES), strict=True):
        with fsspec.open(url, "wb") as file:
            file.write(Path(jsonl("a.jsonl", lines)).read_bytes())
    assert examples(stored("memory://calls")) == examples(stored(jsonl("log.jsonl", CALLS)))


def test_other_data_may_lie_among_them():
    store = stored(jsonl("in.jsonl", REQUESTS), jsonl("a.jsonl", documents([3])), jsonl("out.jsonl", RESPONSES))
    assert store.ledger.shapes == {"request/response": 6, "text": 1}
    assert store.ledger.formats == {"json": 3}


def test_every_line_that_makes_no_call_is_listed_and_a_retry_takes_the_place_of_its_failure():
    refused = RESPONSES[3] | {"response": {"status_code": 400, "body": {"error": {"message": "Too long"}}}}
    store = stored(
        jsonl("in.jsonl", [*REQUESTS[:5], REQUESTS[1]]),
        jsonl("errors.jsonl", [expired(1), expired(2), refused]),
        jsonl("out.jsonl", [RESPONSES[5], RESPONSES[1], RESPONSES[0], RESPONSES[0]]),
    )
    assert examples(store) == examples(stored(jsonl("log.jsonl", CALLS[:2])))
    assert dropped(store) == [
        ("in.jsonl", 3, "failed call"),
        ("in.jsonl", 4, "failed call"),
        ("in.jsonl", 5, "no response"),
        ("in.jsonl", 6, "duplicate custom_id"),
        ("errors.jsonl", 1, "failed call"),
        ("out.jsonl", 1, "no request"),
        ("out.jsonl", 4, "duplicate custom_id"),
    ]


@pytest.mark.parametrize(("side", "other"), [("request", request(0, CALLS[4])), ("response", response(0, CALLS[4]))])
def test_an_id_that_two_batches_use_is_never_joined(side, other):
    files = [jsonl("request.jsonl", REQUESTS), jsonl("response.jsonl", RESPONSES), jsonl("other.jsonl", [other])]
    with pytest.raises(UserError, match=f'"0" has different {side}s at {side}.jsonl:1 and other.jsonl:1'):
        stored(*files)
    assert examples(stored(*files, on_error="skip")) == examples(stored(jsonl("log.jsonl", CALLS[1:])))


@pytest.mark.parametrize(("lines", "missing"), [(REQUESTS, "output"), (RESPONSES, "input"), ([expired(0)], "input")])
def test_one_side_alone_is_refused_by_the_name_of_the_other(lines, missing):
    with pytest.raises(UserError, match=rf"a\.jsonl:1: this is a batch's .* Name its {missing} file too"):
        stored(jsonl("a.jsonl", lines), jsonl("b.jsonl", documents([3])), on_error="skip")


@pytest.mark.parametrize("broken", ["in.jsonl", "out.jsonl"])
def test_a_broken_line_is_named_in_its_own_file(broken):
    files = [jsonl("in.jsonl", REQUESTS), jsonl("out.jsonl", RESPONSES)]
    Path(broken).write_text(Path(broken).read_text().replace("{", "// ", 1))
    with pytest.raises(UserError, match=f"{broken}:1: this line is not JSON"):
        stored(*files)
    assert len(stored(*files, on_error="skip")) == 5


def test_a_fault_in_a_joined_call_names_both_of_its_lines():
    empty = RESPONSES[1] | {"response": {"status_code": 200, "body": {"id": "chatcmpl-1"}}}
    with pytest.raises(UserError, match=r"in\.jsonl:2: with its response at out\.jsonl:1: its response has no list"):
        stored(jsonl("in.jsonl", REQUESTS), jsonl("out.jsonl", [empty]))


def test_a_change_to_either_side_makes_the_store_again(llama, monkeypatch):
    monkeypatch.setattr("padless.data.preparing.groups.SHARD_BYTES", 1)  # So each file has shards of its own.
    files = [jsonl("in.jsonl", REQUESTS[:2]), jsonl("out.jsonl", RESPONSES[:1])]
    assert len(padless.prepare(files, tokenizer=llama, out="store")) == 1
    jsonl("out.jsonl", RESPONSES[:3])
    assert len(padless.prepare(files, tokenizer=llama, out="store")) == 2
    jsonl("in.jsonl", REQUESTS[:3])
    assert padless.prepare(files, tokenizer=llama, out="store").ledger.records_read == 3


def test_a_stream_gives_each_rank_its_part_of_the_calls(llama):
    files = [jsonl("in.jsonl", REQUESTS), jsonl("out.jsonl", RESPONSES)]
    places = []
    for rank in range(2):
        stream = padless.Stream(files, tokenizer=llama, max_length=128, step_tokens=256, rank=rank, world_size=2)
        places.append([place for batch in stream.worker_batches() for place in batch.places])
    assert sorted(places[0] + places[1]) == [f"in.jsonl:{line}" for line in range(1, 7)]
    assert len(places[0]) == 3


def test_the_responses_are_not_held_in_memory():
    call = logged([user("cat"), assistant("red " * 5000)])
    files = (jsonl("in.jsonl", [request(n, call) for n in range(1000)]), "out.jsonl")
    jsonl("out.jsonl", (response(n, call) for n in range(1000)))
    options = DataOptions(paths=files)
    tracemalloc.start()
    size = sum(record.size for record in Reader(options, ()).records(raw_inputs(options, TRAINING)[0]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < size / 5
    assert size > 20e6
