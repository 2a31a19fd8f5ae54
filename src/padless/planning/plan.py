"""Pieces to steps. Step n follows from the data, the options and the seed alone."""

from functools import lru_cache

import numpy as np

from padless.planning.draws import Purpose, order
from padless.planning.pieces import Pieces
from padless.planning.selection import Selection
from padless.store.index import Integers

WINDOW_PIECES = 4_000_000


class Plan:
    """Blocks are dealt once into windows. An epoch orders the windows, and shuffles and cuts one at a time."""

    def __init__(self, selection: Selection, step_tokens: int, seed: int) -> None:
        self._selection, self._seed = selection, seed
        filled = np.flatnonzero([tally.pieces for tally in selection.tallies])
        dealt = filled[order(Purpose.BLOCK_ORDER, seed, filled)]
        self._windows = np.array_split(dealt, min(len(dealt), -(-selection.tally.pieces // WINDOW_PIECES)))
        tokens = np.array([tally.tokens_planned for tally in selection.tallies])
        self._window_steps = np.array([-(-tokens[blocks].sum() // step_tokens) for blocks in self._windows])
        self.epoch_steps = int(self._window_steps.sum())
        self._shuffled = lru_cache(1)(self._shuffle)

    def step(self, number: int) -> Pieces:
        """The pieces of a step, numbered from 0 through all epochs."""
        epoch, rest = divmod(number, self.epoch_steps)
        windows = order(Purpose.WINDOW_ORDER, self._seed, epoch, np.arange(len(self._windows)))
        firsts = np.concatenate([[0], self._window_steps[windows].cumsum()])
        place = np.searchsorted(firsts, rest, "right") - 1
        pieces, edges = self._shuffled(epoch, int(windows[place]))
        inside = rest - firsts[place]
        return pieces[edges[inside] : edges[inside + 1]]

    def _shuffle(self, epoch: int, window: int) -> tuple[Pieces, Integers]:
        pieces = Pieces.join([self._selection.block(int(block)).pieces for block in self._windows[window]])
        pieces = pieces[order(Purpose.PIECE_ORDER, self._seed, epoch, pieces.examples, pieces.starts)]
        return pieces, even_edges(pieces.sizes, int(self._window_steps[window]))


def even_edges(sizes: Integers, runs: int) -> Integers:
    """Where to cut `sizes` into non-empty runs of near-equal sum."""
    numbers = np.arange(runs + 1)
    middles = sizes.cumsum() - sizes / 2
    edges = np.searchsorted(middles, numbers * (sizes.sum() / runs))
    # Rising by one at least, and leaving an item for each run to come.
    return np.minimum(np.maximum.accumulate(edges - numbers), len(sizes) - runs) + numbers
