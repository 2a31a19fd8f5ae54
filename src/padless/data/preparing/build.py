"""The shards that are missing. Any number of processes may run this at once: a lock on each shard divides the work."""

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
    """What goes with a batch to its worker and back."""

    shard: ShardFiles
    lock: BaseFileLock
    counts: Counts  # The reader's.
    ends_shard: bool
    ends_group: bool


def build_shards(groups: Sequence[Group], encode: BatchEncoder, options: DataOptions) -> None:
    """Return once every shard of the groups is whole, whichever process has made it."""
    if options.max_tokens:
        with locked(groups[0].shard(0).lock, wait=True):
            if not groups[0].finished():
                _build_capped(groups[0], encode, options, options.max_tokens)
        return
    pending = _unfinished(_own_first(groups))
    while pending:
        reader = encode.contents.reader()
        busy: list[Path] = []
        parts: list[Encoded] = []
        with ExitStack() as locks:
            batches = _claimed(pending, reader, locks, busy)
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
        pending = _unfinished(pending)


def _own_first(groups: Sequence[Group]) -> list[Group]:
    """Return this rank's groups, and then the others', from the end at which their own ranks will arrive last."""
    own_rank = rank()
    ranks = world_size()
    others = [group for number, group in enumerate(groups) if number % ranks != own_rank]
    return [*groups[own_rank::ranks], *reversed(others)]


def _unfinished(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if not group.finished()]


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
    """Make shards of at most `room` tokens in all: in order and in one process, as each depends on those before."""
    shards = map(group.shard, count())
    parts: list[Encoded] = []
    size = 0
    batches = (((batch, counts, last), batch) for batch, counts, last in _batches(group, encode.contents.reader()))
    with closing(encoded(encode, batches, options.workers)) as results:
        for (batch, counts, last), part in results:
            lengths = lengths_of(part.rows)
            while lengths.sum() > room:
                # Encoded again, so that the counts are only of the records that fit.
                fitting = int((lengths.cumsum() <= room).sum())
                part = encode(replace(batch, records=batch.records[: part.kept[fitting]]))
                lengths = lengths_of(part.rows)
                counts["notes", CAPPED] = 1
                last = True
            room -= int(lengths.sum())
            size += batch.size
            if last and room == options.max_tokens and counts["notes", CAPPED]:
                raise UserError(f"--max-tokens is {room}, which is less than the first example. Raise it.")
            parts.append(replace(part, counts=counts + part.counts))
            if last or size >= grouping.SHARD_BYTES:
                next(shards).write(parts, last=last)
                parts = []
                size = 0
            if last:
                return


class _Progress:
    """Prints a line now and then while a long preparation goes on."""

    def __init__(self) -> None:
        self._records = 0
        self._bytes = 0
        self._began = time.monotonic()
        self._printed = self._began

    def add(self, batch: Batch) -> None:
        self._records += len(batch.records)
        self._bytes += batch.size

    def print_if_due(self, batch: Batch) -> None:
        now = time.monotonic()
        if now > self._printed + _SECONDS_BETWEEN_LINES:
            self._printed = now
            file = next(iter(batch.names.values()), "")
            speed = self._bytes / 1e6 / (now - self._began)
            inform(f"Preparing {file}: {self._records:,} records so far, {speed:.1f} MB/s")


def _claimed(
    groups: Sequence[Group], reader: Reader, locks: ExitStack, busy: list[Path]
) -> Iterator[tuple[_Tag, Batch]]:
    """Yield the batches of each shard that nobody has made or is making. The others' records are passed over."""
    progress = _Progress()
    for group in groups:
        if group.finished():
            continue
        batches = _batches(group, reader)
        for shard in map(group.shard, count()):
            lock = _claim(shard, locks, busy)
            size = 0
            ends_shard = False
            while not ends_shard:
                batch, counts, ends_group = next(batches)
                size += batch.size
                ends_shard = ends_group or size >= grouping.SHARD_BYTES
                if lock:
                    progress.add(batch)
                    yield _Tag(shard, lock, counts, ends_shard, ends_group), batch
                progress.print_if_due(batch)
            if ends_group:
                break


def _claim(shard: ShardFiles, locks: ExitStack, busy: list[Path]) -> BaseFileLock | None:
    """Return the held lock of a shard that is left to make, or None. One that another holds is added to `busy`."""
    if shard.summary():
        return None
    lock = new_lock(shard.lock)
    try:
        locks.enter_context(lock)
    except Timeout:
        busy.append(shard.lock)
        return None
    if shard.summary():  # Another process has finished it meanwhile.
        lock.release()
        return None
    return lock


def _batches(group: Group, reader: Reader) -> Iterator[tuple[Batch, Counts, bool]]:
    """Yield each batch of the group, with what the reader counted on the way, and whether it is the last."""
    batch = Batch()
    for number, file in enumerate(group.inputs):
        for record in reader.records(file):
            batch.add(number, file.name, record)
            if batch.size >= BATCH_BYTES:
                yield batch, drained(formats=reader.formats, notes=reader.notes), False
                batch = Batch()
    yield batch, drained(formats=reader.formats, notes=reader.notes), True
