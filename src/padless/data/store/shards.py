"""A shard: one immutable Arrow file of examples, read through a memory map."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike, NDArray

from padless.data.encoding.example import Example, Kind, Labels
from padless.data.store.checksums import Checksums, damaged_shard, with_checksums
from padless.data.store.index import Integers
from padless.errors import cause
from padless.files.atomic import staged_file

Digests = NDArray[np.bytes_]
Which = int | slice | NDArray[Any]  # One example or row, or some.
_DIGEST_BYTES = 16
NO_DIGESTS: Digests = np.zeros(0, f"S{_DIGEST_BYTES}")
_EXTRA = "extra/"  # Begins the name of the column of each of `Example.extras`.
_TRACE = "trace"  # A column that only shards with logged calls have.
_LABELS = "labels"  # A column of JSON, which only shards of labelled examples have.
_MASKED_COLUMNS = {"joined": np.bool_, "ready": np.int32}
_FLAT_COLUMNS: dict[str, DTypeLike] = {
    "kind": np.uint8,
    "held": np.uint8,
    "digest": f"S{_DIGEST_BYTES}",
    "file": np.uint32,
    "targets": np.int64,
    "unknown": np.int64,
    "line": np.int64,
}


def to_rows(examples: Sequence[Example], places: Sequence[tuple[int, int, bool]], vocabulary: int) -> pa.RecordBatch:
    """Return part of a shard. `places` holds each example's file number, its line, and whether it is held out."""
    files, lines, held = zip(*places, strict=True)
    columns = {
        "ids": _ragged([example.ids for example in examples], np.uint16 if vocabulary <= 2**16 else np.uint32),
        "trained": _ragged([example.trained for example in examples], np.bool_),
        "cuts": _ragged([example.cuts for example in examples], np.int64),
        "cut_targets": _ragged([_cut_targets(example) for example in examples], np.int64),
        "breaks": _ragged([example.breaks for example in examples], np.int64),
        "kind": _flat([example.kind for example in examples], np.uint8),
        "targets": _flat([example.targets for example in examples], np.int64),
        "unknown": _flat([example.unknown for example in examples], np.int64),
        "digest": _wrapped(pa.binary(_DIGEST_BYTES), len(examples), b"".join(map(_digest, examples))),
        "held": _flat(held, np.uint8),
        "file": _flat(files, np.uint32),
        "line": _flat(lines, np.int64),
    }
    if examples[0].joined is not None:
        for name, dtype in _MASKED_COLUMNS.items():
            columns[name] = _ragged([getattr(example, name) for example in examples], dtype)
    if examples[0].labels is not None:
        columns[_LABELS] = _ragged([_encoded_labels(example) for example in examples], np.uint8)
    for name in sorted(examples[0].extras):
        columns[_EXTRA + name] = _flat([example.extras[name] for example in examples], np.float64)
    if any(example.trace for example in examples):
        columns[_TRACE] = _flat([example.trace for example in examples], np.int64)
    return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


def joined_rows(parts: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    if any(_TRACE in part.schema.names for part in parts):
        parts = [_with_traces(part) for part in parts]
    return pa.concat_batches(parts)


def _with_traces(rows: pa.RecordBatch) -> pa.RecordBatch:
    if _TRACE in rows.schema.names:
        return rows
    return rows.append_column(_TRACE, _flat(np.zeros(len(rows)), np.int64))


def lengths_of(rows: pa.RecordBatch | None) -> Integers:
    return np.zeros(0, np.int64) if rows is None else np.diff(_view(rows["ids"].offsets))


def write_shard(file: Path, parts: Sequence[pa.RecordBatch]) -> None:
    batch = with_checksums(joined_rows(parts))
    with staged_file(file) as stream, pa.ipc.new_file(stream, batch.schema) as writer:
        writer.write_batch(batch)


def _digest(example: Example) -> bytes:
    """Return 16 bytes that are the same for examples that train alike."""
    digest = hashlib.blake2b(np.packbits(example.trained).tobytes(), digest_size=_DIGEST_BYTES)
    digest.update(example.ids.astype("<u4", copy=False).data)
    if example.breaks:
        digest.update(np.array(example.breaks, "<i8").data)
    if example.joined is not None and example.ready is not None:
        digest.update(np.packbits(example.joined).tobytes())
        digest.update(np.append(example.cuts, example.ready).astype("<i8").tobytes())
    if example.extras:
        digest.update(np.array([example.extras[name] for name in sorted(example.extras)], "<f8").data)
    if example.labels is not None:
        digest.update(example.cuts.astype("<i8").tobytes())
        digest.update(_encoded_labels(example).data)
    return digest.digest()


def _encoded_labels(example: Example) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(example.labels, separators=(",", ":")).encode(), np.uint8)


