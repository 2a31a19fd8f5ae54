"""Where the sequences of a flat micro-batch begin and end."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.batching.micro_batch import MicroBatch, on_device
from padless.data.store.index import Integers
from padless.planning.sequences import places_in_runs


class _Grouping(NamedTuple):
    """When a group takes in the next sequence."""

    least_share: float  # If that is at least this share of the group's width,
    short_width: int  # or the group is no wider than this anyway.


# A call is cheap on a CPU and padding is not; on a GPU it is the other way round.
_ON_CPU = _Grouping(least_share=0.9, short_width=16)
_ON_GPU = _Grouping(least_share=0.5, short_width=64)
# Sentences are so short that a call costs more than their padding, on any device.
_FOR_PAIRS = _Grouping(least_share=0.6, short_width=16)


class Groups:
    """Consecutive sequences as rectangles, each row padded on the right. A cell is a token or padding."""

    def __init__(self, lengths: Integers, group_sizes: Sequence[int], device: torch.device) -> None:
        first_sequences = np.cumsum(group_sizes) - group_sizes
        widths = np.maximum.reduceat(lengths, first_sequences)
        self.shapes: list[tuple[int, int]] = list(zip(group_sizes, widths.tolist(), strict=True))
        self._cell_counts = [rows * width for rows, width in self.shapes]
        self._device = device
        self._has_padding = np.minimum.reduceat(lengths, first_sequences) < widths
        self._token_of_cell: Tensor | None = None  # Both stay None if no group has padding.
        self._cell_of_token: Tensor | None = None
        if self._has_padding.any():
            row_widths = widths.repeat(group_sizes)
            # Each [cells]:
            columns = places_in_runs(row_widths)
            row_lengths = lengths.repeat(row_widths)
            row_starts = (lengths.cumsum() - lengths).repeat(row_widths)
            self._is_token = columns < row_lengths
            # Padding repeats its row's last token.
            self._token_of_cell = on_device(row_starts + np.minimum(columns, row_lengths - 1), device)
            self._cell_of_token = on_device(np.flatnonzero(self._is_token), device)

    @cached_property
    def token_masks(self) -> list[Tensor | None]:
        """For each group, [sequences, 1, 1, width]: the cells that hold a token. None for a group without padding."""
        if self._token_of_cell is None:
            return [None] * len(self.shapes)
        flat_masks = on_device(self._is_token, self._device).split(self._cell_counts)
        return [
            mask.view(rows, 1, 1, width) if has_padding else None
            for mask, (rows, width), has_padding in zip(flat_masks, self.shapes, self._has_padding, strict=True)
        ]

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return each group's [sequences, heads, width, head size], from [tokens, heads, head size]."""
        cells = flat if self._token_of_cell is None else flat.index_select(0, self._token_of_cell)
        groups = cells.split(self._cell_counts)
        return [group.unflatten(0, shape).transpose(1, 2) for group, shape in zip(groups, self.shapes, strict=True)]

    def join(self, groups: Sequence[Tensor]) -> Tensor:
        """Return [tokens, heads, head size], from tensors of the shapes that `split` gives."""
        flat_groups = [group.transpose(1, 2).flatten(0, 1) for group in groups]
        cells = torch.cat(flat_groups) if len(flat_groups) > 1 else flat_groups[0]
        return cells if self._cell_of_token is None else cells.index_select(0, self._cell_of_token)


class AttentionMetadata:
    """The boundaries of a micro-batch's sequences. It is made once for a forward pass, and handed to every layer."""

    def __init__(self, lengths: Integers, cu_seqlens: Tensor) -> None:
        self.lengths = lengths
        self.cu_seqlens = cu_seqlens
        self.max_seqlen = int(lengths.max())
        self.used_indices: Tensor | None = None  # The tokens whose last states are used, where those are few.
        self._group_sizes: list[int] | None = None  # Where they have to match another side's.

    @staticmethod
    def paired(source: MicroBatch, target: MicroBatch) -> tuple["AttentionMetadata", "AttentionMetadata"]:
        """Return the metadata of an encoder-decoder's two sides, whose groups hold the same sequences."""
        source_metadata = AttentionMetadata(source.lengths, source.cu_seqlens)
        target_metadata = AttentionMetadata(target.lengths, target.cu_seqlens)
        group_sizes = _group_sizes(source.lengths + target.lengths, _FOR_PAIRS)
        source_metadata._group_sizes = group_sizes
        target_metadata._group_sizes = group_sizes
        return source_metadata, target_metadata

    @cached_property
    def groups(self) -> Groups:
        grouping = _ON_CPU if self.cu_seqlens.is_cpu else _ON_GPU
        group_sizes = self._group_sizes or _group_sizes(self.lengths, grouping)
        return Groups(self.lengths, group_sizes, self.cu_seqlens.device)


def _group_sizes(lengths: Integers, grouping: _Grouping) -> list[int]:
    """Return the number of sequences in each group. Batching puts the longest first; another order only costs calls."""
    sizes: list[int] = []
    width = 0
    for length in lengths.tolist():
        is_similar = length >= grouping.least_share * width or width <= grouping.short_width
        if length <= width and is_similar:
            sizes[-1] += 1
        else:
            sizes.append(1)
            width = length
    return sizes
