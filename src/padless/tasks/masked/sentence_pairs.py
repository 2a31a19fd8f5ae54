"""Sentence pairs in which no token is lost or repeated.

A document is cut into stretches of whole sentences, the same in every epoch. Each epoch parts every stretch in two, and
half of the stretches exchange their second part with a stretch of another document.
"""

import numpy as np
from numpy.typing import NDArray

from padless.data.store.index import Index, Integers
from padless.planning.draws import Purpose, draw


def make_pairs(index: Index, documents: Integers, room: int, seed: int, epoch: int) -> tuple[Integers, Integers]:
    """Return the first parts and the second, each as [pairs, 3]: the example's place in `index`, a start and a size.

    A pair has at most `room` tokens. A stretch of one token has a second part of size 0.
    """
    bases = index.lengths.cumsum() - index.lengths  # From here on, offsets count through all examples.
    sentence_ends = np.concatenate([[0], index.cuts + bases.repeat(np.diff(index.cut_offsets))])
    examples, starts, ends = _stretches(sentence_ends, documents, bases + 1, bases + index.lengths - 1, room)
    counters = (seed, epoch, examples + index.first, starts - bases[examples])

    middles = _split_points(sentence_ends, starts, ends, draw(Purpose.PAIR_PARTING, *counters))
    firsts = np.column_stack([examples, starts - bases[examples], middles - starts])
    seconds = np.column_stack([examples, middles - bases[examples], ends - middles])
    first_sizes = middles - starts
    second_sizes = ends - middles

    # Partners are neighbors by the size of their second parts, so that nearly every exchange fits.
    order = np.lexsort([draw(Purpose.PAIR_ORDER, *counters), second_sizes])
    order = order[second_sizes[order] > 0]
    left, right = order[: len(order) // 2 * 2].reshape(-1, 2).T
    can_exchange = (examples[left] != examples[right]) & (first_sizes[left] + second_sizes[right] <= room)
    chance = len(order) / 4 / max(1, can_exchange.sum())
    exchanges = can_exchange & (draw(Purpose.PAIR_EXCHANGE, *counters)[left] / 2.0**64 < chance)
    left = left[exchanges]
    right = right[exchanges]
    seconds[np.append(left, right)] = seconds[np.append(right, left)]
    return firsts, seconds


def _split_points(sentence_ends: Integers, starts: Integers, ends: Integers, draws: NDArray[np.uint64]) -> Integers:
    """Return where each stretch is split: at one of its inner sentence ends or, if it has none, at any token."""
    drawn = (draws >> 1).astype(int)
    first_inner = np.searchsorted(sentence_ends, starts, "right")
    inner_count = np.searchsorted(sentence_ends, ends) - first_inner
    chosen = first_inner + drawn % np.maximum(inner_count, 1)
    at_sentence_end = sentence_ends[np.minimum(chosen, len(sentence_ends) - 1)]
    at_any_token = starts + 1 + drawn % np.maximum(ends - starts - 1, 1)
    return np.where(inner_count > 0, at_sentence_end, at_any_token)


def _stretches(sentence_ends: Integers, examples: Integers, starts: Integers, ends: Integers, room: int) -> Integers:
    """Return [3, stretches]: each one's example, start and end. It is as many sentences as fit, or as much of one."""
    rounds = [np.zeros((3, 0), np.int64)]
    stretch_starts = starts[examples]
    while len(examples):  # Each round takes one stretch from every document that has tokens left.
        reach = np.minimum(stretch_starts + room, ends[examples])
        last_sentence_end = sentence_ends[np.searchsorted(sentence_ends, reach, "right") - 1]
        stretch_ends = np.where(last_sentence_end > stretch_starts, last_sentence_end, reach)
        rounds.append(np.stack([examples, stretch_starts, stretch_ends]))
        has_more = stretch_ends < ends[examples]
        examples = examples[has_more]
        stretch_starts = stretch_ends[has_more]
    return np.concatenate(rounds, axis=1)