def _cut_targets(example: Example) -> Integers:
    return example.trained.cumsum()[example.cuts - 1] if len(example.cuts) else example.cuts


# Arrow's own conversions to and from NumPy import pandas where it is installed: 0.3 s and 40 MB in every process.
def _wrapped(kind: pa.DataType, length: int, data: bytes | NDArray[Any]) -> pa.Array:
    return pa.Array.from_buffers(kind, length, [None, pa.py_buffer(data)])


def _flat(values: ArrayLike, dtype: type) -> pa.Array:
    values = np.asarray(values, dtype)
    data = np.packbits(values, bitorder="little") if dtype is np.bool_ else values
    return _wrapped(pa.from_numpy_dtype(dtype), len(values), data)


def _ragged(rows: Sequence[Any], dtype: type) -> pa.LargeListArray:
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    values: NDArray[Any] = np.concatenate(rows, dtype=dtype, casting="unsafe")
    return pa.LargeListArray.from_arrays(_flat(offsets, np.int64), _flat(values, dtype))


def _view(array: pa.Array, dtype: DTypeLike = np.int64) -> NDArray[Any]:
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array))


def open_shard(file: Path, duplicates: NDArray[np.bool_] | None = None, *, check: bool = True) -> "Shard":
    """Return the shard in this file, through a memory map. With `check`, what is read must match its checksums."""
    try:
        with pa.memory_map(str(file)) as mapped:  # The arrays keep the map alive; the descriptor is closed.
            rows = pa.ipc.open_file(mapped).get_batch(0)
        rows.validate()
        return Shard(rows, duplicates, Checksums(file, rows) if check else None)
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise damaged_shard(file, cause(error)) from None


