"""Parquet and Arrow files that are damaged, or far larger than they look."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from padless.config.options import ReadOptions
from padless.data.readers import streams
from padless.data.readers.read import Reader
from padless.errors import UserError
from padless.files.inputs import expand
from tests.support import stored, texts

SIZE, ROWS = 2**16, 2000
POOLS = {}  # A pool must outlive whatever it allocated.


def test_a_parquet_page_that_fails_its_checksum_is_refused():
    table = pa.table({"text": ["the kestrel hovers", "the heron waits"]})
    pyarrow.parquet.write_table(table, "a.parquet", compression=None, write_page_checksum=True, write_statistics=False)
    assert texts(stored("a.parquet")) == table["text"].to_pylist()
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes().replace(b"hovers", b"dances"))
    with pytest.raises(UserError, match=r"a.parquet: .*checksum"):
        stored("a.parquet", on_error="skip")


def repeated():
    return pa.DictionaryArray.from_arrays(pa.array([0] * ROWS), pa.array(["a" * SIZE]))


def parquet(column, **options):
    pyarrow.parquet.write_table(pa.table({"text": column}), "a", compression="zstd", store_schema=False, **options)


def arrow(column, new, compression=None):
    table = pa.table({"text": column})
    with new("a", table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)


BOMBS = {
    "dictionary": lambda: parquet(repeated()),
    "dictionary in one row": lambda: parquet(pa.ListArray.from_arrays([0, ROWS], repeated())),
    "small row groups": lambda: parquet(repeated()[:200], row_group_size=2, write_statistics=False),
    "deltas": lambda: parquet(
        repeated()[:400].dictionary_decode(), use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"
    ),
    "arrow dictionary": lambda: arrow(repeated(), pa.ipc.new_file),
    "zstd file": lambda: arrow(repeated()[:400].dictionary_decode(), pa.ipc.new_file, "zstd"),
    "lz4 stream": lambda: arrow(repeated()[:400].dictionary_decode(), pa.ipc.new_stream, "lz4"),
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_file_that_expands_too_far_is_refused_before_it_does(monkeypatch, kind):
    monkeypatch.setattr(streams, "FREE_EXPANSION", 2**20)
    BOMBS[kind]()
    (file,) = expand(["a"])
    usual = pa.default_memory_pool()
    pool = POOLS.setdefault(kind, pa.proxy_memory_pool(usual))
    pa.set_memory_pool(pool)
    try:
        with pytest.raises(UserError, match=r"a: it expands to over 100 times its size.*--max-expansion"):
            next(Reader(ReadOptions(max_expansion=100), ["text"]).records(file))
    finally:
        pa.set_memory_pool(usual)
    assert pool.max_memory() < 2**23
    if kind != "dictionary in one row":
        assert next(Reader(ReadOptions(max_expansion=10**7), ["text"]).records(file)).content == {"text": "a" * SIZE}
