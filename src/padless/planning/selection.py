"""The pieces of a store, or of one side of its hold-out, a block at a time."""

import math
from collections import Counter
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from padless.planning.draws import Purpose, order
from padless.planning.objectives import Objective
from padless.planning.pieces import Made, Tally
from padless.store.index import Index


class Indexed(Protocol):
    blocks: int

    def index(self, block: int) -> Index: ...


class Selection:
    """Only totals are kept, so memory does not grow with the number of examples."""

    def __init__(self, source: Indexed, objective: Objective, *, hold_out: float = 0, held: bool = False) -> None:
        """Takes all but the share `hold_out` of the examples or, if `held`, that share alone."""
        self._source, self.objective, self._hold_out, self._held = source, objective, hold_out, held
        self.tallies: list[Tally] = []
        self.longest = self.largest = 0  # Of a piece: its size, and what it adds to a step.
        self.lengths: Counter[str] = Counter()
        for index in map(source.index, range(source.blocks)):
            made = objective.make(index, chosen := self.chosen(index), 0)
            self.lengths.update(made.length_counts(index, chosen))
            self.tallies.append(made.tally)
            self.longest = max(self.longest, made.bound, int(made.pieces.sizes.max(initial=0)))
            self.largest = max(self.largest, made.bound, int(made.pieces.amounts(objective.unit).max(initial=0)))
        self.tally = sum(self.tallies, Tally())

    def unit(self, asked: str) -> str:
        """Tokens are the target's alone in translation."""
        return self.objective.unit if asked == "tokens" else asked

    def block(self, number: int, epoch: int = 0) -> Made:
        index = self._source.index(number)
        return self.objective.make(index, self.chosen(index), epoch)

    def chosen(self, index: Index) -> NDArray[np.bool_]:
        if index.held is not None:
            return index.held == self._held
        stop = index.first + len(index.lengths)
        held = np.zeros(len(index.lengths), bool)
        # Rounded, since 0.07 * 100 is a little over 7. The seed plays no part: runs that differ in it can be compared.
        if count := math.ceil(round(self._hold_out * stop, 6)) - math.ceil(round(self._hold_out * index.first, 6)):
            held[order(Purpose.HOLD_OUT, np.arange(index.first, stop))[:count]] = True
        return held == self._held
