"""The sequences that go into one step together: those of a record or a trace and, if asked, those with one prefix."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from padless.data.store.index import Integers
from padless.planning.prefix_groups import LEAST_SHARED, PrefixSorter, crowd_size, prefix_bonds, shared_by
from padless.planning.sequences import Sequences, places_in_runs

_TIED = 2**62  # The bond within a record or a trace. It is stronger than that of any prefix.


@dataclass(frozen=True)
class StepGroups:
    """Sequences, of which a step takes whole groups. One that is tied to no other is a group of its own."""

    sequences: Sequences
    edges: Integers  # [groups + 1] Where each group begins among the sequences, and then their number.
    uncut_amounts: Integers  # Of each group that had several sequences, before any was cut.

    @staticmethod
    def singly(sequences: Sequences) -> "StepGroups":
        return StepGroups(sequences, np.arange(len(sequences) + 1), np.zeros(0, np.int64))

    def amounts(self, unit: str) -> Integers:
        """Return what each group adds to a step."""
        return np.diff(_offsets(self.sequences.amounts(unit))[self.edges])

    def ordered(self, order: Callable[[Integers, Integers], Integers]) -> "StepGroups":
        """Return the groups in the order that the function gives for the example and the start that name each."""
        sequences = self.sequences
        if len(self.edges) > len(sequences):  # No group has two.
            return replace(self, sequences=sequences[order(sequences.examples, sequences.starts)])
        firsts = self.edges[:-1]
        groups = order(np.minimum.reduceat(sequences.examples, firsts), sequences.starts[firsts])
        places, edges = _rearranged(self.edges, groups)
        return replace(self, sequences=sequences[places], edges=edges)


def step_groups(
    sequences: Sequences, ties: Integers, sorter: PrefixSorter, unit: str, limit: int, *, shuffle: bool, by_prefix: bool
) -> StepGroups:
    """Return the groups, each cut until it is at most `limit` of the `unit`, or else a single sequence.

    `ties` is as in a `SplitResult`. With neither `shuffle` nor `by_prefix`, no sequence moves, so only neighbours are
    tied. Tokens are read only for `by_prefix`, and of groups that must be cut.
    """
    if not len(sequences) or not (by_prefix or ties.any()):
        return StepGroups.singly(sequences)
    may_move = shuffle or by_prefix
    places = np.lexsort([sequences.starts, sequences.examples])
    if may_move:
        places = places[_gathered(ties[places])]
    sequences = sequences[places]
    ties = ties[places]

    # What holds each sequence to the one before it: nothing, the length of their common prefix, or a tie.
    bonds = np.zeros(len(sequences), np.int64)
    bonds[1:][(ties[1:] == ties[:-1]) & (ties[1:] != 0)] = _TIED
    if may_move:
        sequences, bonds = _with_large_groups_sorted(sequences, bonds, sorter, unit, limit)
    if by_prefix:
        sequences, bonds = _bound_by_prefix(sequences, bonds, sorter, limit / sequences.amounts(unit).sum())

    offsets = _offsets(sequences.amounts(unit))
    edges = _edges(bonds)
    amounts = np.diff(offsets[edges])
    has_several = np.diff(edges) > 1
    for group in np.flatnonzero(has_several & (amounts > limit)):
        first, stop = edges[group : group + 2]
        _cut(bonds[first:stop], offsets[first : stop + 1], limit)
    return StepGroups(sequences, _edges(bonds), amounts[has_several])


def _gathered(ties: Integers) -> Integers:
    """Return an order in which the sequences of a tie follow the first of them."""
    _, firsts, which = np.unique(ties, return_index=True, return_inverse=True)
    return np.argsort(np.where(ties != 0, firsts[which], np.arange(len(ties))), kind="stable")


def _with_large_groups_sorted(
    sequences: Sequences, bonds: Integers, sorter: PrefixSorter, unit: str, limit: int
) -> tuple[Sequences, Integers]:
    """Return the sequences and their bonds, with each group that must be cut in prefix order: a trace may branch.

    Calls that all open with the same example turns are one huge trace. It falls apart where they share no more.
    """
    amounts = sequences.amounts(unit)
    groups = np.cumsum(bonds == 0)
    is_large = (np.bincount(groups, amounts) > limit) & (np.bincount(groups) > 1)
    members = np.flatnonzero(is_large[groups])
    if not len(members):
        return sequences, bonds
    order, common = sorter.sort(sequences[members], groups[members])
    places = np.arange(len(sequences))
    places[members] = members[order]
    of_a_crowd = shared_by(common, crowd_size(len(sequences), limit / amounts.sum()))
    is_loose = (of_a_crowd >= LEAST_SHARED) & (common - of_a_crowd < LEAST_SHARED)
    bonds = bonds.copy()
    bonds[members] = np.where(is_loose | (bonds[members] == 0), 0, np.maximum(common, 1))
    return sequences[places], bonds


def _bound_by_prefix(
    sequences: Sequences, bonds: Integers, sorter: PrefixSorter, step_share: float
) -> tuple[Sequences, Integers]:
    """Return the sequences and their bonds in prefix order. A record or a trace goes where its first sequence does."""
    edges = _edges(bonds)
    leaders = sequences[edges[:-1]]
    order, common = sorter.sort(leaders, np.zeros(len(leaders), np.int64))
    places, edges = _rearranged(edges, order)
    bonds = bonds[places]
    bonds[edges[:-1]] = prefix_bonds(common, leaders.sizes[order], crowd_size(len(leaders), step_share))
    return sequences[places], bonds


def _cut(bonds: Integers, offsets: Integers, limit: int) -> None:
    """Break some of a group's `bonds`, in place, so that each part is within the limit.

    Each cut is where the least is computed twice for what the part holds, so a record or a document that fits stays
    whole. It works from the end, which leaves the short remainder to a trace's first calls, where it costs least.
    """
    weakest = bonds[1:].min()
    stop = len(bonds)
    while stop > 1 and offsets[stop] - offsets[0] > limit:
        earliest = min(int(np.searchsorted(offsets, offsets[stop] - limit)), stop - 1)
        lost = bonds[earliest:stop] - weakest + LEAST_SHARED  # So that a word or two in common decides nothing.
        stop = earliest + int(np.argmin(lost / (offsets[stop] - offsets[earliest:stop])))
        bonds[stop] = 0


def _edges(bonds: Integers) -> Integers:
    return np.append(np.flatnonzero(bonds == 0), len(bonds))


def _offsets(amounts: Integers) -> Integers:
    return np.append(0, amounts.cumsum())


def _rearranged(edges: Integers, order: Integers) -> tuple[Integers, Integers]:
    """Return the places of the items once the runs between these edges are put in that order, and the new edges."""
    counts = np.diff(edges)[order]
    return edges[order].repeat(counts) + places_in_runs(counts), _offsets(counts)


@dataclass(frozen=True)
class GroupCounts:
    """What a run says of its groups of several sequences."""

    groups: int = 0
    cut: int = 0  # Those that are too large for a step.
    is_sample: bool = False  # Only the first window was counted.

    def __add__(self, other: "GroupCounts") -> "GroupCounts":
        return GroupCounts(self.groups + other.groups, self.cut + other.cut, self.is_sample or other.is_sample)
