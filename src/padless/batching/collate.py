"""Sequences on the host to a micro-batch in one of three layouts: flat, padded, or fixed rows.

A flat one may hold the suffixes of a `PrefixTree`, in place of whole sequences.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padless.batching.assignment import BatchLayout, filler_size
from padless.batching.micro_batch import MicroBatch, SharedPrefixes, Targets, on_device
from padless.batching.prefix_tree import PrefixTree
from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Integers
from padless.planning.host_batch import HostBatch
from padless.planning.sequences import places_in_runs


@dataclass(frozen=True)
class Origin:
    """Where each sequence of a batch comes from. A filler's is empty."""

    examples: Integers
    offsets: Integers
    label_ids: Integers
    label_names: Sequence[str] = ()
    place: Callable[[int], str] = str
    rows: Integers | None = None  # For a layout of fixed rows: the row that each is packed into, rising.


@dataclass(frozen=True)
class _Grid:
    """Where a batch's tokens go in its tensors."""

    size: int
    lengths: Integers  # With any filler, or any gaps in rows.
    token_indices: Integers | None = None  # None if the tokens fill the tensors as they are.
    shape: tuple[int, ...] = (-1,)
    blank_segment: int = -1


def collate(
    host: HostBatch,
    counts: Mapping[str, int],
    layout: BatchLayout,
    device: torch.device,
    origin: Origin | None = None,
    *,
    tree: PrefixTree | None = None,
    is_source: bool = False,
) -> MicroBatch:
    """Lay the sequences out on the device. `counts` are the denominators of their step's losses."""
    ids = host.ids[tree.suffix_tokens()] if tree else host.ids
    lengths = tree.lengths if tree else host.lengths
    positions = places_in_runs(lengths)
    if tree:
        positions += tree.offsets.repeat(lengths)
    segments = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    if layout.rows and origin and origin.rows is not None:
        grid = _rows_grid(lengths, positions, origin.rows, layout.rows)
    elif layout.padded:
        width = int(lengths.max())
        grid = _Grid(len(lengths) * width, lengths, segments * width + positions)
    elif layout.few_sizes:
        grid = _filled_grid(lengths, needs_filler=is_source or host.source is not None)
    else:
        grid = _Grid(len(ids), lengths)

    def laid_out(values: NDArray[Any], padding: int) -> Tensor:
        if grid.token_indices is not None:
            cells = np.full(grid.size, padding, values.dtype)
            cells[grid.token_indices] = values
            values = cells
        return on_device(values.reshape(grid.shape), device)

    def targets_at(tokens: Integers, labels: Integers) -> Targets:
        places = tree.places if tree else grid.token_indices
        return Targets(on_device(tokens if places is None else places[tokens], device), on_device(labels, device))

    (predicting,) = (host.labels != NO_LABEL).nonzero()
    optional: dict[str, Any] = {}
    if tree:
        optional["shared"] = _shared_prefixes(host, tree, predicting, grid.lengths, device)
    if host.source is not None:
        optional["source"] = collate(host.source, counts, layout, device, is_source=True)
    if host.token_type_ids is not None:
        optional["token_type_ids"] = laid_out(host.token_type_ids, 0)
    if host.sequence_labels is not None:
        is_labelled = host.sequence_labels != NO_LABEL
        firsts = host.lengths.cumsum() - host.lengths
        optional["sequence_targets"] = targets_at(firsts[is_labelled], host.sequence_labels[is_labelled])
    if origin:
        optional["example_ids"] = on_device(origin.examples, device)
        optional["offsets"] = on_device(origin.offsets, device)
        optional["label_ids"] = on_device(origin.label_ids, device)
        optional["label_names"] = origin.label_names
        optional["place"] = origin.place
    return MicroBatch(
        input_ids=laid_out(ids.astype(np.int64, copy=False), 0),
        position_ids=laid_out(positions, 0),
        segment_ids=laid_out(segments, grid.blank_segment),
        cu_seqlens=on_device(np.concatenate(([0], grid.lengths)).cumsum(dtype=np.int32), device),
        lengths=grid.lengths,
        num_sequences=len(origin.examples) if origin else len(host.lengths),
        padded=layout.padded,
        targets=targets_at(predicting, host.labels[predicting]),
        counts=counts,
        own_count=int(host.loss_counts["loss"].sum()) if "loss" in host.loss_counts else len(predicting),
        extras={name: on_device(values, device) for name, values in host.extras.items()},
        **optional,
    )


def _shared_prefixes(
    host: HostBatch, tree: PrefixTree, predicting: Integers, lengths: Integers, device: torch.device
) -> SharedPrefixes:
    """`lengths` are those of the suffixes, and of any filler."""
    offsets = np.zeros_like(lengths)
    offsets[: len(tree.offsets)] = tree.offsets
    filler_places = tree.trunk_tokens + np.arange(tree.lengths.sum(), lengths.sum())
    key_places = np.concatenate([tree.path_places(), filler_places])
    return SharedPrefixes(
        tree=tree,
        sequences=host,
        target_sequences=on_device(np.searchsorted(host.lengths.cumsum(), predicting, "right"), device),
        offsets=offsets,
        key_places=key_places,
        key_index=on_device(key_places, device),
        cu_seqlens_k=on_device(np.concatenate(([0], offsets + lengths)).cumsum(dtype=np.int32), device),
    )


def _rows_grid(lengths: Integers, positions: Integers, rows: Integers, shape: tuple[int, int]) -> _Grid:
    height, width = shape
    firsts = lengths.cumsum() - lengths
    starts = rows * width + firsts - firsts[np.searchsorted(rows, rows)]
    edges = np.union1d([*starts, *starts + lengths], np.arange(0, height * width + 1, width))
    return _Grid(height * width, np.diff(edges).astype(np.int64), starts.repeat(lengths) + positions, shape)


def _filled_grid(lengths: Integers, *, needs_filler: bool) -> _Grid:
    """Round the tokens up with one more sequence. The two sides of an encoder-decoder must both have one."""
    tokens = int(lengths.sum())
    least = 1 if needs_filler else 0
    filler = least + filler_size(tokens + least)
    if not filler:
        return _Grid(tokens, lengths)
    return _Grid(tokens + filler, np.append(lengths, filler), np.arange(tokens), blank_segment=len(lengths))
