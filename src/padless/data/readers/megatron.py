"""Megatron's indexed data sets: a .bin of token ids, and an .idx of where its sequences and documents lie."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from padless.data.readers.record import Record, Unreadable
from padless.errors import RecordError

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # The magic, the version, the type's code, the sequences and the documents' edges.
_TYPES = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 6: "f8", 7: "f4", 8: "u2"}
_AT_ONCE = 2**16  # Documents whose part of the index is held in memory.
_NOT_WHOLE = "this document holds numbers that are not whole. Give token ids"


class _Index:
    """An .idx file: a header, each sequence's length, each sequence's offset in the .bin, and the documents' edges."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        file.seek(0)
        magic, version, code, sequences, edges = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if size >= _HEADER.size and (magic != MAGIC or version != 1 or code not in _TYPES):
            raise Unreadable("this is no Megatron index of the mmap kind, version 1. Make it with --dataset-impl mmap.")
        if size < _HEADER.size + 12 * sequences + 8 * edges:
            raise Unreadable(f"this index is cut off after {size:,} bytes. Fetch or make it again.")
        self.sequence_count: int = sequences
        self.edge_count: int = edges
        self.dtype = np.dtype("<" + _TYPES[code])

    def lengths(self, start: int, stop: int) -> NDArray[np.int64]:
        return self._read(0, 4, start, stop)

    def offsets(self, start: int, stop: int) -> NDArray[np.int64]:
        return self._read(4 * self.sequence_count, 8, start, stop)

    def document_ends(self) -> Iterator[NDArray[np.int64]]:
        """Yield, in blocks, the number of sequences that lie before each document's end."""
        for start in range(0, max(1, self.edge_count), _AT_ONCE):
            stop = min(self.edge_count, start + _AT_ONCE)
            ends = self._read(12 * self.sequence_count, 8, start, stop)
            if start == 0:
                ends = ends[1:]  # The first edge ends nothing.
            if stop == self.edge_count and self.sequence_count not in ends:  # The last document was left open.
                ends = np.append(ends, self.sequence_count)
            yield ends

    def _read(self, array_offset: int, item_bytes: int, start: int, stop: int) -> NDArray[np.int64]:
        self._file.seek(_HEADER.size + array_offset + start * item_bytes)
        content = self._file.read((stop - start) * item_bytes)
        return np.frombuffer(content, f"<i{item_bytes}").astype(np.int64)


def read_megatron(index_file: BinaryIO, index_size: int, tokens: BinaryIO, tokens_size: int) -> Iterator[Record]:
    """Yield a record for each document, numbered from 1. Its sequences, which may be its sentences, are joined."""
    index = _Index(index_file, index_size)
    if not index.sequence_count:
        return
    dtype = _token_dtype(index, tokens_size)
    number = 0
    done = 0  # Sequences.
    for ends in index.document_ends():
        if (np.diff(ends, prepend=done) < 0).any() or ends.max(initial=0) > index.sequence_count:
            raise Unreadable("this index is damaged: its documents are out of order. Make it again.")
        lengths = index.lengths(done, int(ends.max(initial=done)))
        totals = np.append(0, lengths.cumsum())
        offsets = index.offsets(done, done + len(lengths))
        if (lengths < 0).any() or (offsets != tokens.tell() + totals[:-1] * dtype.itemsize).any():
            raise Unreadable("this index is damaged: its sequences do not follow each other. Make it again.")
        for length in np.diff(totals[ends - done], prepend=0).tolist():
            number += 1
            ids = np.frombuffer(tokens.read(length * dtype.itemsize), dtype)
            if dtype.kind != "f" or (np.isfinite(ids) & (ids == ids.round())).all():
                yield Record(number, 4 * length, {"input_ids": ids.astype(np.int64) if length else None})
            else:
                yield Record(number, 4 * length, RecordError(_NOT_WHOLE))
        done += len(lengths)


def _token_dtype(index: _Index, tokens_size: int) -> np.dtype:
    """Return the type of the ids in the .bin, having checked that its last sequence ends where the file does."""
    last = index.sequence_count - 1
    length = index.lengths(last, last + 1).item()
    offset = index.offsets(last, last + 1).item()
    dtype = index.dtype
    if dtype.kind == "f" and length and (tokens_size - offset) / length in (4, 8):  # Forks differ on these two codes.
        dtype = np.dtype(f"<f{(tokens_size - offset) // length}")
    expected_size = offset + length * dtype.itemsize
    if tokens_size != expected_size:
        raise Unreadable(f"its .bin has {tokens_size:,} bytes for {expected_size:,}. Fetch both again.")
    return dtype
