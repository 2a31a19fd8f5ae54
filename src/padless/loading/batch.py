"""A micro-batch: the tensors of one forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padless.planning.micro import Layout, filler_size
from padless.store.index import Integers

NO_TARGET = -100


_NONE, _CPU = torch.zeros(0, dtype=torch.long), torch.device("cpu")


@dataclass(frozen=True)
class MicroBatch:
    """Token tensors are flat, [T]. In the padded layout they hold `len(lengths)` rows of equal width, end to end.

    In fixed rows they are [rows, length], and all places count through the rows, end to end.
    """

    input_ids: Tensor
    position_ids: Tensor
    segment_ids: Tensor  # int32. The piece of each token; -1 on padding.
    cu_seqlens: Tensor  # int32, [pieces + 1]
    target_places: Tensor  # [targets] The tokens after which a target comes,
    target_ids: Tensor  # [targets] and that target.
    lengths: Integers  # Of the pieces, and of any filler. On the host.
    padded: bool
    counts: Mapping[str, int]  # What each loss is divided by: the whole step's count, not this micro-batch's.
    # For each real piece:
    example_ids: Tensor = _NONE  # Its example's index in the store,
    offsets: Tensor = _NONE  # where its first stored token lies in that example,
    label_ids: Tensor = _NONE  # and, in a mixture, its label's index in `label_names`.
    label_names: Sequence[str] = ()
    place: Callable[[int], str] = str  # From an example's index to its file and line.

    @property
    def labels(self) -> Tensor:
        """The targets, already shifted."""
        if self.input_ids.is_cpu:  # Where NumPy's calls cost a third of torch's.
            (labels := np.full(self.input_ids.shape, NO_TARGET)).ravel()[self.target_places.numpy()] = (
                self.target_ids.numpy()
            )
            return torch.from_numpy(labels)
        blank = torch.full_like(self.input_ids, NO_TARGET)
        return blank.view(-1).index_copy_(0, self.target_places, self.target_ids).view_as(blank)

    @property
    def max_seqlen(self) -> int:
        return int(self.lengths.max())

    @property
    def piece_labels(self) -> list[str]:
        return [self.label_names[number] for number in self.label_ids.tolist()]

    @property
    def places(self) -> list[str]:
        """Each real piece's `file:line`."""
        return list(map(self.place, self.example_ids.tolist()))

    def to(self, device: torch.device | str) -> "MicroBatch":
        values = {part.name: getattr(self, part.name) for part in fields(self)}
        moved: dict[str, Any] = {
            k: on_device(v, torch.device(device)) for k, v in values.items() if isinstance(v, Tensor)
        }
        return replace(self, **moved)


def on_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work that is queued there."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device == _CPU and tensor.is_cpu:
        return tensor
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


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
    rows: Integers | None = None,
    **origin: Any,
) -> MicroBatch:
    """Lay out pieces that are given end to end. A piece's first token is never a target, whatever its flag.

    For a layout of fixed rows, `rows` holds each piece's, rising. `origin` is the fields that tell whence they come.
    """
    firsts, size, shape = lengths.cumsum() - lengths, len(ids), (-1,)
    positions, segments = (
        np.arange(size) - firsts.repeat(lengths),
        np.arange(len(lengths), dtype=np.int32).repeat(lengths),
    )
    (trained := trained.copy())[firsts] = False
    (targets,), blank_segment = trained.nonzero(), -1
    if layout.rows and rows is not None:
        shape, size = layout.rows, layout.rows[0] * layout.rows[1]  # type: ignore[assignment]
        starts = rows * layout.rows[1] + firsts - firsts[np.searchsorted(rows, rows)]
        lengths_with_gaps = np.diff(np.union1d([*starts, *starts + lengths], np.arange(0, size + 1, layout.rows[1])))
        places, lengths = starts.repeat(lengths) + positions, lengths_with_gaps.astype(np.int64)
    elif layout.padded:
        places, size = segments * lengths.max() + positions, len(lengths) * int(lengths.max())
    elif layout.few_sizes and (filler := filler_size(size)):
        places, blank_segment, lengths, size = np.arange(size), len(lengths), np.append(lengths, filler), size + filler
    else:
        places = None

    def spread(values: NDArray[Any], padding: int) -> Tensor:
        if places is not None:
            (laid_out := np.full(size, padding, values.dtype))[places] = values
            values = laid_out
        return on_device(values.reshape(shape), device)

    return MicroBatch(
        input_ids=spread(ids := ids.astype(np.int64, copy=False), 0),
        position_ids=spread(positions, 0),
        segment_ids=spread(segments, blank_segment),
        cu_seqlens=on_device(np.concatenate(([0], lengths)).cumsum(dtype=np.int32), device),
        target_places=on_device(targets - 1 if places is None else places[targets - 1], device),
        target_ids=on_device(ids[targets], device),
        lengths=lengths,
        padded=layout.padded,
        counts=counts,
        **origin,
    )
