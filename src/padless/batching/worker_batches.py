"""A stream's chunks to one reader's share of each step. Each chunk's sequences are shuffled among themselves."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from padless.batching.assignment import BatchLayout, micro_batches
from padless.batching.micro_batch import MicroBatch, collate
from padless.data.encoding.example import Kind
from padless.data.preparing.chunks import Chunk
from padless.data.store.shards import Shard, joined_rows
from padless.data.store.store import index_of
from padless.errors import UserError
from padless.planning.draws import Purpose, draw, order
from padless.planning.host_batch import HostBatch
from padless.planning.sequences import Sequences
from padless.planning.splitter import Splitter
from padless.planning.tally_format import tally_to_json


@dataclass
class WorkerBatch:
    worker: int
    workers: int = 1
    position: list[int] = field(default_factory=list)  # After it: its last chunk's start, `taken` and `ahead`.
    batches: list[MicroBatch] = field(default_factory=list)
    tokens: int = 0
    amount: int = 0  # Of those, the ones that count towards a step's size.
    terms: dict[str, int] = field(default_factory=dict)  # What each loss sums over.
    counts: Counter[str] = field(default_factory=Counter)  # Of the chunks that it is the first to draw on.
    dropped: list[dict[str, Any]] = field(default_factory=list)

    def __iter__(self) -> Iterator[MicroBatch]:
        raise UserError("This is one worker's part of a step. Iterate over stream.steps(DataLoader(stream, ...)).")


@dataclass(frozen=True)
class _Stored:
    shard: Shard
    names: dict[int, str]

    def locate(self, example: int) -> tuple[Shard, int]:
        return self.shard, example

    def place(self, example: int) -> str:
        return f"{self.names[int(self.shard.column('file', example))]}:{self.shard.column('line', example)}"


@dataclass
class _Taken:
    """Sequences that have been read out of their chunks, each now an example of its own."""

    tokens: list[HostBatch] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)

    def add(self, store: _Stored, objective: Splitter, sequences: Sequences) -> None:
        self.tokens.append(objective.read(store, sequences))
        self.places += map(store.place, sequences.examples.tolist())
        self.offsets += sequences.starts.tolist()

    def fill(self, share: WorkerBatch, layout: BatchLayout) -> WorkerBatch:
        if self.tokens:
            tokens = HostBatch.join(self.tokens)
            sizes = tokens.lengths + (tokens.source.lengths if tokens.source else 0)
            share.terms, share.tokens = tokens.counts(), int(sizes.sum())
            for ours in micro_batches(
                Sequences(np.arange(len(sizes)), np.array(self.offsets), sizes, sizes < 0, sizes), layout
            ):
                origin: dict[str, Any] = {
                    "example_ids": torch.tensor(ours.examples),
                    "offsets": torch.tensor(ours.starts),
                }
                batch = collate(tokens[ours.examples], {}, layout, torch.device("cpu"), None, **origin)
                share.batches.append(replace(batch, place=self.places.__getitem__))
        return share


def shares(
    chunks: Iterable[Chunk],
    taken: int,
    ahead: int,
    *,
    worker: int,
    tokens: int,
    objective: Splitter,
    layout: BatchLayout,
    counters: tuple[int, ...],
    shuffle: bool,
) -> Iterator[WorkerBatch]:
    """Of so many `tokens` on average: what one takes `ahead`, to end on a whole sequence, comes off the next.

    It passes over `taken` sequences of the first chunk. `counters` seed the shuffle, the masks and the pairs.
    """
    share, held = WorkerBatch(worker), _Taken()
    for chunk in chunks:
        while ahead >= tokens:  # Only when resumed among the empty shares that follow a long sequence.
            ahead -= tokens
            yield WorkerBatch(worker, position=[*chunk.start, taken, ahead])
        sequences, counts = Sequences.none(), Counter({f"{part}/{name}": n for (part, name), n in chunk.counts.items()})
        if chunk.rows:
            store = _Stored(Shard(joined_rows(chunk.rows)), chunk.names)
            index = index_of([(store.shard, slice(None))], 0)
            # Every chunk numbers its examples from 0, so each draws as an epoch of its own.
            epoch = int(draw(Purpose.MASK, *counters, *chunk.start)[0]) >> 1
            made = objective.make(index, chosen := np.ones(len(index.lengths), bool), epoch)
            counts.update({f"lengths/{limit}": number for limit, number in made.length_counts(index, chosen).items()})
            keys = (made.sequences.examples, made.sequences.starts)
            sequences = made.sequences[
                order(Purpose.PIECE_ORDER, *counters, *chunk.start, *keys) if shuffle else np.lexsort(keys[::-1])
            ]
            counts.update({f"tally/{name}": number for name, number in tally_to_json(made.tally).items()})
            kinds = {"stored/chats": Kind.CHAT, "stored/pairs": Kind.PAIR}
            counts.update({name: int((store.shard.column("kind") == kind).sum()) for name, kind in kinds.items()})
            counts.update({f"stored/{name}": int(store.shard.column(name).sum()) for name in ("targets", "unknown")})
            counts["stored/breaks"] = len(index.breaks)
        ends = (amounts := sequences.amounts(objective.unit)).cumsum()
        while taken < max(1, len(sequences)):  # A chunk without sequences is taken once too, for its counts.
            if not taken:
                share.counts.update(counts)
                share.dropped += chunk.dropped
            stop = 1
            if len(sequences):
                # Through the sequence that fills the share.
                before = int(ends[taken] - amounts[taken])
                stop = min(len(sequences), int(np.searchsorted(ends, before + tokens - ahead - share.amount)) + 1)
                held.add(store, objective, sequences[taken:stop])
                share.amount += int(ends[stop - 1]) - before
            share.position, taken = [*chunk.start, stop, 0], stop
            while share.amount + ahead >= tokens:
                ahead += share.amount - tokens
                share.position = [*chunk.start, stop, ahead]
                yield held.fill(share, layout)
                share, held = WorkerBatch(worker), _Taken()
        taken = 0
    if share.amount or +share.counts:
        yield held.fill(share, layout)