class Shard:
    """Its examples are numbered from 0, passing over the rows that `duplicates` marks."""

    def __init__(
        self, columns: pa.RecordBatch, duplicates: NDArray[np.bool_] | None = None, checksums: Checksums | None = None
    ) -> None:
        """`columns` is its record batch. Whatever is read of that is first checked against `checksums`."""
        self._checksums = checksums
        for name in ("ids.offsets", "kind"):
            self._check(name)
        ids = columns["ids"].values
        self._offsets = _view(columns["ids"].offsets)
        self._ids = _view(ids, f"<u{ids.type.byte_width}")
        self._bits = {"trained": np.frombuffer(columns["trained"].values.buffers()[1], np.uint8)}
        if "joined" in columns.schema.names:
            self._bits["joined"] = np.frombuffer(columns["joined"].values.buffers()[1], np.uint8)
            self._ready_offsets = _view(columns["ready"].offsets)
            self._ready = _view(columns["ready"].values, np.int32)
        self._cut_offsets = _view(columns["cuts"].offsets)
        self._cuts = _view(columns["cuts"].values)
        self._cut_targets = _view(columns["cut_targets"].values)
        self._break_offsets = None
        self._breaks = np.zeros(0, np.int64)
        if "breaks" in columns.schema.names:  # Format 1 has none.
            self._break_offsets = _view(columns["breaks"].offsets)
            self._breaks = _view(columns["breaks"].values)
        self._columns = {name: _view(columns[name], dtype) for name, dtype in _FLAT_COLUMNS.items()}
        for name in columns.schema.names:
            if name.startswith(_EXTRA):
                self._columns[name] = _view(columns[name], np.float64)
        if _TRACE in columns.schema.names:
            self._columns[_TRACE] = _view(columns[_TRACE])
        self._label_offsets = None
        if _LABELS in columns.schema.names:
            self._label_offsets = _view(columns[_LABELS].offsets)
            self._labels = _view(columns[_LABELS].values, np.uint8)
        self._rows = None if duplicates is None else np.flatnonzero(~duplicates)

    def _check(self, name: str, start: int = 0, stop: int | None = None) -> None:
        if self._checksums:
            self._checksums.check(name, start, stop)

    def check_all(self) -> None:
        if self._checksums:
            self._checksums.check_all()

    def _rows_of(self, examples: Which) -> Any:
        return examples if self._rows is None else self._rows[examples]

    def column(self, name: str, examples: Which = slice(None)) -> NDArray[Any]:
        """Return a value for each example, from a stored column that is no list, or `length`."""
        rows = self._rows_of(examples)
        if name == "length":
            return self._offsets[1:][rows] - self._offsets[:-1][rows]
        if name == _TRACE and name not in self._columns:
            return np.zeros_like(self._columns["kind"][rows], np.int64)
        self._check(name)
        return self._columns[name][rows]

    def extra(self, name: str, example: int) -> float:
        """Return one of the numbers that the encoder gave as `Example.extras`."""
        return float(self.column(_EXTRA + name, example))

    def extras(self, example: int) -> dict[str, float]:
        names = [name.removeprefix(_EXTRA) for name in self._columns if name.startswith(_EXTRA)]
        return {name: self.extra(name, example) for name in names}

    @property
    def has_labels(self) -> bool:
        return self._label_offsets is not None

    def labels(self, example: int) -> Labels:
        """Return what the encoder gave as `Example.labels`."""
        return json.loads(next(self.encoded_labels(slice(example, example + 1))))

    def encoded_labels(self, examples: slice = slice(None)) -> Iterator[bytes]:
        """Yield each example's labels as JSON."""
        assert self._label_offsets is not None
        self._check(f"{_LABELS}.offsets")
        rows = self._rows_of(examples)
        for start, stop in zip(
            self._label_offsets[:-1][rows].tolist(), self._label_offsets[1:][rows].tolist(), strict=True
        ):
            self._check(_LABELS, start, stop)
            yield self._labels[start:stop].tobytes()

    def cuts(self, examples: slice) -> tuple[Integers, Integers, Integers]:
        """Return the number of cuts of each example, and then all of theirs: the lengths, and the targets."""
        for name in ("cuts.offsets", "cuts", "cut_targets"):
            self._check(name)
        counts, places = _items(self._cut_offsets, self._rows_of(examples))
        return counts, self._cuts[places], self._cut_targets[places]

    def breaks(self, examples: slice = slice(None)) -> tuple[Integers, Integers]:
        """Return the number of later sequences in each example, and then where each of those begins in its example."""
        if self._break_offsets is None:
            return np.zeros(len(self.column("kind", examples)), np.int64), self._breaks
        for name in ("breaks.offsets", "breaks"):
            self._check(name)
        counts, places = _items(self._break_offsets, self._rows_of(examples))
        return counts, self._breaks[places]

    def span(self, example: int, start: int, size: int) -> tuple[NDArray[np.integer], NDArray[np.bool_] | None]:
        """Return some of an example's ids, and which are trained: None for a document, where all but the first are."""
        row = self._rows_of(example)
        at = self._offsets.item(row) + start
        if self._checksums:
            self._checksums.check("ids", at * self._ids.itemsize, (at + size) * self._ids.itemsize)
        if self._columns["kind"].item(row) == Kind.DOCUMENT:
            return self._ids[at : at + size], None
        return self._ids[at : at + size], self._flags("trained", at, size)

    def joined(self, example: int, start: int, size: int) -> NDArray[np.bool_]:
        return self._flags("joined", self._offsets.item(self._rows_of(example)) + start, size)

    def ready(self, example: int) -> NDArray[np.integer]:
        row = self._rows_of(example)
        self._check("ready.offsets")
        start, stop = self._ready_offsets[row : row + 2].tolist()
        self._check("ready", start * self._ready.itemsize, stop * self._ready.itemsize)
        return self._ready[start:stop]

    def _flags(self, name: str, at: int, size: int) -> NDArray[np.bool_]:
        """Return `size` bits of a column, from bit `at` on."""
        start = at >> 3
        stop = (at + size + 7) >> 3
        self._check(name, start, stop)
        return np.unpackbits(self._bits[name][start:stop], bitorder="little")[at & 7 :][:size].view(bool)


def _items(offsets: Integers, rows: Which) -> tuple[Integers, Integers]:
    """Return, for some rows of a column of lists, the length of each list and the indices of all their items."""
    firsts = offsets[:-1][rows]
    counts = offsets[1:][rows] - firsts
    return counts, np.arange(counts.sum()) + np.repeat(firsts - (counts.cumsum() - counts), counts)
