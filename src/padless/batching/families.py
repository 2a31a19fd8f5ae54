"""A step's lines to ranks, so that those with a common prefix stay together and the computed work is level.

No rank reads the whole step. Each reads the share that lengths alone would give it, and tells the others a *sketch* of
each line: a hash for every 32 tokens. A *family* is the lines that have more in common than all of the step have.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from padless.batching.assignment import BatchLayout, by_rank, level
from padless.batching.sharing import Stems
from padless.data.store.index import Integers
from padless.planning.prefixes import sort_by_prefix
from padless.planning.sequences import Sequences, places_in_runs

BLOCK = 32
_LEVEL_ENOUGH = 1.03  # The most work of a rank, over the mean.
_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, BLOCK + 1, dtype=np.uint64)

Costs = NDArray[np.float64]


@dataclass(frozen=True)
class Sketch:
    """Equal hashes only bring lines to one rank. What is shared there is decided by the ids."""

    hashes: NDArray[np.uint32] = field(default_factory=lambda: np.zeros(0, np.uint32))  # End to end.
    blocks: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))  # [lines]

    @staticmethod
    def of(stems: Stems) -> "Sketch":
        blocks = stems.lengths // BLOCK
        firsts = (stems.lengths.cumsum() - stems.lengths).repeat(blocks) + BLOCK * places_in_runs(blocks)
        ids = stems.ids[firsts[:, None] + np.arange(BLOCK)].astype(np.uint64)
        return Sketch((ids @ _MULTIPLIERS >> np.uint64(32)).astype(np.uint32), blocks.astype(np.int32))


class Assignment(NamedTuple):
    shares: list[Integers]  # Each rank's lines.
    speed_up: float | None = None  # Over one rank, which would compute no prefix twice. None if there is none to share.


def assign_families(
    sequences: Sequences, shares: list[Integers], sketches: list[Sketch], layout: BatchLayout
) -> Assignment:
    """Return new shares. `sketches` are of these `shares`, which stay as they are if nothing is to be gained."""
    sharing = layout.sharing
    assert sharing
    hashes = np.concatenate([sketch.hashes for sketch in sketches]).astype(np.int64)
    blocks = np.concatenate([sketch.blocks for sketch in sketches]).astype(np.int64)
    if len(np.unique(hashes[(blocks.cumsum() - blocks)[blocks > 0]])) == np.count_nonzero(blocks):
        return Assignment(shares)
    order, common = sort_by_prefix(hashes, blocks)
    lines = np.concatenate(shares)[order]
    common = sharing.paying(common * BLOCK, sequences.sizes[lines])
    common[0] = common[1:].min()  # Every rank has to compute that much, wherever the lines go.

    alone = sharing.costs(sequences, layout.attention_par)[lines]
    saved = sharing.prefix_costs(common, layout.attention_par)
    if saved.sum() <= sharing.least_saving * alone.sum():
        return Assignment(shares)
    costs = alone - saved
    restarts = saved - saved[0]  # What a line adds if it is the first of a rank's.
    family_starts = np.flatnonzero(common == common[0])
    mean = costs.sum() / len(shares)
    # Whole families save most. If they cannot be levelled, smaller ones are cut too.
    ranks, most = _assigned(costs, restarts, family_starts, mean, len(shares))
    if most > _LEVEL_ENOUGH * mean:
        finer_ranks, finer_most = _assigned(costs, restarts, family_starts, mean / 8, len(shares))
        if finer_most < most:
            ranks, most = finer_ranks, finer_most
    speed_up = float((saved[0] + costs.sum()) / (saved[0] + most))
    return Assignment(by_rank(ranks[np.argsort(lines)], len(shares)), speed_up)


def _assigned(
    costs: Costs, restarts: Costs, family_starts: Integers, largest_whole: float, world_size: int
) -> tuple[Integers, float]:
    """Return each line's rank, and the most work of a rank.

    The large families lie end to end, and are cut into a run for each rank. The others level the ranks.
    """
    family_sizes = np.diff(family_starts, append=len(costs))
    is_large = (np.add.reduceat(costs, family_starts) > largest_whole).repeat(family_sizes)
    large = np.flatnonzero(is_large)
    run_starts = large[_cut(costs[large], restarts[large], costs.sum() / world_size, world_size)]
    is_start = np.zeros(len(costs), bool)
    is_start[family_starts] = ~is_large[family_starts]
    is_start[run_starts] = True
    in_order = np.concatenate([large, np.flatnonzero(~is_large)])
    parts = np.empty(len(costs), np.int64)
    parts[in_order] = is_start[in_order].cumsum() - 1
    part_costs = np.bincount(parts, costs + np.where(is_start, restarts, 0)).astype(float)
    ranks = level(part_costs, world_size)
    return ranks[parts], float(np.bincount(ranks, part_costs).max())


def _cut(costs: Costs, restarts: Costs, least_limit: float, runs: int) -> list[int]:
    """Return the starts of at most so many runs of lines, under the lowest limit that is no less than the given one."""
    ends = [0.0, *costs.cumsum().tolist()]

    def starts_under(limit: float) -> list[int]:
        edges = [0]
        while edges[-1] < len(costs) and len(edges) <= runs + 1:
            start = edges[-1]
            edges.append(max(start + 1, bisect_right(ends, ends[start] - restarts[start] + limit) - 1))
        return [start for start, _ in pairwise(edges)]

    low = least_limit
    high = least_limit + 2 * float((costs + restarts).max(initial=0))
    while high - low > high / 500:
        middle = (low + high) / 2
        if len(starts_under(middle)) <= runs:
            high = middle
        else:
            low = middle
    return starts_under(high)
