"""Where the sequences of a flat micro-batch begin and end."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.batching.micro_batch import MicroBatch, SharedPrefixes, on_device
from padless.data.store.index import Integers
from padless.nn.context_parallel import ALONE, ContextGroup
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
_FOR_MODULES = _Grouping(least_share=0.75, short_width=16)  # On a CPU. Each call also reads and casts the weights.
_UNPADDED = _Grouping(least_share=1.0, short_width=0)
_MOST_GATHERED = 2  # The keys of a group of paths, over those that exist.


class Groups:
    """Sequences as rectangles, each row padded on the right. A cell is a token or padding."""

    def __init__(
        self,
        lengths: Integers,
        group_sizes: Sequence[int],
        device: torch.device,
        order: Integers | None = None,
        offsets: Integers | None = None,
        places: Integers | None = None,
    ) -> None:
        """The groups take the sequences in `order`, or else as they lie.

        The last two are for paths, whose tokens lie at `places`, and whose queries begin after `offsets` tokens. Their
        rows are padded on the left too, so that in a group all queries begin in one column.
        """
        starts = lengths.cumsum() - lengths
        offsets = np.zeros_like(lengths) if offsets is None else offsets
        if order is not None:
            lengths, starts, offsets = lengths[order], starts[order], offsets[order]
        first_sequences = np.cumsum(group_sizes) - group_sizes
        query_offsets = np.maximum.reduceat(offsets, first_sequences)
        indents = query_offsets.repeat(group_sizes) - offsets
        widths = np.maximum.reduceat(indents + lengths, first_sequences)
        self.query_offsets: list[int] = query_offsets.tolist()
        self.shapes: list[tuple[int, int]] = list(zip(group_sizes, widths.tolist(), strict=True))
        self._cell_counts = [rows * width for rows, width in self.shapes]
        self._device = device
        self._has_padding = np.minimum.reduceat(lengths, first_sequences) < widths
        self._token_of_cell: Tensor | None = None  # Both stay None if the cells are the tokens as they lie.
        self._cell_of_token: Tensor | None = None
        if self._has_padding.any() or order is not None:
            row_widths = widths.repeat(group_sizes)
            # Each [cells]:
            columns = places_in_runs(row_widths) - indents.repeat(row_widths)
            row_lengths = lengths.repeat(row_widths)
            self._is_token = (columns >= 0) & (columns < row_lengths)
            tokens = starts.repeat(row_widths) + columns.clip(0, row_lengths - 1)  # Padding repeats the nearest token.
            self._token_of_cell = on_device(tokens if places is None else places[tokens], device)
            if places is None:
                cells = np.empty(lengths.sum(), np.int64)
                cells[tokens[self._is_token]] = np.flatnonzero(self._is_token)
                self._cell_of_token = on_device(cells, device)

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

    @cached_property
    def padding_masks(self) -> list[Tensor]:
        """For each group, [sequences, width]: 1 on a token and 0 on padding, as transformers takes it."""
        return [
            torch.ones(shape, dtype=torch.long, device=self._device) if mask is None else mask.view(shape).long()
            for mask, shape in zip(self.token_masks, self.shapes, strict=True)
        ]

    def to_rows(self, flat: Tensor) -> list[Tensor]:
        """Return each group's [sequences, width, ...], from [tokens, ...]. Padding repeats the nearest token."""
        cells = flat if self._token_of_cell is None else flat.index_select(0, self._token_of_cell)
        groups = cells.split(self._cell_counts)
        return [group.unflatten(0, shape) for group, shape in zip(groups, self.shapes, strict=True)]

    def to_flat(self, groups: Sequence[Tensor]) -> Tensor:
        """Return [tokens, ...], from tensors of the shapes that `to_rows` gives."""
        flat_groups = [group.flatten(0, 1) for group in groups]
        cells = torch.cat(flat_groups) if len(flat_groups) > 1 else flat_groups[0]
        return cells if self._cell_of_token is None else cells.index_select(0, self._cell_of_token)

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return each group's [sequences, heads, width, head size], from [tokens, heads, head size]."""
        return [group.transpose(1, 2) for group in self.to_rows(flat)]

    def take(self, flat: Tensor, number: int) -> Tensor:
        """Return one of the groups that `split` gives, of paths."""
        assert self._token_of_cell is not None
        start = sum(self._cell_counts[:number])
        cells = flat.index_select(0, self._token_of_cell[start : start + self._cell_counts[number]])
        return cells.unflatten(0, self.shapes[number]).transpose(1, 2)

    def join(self, groups: Sequence[Tensor]) -> Tensor:
        """Return [tokens, heads, head size], from tensors of the shapes that `split` gives."""
        return self.to_flat([group.transpose(1, 2) for group in groups])


