"""A step's sequences to ranks and micro-batches. Nothing here changes a step's result."""

import heapq
import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from padless.batching.sharing import Sharing
from padless.data.store.index import Integers
from padless.planning.packing import pack
from padless.planning.sequences import Sequences


@dataclass(frozen=True)
class BatchLayout:
    micro_tokens: int
    padded: bool = False  # One row a sequence, for a model that fails the probe.
    barrier: int | None = None  # Sequences longer than this never share a micro-batch with the others.
    few_sizes: bool = False  # Add a filler, for a device that chooses or compiles kernels anew for each shape.
    attention_par: float = math.inf  # The length at which a sequence's attention costs as much as all else.
    in_order: bool = False  # Keep the sequences as they come, though like lengths together are faster.
    rows: tuple[int, int] | None = None  # Each micro-batch is so many rows of this length.
    one_by_one: bool = False  # One sequence a micro-batch, for a model whose result even padding would change.
    sharing: Sharing | None = None  # Compute common prefixes once, where that pays.
    longest: int = 0  # Of the data's lines. It has to fit, so a micro-batch with its trunks may take as much memory.

    def costs(self, sequences: Sequences) -> NDArray[np.float64]:
        return sequences.sizes * (1 + sequences.sizes / self.attention_par)


def level(costs: NDArray[np.float64], ranks: int) -> Integers:
    """Return each item's rank: the costliest that is left goes to the rank that has least."""
    assigned = np.zeros(len(costs), np.int64)
    if ranks == 1:
        return assigned
    costliest = np.argsort(-costs, kind="stable")
    loads = [(0.0, rank) for rank in range(ranks)]  # A heap.
    chosen = []
    for cost in costs[costliest].tolist():
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        chosen.append(rank)
    assigned[costliest] = chosen
    return assigned


def by_rank(assigned: Integers, ranks: int) -> list[Integers]:
    """Return the numbers of each rank's items, rising."""
    order = np.argsort(assigned, kind="stable")
    return np.split(order, np.searchsorted(assigned[order], np.arange(1, ranks)))


def assign_to_ranks(sequences: Sequences, layout: BatchLayout, ranks: int) -> list[Integers]:
    """Return each rank's lines, from their lengths alone."""
    return by_rank(level(layout.costs(sequences), ranks), ranks)


def assign_micro_batches(sequences: Sequences, layout: BatchLayout, ranks: int) -> list[list[Sequences]]:
    """Return each rank's micro-batches. Those of fixed rows all cost the same, so the ranks take them in turn."""
    if layout.rows is None:
        shares = (sequences[lines] for lines in assign_to_ranks(sequences, layout, ranks))
        return [[share[lines] for lines in micro_batches(share, layout)] for share in shares]
    height, length = layout.rows
    rows = pack(sequences.sizes, length) if sequences.rows is None else sequences.rows - sequences.rows[0]
    by_row = np.argsort(rows, kind="stable")
    sequences = replace(sequences, rows=rows % height)[by_row]  # Each micro-batch numbers its rows from 0.
    rows = rows[by_row]
    edges = np.searchsorted(rows, np.arange(0, rows[-1] + height + 1, height))
    batches = [sequences[start:stop] for start, stop in pairwise(edges)]
    return [batches[rank::ranks] for rank in range(ranks)]


def imbalance(sequences: Sequences, layout: BatchLayout, ranks: int) -> float:
    """Return the slowest rank's cost over the mean."""
    costs = layout.costs(sequences)
    return float(np.bincount(level(costs, ranks), costs).max() / (costs.sum() / ranks))


def micro_batches(sequences: Sequences, layout: BatchLayout) -> list[Integers]:
    """Return each micro-batch's lines, longest first so that like lengths lie together. An overlong one goes alone."""
    order = np.arange(len(sequences)) if layout.in_order else np.argsort(-sequences.longest, kind="stable")
    sequences = sequences[order]
    ends = sequences.sizes.cumsum()
    above_barrier = int((sequences.longest > layout.barrier).sum()) if layout.barrier else 0
    rows_each = 1 if sequences.group_sizes is None else int(sequences.group_sizes.max(initial=1))
    batches = []
    start = 0
    while start < len(sequences):
        if layout.one_by_one:
            stop = start + 1
        elif layout.padded:
            stop = start + layout.micro_tokens // (int(sequences.longest[start]) * rows_each)
        else:
            tokens_before = ends[start] - sequences.sizes[start]
            stop = int(np.searchsorted(ends, tokens_before + layout.micro_tokens, "right"))
        if start < above_barrier:
            stop = min(stop, above_barrier)
        stop = max(stop, start + 1)
        batches.append(order[start:stop])
        start = stop
    return batches


def filler_size(tokens: int) -> int:
    """Return what rounds `tokens` up to one of eight sizes in each doubling."""
    spacing = max(16, 1 << max(tokens.bit_length() - 4, 0))
    return -tokens % spacing
