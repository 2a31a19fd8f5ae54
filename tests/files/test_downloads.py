"""Files on a web server of our own, which fails as it is told."""

import gzip
import http.server
import json
import threading
import zlib
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pyarrow as pa
import pyarrow.parquet
import pytest

import padless
from padless.errors import UserError
from padless.files import folders
from padless.files.inputs import expand
from tests.support import jsonl, stored, texts

TEXTS = [f"line {number}" for number in range(40)]


class Handler(http.server.BaseHTTPRequestHandler):
    """`faults` holds, for each coming GET, a status to answer with or a number of bytes after which to hang up."""

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.answer(self.server.told.status)

    def do_GET(self):
        told = self.server.told
        told.ranges.append(self.headers["Range"])
        fault = told.faults.pop(0) if told.faults else {}
        self.wfile.write(self.answer(fault.get("status"))[: fault.get("bytes")])
        fault.get("then", lambda: None)()

    def answer(self, status):
        told, file = self.server.told, Path(self.path[1:].partition("?")[0].replace("%20", " "))
        if status or not file.exists():
            self.send_error(status or 404)
            return b""
        content = file.read_bytes()
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and told.gives_ranges else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(content) - start)
        if told.gives_stamps:
            self.send_header("ETag", zlib.crc32(content))
        self.end_headers()
        return content[start:]


@pytest.fixture(scope="module")
def serving():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as serving:
        threading.Thread(target=serving.serve_forever, args=(0.01,), daemon=True).start()
        yield serving
        serving.shutdown()


@pytest.fixture
def server(serving, monkeypatch):
    """Serves the test's folder, which holds a.jsonl."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(folders, "RETRY_SECONDS", (0, 0))
    jsonl("a.jsonl", [{"text": text} for text in TEXTS])
    url = f"http://127.0.0.1:{serving.server_port}"
    serving.told = SimpleNamespace(url=url, faults=[], ranges=[], status=None, gives_ranges=False, gives_stamps=True)
    return serving.told


def test_urls_are_read_once_until_they_change_and_their_secrets_are_not_kept(prepare, server):
    Path("a 0.jsonl.gz").write_bytes(gzip.compress(b'{"text": "red"}'))
    for number in (1, 2):
        pyarrow.parquet.write_table(pa.table({"text": [f"cat {number}"]}), f"{number}.parquet")
    urls = (f"{server.url}/a%200.jsonl.gz?token=SECRET", f"{server.url}/{{1..2}}.parquet")
    prepare(*urls)
    prepare(*urls)
    assert (texts("store"), len(server.ranges)) == (["red", "cat 1", "cat 2"], 3)
    assert "SECRET" not in Path("store/store.json").read_text()
    Path("a 0.jsonl.gz").write_bytes(gzip.compress(b'{"text": "green"}'))
    prepare(*urls)
    assert texts("store")[0] == "green"


def test_a_missing_file_is_not_asked_for_again(prepare, server):
    message = prepare.fails(f"{server.url}/none.jsonl?token=SECRET")
    assert ("none.jsonl: cannot be fetched (404" in message, "SECRET" in message) == (True, False)
    server.faults = [{"status": 403}]
    with pytest.raises(UserError, match=r"a.jsonl: cannot be fetched \(403.*credentials"):
        stored(f"{server.url}/a.jsonl")
    assert len(server.ranges) == 2


@pytest.mark.parametrize(("ranges", "stamps"), [(True, True), (False, True), (True, False)])
def test_reading_goes_on_after_dropped_connections_and_busy_answers(server, ranges, stamps):
    server.gives_ranges, server.gives_stamps = ranges, stamps
    server.faults = [{"status": 503}, {"bytes": 100}]
    assert texts(stored(f"{server.url}/a.jsonl")) == TEXTS
    server.faults = [{"bytes": 100}, {"status": 429}]
    assert texts(stored(f"{server.url}/a.jsonl")) == TEXTS
    assert stamps or not any(server.ranges)


@pytest.mark.parametrize("stamps", [True, False])
@pytest.mark.parametrize("changes", [True, False])
def test_only_the_same_file_is_read_on_from_where_it_broke_off(server, stamps, changes):
    server.gives_ranges, server.gives_stamps = True, stamps
    content, has_read = Path("a.jsonl").read_bytes(), threading.Event()
    server.faults = [{"bytes": 100, "then": has_read.wait}]
    (file,) = expand([f"{server.url}/a.jsonl"])
    with file.open() as stream:
        assert stream.read(100) == content[:100]
        if changes:
            Path("a.jsonl").write_bytes(content.upper())
        has_read.set()
        if changes:
            with pytest.raises(UserError, match=r"a.jsonl: changed while it was read"):
                stream.read()
        else:
            assert (stream.read(), server.ranges[1]) == (content[100:], "bytes=100-" if stamps else None)


def test_a_server_that_is_busy_at_first_is_asked_again(server):
    server.status = 503
    server.faults = [{"status": 503, "then": lambda: setattr(server, "status", None)}]
    assert texts(stored(f"{server.url}/a.jsonl")) == TEXTS


@pytest.mark.parametrize(("status", "fault"), [(503, {"status": 503}), (None, {"status": 503}), (None, {"bytes": 16})])
def test_a_server_that_stays_down_is_named_as_the_cause(prepare, server, status, fault):
    server.status, server.faults = status, [fault] * 9
    message = prepare.fails(f"{server.url}/a.jsonl?token=SECRET", "--on-error", "skip")
    assert "a.jsonl: reading it failed 3 times" in message
    assert ("Check the" in message, "SECRET" in message) == (False, False)


def test_a_stream_gives_the_same_steps_through_dropped_connections(server, llama):
    def steps(data):
        stream = padless.Stream(data, tokenizer=llama, max_length=32, step_tokens=64)
        return stream.identity, [batch.input_ids.tolist() for step in stream for batch in step]

    server.faults = [{"bytes": 100}, {}, {"bytes": 500}, {"status": 502}]
    assert steps(f"{server.url}/a.jsonl") == steps("a.jsonl")


def test_a_failed_read_of_an_object_store_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "RETRY_SECONDS", (0,))
    system, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    system.pipe(f"{root}/a.jsonl", json.dumps({"text": "red"}).encode())
    with system.open(f"{root}/b.parquet", "wb") as file:
        pyarrow.parquet.write_table(pa.table({"text": TEXTS}), file)
    kind, reads = fsspec.implementations.memory.MemoryFile, []

    def read(file, size, whole=kind.read):
        reads.append(size)
        if len(reads) % 2:
            raise ConnectionResetError
        return whole(file, size)

    monkeypatch.setattr(kind, "read", read)
    assert texts(stored(root)) == ["red", *TEXTS]
