"""Sequences to steps. Step n follows from the data, the options and the seed alone."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Literal

import numpy as np

from padless.data.store.index import Integers
from padless.planning.draws import Purpose, order
from padless.planning.packing import pack
from padless.planning.selection import Selection
from padless.planning.sequences import Sequences
from padless.planning.step_groups import GroupCounts, StepGroups, step_groups

WINDOW_SEQUENCES = 4_000_000

Unit = Literal["tokens", "examples"]


class Windows:
    """Blocks are assigned once to windows. An epoch orders the windows, and shuffles one at a time.

    With no seed, all stays in the order of the store.
    """

    def __init__(self, selection: Selection, seed: int | None, unit: Unit, *, by_prefix: bool = False) -> None:
        self._selection = selection
        self._seed = seed
        self._by_prefix = by_prefix
        self.unit = selection.unit(unit)
        filled = np.flatnonzero([tally.sequences for tally in selection.tallies])
        shuffled = filled[self.order(Purpose.BLOCK_ORDER, filled)]
        windows = min(len(shuffled), -(-selection.tally.sequences // WINDOW_SEQUENCES))
        self._blocks = np.array_split(shuffled, windows)
        amounts = np.array([tally.amount(self.unit) for tally in selection.tallies])
        self.totals = np.array([amounts[blocks].sum() for blocks in self._blocks])

    def order(self, purpose: Purpose, *counters: int | Integers) -> Integers:
        """Return a shuffle of the items that the counters name or, with no seed, their rising order."""
        if self._seed is None:
            return np.lexsort([counter for counter in reversed(counters) if isinstance(counter, np.ndarray)])
        return order(purpose, self._seed, *counters)

    def find(self, position: int, totals: Integers) -> tuple[int, int, int]:
        """Return the epoch, the window and the offset in it of a position that counts through all epochs' `totals`."""
        epoch, in_epoch = divmod(position, int(totals.sum()))
        windows = self.order(Purpose.WINDOW_ORDER, epoch, np.arange(len(totals)))
        firsts = np.concatenate([[0], totals[windows].cumsum()])
        place = np.searchsorted(firsts, in_epoch, "right") - 1
        return epoch, int(windows[place]), int(in_epoch - firsts[place])

    def sequences(self, epoch: int, window: int) -> Sequences:
        """Return a window's sequences in that epoch's order, each by itself."""
        sequences, _ = self._split(epoch, window)
        return sequences[self.order(Purpose.PIECE_ORDER, epoch, sequences.examples, sequences.starts)]

    def groups(self, epoch: int, window: int, limit: int) -> StepGroups:
        """Return a window's groups in that epoch's order, cut to the limit. Without ties it is that of `sequences`."""
        sequences, ties = self._split(epoch, window)
        sorter = self._selection.sorter
        shuffle = self._seed is not None
        groups = step_groups(sequences, ties, sorter, self.unit, limit, shuffle=shuffle, by_prefix=self._by_prefix)
        return groups.ordered(partial(self.order, Purpose.PIECE_ORDER, epoch))

    def first_groups(self, limit: int) -> StepGroups:
        """Return the groups of the window with which a run begins."""
        epoch, window, _ = self.find(0, self.totals)
        return self.groups(epoch, window, limit)

    def count_groups(self, limit: int) -> GroupCounts:
        if not (self._by_prefix or self._selection.has_ties):
            return GroupCounts()
        amounts = self.first_groups(limit).uncut_amounts
        return GroupCounts(len(amounts), int((amounts > limit).sum()), is_sample=len(self.totals) > 1)

    def _split(self, epoch: int, window: int) -> tuple[Sequences, Integers]:
        """Return a window's sequences and their ties."""
        results = [self._selection.block(int(block), epoch) for block in self._blocks[window]]
        ties = np.concatenate([result.tie_keys() for result in results])
        return Sequences.join([result.sequences for result in results]), ties


