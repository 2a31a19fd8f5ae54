"""Where the pieces of a flat micro-batch begin and end."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from padless.loading.batch import on_device
from padless.planning.pieces import places_in_runs
from padless.store.index import Integers

# A group takes in the next piece while that is at least this share of its longest, or the longest is short anyway.
# A call is cheap on a CPU and padding is not; on a GPU it is the other way round.
_CPU_LIKENESS, _CPU_SHORT = 0.9, 16
_GPU_LIKENESS, _GPU_SHORT = 0.5, 64


@dataclass(frozen=True)
class Groups:
    """Pieces of like length as rectangles, each row padded on the right, where causal attention never looks."""

    shapes: list[tuple[int, int]]  # (pieces, width) of each.
    gather: Tensor | None  # The flat token for each cell of the rectangles. None if they need no padding.
    scatter: Tensor | None  # The cell of each flat token.


class Boundaries:
    """Made once for a forward pass and handed to every layer as an argument."""

    def __init__(self, lengths: Integers, cu_seqlens: Tensor) -> None:
        self.lengths, self.cu_seqlens, self.longest = lengths, cu_seqlens, int(lengths.max())

    @cached_property
    def groups(self) -> Groups:
        device = self.cu_seqlens.device
        likeness, short = (_CPU_LIKENESS, _CPU_SHORT) if device.type == "cpu" else (_GPU_LIKENESS, _GPU_SHORT)
        shapes: list[tuple[int, int]] = []
        for length in self.lengths.tolist():  # The planner puts the longest first; any other order only costs calls.
            count, width = shapes[-1] if shapes else (0, 0)
            if length <= width and (length >= likeness * width or width <= short):
                shapes[-1] = (count + 1, width)
            else:
                shapes.append((1, length))
        counts, widths = np.array(shapes).T
        widths = np.repeat(widths, counts)
        if (widths == self.lengths).all():
            return Groups(shapes, None, None)
        columns = places_in_runs(widths)
        lengths = np.repeat(self.lengths, widths)
        gather = np.repeat(self.lengths.cumsum() - self.lengths, widths) + np.minimum(columns, lengths - 1)
        scatter = np.flatnonzero(columns < lengths)
        return Groups(shapes, on_device(gather, device), on_device(scatter, device))
