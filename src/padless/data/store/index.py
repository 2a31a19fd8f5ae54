"""What the planner needs to know of examples: sizes, never tokens."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Index:
    """A block of consecutive examples."""

    first: int  # The first one's number in the store.
    lengths: Integers
    splittable: NDArray[np.bool_]  # Documents.
    cut_offsets: Integers  # Example i owns cuts[cut_offsets[i] : cut_offsets[i + 1]].
    cuts: Integers  # The lengths to which a chat may be cut, or at which sentences end; rising.
    cut_targets: Integers  # The targets that it then holds.
    # Where each sequence begins that is not its example's first, counted through all the examples, end to end.
    breaks: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    # For each example, a key that logged calls share if they continue one another. It is 0 for any other example.
    traces: Integers = field(default_factory=lambda: np.zeros(0, np.int64))

    def __post_init__(self) -> None:
        if not len(self.traces):
            object.__setattr__(self, "traces", np.zeros(len(self.lengths), np.int64))


@dataclass(frozen=True)
class StoredSequences:
    """Stored sequences, before any is split or cut."""

    owners: Integers  # The example's place in the index.
    starts: Integers  # In that example.
    lengths: Integers

    @staticmethod
    def of(index: Index) -> "StoredSequences":
        bases = index.lengths.cumsum() - index.lengths
        firsts = np.insert(bases, np.searchsorted(bases, index.breaks), index.breaks)
        owners = np.searchsorted(bases, firsts, "right") - 1
        return StoredSequences(owners, firsts - bases[owners], np.diff(firsts, append=index.lengths.sum()))

    def __getitem__(self, which: NDArray[np.bool_]) -> "StoredSequences":
        return StoredSequences(self.owners[which], self.starts[which], self.lengths[which])

    def longest(self) -> Integers:
        """Return the length of each example's longest sequence."""
        return np.maximum.reduceat(self.lengths, np.flatnonzero(self.starts == 0))
