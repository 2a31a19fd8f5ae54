"""A CRC-32 for each page of a shard's columns. A page is checked when it is first read, so opening reads nothing."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from padless.errors import UserError

PAGE_BYTES = 2**14  # A shuffle reads a few kilobytes at a time, and each read costs its whole pages once.


class Damaged(UserError):
    """A file of a store is not as it was written."""


def damaged_shard(file: Path, reason: str) -> Damaged:
    return Damaged(
        f"{file}: is missing or damaged ({reason}). Delete this file, and run the `padless prepare` or `train` that "
        "made it again. The other shards are kept."
    )


def with_checksums(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Return the same record batch, with its checksums as the metadata of its schema."""
    metadata = {}
    for name, data in _buffers(rows):
        sums = [zlib.crc32(data[start : start + PAGE_BYTES]) for start in range(0, len(data), PAGE_BYTES)]
        metadata[name] = np.array(sums, "<u4").tobytes().hex()
    return rows.replace_schema_metadata(metadata)


def _buffers(rows: pa.RecordBatch) -> Iterator[tuple[str, memoryview]]:
    """Yield the bytes of each column's values, by its name, and of each list column's offsets."""
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        if pa.types.is_large_list(column.type):
            yield f"{name}.offsets", _bytes(column.offsets)
            yield name, _bytes(column.values)
        else:
            yield name, _bytes(column)


def _bytes(array: pa.Array) -> memoryview:
    return memoryview(array.buffers()[1] or b"")[: (len(array) * array.type.bit_width + 7) // 8]


class Checksums:
    """The checksums of one shard's file, and which of its pages have passed."""

    def __init__(self, file: Path, rows: pa.RecordBatch) -> None:
        self._file = file
        self._buffers = dict(_buffers(rows))
        metadata = rows.schema.metadata or {}
        self._sums = {}
        self._is_checked = {}
        for name, data in self._buffers.items():
            sums = np.frombuffer(bytes.fromhex(metadata[name.encode()].decode()), "<u4")
            if len(sums) != -(-len(data) // PAGE_BYTES):
                raise damaged_shard(file, "a column has another size than its checksums")
            self._sums[name] = sums
            self._is_checked[name] = bytearray(len(sums))

    def check(self, name: str, start: int = 0, stop: int | None = None) -> None:
        """Raise `Damaged` unless these bytes of a column, by default all, are as they were written."""
        is_checked = self._is_checked[name]
        end = len(is_checked) if stop is None else -(-stop // PAGE_BYTES)
        page = is_checked.find(0, start // PAGE_BYTES, end)
        while page >= 0:
            data = self._buffers[name][page * PAGE_BYTES : (page + 1) * PAGE_BYTES]
            if zlib.crc32(data) != self._sums[name][page]:
                raise damaged_shard(self._file, f"its column `{name}` fails its checksum")
            is_checked[page] = 1
            page = is_checked.find(0, page, end)

    def check_all(self) -> None:
        for name in self._buffers:
            self.check(name)
