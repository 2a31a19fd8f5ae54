"""Translation: a pair is one sequence, or is dropped whole."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Index
from padless.planning.host_batch import HostBatch, Readable, read_spans
from padless.planning.sequences import Sequences, SplitResult, Tally


@dataclass(frozen=True)
class Translation:
    """A sequence's size is that of both sides, and `max_length` limits each."""

    unit: ClassVar[str] = "targets"
    max_length: int
    start_id: int  # The decoder's first input, unless its model has another.

    def make(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        targets = index.lengths - index.cuts  # Each example's one cut is where its source ends.
        fits = (longer := np.maximum(index.cuts, targets)) <= self.max_length
        kept, dropped = np.flatnonzero(chosen & fits), np.flatnonzero(chosen & ~fits)
        sequences = Sequences(kept + index.first, kept * 0, index.lengths[kept], kept < 0, targets[kept])
        tally = Tally(
            examples=int(chosen.sum()),
            sequences=len(sequences),
            targets=int(sequences.targets.sum()),
            tokens_stored=int(index.lengths[chosen].sum()),
            tokens_planned=int(sequences.sizes.sum()),
            tokens_dropped=int(index.lengths[dropped].sum()),
            examples_dropped=len(dropped),
        )
        return SplitResult(sequences, tally, dropped[:0], dropped + index.first, lengths=longer)

    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        ids, trained = read_spans(store, sequences, None)
        source = HostBatch(sequences.sizes - sequences.targets, ids[~trained], np.full((~trained).sum(), NO_LABEL))
        (inputs := np.roll(ids[trained], 1))[sequences.targets.cumsum() - sequences.targets] = self.start_id
        return HostBatch(sequences.targets, inputs, ids[trained], source=source)

    def counts(self, sequences: Sequences) -> dict[str, int] | None:
        return {"loss": int(sequences.targets.sum())}
