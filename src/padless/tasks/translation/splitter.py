"""Translation: a pair is one piece, or is dropped whole."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Index
from padless.planning.host_batch import Readable, Tokens, read_pieces
from padless.planning.sequences import Made, Pieces, Tally


@dataclass(frozen=True)
class Translation:
    """A piece's size is that of both sides, and `max_length` limits each."""

    unit: ClassVar[str] = "targets"
    max_length: int
    start_id: int  # The decoder's first input, unless its model has another.

    def make(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> Made:
        targets = index.lengths - index.cuts  # Each example's one cut is where its source ends.
        fits = (longer := np.maximum(index.cuts, targets)) <= self.max_length
        kept, dropped = np.flatnonzero(chosen & fits), np.flatnonzero(chosen & ~fits)
        pieces = Pieces(kept + index.first, kept * 0, index.lengths[kept], kept < 0, targets[kept])
        tally = Tally(
            examples=int(chosen.sum()),
            pieces=len(pieces),
            targets=int(pieces.targets.sum()),
            tokens_stored=int(index.lengths[chosen].sum()),
            tokens_planned=int(pieces.sizes.sum()),
            tokens_dropped=int(index.lengths[dropped].sum()),
            examples_dropped=len(dropped),
        )
        return Made(pieces, tally, dropped[:0], dropped + index.first, lengths=longer)

    def read(self, store: Readable, pieces: Pieces) -> Tokens:
        ids, trained = read_pieces(store, pieces, None)
        source = Tokens(pieces.sizes - pieces.targets, ids[~trained], np.full((~trained).sum(), NO_LABEL))
        (inputs := np.roll(ids[trained], 1))[pieces.targets.cumsum() - pieces.targets] = self.start_id
        return Tokens(pieces.targets, inputs, ids[trained], source=source)

    def counts(self, pieces: Pieces) -> dict[str, int] | None:
        return {"loss": int(pieces.targets.sum())}
