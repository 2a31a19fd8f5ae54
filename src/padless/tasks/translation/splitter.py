"""A sentence pair is one sequence, or is dropped whole."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Index, Integers
from padless.planning.host_batch import HostBatch, Readable, read_spans
from padless.planning.sequences import Sequences, SplitResult, Tally
from padless.planning.splitter import Splitter


@dataclass(frozen=True)
class PairSplitter(Splitter):
    """A sequence's size is that of both sides, and `max_length` limits each."""

    step_unit = "targets"

    def split(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        source_lengths = index.cuts  # Each example's one cut is where its source ends.
        target_lengths = index.lengths - source_lengths
        longer_side = np.maximum(source_lengths, target_lengths)
        fits = longer_side <= self.settings.max_length
        kept = np.flatnonzero(chosen & fits)
        dropped = np.flatnonzero(chosen & ~fits)
        sequences = Sequences(
            examples=kept + index.first,
            starts=np.zeros_like(kept),
            sizes=index.lengths[kept],
            prefixed=np.zeros(len(kept), bool),
            targets=target_lengths[kept],
        )
        tally = Tally.of_whole_examples(index, sequences, dropped)
        return SplitResult(sequences, tally, cut=dropped[:0], dropped=dropped + index.first, lengths=longer_side)

    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        ids, is_target = read_spans(store, sequences, None)
        source_ids = ids[~is_target]
        source = HostBatch(sequences.sizes - sequences.targets, source_ids, np.full(len(source_ids), NO_LABEL))
        labels = ids[is_target]
        decoder_ids = np.roll(labels, 1)
        firsts = sequences.targets.cumsum() - sequences.targets
        decoder_ids[firsts] = self.settings.start_id or 0  # A model that starts from another token puts that in.
        return HostBatch(sequences.targets, decoder_ids, labels, source=source)

    def padded_lengths(self, sequences: Sequences) -> Integers:
        return np.stack([sequences.sizes - sequences.targets, sequences.targets])

    @property
    def fits_rows(self) -> bool:
        return False
