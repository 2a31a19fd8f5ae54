"""One reader's part of an epoch over raw files, encoded a bufferful at a time and stored nowhere."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from padless.config.options import DataOptions
from padless.data.preparing.batches import Batch, BatchEncoder, Counts, Encoded, drained
from padless.data.preparing.build import BATCH_BYTES
from padless.data.preparing.workers import encoded
from padless.data.readers.read import Reader
from padless.files.inputs import Input

EVEN_ENOUGH = 1.05  # The most that one reader's files may hold, over the mean, for whole files to be assigned.

Records = Callable[[int, int], Iterable[object]]
Spot = tuple[int, int]  # A file's place in the reader's order, and the records of it that lie before.


@dataclass(frozen=True)
class Chunk:
    """A bufferful of encoded records."""

    start: Spot
    rows: list[pa.RecordBatch]
    counts: Counts
    dropped: list[dict[str, Any]]
    names: dict[int, str]  # Of its files, by their place in the reader's order.


@dataclass(frozen=True)
class _Tag:
    """What goes with a batch to its worker and back."""

    names: dict[int, str]
    notes: Counts  # The reader's.
    next_start: Spot | None  # If the batch ends a chunk, where the next one starts.


def assign_files(sizes: Sequence[int], reader: int, readers: int) -> list[int] | None:
    """Return this reader's files, or None if whole files cannot be divided evenly among the readers."""
    loads = [(0, number) for number in range(readers)]  # A heap.
    own_files = []
    for file in sorted(range(len(sizes)), key=lambda file: -sizes[file]):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + sizes[file] + 1, number))
        if number == reader:
            own_files.append(file)
    totals = [load for load, _ in loads]
    if max(totals) * readers > EVEN_ENOUGH * sum(totals):
        return None
    return sorted(own_files)


def chunks(
    files: Sequence[Input],
    stripe: tuple[int, int],
    start: Spot,
    encode: BatchEncoder,
    options: DataOptions,
    buffer_bytes: int,
) -> Iterator[Chunk]:
    """Yield chunks from `start` on, of every `stripe[1]`th record. A chunk depends only on where it starts."""
    parts: list[Encoded] = []
    names: dict[int, str] = {}
    batches = _batches(files, stripe, start, encode.contents.reader(), buffer_bytes)
    for tag, part in encoded(encode, batches, options.workers):
        part.counts.update(tag.notes)
        parts.append(part)
        names |= tag.names
        if tag.next_start:
            yield _joined(start, parts, names)
            start = tag.next_start
            parts = []
            names = {}


def _joined(start: Spot, parts: Sequence[Encoded], names: dict[int, str]) -> Chunk:
    return Chunk(
        start=start,
        rows=[part.rows for part in parts if part.rows is not None],
        counts=sum((part.counts for part in parts), Counter()),
        dropped=[entry | {"file": names[entry["file"]]} for part in parts for entry in part.dropped],
        names=names,
    )


def _batches(
    files: Sequence[Input], stripe: tuple[int, int], start: Spot, reader: Reader, buffer_bytes: int
) -> Iterator[tuple[_Tag, Batch]]:
    offset, stride = stripe
    batch = Batch()
    buffered = 0  # The bytes of this chunk's earlier batches.
    for place in range(start[0], len(files)):
        for number, record in enumerate(reader.records(files[place])):
            if (place, number) < start:
                reader.notes.clear()
            elif (place + number) % stride == offset:
                batch.add(place, files[place].name, record)
                ends_chunk = buffered + batch.size >= buffer_bytes
                if ends_chunk or batch.size >= BATCH_BYTES:
                    next_start = (place, number + 1) if ends_chunk else None
                    yield _Tag(batch.names, drained(notes=reader.notes), next_start), batch
                    buffered = 0 if ends_chunk else buffered + batch.size
                    batch = Batch()
    yield _Tag(batch.names, drained(notes=reader.notes), (len(files), 0)), batch
