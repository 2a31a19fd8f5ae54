"""The shards that are missing. Any number of processes may run this at once: a lock on each shard deals the work."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, Timeout

from padless.config.options import DataOptions
from padless.data.preparing import groups as grouping
from padless.data.preparing.batches import Batch, BatchEncoder, Counts, Encoded, drained
from padless.data.preparing.groups import Group, ShardFiles
from padless.data.preparing.workers import encoded
from padless.data.readers.read import Reader
from padless.data.store.shards import lengths_of
from padless.errors import UserError, inform, warn
from padless.files.atomic import locked, new_lock
from padless.files.ranks import rank, world_size

BATCH_BYTES = 2**19
CAPPED = "sources read only as far as --max-tokens"
_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class _Tag:
    shard: ShardFiles
    lock: BaseFileLock
    counts: Counts  # The reader's.
    ends_shard: bool
    ends_group: bool


def build_shards(groups: Sequence[Group], encode: BatchEncoder, options: DataOptions) -> None:
    if options.max_tokens:
        with locked(groups[0].shard(0).lock, wait=True):
            if not groups[0].finished():
                _build_capped(groups[0], encode, options, options.max_tokens)
        return
    ours, ranks = rank(), world_size()
    # Its own groups first, and then the others', from the end at which they will arrive last.
    order = [*groups[ours::ranks], *(group for n, group in reversed([*enumerate(groups)]) if n % ranks != ours)]
    while order := [group for group in order if not group.finished()]:
        reader = encode.contents.reader()
        busy: list[Path] = []
        parts: list[Encoded] = []
        with ExitStack() as locks:
            batches = _claimed(order, reader, locks, busy)
            for tag, part in locks.enter_context(closing(encoded(encode, batches, options.workers))):
                parts.append(replace(part, counts=tag.counts + part.counts))
                if tag.ends_shard:
                    tag.shard.write(parts, last=tag.ends_group)
                    tag.lock.release()
                    parts = []
        # Only now, with no lock held. One whose holder has died is free, and the next round does that shard.
        for file in busy:
            with locked(file, wait=True):
                pass


def discard_damaged(groups: Sequence[Group]) -> None:
    """Read every shard that is there, and remove those that fail their checksums, so that they are made again."""
    for group in groups:
        for shard in group.written():
            if shard.is_damaged():
                with locked(shard.lock, wait=True):
                    if shard.is_damaged():  # Another rank may have made it again by now.
                        warn(f"{shard.rows}: is damaged, and is made again.")
                        shard.rows.unlink()


def _build_capped(group: Group, encode: BatchEncoder, options: DataOptions, room: int) -> None:
    """In order and in one process's care, since each shard's room follows from those before it."""
    shards, parts, size = map(group.shard, count()), [], 0
    batches = ((tag, tag[0]) for tag in _batches(group, encode.contents.reader()))
    with closing(encoded(encode, batches, options.workers)) as results:
        for (batch, counts, last), part in results:
            while (ends := lengths_of(part.rows).cumsum()).max(initial=0) > room:
                part = encode(replace(batch, records=batch.records[: part.kept[int((ends <= room).sum())]]))
                counts["notes", CAPPED] = 1
                last = True
            room -= int(ends.max(initial=0))
            size += batch.size
            if last and room == options.max_tokens and counts["notes", CAPPED]:
                raise UserError(f"--max-tokens is {room}, which is less than the first example. Raise it.")
            parts.append(replace(part, counts=counts + part.counts))
            if last or size >= grouping.SHARD_BYTES:
                next(shards).write(parts, last=last)
                parts, size = [], 0
            if last:
                return


def _claimed(
    groups: Sequence[Group], reader: Reader, locks: ExitStack, busy: list[Path]
) -> Iterator[tuple[_Tag, Batch]]:
    """The batches of each shard that nobody has made or is making. The records of the others are passed over."""
    records = size = 0
    began = told = time.monotonic()
    for group in (group for group in groups if not group.finished()):
        batches = _batches(group, reader)
        for shard in map(group.shard, count()):
            lock, total, ends_shard = _claim(shard, locks, busy), 0, False
            while not ends_shard:
                batch, counts, ends_group = next(batches)
                total += batch.size
                ends_shard = ends_group or total >= grouping.SHARD_BYTES
                if lock:
                    records += len(batch.records)
                    size += batch.size
                    yield _Tag(shard, lock, counts, ends_shard, ends_group), batch
                if (now := time.monotonic()) > told + _SECONDS_BETWEEN_LINES:
                    at, told = next(iter(batch.names.values()), ""), now
                    inform(f"Preparing {at}: {records:,} records so far, {size / 1e6 / (now - began):.1f} MB/s")
            if ends_group:
                break


def _claim(shard: ShardFiles, locks: ExitStack, busy: list[Path]) -> BaseFileLock | None:
    if shard.summary():
        return None
    lock = new_lock(shard.lock)
    try:
        locks.enter_context(lock)
    except Timeout:
        busy.append(shard.lock)
        return None
    if shard.summary():
        lock.release()
        return None
    return lock


def _batches(group: Group, reader: Reader) -> Iterator[tuple[Batch, Counts, bool]]:
    """Each with what the reader counted on the way, and whether it is the last."""
    batch = Batch()
    for number, file in enumerate(group.inputs):
        for record in reader.records(file):
            batch.add(number, file.name, record)
            if batch.size >= BATCH_BYTES:
                yield batch, drained(formats=reader.formats, notes=reader.notes), False
                batch = Batch()
    yield batch, drained(formats=reader.formats, notes=reader.notes), True
