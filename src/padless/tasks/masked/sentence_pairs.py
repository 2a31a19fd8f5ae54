"""Sentence pairs in which no token is lost or repeated.

A document is cut into stretches of whole sentences, the same in every epoch. Each epoch parts every stretch in two, and
half of the stretches exchange their second part with a stretch of another document.
"""

import numpy as np

from padless.data.store.index import Index, Integers
from padless.planning.draws import Purpose, draw


def make_pairs(index: Index, documents: Integers, room: int, seed: int, epoch: int) -> tuple[Integers, Integers]:
    """The first parts and the second, each as [pairs, 3]: the example's place in `index`, a start and a size.

    A pair has at most `room` tokens. A stretch of one token has a second part of size 0.
    """
    bases = index.lengths.cumsum() - index.lengths  # From here on, places count through all examples.
    stops = np.concatenate([[0], index.cuts + bases.repeat(np.diff(index.cut_offsets))])
    owners, starts, ends = _stretches(stops, documents, bases + 1, bases + index.lengths - 1, room)
    counters = (seed, epoch, owners + index.first, starts - bases[owners])

    # At one of its inner sentence ends or, if it has none, at any token.
    first_inner = np.searchsorted(stops, starts, "right")
    inner, drawn = np.searchsorted(stops, ends) - first_inner, (draw(Purpose.PAIR_PARTING, *counters) >> 1).astype(int)
    at_a_stop = stops[np.minimum(first_inner + drawn % np.maximum(inner, 1), len(stops) - 1)]
    middles = np.where(inner > 0, at_a_stop, starts + 1 + drawn % np.maximum(ends - starts - 1, 1))
    firsts = np.column_stack([owners, starts - bases[owners], middles - starts])
    seconds = np.column_stack([owners, middles - bases[owners], ends - middles])

    # Partners are neighbours by the size of their second parts, so that nearly every exchange fits.
    ordered = np.lexsort([draw(Purpose.PAIR_ORDER, *counters), seconds[:, 2]])
    ordered = ordered[seconds[ordered, 2] > 0]
    ones, others = ordered[: len(ordered) // 2 * 2].reshape(-1, 2).T
    possible = (owners[ones] != owners[others]) & (firsts[ones, 2] + seconds[others, 2] <= room)
    chance = len(ordered) / 4 / max(1, possible.sum())
    chosen = possible & (draw(Purpose.PAIR_EXCHANGE, *counters)[ones] / 2.0**64 < chance)
    seconds[np.append(ones[chosen], others[chosen])] = seconds[np.append(others[chosen], ones[chosen])]
    return firsts, seconds


def _stretches(stops: Integers, owners: Integers, starts: Integers, ends: Integers, room: int) -> Integers:
    """As many sentences as fit, or as much of one. All documents move on together. Rows: owners, starts and ends."""
    found, at = [np.zeros((3, 0), np.int64)], starts[owners]
    while len(owners):
        reach = np.minimum(at + room, ends[owners])
        last = stops[np.searchsorted(stops, reach, "right") - 1]
        found.append(np.stack([owners, at, following := np.where(last > at, last, reach)]))
        is_left = following < ends[owners]
        owners, at = owners[is_left], following[is_left]
    return np.concatenate(found, axis=1)
