"""Stored sequences in the order of their ids, and which neighbours --group-by-prefix puts into one step."""

from bisect import bisect
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np

from padless.data.store.index import Integers
from padless.planning.host_batch import Readable
from padless.planning.sequences import Sequences

# A change to one of these three reorders every run that groups by prefix.
LEAST_SHARED = 16  # Tokens. Unrelated sequences begin with the same few words.
MOST_NEW_PER_SHARED = 8  # A prefix is not worth a tie where over so many times as many tokens follow it.
MEETINGS = 8  # Nor where a random step holds so many of its sequences anyway.

SORTED_AT_ONCE = 2**20  # Tokens.
_PIVOTS = 128

_Key = tuple[int, bytes, int]  # A sequence's group, its ids and its place.


class PrefixSorter:
    """Sorts a store's sequences, holding few of their tokens at a time."""

    def __init__(self, store: Readable) -> None:
        # Most stores are one window, which every epoch sorts alike. A method here would make a cycle of references,
        # and keep a stream's spent buffers alive.
        self._cached = lru_cache(2)(partial(_sort, store))

    def sort(self, sequences: Sequences, groups: Integers) -> tuple[Integers, Integers]:
        """Return their order by group and then by ids, and in that order each one's common prefix with the last."""
        columns = [groups, sequences.examples, sequences.starts, sequences.sizes - sequences.prefixed]
        return self._cached(np.column_stack(columns).astype(np.int64).tobytes())


def _sort(store: Readable, table: bytes) -> tuple[Integers, Integers]:
    """Return what `PrefixSorter.sort` does, given its columns as bytes, which a cache can compare."""
    spans = np.frombuffer(table, np.int64).reshape(-1, 4)

    def key(place: int) -> _Key:
        group, example, start, size = spans[place].tolist()
        shard, number = store.locate(example)
        ids, _ = shard.span(number, start, size)
        return group, ids.astype(">u4").tobytes(), place  # Big-endian bytes compare as their numbers do.

    order = np.zeros(len(spans), np.int64)
    common = np.zeros(len(spans), np.int64)
    previous = b""
    for number, (_, ids, place) in enumerate(_sorted_keys(key, np.arange(len(spans)), spans[:, 3])):
        order[number] = place
        common[number] = _common_length(previous, ids)
        previous = ids
    return order, common


def _sorted_keys(key: Callable[[int], _Key], places: Integers, sizes: Integers) -> Iterator[_Key]:
    """Yield the keys of these places in order: a sample sort, which holds few and reads them again at each level."""
    if sizes[places].sum() <= SORTED_AT_ONCE or len(places) <= _PIVOTS:
        yield from sorted(map(key, places.tolist()))
        return
    pivots = sorted(map(key, places[:: -(-len(places) // _PIVOTS)].tolist()))
    buckets = np.fromiter((bisect(pivots, key(place)) for place in places), np.int16, len(places))
    del pivots
    for bucket in np.unique(buckets):
        yield from _sorted_keys(key, places[buckets == bucket], sizes)


def _common_length(left: bytes, right: bytes) -> int:
    """Return the number of 32-bit ids with which both begin."""
    size = min(len(left), len(right))
    differing = int.from_bytes(left[:size]) ^ int.from_bytes(right[:size])
    return (8 * size - differing.bit_length()) // 32


def crowd_size(count: int, step_share: float) -> int:
    """Return how many of so many sequences must have a prefix for random steps to share it, as a system prompt.

    `step_share` is the share of them that a step holds. A crowd is more than that, or it could be a group.
    """
    return int(max(1, step_share * count, min(count / 2, MEETINGS / step_share))) + 1


def prefix_bonds(common: Integers, lengths: Integers, crowd: int) -> Integers:
    """Return `common` where a sorted sequence is worth keeping with the one before it, and else 0.

    What a crowd shares counts for nothing, so behind a system prompt it is the document that decides.
    """
    gained = common - shared_by(common, crowd)
    new = np.minimum(lengths, np.roll(lengths, 1)) - common
    return np.where((gained >= LEAST_SHARED) & (gained * MOST_NEW_PER_SHARED >= new), common, 0)


def shared_by(common: Integers, crowd: int) -> Integers:
    """Return how much of each common prefix belongs to at least `crowd` of the sorted sequences."""
    if crowd > len(common):
        return np.zeros_like(common)
    width = crowd - 1
    of_each_crowd = _sliding(np.minimum, common, width)
    return _sliding(np.maximum, np.pad(of_each_crowd, width - 1), width)


def _sliding(extreme: np.ufunc, values: Integers, width: int) -> Integers:
    """Return the minimum or the maximum of every `width` consecutive values, by doubling the width."""
    covered = 1
    while covered < width:
        shift = min(covered, width - covered)
        values = extreme(values[:-shift], values[shift:])
        covered += shift
    return values
