"""The prefixes that sequences have in common, found from their ids alone."""

import numpy as np

from padless.data.store.index import Integers

_FIRST_WIDTH = 16  # Most sequences differ within so many tokens, and their other tokens are never compared.


def sort_by_prefix(ids: Integers, lengths: Integers) -> tuple[Integers, Integers]:
    """Return an order of the sequences, and for each in that order its common prefix with the one before, in tokens.

    `ids` are the sequences end to end. The order is that of a walk through their tree, so no earlier sequence has a
    longer prefix in common with a sequence than the one just before it. The tree has `lengths.sum() - common.sum()`
    tokens. The ids fall, which puts a sequence before those that are prefixes of it.
    """
    firsts = lengths.cumsum() - lengths
    data = ids.astype(">u4").tobytes()  # Big-endian, so that bytes compare as their numbers do.
    keys = [data[4 * first : 4 * (first + size)] for first, size in zip(firsts.tolist(), lengths.tolist(), strict=True)]
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__, reverse=True), np.int64)
    common = np.zeros(len(order), np.int64)
    common[1:] = common_lengths(ids, firsts, lengths, order[:-1], order[1:])
    return order, common


def common_lengths(ids: Integers, firsts: Integers, lengths: Integers, left: Integers, right: Integers) -> Integers:
    """Return the length of the common prefix of each pair of sequences, whose numbers are in `left` and `right`."""
    limits = np.minimum(lengths[left], lengths[right])
    common = np.zeros(len(limits), np.int64)
    undecided = np.flatnonzero(limits)
    width = _FIRST_WIDTH
    while len(undecided):
        positions = common[undecided, None] + np.arange(width)  # [pairs, width]
        left_ids = ids.take(firsts[left[undecided], None] + positions, mode="clip")
        right_ids = ids.take(firsts[right[undecided], None] + positions, mode="clip")
        is_same = (left_ids == right_ids) & (positions < limits[undecided, None])
        goes_on = is_same.all(1)
        common[undecided] += np.where(goes_on, width, is_same.argmin(1))
        undecided = undecided[goes_on]
        width *= 2
    return common
