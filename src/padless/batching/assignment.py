"""A step's pieces to ranks and micro-batches. Nothing here changes a step's result."""

import heapq
import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from padless.planning.packing import pack
from padless.planning.sequences import Pieces


@dataclass(frozen=True)
class Layout:
    micro_tokens: int
    padded: bool = False  # One row a piece, for a model that fails the probe.
    barrier: int | None = None  # Pieces longer than this never share a micro-batch with the others.
    few_sizes: bool = False  # Add a filler, for a device that chooses or compiles kernels anew for each shape.
    attention_par: float = math.inf  # The length at which a piece's attention costs as much as all else.
    in_order: bool = False  # Keep the pieces as they come, though like lengths together are faster.
    rows: tuple[int, int] | None = None  # Each micro-batch is so many rows of this length.
    one_by_one: bool = False  # One piece a micro-batch, for a model whose result even padding would change.

    def costs(self, pieces: Pieces) -> NDArray[np.float64]:
        return pieces.sizes * (1 + pieces.sizes / self.attention_par)


def deal(pieces: Pieces, layout: Layout, ranks: int) -> list[Pieces]:
    """Each rank's share: the costliest piece that is left goes to the rank that has least."""
    if ranks == 1:
        return [pieces]
    costliest = np.argsort(-pieces.sizes, kind="stable")
    loads, shares = [(0.0, rank) for rank in range(ranks)], [list[int]() for _ in range(ranks)]
    for place, cost in zip(costliest.tolist(), layout.costs(pieces)[costliest].tolist(), strict=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        shares[rank].append(place)
    return [pieces[np.array(sorted(share), np.intp)] for share in shares]


def passes(pieces: Pieces, layout: Layout, ranks: int) -> list[list[Pieces]]:
    """Each rank's micro-batches. Those of fixed rows all cost the same, so they are dealt in turn."""
    if layout.rows is None:
        return [micro_batches(share, layout) for share in deal(pieces, layout, ranks)]
    height, length = layout.rows
    rows = pack(pieces.sizes, length) if pieces.rows is None else pieces.rows - pieces.rows[0]
    pieces, rows = replace(pieces, rows=rows % height)[np.argsort(rows, kind="stable")], np.sort(rows)
    edges = np.searchsorted(rows, np.arange(0, rows[-1] + height + 1, height))
    batches = [pieces[start:stop] for start, stop in pairwise(edges)]
    return [batches[rank::ranks] for rank in range(ranks)]


def imbalance(shares: list[Pieces], layout: Layout) -> float:
    """The slowest rank's cost over the mean."""
    costs = [layout.costs(share).sum() for share in shares]
    return float(max(costs) / np.mean(costs))


def micro_batches(pieces: Pieces, layout: Layout) -> list[Pieces]:
    """Longest first, so that like lengths lie together. A piece above `micro_tokens` goes alone."""
    if not layout.in_order:
        pieces = pieces[np.argsort(-pieces.sizes, kind="stable")]
    ends = pieces.sizes.cumsum()
    above = int((pieces.sizes > layout.barrier).sum()) if layout.barrier else 0
    batches, start = [], 0
    while start < len(pieces):
        longest = int(pieces.sizes[start])
        if layout.one_by_one:
            stop = start + 1
        elif layout.padded:
            stop = start + layout.micro_tokens // longest
        else:
            stop = int(np.searchsorted(ends, ends[start] - longest + layout.micro_tokens, "right"))
        stop = max(start + 1, min(stop, above) if start < above else stop)
        batches.append(pieces[start:stop])
        start = stop
    return batches


def filler_size(tokens: int) -> int:
    """What rounds `tokens` up to one of eight sizes in each doubling."""
    return -tokens % max(16, 1 << max(tokens.bit_length() - 4, 0))
