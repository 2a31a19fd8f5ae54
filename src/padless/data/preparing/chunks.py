"""One reader's part of a pass over raw files, encoded a bufferful at a time and stored nowhere."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from padless.config.options import DataOptions
from padless.data.preparing.batches import Batch, BatchEncoder, Counts, Encoded, drained
from padless.data.preparing.build import BATCH_BYTES
from padless.data.preparing.workers import encoded
from padless.data.readers.read import Reader
from padless.files.inputs import Input

EVEN_ENOUGH = 1.05  # The most that one reader's files may hold, over the mean, for whole files to be dealt.

Records = Callable[[int, int], Iterable[Any]]
Spot = tuple[int, int]  # A file's place in the reader's order, and the records of it that lie before.


@dataclass(frozen=True)
class Chunk:
    start: Spot
    rows: list[Any]
    counts: Counts
    dropped: list[dict[str, Any]]
    names: dict[int, str]


def deal_files(sizes: Sequence[int], reader: int, readers: int) -> list[int] | None:
    """This reader's, if whole files can be dealt evenly. Otherwise each reader takes some records of every file."""
    loads, ours = [(0, number) for number in range(readers)], []
    for file in sorted(range(len(sizes)), key=lambda file: -sizes[file]):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + sizes[file] + 1, number))
        ours += [file] * (number == reader)
    return sorted(ours) if max(loads)[0] * readers <= EVEN_ENOUGH * sum(load for load, _ in loads) else None


def chunks(
    files: Sequence[Input],
    stripe: tuple[int, int],
    start: Spot,
    encode: BatchEncoder,
    options: DataOptions,
    buffer_bytes: int,
) -> Iterator[Chunk]:
    """From `start` on. Of each file, every `stripe[1]`th record is taken. A chunk depends on where it starts alone."""
    parts: list[tuple[dict[int, str], Encoded]] = []
    batches = _batches(files, stripe, start, encode.contents.reader(), buffer_bytes)
    for (names, notes, following), part in encoded(encode, batches, options.workers):
        part.counts.update(notes)
        parts.append((names, part))
        if following:
            every = {number: name for names, _ in parts for number, name in names.items()}
            dropped = [entry | {"file": every[entry["file"]]} for _, part in parts for entry in part.dropped]
            rows = [part.rows for _, part in parts if part.rows is not None]
            yield Chunk(start, rows, sum((part.counts for _, part in parts), Counter()), dropped, every)
            start, parts = following, []


def _batches(
    files: Sequence[Input], stripe: tuple[int, int], start: Spot, reader: Reader, buffer_bytes: int
) -> Iterator[tuple[tuple[dict[int, str], Counts, Spot | None], Batch]]:
    """Each with its files' names, the reader's notes and, if it ends a chunk, where the next one starts."""
    batch, held = Batch(), 0
    for place in range(start[0], len(files)):
        for number, record in enumerate(reader.records(files[place])):
            if (place, number) < start:
                reader.notes.clear()
            elif (place + number) % stripe[1] == stripe[0]:
                batch.add(place, files[place].name, record)
                if (is_full := held + batch.size >= buffer_bytes) or batch.size >= BATCH_BYTES:
                    yield (batch.names, drained(notes=reader.notes), (place, number + 1) if is_full else None), batch
                    batch, held = Batch(), 0 if is_full else held + batch.size
    yield (batch.names, drained(notes=reader.notes), (len(files), 0)), batch
