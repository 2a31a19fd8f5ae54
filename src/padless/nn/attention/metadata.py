"""Where the sequences of a flat micro-batch begin and end."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from padless.batching.micro_batch import MicroBatch, on_device
from padless.data.store.index import Integers
from padless.planning.sequences import places_in_runs

# A group takes in the next sequence while that is at least this share of its longest, or the longest is short anyway.
# A call is cheap on a CPU and padding is not; on a GPU it is the other way round.
_CPU_LIKENESS, _CPU_SHORT = 0.9, 16
_GPU_LIKENESS, _GPU_SHORT = 0.5, 64
_PAIR_LIKENESS = 0.6  # Sentences are so short that a call costs more than their padding, on any device.


class Groups:
    """Runs of so many sequences as rectangles, each row padded on the right, where causal attention never looks."""

    def __init__(self, lengths: Integers, counts: Sequence[int], device: torch.device) -> None:
        firsts = np.cumsum(counts) - counts
        widths = np.maximum.reduceat(lengths, firsts)
        self.shapes: list[tuple[int, int]] = list(zip(counts, widths.tolist(), strict=True))
        self._cells, self._device = [count * width for count, width in self.shapes], device
        self._is_padded = np.minimum.reduceat(lengths, firsts) < widths
        self._gather = self._scatter = None  # The flat token for each cell, and the cell of each flat token.
        if self._is_padded.any():
            columns, ends = places_in_runs(widths := widths.repeat(counts)), lengths.repeat(widths)
            self._is_real = columns < ends
            self._gather = on_device(
                (lengths.cumsum() - lengths).repeat(widths) + np.minimum(columns, ends - 1), device
            )
            self._scatter = on_device(np.flatnonzero(self._is_real), device)

    @cached_property
    def reals(self) -> list[Tensor | None]:
        """Of each, [sequences, 1, 1, width]: the cells that are no padding. None where all are."""
        if self._gather is None:
            return [None] * len(self.shapes)
        parts = zip(
            on_device(self._is_real, self._device).split(self._cells), self.shapes, self._is_padded, strict=True
        )
        return [part.view(count, 1, 1, width) if is_padded else None for part, (count, width), is_padded in parts]

    def split(self, flat: Tensor) -> list[Tensor]:
        """From [tokens, heads, size] to [sequences, heads, width, size] for each."""
        parts = (flat if self._gather is None else flat.index_select(0, self._gather)).split(self._cells)
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        cells = [part.transpose(1, 2).flatten(0, 1) for part in parts]
        flat = torch.cat(cells) if len(cells) > 1 else cells[0]
        return flat if self._scatter is None else flat.index_select(0, self._scatter)


class AttentionMetadata:
    """Made once for a forward pass and handed to every layer as an argument."""

    def __init__(self, lengths: Integers, cu_seqlens: Tensor) -> None:
        self.lengths, self.cu_seqlens, self.longest = lengths, cu_seqlens, int(lengths.max())
        self.used_indices: Tensor | None = None  # The tokens whose last states are used, where those are few.

    @staticmethod
    def paired(source: MicroBatch, target: MicroBatch) -> tuple["AttentionMetadata", "AttentionMetadata"]:
        """The two sides of a micro-batch, whose groups hold the same sequences."""
        sides = (
            AttentionMetadata(source.lengths, source.cu_seqlens),
            AttentionMetadata(target.lengths, target.cu_seqlens),
        )
        sides[0]._counts = sides[1]._counts = _runs(source.lengths + target.lengths, _PAIR_LIKENESS, _CPU_SHORT)
        return sides

    @cached_property
    def _counts(self) -> list[int]:
        return _runs(
            self.lengths, *((_CPU_LIKENESS, _CPU_SHORT) if self.cu_seqlens.is_cpu else (_GPU_LIKENESS, _GPU_SHORT))
        )

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.lengths, self._counts, self.cu_seqlens.device)


def _runs(lengths: Integers, likeness: float, short: float) -> list[int]:
    """The planner puts the longest first; any other order only costs calls."""
    counts, width = list[int](), 0
    for length in lengths.tolist():
        if length <= width and (length >= likeness * width or width <= short):
            counts[-1] += 1
        else:
            counts.append(1)
            width = length
    return counts