class Block(NamedTuple):
    """Queries that all see the same keys or, if it is causal, the keys up to their own."""

    queries: slice
    keys: slice
    is_causal: bool


class AttentionMetadata:
    """The boundaries of a micro-batch's sequences. It is made once for a forward pass, and handed to every layer."""

    def __init__(self, lengths: Integers, cu_seqlens: Tensor) -> None:
        self.lengths = lengths
        self.cu_seqlens = cu_seqlens
        self.max_seqlen = int(lengths.max())
        self.used_indices: Tensor | None = None  # The tokens whose last states are used, where those are few.
        self.first_tokens: AttentionMetadata | None = None  # As queries, if those are the sequences' first tokens.
        self.paths: PathMetadata | None = None  # The keys' side, if these sequences are suffixes.
        self.memory: AttentionMetadata | None = None  # The sources', if these are an encoder-decoder's targets.
        self.context = ALONE  # The ranks that each hold a slice of the tokens,
        self.tokens = int(lengths.sum())  # which are so many in all.
        self._group_sizes: list[int] | None = None  # Where they have to match another side's.
        self._has_filler = False  # As its last sequence, after others.
        self._chunked: dict[int, AttentionMetadata] = {}

    @staticmethod
    def of(batch: MicroBatch, context: ContextGroup = ALONE) -> "AttentionMetadata":
        metadata = AttentionMetadata(batch.lengths, batch.cu_seqlens)
        metadata.context = context
        is_flat = batch.input_ids.ndim == 1 and not batch.shared  # Otherwise `lengths` are not those of sequences.
        metadata._has_filler = is_flat and len(batch.lengths) > max(1, batch.num_sequences)
        if batch.shared and (batch.shared.tree.trunk or batch.shared.offsets.any()):
            metadata.paths = PathMetadata(batch.shared, batch.lengths)
        return metadata

    @staticmethod
    def paired(source: MicroBatch, target: MicroBatch) -> tuple["AttentionMetadata", "AttentionMetadata"]:
        """Return the metadata of an encoder-decoder's two sides, whose groups hold the same sequences."""
        source_metadata = AttentionMetadata.of(source)
        target_metadata = AttentionMetadata.of(target)
        group_sizes = _group_sizes(source_metadata.lengths + target_metadata.lengths, _FOR_PAIRS)
        source_metadata._group_sizes = group_sizes
        target_metadata._group_sizes = group_sizes
        target_metadata.memory = source_metadata
        return source_metadata, target_metadata

    def in_chunks(self, size: int) -> "AttentionMetadata":
        """Return the metadata of these sequences, each cut into chunks that do not see each other."""
        if size not in self._chunked:
            counts = -(-self.lengths // size)
            lengths = np.minimum(self.lengths.repeat(counts) - size * places_in_runs(counts), size)
            edges = np.append(0, lengths.cumsum()).astype(np.int32)
            self._chunked[size] = AttentionMetadata(lengths, on_device(edges, self.cu_seqlens.device))
            self._chunked[size].context = self.context
        return self._chunked[size]

    def of_first_tokens(self) -> "AttentionMetadata":
        """Return the metadata of one query for each of these sequences, in groups that match theirs."""
        edges = torch.arange(len(self.cu_seqlens), dtype=torch.int32, device=self.cu_seqlens.device)
        queries = AttentionMetadata(np.ones_like(self.lengths), edges)
        queries._group_sizes = _group_sizes(self.lengths, self._grouping_rule)
        return queries

    @cached_property
    def groups(self) -> Groups:
        if self.paths:
            order, group_sizes = self.paths.grouping
            return Groups(self.lengths, group_sizes, self.cu_seqlens.device, order)
        group_sizes = self._group_sizes or _group_sizes(self.lengths, self._grouping_rule)
        return Groups(self.lengths, group_sizes, self.cu_seqlens.device)

    @cached_property
    def module_groups(self) -> Groups:
        """Fewer groups, for the calls of a whole module."""
        return self._groups_for_modules(_FOR_MODULES if self.cu_seqlens.is_cpu else _ON_GPU)

    @cached_property
    def unpadded_groups(self) -> Groups:
        """Groups of sequences of one length, for a module whose result padding would change."""
        return self._groups_for_modules(_UNPADDED)

    def _groups_for_modules(self, rule: _Grouping) -> Groups:
        """A filler is cut up, as a model may lack positions for it."""
        lengths = self.lengths
        if self._has_filler:
            edges = np.append(np.arange(0, lengths[-1], lengths[:-1].max()), lengths[-1])
            lengths = np.concatenate([lengths[:-1], np.diff(edges)])
        return Groups(lengths, _group_sizes(lengths, rule), self.cu_seqlens.device)

    @property
    def _grouping_rule(self) -> _Grouping:
        return _ON_CPU if self.cu_seqlens.is_cpu else _ON_GPU


class PathMetadata(AttentionMetadata):
    """The keys that suffixes see. Its sequences are their whole paths, whose keys lie at `index`."""

    def __init__(self, shared: SharedPrefixes, suffix_lengths: Integers) -> None:
        super().__init__(shared.offsets + suffix_lengths, shared.cu_seqlens_k)
        self.index = shared.key_index
        self.places = shared.key_places
        self._offsets = shared.offsets
        self._suffix_lengths = suffix_lengths
        self._trunk_tokens = shared.tree.trunk_tokens

    @cached_property
    def grouping(self) -> tuple[Integers, list[int]]:
        """Return an order of the suffixes, and the sizes of groups in which both suffixes and prefixes are alike."""
        rule = self._grouping_rule
        classes = np.log1p(self._offsets / rule.short_width) // -np.log(rule.least_share)
        order = np.lexsort([-self._suffix_lengths, classes])
        alike = np.split(self._suffix_lengths[order], np.flatnonzero(np.diff(classes[order])) + 1)
        most_keys = _MOST_GATHERED * (self._trunk_tokens + int(self._suffix_lengths.sum()))
        sizes = []
        start = 0
        for size in (size for lengths in alike for size in _group_sizes(lengths, rule)):
            rows = most_keys // int(self.lengths[order[start : start + size]].max())
            sizes += [min(rows, size - first) for first in range(0, size, rows)]
            start += size
        return order, sizes

    @cached_property
    def groups(self) -> Groups:
        order, group_sizes = self.grouping
        return Groups(self.lengths, group_sizes, self.cu_seqlens.device, order, self._offsets, self.places)

    @cached_property
    def blocks(self) -> list[Block]:
        """Return a causal block for each suffix, and then one for each stretch of a prefix between two forks."""
        held = self._trunk_tokens
        stops = self._suffix_lengths.cumsum()
        starts = stops - self._suffix_lengths
        blocks = [
            Block(slice(start, stop), slice(held + start, held + stop), is_causal=True)
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
        ]
        # The suffixes that go on from a key lie together, since their order is that of a walk through the tree.
        in_prefix = places_in_runs(self.lengths) < self._offsets.repeat(self.lengths)
        first_query = np.full(held + stops[-1], stops[-1])
        last_query = np.zeros_like(first_query)
        np.minimum.at(first_query, self.places[in_prefix], starts.repeat(self._offsets))
        np.maximum.at(last_query, self.places[in_prefix], stops.repeat(self._offsets))
        edges = np.flatnonzero(np.diff(first_query) | np.diff(last_query)) + 1
        for start, stop in pairwise([0, *edges.tolist(), len(first_query)]):
            if last_query[start]:
                queries = slice(int(first_query[start]), int(last_query[start]))
                blocks.append(Block(queries, slice(start, stop), is_causal=False))
        return blocks


def like_lengths(lengths: Integers, device: torch.device) -> list[int]:
    """Return the number of rows in each group, for rows with the longest first."""
    return _group_sizes(lengths, _ON_CPU if device.type == "cpu" else _ON_GPU)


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
