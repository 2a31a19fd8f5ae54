"""A stream's chunks, cut into one reader's part of each step. A chunk's groups are shuffled among themselves."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from padless.batching.assignment import BatchLayout
from padless.batching.planned_batch import PlannedBatch, plan_batches
from padless.batching.step import origin_of
from padless.data.encoding.example import Kind
from padless.data.preparing.chunks import Chunk
from padless.data.store.index import Integers
from padless.data.store.shards import Shard, joined_rows
from padless.data.store.store import index_of
from padless.errors import UserError
from padless.planning.draws import Purpose, draw, order
from padless.planning.host_batch import HostBatch
from padless.planning.prefix_groups import PrefixSorter
from padless.planning.sequences import Sequences, SplitResult
from padless.planning.splitter import Splitter
from padless.planning.step_groups import StepGroups, step_groups
from padless.planning.tally_format import tally_to_json

CUT_GROUPS = "groups/cut"  # Among a batch's counts: those that are larger than a reader's part of a step.
_COUNTED_KINDS = {"stored/chats": Kind.CHAT, "stored/pairs": Kind.PAIR, "stored/groups": Kind.GROUP}


@dataclass(frozen=True)
class _StoredChunk:
    """A chunk's examples, readable as a store's are."""

    shard: Shard
    file_names: dict[int, str]

    def locate(self, example: int) -> tuple[Shard, int]:
        return self.shard, example

    def place(self, example: int) -> str:
        file = int(self.shard.column("file", example))
        return f"{self.file_names[file]}:{self.shard.column('line', example)}"


@dataclass
class WorkerBatch:
    """One reader's part of a step. Its tokens are read already, since the chunks that held them are let go."""

    worker: int
    workers: int = 1
    position: list[int] = field(default_factory=list)  # After it: its last chunk's start, `taken` and `ahead`.
    amount: int = 0  # What it adds to the size of a step.
    counts: Counter[str] = field(default_factory=Counter)  # For the ledger: of the chunks that it is the first to use.
    dropped: list[dict[str, Any]] = field(default_factory=list)
    sequences: list[Sequences] = field(default_factory=list)  # From each of its chunks,
    tokens: list[HostBatch] = field(default_factory=list)  # with their tokens,
    places: list[str] = field(default_factory=list)  # and the file and line of each.

    def __iter__(self) -> Iterator[None]:
        raise UserError("This is one worker's part of a step. Iterate over stream.steps(DataLoader(stream, ...)).")

    def add(self, chunk: _StoredChunk, splitter: Splitter, sequences: Sequences) -> None:
        self.sequences.append(sequences)
        self.tokens.append(splitter.read(chunk, sequences))
        self.places += map(chunk.place, sequences.examples.tolist())

    def planned_batches(self, layout: BatchLayout, filler: PlannedBatch) -> list[PlannedBatch]:
        """Return its micro-batches. Each sequence, or group of them, counts as an example of its own."""
        if not self.sequences:
            return []
        sequences = Sequences.join(self.sequences)
        sequences = replace(sequences, examples=np.arange(len(sequences)))
        origin = partial(origin_of, place=self.places.__getitem__)
        return plan_batches(HostBatch.join(self.tokens), sequences, layout, origin, filler)


def worker_batches(
    chunks: Iterable[Chunk],
    taken: int,
    ahead: int,
    *,
    worker: int,
    tokens: int,
    splitter: Splitter,
    counters: tuple[int, ...],
    shuffle: bool,
    by_prefix: bool = False,
) -> Iterator[WorkerBatch]:
    """Yield batches of so many `tokens` on average. What one takes `ahead`, to end on a whole group, the next lacks.

    It passes over `taken` sequences of the first chunk. `counters` seed the shuffle and the splitter's draws.
    """
    batch = WorkerBatch(worker)
    for chunk in chunks:
        while ahead >= tokens:  # Only when resumed among the empty batches that follow a long sequence.
            ahead -= tokens
            yield WorkerBatch(worker, position=[*chunk.start, taken, ahead])
        counts = Counter({f"{part}/{name}": number for (part, name), number in chunk.counts.items()})
        groups = StepGroups.singly(Sequences.none())
        if chunk.rows:
            stored = _StoredChunk(Shard(joined_rows(chunk.rows)), chunk.names)
            chunk_counters = (*counters, *chunk.start)
            result = _split(stored.shard, splitter, chunk_counters, counts)
            sorter = PrefixSorter(stored)
            groups = step_groups(
                result.sequences,
                result.tie_keys(),
                sorter,
                splitter.step_unit,
                tokens,
                shuffle=shuffle,
                by_prefix=by_prefix,
            )
            groups = groups.ordered(partial(order, Purpose.PIECE_ORDER, *chunk_counters) if shuffle else _as_stored)
            counts[CUT_GROUPS] = int((groups.uncut_amounts > tokens).sum())
        sequences = groups.sequences
        amounts = sequences.amounts(splitter.step_unit)
        ends = amounts.cumsum()
        while taken < max(1, len(sequences)):  # A chunk without sequences is taken once too, for its counts.
            if not taken:
                batch.counts.update(counts)
                batch.dropped += chunk.dropped
            stop = 1
            if len(sequences):
                # Through the group that fills the batch.
                before = int(ends[taken] - amounts[taken])
                filling = int(np.searchsorted(ends, before + tokens - ahead - batch.amount))
                stop = int(groups.edges[np.searchsorted(groups.edges, min(len(sequences), filling + 1))])
                batch.add(stored, splitter, sequences[taken:stop])
                batch.amount += int(ends[stop - 1]) - before
            batch.position = [*chunk.start, stop, 0]
            taken = stop
            while batch.amount + ahead >= tokens:
                ahead += batch.amount - tokens
                batch.position = [*chunk.start, stop, ahead]
                yield batch
                batch = WorkerBatch(worker)
        taken = 0
    if batch.amount or any(batch.counts.values()):
        yield batch


def _as_stored(examples: Integers, starts: Integers) -> Integers:
    return np.lexsort([starts, examples])


def _split(shard: Shard, splitter: Splitter, counters: tuple[int, ...], counts: Counter[str]) -> SplitResult:
    """Return a chunk's sequences, and add what the ledger needs to `counts`."""
    index = index_of([(shard, slice(None))], 0)
    chosen = np.ones(len(index.lengths), bool)
    # Every chunk numbers its examples from 0, so each draws as an epoch of its own.
    epoch = int(draw(Purpose.MASK, *counters)[0]) >> 1
    result = splitter.split(index, chosen, epoch)

    counts.update({f"lengths/{limit}": number for limit, number in result.length_counts(index, chosen).items()})
    counts.update({f"tally/{name}": number for name, number in tally_to_json(result.tally).items()})
    counts.update({name: int((shard.column("kind") == kind).sum()) for name, kind in _COUNTED_KINDS.items()})
    counts.update({f"stored/{name}": int(shard.column(name).sum()) for name in ("targets", "unknown")})
    counts["stored/breaks"] = len(index.breaks)
    return result
