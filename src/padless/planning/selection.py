"""The sequences of a store, or of one side of its hold-out, a block at a time."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from padless.data.store.index import Index
from padless.planning.host_batch import Readable
from padless.planning.prefix_groups import PrefixSorter
from padless.planning.sequences import SplitResult, Tally
from padless.planning.splitter import Splitter


class Indexed(Readable, Protocol):
    blocks: int

    def index(self, block: int) -> Index: ...


class Selection:
    """Only totals are kept, so memory does not grow with the number of examples."""

    def __init__(
        self,
        source: Indexed,
        splitter: Splitter,
        choose: Callable[[int], NDArray[np.bool_]] | None = None,
        blocks: int | None = None,
    ) -> None:
        """`choose` says which examples of a block are taken, in so many of the first `blocks`. By default all are."""
        self.splitter = splitter
        self.sorter = PrefixSorter(source)
        self._source = source
        self._choose = choose
        self.tallies: list[Tally] = []
        self.longest = 0  # The size of the longest sequence.
        self.largest = 0  # The most that one sequence adds to a step.
        self.has_ties = False  # Whether some sequences belong in one step.
        self.lengths: Counter[str] = Counter()
        for number in range(blocks or source.blocks):
            index = source.index(number)
            chosen = self.chosen(number)
            result = splitter.split(index, chosen, 0)
            self.lengths.update(result.length_counts(index, chosen))
            self.tallies.append(result.tally)
            self.has_ties |= bool(result.tie_keys().any())
            amounts = result.sequences.amounts(splitter.step_unit)
            self.longest = max(self.longest, result.bound, int(result.sequences.sizes.max(initial=0)))
            self.largest = max(self.largest, result.bound, int(amounts.max(initial=0)))
        self.tally = sum(self.tallies, Tally())

    def beginning(self, share: float) -> "Selection":
        """Return a selection of about this share of the examples: the first, up to a sequence at least."""
        if share >= 1:
            return self
        ends = np.cumsum([tally.examples for tally in self.tallies])
        wanted = math.ceil(share * ends[-1])
        last = int(np.searchsorted(ends, wanted))

        def choose(block: int) -> NDArray[np.bool_]:
            chosen = self.chosen(block)
            return chosen & (chosen.cumsum() + ends[block] - self.tallies[block].examples <= wanted)

        beginning = Selection(self._source, self.splitter, choose, blocks=last + 1)
        return beginning if beginning.tally.sequences else self.beginning(2 * share)

    def unit(self, asked: str) -> str:
        """Return what a step counts when the user asks for this unit. Some splitters count only targets as tokens."""
        return self.splitter.step_unit if asked == "tokens" else asked

    def block(self, number: int, epoch: int = 0) -> SplitResult:
        return self.splitter.split(self._source.index(number), self.chosen(number), epoch)

    def chosen(self, block: int) -> NDArray[np.bool_]:
        """Return, for each example of the block, whether it is taken."""
        if self._choose:
            return self._choose(block)
        return np.ones(len(self._source.index(block).lengths), bool)