class Plan:
    """Each window is cut into steps of near-equal size, at most `size` on average.

    A step takes whole groups. None is larger than `size`, so there are enough of them for all the steps, whose number
    does not depend on them.
    """

    def __init__(
        self, selection: Selection, size: int, seed: int | None, unit: Unit = "tokens", *, by_prefix: bool = False
    ) -> None:
        self._windows = Windows(selection, seed, unit, by_prefix=by_prefix)
        self._size = size
        self._window_steps = self._count_steps()
        self.epoch_steps = int(self._window_steps.sum())
        tokens = selection.tally.amount(selection.unit("tokens"))
        self.step_tokens = size if unit == "tokens" else -(-tokens // self.epoch_steps)
        self._cached = lru_cache(1)(self._cut)

    def step(self, number: int) -> Sequences:
        """Return the sequences of a step, numbered from 0 through all epochs."""
        epoch, window, inside = self._windows.find(number, self._window_steps)
        sequences, edges = self._cached(epoch, window)
        return sequences[edges[inside] : edges[inside + 1]]

    def count_groups(self) -> GroupCounts:
        return self._windows.count_groups(self._size)

    def _count_steps(self) -> Integers:
        return -(-self._windows.totals // self._size)

    def _cut(self, epoch: int, window: int) -> tuple[Sequences, Integers]:
        """Return a window's sequences, and the edges of its steps among them."""
        groups = self._windows.groups(epoch, window, self._size)
        edges = even_edges(groups.amounts(self._windows.unit), int(self._window_steps[window]))
        return groups.sequences, groups.edges[edges]


class RowPlan(Plan):
    """Each window is packed into rows, and cut into steps of so many rows. Its last step is short, or dropped.

    Rows are packed by length alone, so they keep no group together.
    """

    def __init__(self, selection: Selection, length: int, step_rows: int, seed: int | None, *, drop_last: bool) -> None:
        self._length = length
        self._step_rows = step_rows
        self._drop_last = drop_last
        super().__init__(selection, length * step_rows, seed)

    def dropped(self, epoch: int) -> Sequences:
        """Return the sequences that `drop_last` leaves out of an epoch."""
        cuts = (self._cached(epoch, window) for window in range(len(self._window_steps)))
        return Sequences.join([sequences[edges[-1] :] for sequences, edges in cuts])

    def count_groups(self) -> GroupCounts:
        return GroupCounts()

    def _count_steps(self) -> Integers:
        windows = (self._windows.sequences(0, window) for window in range(len(self._windows.totals)))
        rows = np.array([pack(sequences.sizes, self._length).max() + 1 for sequences in windows])
        return rows // self._step_rows if self._drop_last else -(-rows // self._step_rows)

    def _cut(self, epoch: int, window: int) -> tuple[Sequences, Integers]:
        sequences = self._windows.sequences(epoch, window)
        rows = pack(sequences.sizes, self._length)
        _, first_of_each_row = np.unique(rows, return_index=True)
        shuffled = self._windows.order(Purpose.ROW_ORDER, epoch, window, first_of_each_row)
        rows = np.argsort(shuffled)[rows]
        by_row = np.argsort(rows, kind="stable")
        first_rows = np.arange(self._window_steps[window] + 1) * self._step_rows
        return replace(sequences, rows=rows)[by_row], np.searchsorted(rows[by_row], first_rows)


class EndlessSequences:
    """A source's groups end to end, epoch after epoch, measured in the windows' unit. Each is cut to `limit`."""

    def __init__(self, windows: Windows, limit: int) -> None:
        self._windows = windows
        self._totals = windows.totals
        self._limit = limit
        self._cached = lru_cache(1)(self._measured)

    def between(self, start: int, stop: int) -> list[Sequences]:
        """Return the sequences of the groups that begin in this stretch, window by window."""
        stretches = []
        while start < stop:
            epoch, window, inside = self._windows.find(start, self._totals)
            groups, firsts = self._cached(epoch, window)
            begin, end = groups.edges[np.searchsorted(firsts, [inside, inside + stop - start])]
            stretches.append(groups.sequences[begin:end])
            start += int(self._totals[window]) - inside
        return stretches

    def count_groups(self) -> GroupCounts:
        return self._windows.count_groups(self._limit)

    def _measured(self, epoch: int, window: int) -> tuple[StepGroups, Integers]:
        """Return a window's groups, and the offset at which each begins."""
        groups = self._windows.groups(epoch, window, self._limit)
        amounts = groups.amounts(self._windows.unit)
        return groups, amounts.cumsum() - amounts


def even_edges(sizes: Integers, runs: int) -> Integers:
    """Return where to cut `sizes` into non-empty runs of near-equal sum."""
    numbers = np.arange(runs + 1)
    middles = sizes.cumsum() - sizes / 2
    edges = np.searchsorted(middles, numbers * (sizes.sum() / runs))
    # Rising by one at least, and leaving an item for each run to come.
    return np.minimum(np.maximum.accumulate(edges - numbers), len(sizes) - runs) + numbers
