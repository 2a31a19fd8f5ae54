"""A micro-batch: the tensors of one forward pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padless.planning.micro import Layout, filler_size
from padless.planning.pieces import places_in_runs
from padless.store.index import Integers

NO_TARGET = -100


@dataclass(frozen=True)
class MicroBatch:
    """Token tensors are flat, [T]. In the padded layout they hold `len(lengths)` rows of equal width, end to end."""

    input_ids: Tensor
    position_ids: Tensor
    segment_ids: Tensor  # int32. The piece of each token; -1 on padding.
    cu_seqlens: Tensor  # int32, [pieces + 1]
    target_places: Tensor  # [targets] The tokens after which a target comes,
    target_ids: Tensor  # [targets] and that target.
    lengths: Integers  # Of the pieces, and of the filler if there is one. On the host.
    padded: bool
    counts: Mapping[str, int]  # What each loss is divided by: the whole step's count, not this micro-batch's.

    @property
    def labels(self) -> Tensor:
        """The targets, already shifted."""
        return torch.full_like(self.input_ids, NO_TARGET).index_copy(0, self.target_places, self.target_ids)


def on_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work that is queued there."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def blank(lengths: Integers, layout: Layout, device: torch.device, *, trained: bool) -> MicroBatch:
    """Pieces that stand in for data."""
    size = int(lengths.sum())
    return collate(np.zeros(size, np.int64), np.full(size, trained), lengths, {"loss": size}, layout, device)


def collate(
    ids: Integers,
    trained: NDArray[np.bool_],
    lengths: Integers,
    counts: Mapping[str, int],
    layout: Layout,
    device: torch.device,
) -> MicroBatch:
    """Lay out pieces that are given end to end. A piece's first token is never a target, whatever its flag."""
    positions, segments = places_in_runs(lengths), np.repeat(np.arange(len(lengths)), lengths)
    targets = np.flatnonzero(trained & (positions > 0))
    places, size = np.arange(len(ids)), len(ids)
    if layout.padded:
        places, size = segments * lengths.max() + positions, len(lengths) * int(lengths.max())
    elif layout.few_sizes and (filler := filler_size(size)):
        lengths, size = np.append(lengths, filler), size + filler

    def spread(values: Integers, padding: int) -> Integers:
        laid_out = np.full(size, padding)
        laid_out[places] = values
        return laid_out

    def tensor(values: Integers, dtype: type = np.int64) -> Tensor:
        return on_device(values.astype(dtype), device)

    return MicroBatch(
        input_ids=tensor(spread(ids, 0)),
        position_ids=tensor(spread(positions, 0)),
        segment_ids=tensor(spread(segments, -1 if layout.padded else len(lengths) - 1), np.int32),
        cu_seqlens=tensor(np.append(0, lengths.cumsum()), np.int32),
        target_places=tensor(places[targets - 1]),
        target_ids=tensor(ids[targets]),
        lengths=lengths,
        padded=layout.padded,
        counts=counts,
    )
