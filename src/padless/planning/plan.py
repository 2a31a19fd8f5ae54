"""Pieces to steps. Step n follows from the data, the options and the seed alone."""

from dataclasses import replace
from functools import lru_cache
from typing import Literal

import numpy as np

from padless.data.store.index import Integers
from padless.planning.draws import Purpose, order
from padless.planning.packing import pack
from padless.planning.selection import Selection
from padless.planning.sequences import Pieces

WINDOW_PIECES = 4_000_000

Unit = Literal["tokens", "examples"]


class Windows:
    """Blocks are dealt once into windows. An epoch orders the windows, and shuffles one at a time.

    With no seed, all stays in the order of the store.
    """

    def __init__(self, selection: Selection, seed: int | None, unit: Unit) -> None:
        self._selection, self._seed, self.unit = selection, seed, selection.unit(unit)
        filled = np.flatnonzero([tally.pieces for tally in selection.tallies])
        dealt = filled[self.order(Purpose.BLOCK_ORDER, filled)]
        self._blocks = np.array_split(dealt, min(len(dealt), -(-selection.tally.pieces // WINDOW_PIECES)))
        amounts = np.array([tally.amount(self.unit) for tally in selection.tallies])
        self.totals = np.array([amounts[blocks].sum() for blocks in self._blocks])

    def order(self, purpose: Purpose, *counters: int | Integers) -> Integers:
        if self._seed is None:
            return np.lexsort([counter for counter in reversed(counters) if isinstance(counter, np.ndarray)])
        return order(purpose, self._seed, *counters)

    def find(self, position: int, totals: Integers) -> tuple[int, int, int]:
        """The epoch, window and place in it, of a position counted through all epochs in the windows' `totals`."""
        epoch, rest = divmod(position, int(totals.sum()))
        windows = self.order(Purpose.WINDOW_ORDER, epoch, np.arange(len(totals)))
        firsts = np.concatenate([[0], totals[windows].cumsum()])
        place = np.searchsorted(firsts, rest, "right") - 1
        return epoch, int(windows[place]), int(rest - firsts[place])

    def pieces(self, epoch: int, window: int) -> Pieces:
        pieces = Pieces.join([self._selection.block(int(block), epoch).pieces for block in self._blocks[window]])
        return pieces[self.order(Purpose.PIECE_ORDER, epoch, pieces.examples, pieces.starts)]


class Plan:
    """Each window is cut into steps of near-equal size, at most `size` on average."""

    def __init__(self, selection: Selection, size: int, seed: int | None, unit: Unit = "tokens") -> None:
        self._windows, self._size = Windows(selection, seed, unit), size
        self._window_steps = self._count_steps()
        self.epoch_steps = int(self._window_steps.sum())
        tokens = selection.tally.amount(selection.unit("tokens"))
        self.step_tokens = size if unit == "tokens" else -(-tokens // self.epoch_steps)
        self._cached = lru_cache(1)(self._cut)

    def step(self, number: int) -> Pieces:
        """The pieces of a step, numbered from 0 through all epochs."""
        epoch, window, inside = self._windows.find(number, self._window_steps)
        pieces, edges = self._cached(epoch, window)
        return pieces[edges[inside] : edges[inside + 1]]

    def _count_steps(self) -> Integers:
        return -(-self._windows.totals // self._size)

    def _cut(self, epoch: int, window: int) -> tuple[Pieces, Integers]:
        pieces = self._windows.pieces(epoch, window)
        return pieces, even_edges(pieces.amounts(self._windows.unit), int(self._window_steps[window]))


class RowPlan(Plan):
    """Each window is packed into rows, and cut into steps of so many rows. Its last step is short, or dropped."""

    def __init__(self, selection: Selection, length: int, step_rows: int, seed: int | None, *, drop_last: bool) -> None:
        self._length, self._step_rows, self._drop_last = length, step_rows, drop_last
        super().__init__(selection, length * step_rows, seed)

    def dropped(self, epoch: int) -> Pieces:
        cuts = (self._cached(epoch, window) for window in range(len(self._window_steps)))
        return Pieces.join([pieces[edges[-1] :] for pieces, edges in cuts])

    def _count_steps(self) -> Integers:
        windows = (self._windows.pieces(0, window) for window in range(len(self._windows.totals)))
        rows = np.array([pack(pieces.sizes, self._length).max() + 1 for pieces in windows])
        return rows // self._step_rows if self._drop_last else -(-rows // self._step_rows)

    def _cut(self, epoch: int, window: int) -> tuple[Pieces, Integers]:
        pieces = self._windows.pieces(epoch, window)
        rows = pack(pieces.sizes, self._length)
        shuffled = self._windows.order(Purpose.ROW_ORDER, epoch, window, np.unique(rows, return_index=True)[1])
        rows = np.argsort(shuffled)[rows]
        pieces = replace(pieces, rows=rows)[by_row := np.argsort(rows, kind="stable")]
        return pieces, np.searchsorted(rows[by_row], np.arange(self._window_steps[window] + 1) * self._step_rows)


class Passes:
    """A source's pieces end to end, epoch after epoch, measured in tokens or in pieces."""

    def __init__(self, selection: Selection, seed: int | None, unit: Unit) -> None:
        self._windows = Windows(selection, seed, unit)
        self._totals = self._windows.totals
        self.size, self.largest = int(self._totals.sum()), selection.largest if unit == "tokens" else 1
        self._cached = lru_cache(1)(self._measured)

    def between(self, start: int, stop: int) -> list[Pieces]:
        """The pieces that begin in this stretch."""
        found = []
        while start < stop:
            epoch, window, inside = self._windows.find(start, self._totals)
            pieces, firsts = self._cached(epoch, window)
            found.append(pieces[slice(*np.searchsorted(firsts, [inside, inside + stop - start]))])
            start += int(self._totals[window]) - inside
        return found

    def _measured(self, epoch: int, window: int) -> tuple[Pieces, Integers]:
        pieces = self._windows.pieces(epoch, window)
        return pieces, (amounts := pieces.amounts(self._windows.unit)).cumsum() - amounts


def even_edges(sizes: Integers, runs: int) -> Integers:
    """Where to cut `sizes` into non-empty runs of near-equal sum."""
    numbers = np.arange(runs + 1)
    middles = sizes.cumsum() - sizes / 2
    edges = np.searchsorted(middles, numbers * (sizes.sum() / runs))
    # Rising by one at least, and leaving an item for each run to come.
    return np.minimum(np.maximum.accumulate(edges - numbers), len(sizes) - runs) + numbers
