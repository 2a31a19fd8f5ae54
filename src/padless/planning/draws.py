"""Random draws as a hash of counters: the same on any machine, in any order, with any version of NumPy."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Purpose(IntEnum):
    """Keeps draws for different ends apart. Changing a number reshuffles every run."""

    HOLD_OUT = 1
    BLOCK_ORDER = 2
    WINDOW_ORDER = 3
    PIECE_ORDER = 4
    DROPOUT = 5
    ROW_ORDER = 6
    FILE_ORDER = 7
    MASK = 8
    PAIR_PARTING = 9
    PAIR_ORDER = 10
    PAIR_EXCHANGE = 11
    PARTNER = 12


def splitmix64(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return the output of SplitMix64 (Steele, Lea and Flood 2014) for each state."""
    mixed = state + np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def draw(purpose: Purpose, *counters: ArrayLike) -> NDArray[np.uint64]:
    """Return 64 bits for each element of the counters, which broadcast together."""
    state = splitmix64(np.array([purpose], np.uint64))
    for counter in counters:
        state = splitmix64(state ^ np.asarray(counter).astype(np.uint64))
    return state


def order(purpose: Purpose, *counters: ArrayLike) -> NDArray[np.int64]:
    """Return a shuffle of the items that the counters name."""
    return np.argsort(draw(purpose, *counters), kind="stable")
