"""The splitter for examples whose sequences share a micro-batch, so that a loss may compare them."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from padless.data.store.index import Index, StoredSequences
from padless.planning.host_batch import HostBatch, Readable, read_spans
from padless.planning.sequences import Sequences, SplitResult, Tally, places_in_runs
from padless.planning.splitter import Splitter


@dataclass(frozen=True)
class GroupSplitter(Splitter):
    """The loss is a mean over the examples, and one that is too long is dropped whole.

    In a micro-batch, a group's sequences lie next to each other, in their order. Each has its example's extras.
    """

    makes_groups = True

    def split(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        stored = StoredSequences.of(index)
        longest = stored.longest()
        fits = longest <= self.settings.max_length
        kept = np.flatnonzero(chosen & fits)
        dropped = np.flatnonzero(chosen & ~fits)
        groups = Sequences(
            examples=kept + index.first,
            starts=np.zeros_like(kept),
            sizes=index.lengths[kept],
            prefixed=np.zeros(len(kept), bool),
            targets=index.cut_targets[index.cut_offsets[kept + 1] - 1],  # An example's last cut is at its end.
            group_sizes=np.bincount(stored.owners)[kept],
            group_longest=longest[kept],
        )
        tally = Tally.of_whole_examples(index, groups, dropped)
        return SplitResult(groups, tally, cut=dropped[:0], dropped=dropped + index.first, lengths=longest)

    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        assert sequences.group_sizes is not None
        ids, trained = read_spans(store, sequences, None)
        lengths: list[int] = []
        for example, size in zip(sequences.examples.tolist(), sequences.sizes.tolist(), strict=True):
            shard, number = store.locate(example)
            _, breaks = shard.breaks(slice(number, number + 1))
            lengths += np.diff([0, *breaks, size]).tolist()
        is_first = places_in_runs(sequences.group_sizes) == 0
        return replace(
            HostBatch.shifted(ids, trained, np.array(lengths)),
            extras=self.read_extras(store, sequences),
            loss_counts={"loss": is_first.astype(np.int64)},
        )

    def denominators(self, sequences: Sequences) -> dict[str, int]:
        return {"loss": len(sequences)}

    @property
    def fits_rows(self) -> bool:
        return False
