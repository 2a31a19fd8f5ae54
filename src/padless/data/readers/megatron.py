"""Megatron's indexed data sets: a .bin of token ids, and an .idx of where its sequences and documents lie."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from padless.data.readers.record import Record, Unreadable
from padless.errors import RecordError

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # The magic, the version, the type's code, the sequences and the documents' edges.
_TYPES = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 6: "f8", 7: "f4", 8: "u2"}
_AT_ONCE = 2**16
_NOT_WHOLE = "this document holds numbers that are not whole. Give token ids"


def read_megatron(index: Any, index_size: int, tokens: Any, tokens_size: int) -> Iterator[Record]:
    """A record a document, numbered from 1. Its sequences, which may be its sentences, are joined."""
    index.seek(0)
    magic, version, code, sequences, edges = _HEADER.unpack(index.read(_HEADER.size).ljust(_HEADER.size))
    if index_size >= _HEADER.size and (magic, version, code in _TYPES) != (MAGIC, 1, True):
        raise Unreadable("this is no Megatron index of the mmap kind, version 1. Make it with --dataset-impl mmap.")
    if index_size < _HEADER.size + 12 * sequences + 8 * edges:
        raise Unreadable(f"this index is cut off after {index_size:,} bytes. Fetch or make it again.")

    def column(start: int, kind: str, first: int, stop: int) -> Any:
        index.seek(_HEADER.size + start + first * int(kind[1]))
        return np.frombuffer(index.read((stop - first) * int(kind[1])), "<" + kind).astype(np.int64)

    if not sequences:
        return
    kind = np.dtype("<" + _TYPES[code])
    size = column(0, "i4", sequences - 1, sequences).item()  # Of the last sequence.
    pointer = column(4 * sequences, "i8", sequences - 1, sequences).item()
    if kind.kind == "f" and size and (tokens_size - pointer) / size in (4, 8):  # Forks differ on these two codes.
        kind = np.dtype(f"<f{(tokens_size - pointer) // size}")
    if tokens_size != (expected := pointer + size * kind.itemsize):
        raise Unreadable(f"its .bin has {tokens_size:,} bytes for {expected:,}. Fetch both again.")

    line = done = 0
    for first in range(0, max(1, edges), _AT_ONCE):
        ends = column(12 * sequences, "i8", first, min(edges, first + _AT_ONCE))
        ends = ends if first else ends[1:]  # The first edge ends nothing.
        if first + _AT_ONCE >= edges and sequences not in ends:  # A writer that left its last document open.
            ends = np.append(ends, sequences)
        if (np.diff(ends, prepend=done) < 0).any() or ends.max(initial=0) > sequences:
            raise Unreadable("this index is damaged: its documents are out of order. Make it again.")
        sizes = column(0, "i4", done, int(ends[-1])) if len(ends) else ends
        totals = np.append(0, sizes.cumsum())
        pointers = column(4 * sequences, "i8", done, done + len(sizes))
        if (sizes < 0).any() or (pointers != tokens.tell() + totals[:-1] * kind.itemsize).any():
            raise Unreadable("this index is damaged: its sequences do not follow each other. Make it again.")
        for length in np.diff(totals[ends - done], prepend=0).tolist():
            line += 1
            ids = np.frombuffer(tokens.read(length * kind.itemsize), kind)
            if kind.kind != "f" or (np.isfinite(ids) & (ids == ids.round())).all():
                yield Record(line, 4 * length, {"input_ids": ids.astype(np.int64) if length else None})
            else:
                yield Record(line, 4 * length, RecordError(_NOT_WHOLE))
        done += len(sizes)
