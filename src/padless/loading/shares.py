"""A stream's chunks to one reader's share of each step. Each chunk's pieces are shuffled among themselves."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from padless.errors import UserError
from padless.loading.batch import MicroBatch
from padless.loading.steps import Step
from padless.planning.draws import Purpose, order
from padless.planning.micro import Layout
from padless.planning.pieces import Pieces, make_pieces
from padless.planning.reading import read_pieces
from padless.preparing.chunks import Chunk
from padless.store.shards import Shard, joined_rows
from padless.store.store import index_of


@dataclass
class Share:
    worker: int
    workers: int = 1
    position: list[int] = field(default_factory=list)  # After it: its last chunk's start, `taken` and `ahead`.
    batches: list[MicroBatch] = field(default_factory=list)
    tokens: int = 0
    targets: int = 0
    counts: Counter[str] = field(default_factory=Counter)  # Of the chunks that it is the first to draw on.
    dropped: list[dict[str, Any]] = field(default_factory=list)

    def __iter__(self) -> Iterator[MicroBatch]:
        raise UserError("This is one worker's part of a step. Iterate over stream.steps(DataLoader(stream, ...)).")


@dataclass(frozen=True)
class _Stored:
    shard: Shard
    start_id: int | None
    names: dict[int, str]

    def span(self, example: int, start: int, size: int) -> tuple[NDArray[np.integer], NDArray[np.bool_] | None]:
        return self.shard.span(example, start, size)

    def place(self, example: int) -> str:
        return f"{self.names[int(self.shard.column('file', example))]}:{self.shard.column('line', example)}"


@dataclass
class _Taken:
    """Pieces that have been read out of their chunks, each now an example of its own."""

    tokens: list[tuple[NDArray[np.integer], NDArray[np.bool_]]] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    start_id: None = None

    def span(self, example: int, start: int, size: int) -> tuple[NDArray[np.integer], NDArray[np.bool_] | None]:
        return self.tokens[example]

    def place(self, example: int) -> str:
        return self.places[example]

    def add(self, store: _Stored, pieces: Pieces) -> None:
        columns = (np.split(column, pieces.sizes.cumsum()[:-1]) for column in read_pieces(store, pieces))
        self.tokens += zip(*columns, strict=True)
        self.places += map(store.place, pieces.examples.tolist())
        self.offsets += pieces.starts.tolist()

    def fill(self, share: Share, layout: Layout) -> Share:
        if self.tokens:
            sizes, targets = np.array([(len(ids), trained.sum()) for ids, trained in self.tokens]).T
            pieces = Pieces(np.arange(len(sizes)), np.array(self.offsets), sizes, np.zeros(len(sizes), bool), targets)
            share.batches, share.targets = list(Step(self, pieces, layout, torch.device("cpu"))), int(targets.sum())
            self.tokens = []  # The batches keep this for its places.
        return share


def shares(
    chunks: Iterable[Chunk],
    taken: int,
    ahead: int,
    *,
    worker: int,
    tokens: int,
    max_length: int,
    start_id: int | None,
    layout: Layout,
    counters: tuple[int, ...] | None,
) -> Iterator[Share]:
    """Of so many `tokens` on average: what one takes `ahead`, to end on a whole piece, comes off the next.

    It passes over `taken` pieces of the first chunk. `counters` seed the shuffle.
    """
    share, held = Share(worker), _Taken()
    for chunk in chunks:
        while ahead >= tokens:  # Only when resumed among the empty shares that follow a long piece.
            ahead -= tokens
            yield Share(worker, position=[*chunk.start, taken, ahead])
        pieces, counts = Pieces.none(), Counter({f"{part}/{name}": n for (part, name), n in chunk.counts.items()})
        if chunk.rows:
            store = _Stored(Shard(joined_rows(chunk.rows)), start_id, chunk.names)
            index = index_of([(store.shard, slice(None))], 0)
            made = make_pieces(index, np.ones(len(index.lengths), bool), max_length, bos=start_id is not None)
            keys = (made.pieces.examples, made.pieces.starts)
            pieces = made.pieces[
                order(Purpose.PIECE_ORDER, *counters, *chunk.start, *keys) if counters else np.lexsort(keys[::-1])
            ]
            counts.update({f"tally/{name}": number for name, number in asdict(made.tally).items()})
            counts.update({"stored/chats": int((~index.splittable).sum())})
            counts.update({f"stored/{name}": int(store.shard.column(name).sum()) for name in ("targets", "unknown")})
        ends = pieces.sizes.cumsum()
        while taken < max(1, len(pieces)):  # A chunk without pieces is taken once too, for its counts.
            if not taken:
                share.counts.update(counts)
                share.dropped += chunk.dropped
            stop = 1
            if len(pieces):
                # Through the piece that fills the share.
                before = int(ends[taken] - pieces.sizes[taken])
                stop = min(len(pieces), int(np.searchsorted(ends, before + tokens - ahead - share.tokens)) + 1)
                held.add(store, pieces[taken:stop])
                share.tokens += int(ends[stop - 1]) - before
            share.position, taken = [*chunk.start, stop, 0], stop
            while share.tokens + ahead >= tokens:
                ahead += share.tokens - tokens
                share.position = [*chunk.start, stop, ahead]
                yield held.fill(share, layout)
                share, held = Share(worker), _Taken()
        taken = 0
    if share.tokens or +share.counts:
        yield held.fill(share, layout)
