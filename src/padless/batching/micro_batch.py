"""A micro-batch: the tensors of one forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padless.batching.assignment import BatchLayout, filler_size
from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Integers
from padless.planning.host_batch import HostBatch

_NONE, _CPU = torch.zeros(0, dtype=torch.long), torch.device("cpu")


@dataclass(frozen=True)
class MicroBatch:
    """Token tensors are flat, [T]. In the padded layout they hold `len(lengths)` rows of equal width, end to end.

    In fixed rows they are [rows, length], and all places count through the rows, end to end.
    """

    input_ids: Tensor
    position_ids: Tensor
    segment_ids: Tensor  # int32. The sequence of each token; -1 on padding.
    cu_seqlens: Tensor  # int32, [sequences + 1]
    target_places: Tensor  # [targets] The tokens at which a target is predicted,
    target_ids: Tensor  # [targets] and that target.
    lengths: Integers  # Of the sequences, and of any filler. On the host.
    padded: bool
    counts: Mapping[str, int]  # What each loss is divided by: the whole step's count, not this micro-batch's.
    # In masked training:
    token_type_ids: Tensor | None = None  # 1 in the second part of a pair.
    pair_places: Tensor = _NONE  # [pairs] The first token of each,
    pair_labels: Tensor = _NONE  # [pairs] and 1 if its second part is from another document.
    source: "MicroBatch | None" = None  # In translation. The tensors above are then the decoder's.
    every_token: bool = False  # Compute even the states that no loss depends on.
    # For each real sequence:
    example_ids: Tensor = _NONE  # Its example's index in the store,
    offsets: Tensor = _NONE  # where its first stored token lies in that example,
    label_ids: Tensor = _NONE  # and, in a mixture, its label's index in `label_names`.
    label_names: Sequence[str] = ()
    place: Callable[[int], str] = str  # From an example's index to its file and line.

    @property
    def labels(self) -> Tensor:
        """What is predicted at each token: in causal training, already shifted."""
        if self.input_ids.is_cpu:  # Where NumPy's calls cost a third of torch's.
            (labels := np.full(self.input_ids.shape, NO_LABEL)).ravel()[self.target_places.numpy()] = (
                self.target_ids.numpy()
            )
            return torch.from_numpy(labels)
        blank = torch.full_like(self.input_ids, NO_LABEL)
        return blank.view(-1).index_copy_(0, self.target_places, self.target_ids).view_as(blank)

    @property
    def max_seqlen(self) -> int:
        return int(self.lengths.max())

    @property
    def piece_labels(self) -> list[str]:
        return [self.label_names[number] for number in self.label_ids.tolist()]

    @property
    def places(self) -> list[str]:
        """Each real sequence's `file:line`."""
        return list(map(self.place, self.example_ids.tolist()))

    def tokens(self) -> HostBatch:
        """Of one that is not padded: back to the host, with any filler as a sequence."""
        host, pairs = self.to("cpu"), np.full(len(self.lengths), NO_LABEL)
        pairs[np.searchsorted(self.lengths.cumsum(), host.pair_places.numpy(), "right")] = host.pair_labels.numpy()
        types = None if host.token_type_ids is None else host.token_type_ids.numpy().ravel()
        ids, labels = host.input_ids.numpy().ravel(), host.labels.numpy().ravel()
        return HostBatch(self.lengths, ids, labels, types, pairs, self.source.tokens() if self.source else None)

    def to(self, device: torch.device | str) -> "MicroBatch":
        values = {part.name: getattr(self, part.name) for part in fields(self)}
        moved: dict[str, Any] = {
            k: on_device(v, torch.device(device)) for k, v in values.items() if isinstance(v, Tensor)
        }
        return replace(self, source=self.source and self.source.to(device), **moved)


def on_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work that is queued there."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device == _CPU and tensor.is_cpu:
        return tensor
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def collate(
    tokens: HostBatch,
    counts: Mapping[str, int],
    layout: BatchLayout,
    device: torch.device,
    rows: Integers | None = None,
    is_side: bool = False,
    **origin: Any,
) -> MicroBatch:
    """Lay out sequences that are given end to end.

    For a layout of fixed rows, `rows` holds each sequence's, rising. `origin` is the fields that tell whence they come.
    """
    if tokens.source:
        origin["source"], is_side = collate(tokens.source, counts, layout, device, None, True), True
    lengths = tokens.lengths
    firsts, size, shape = lengths.cumsum() - lengths, len(tokens.ids), (-1,)
    positions, segments = (
        np.arange(size) - firsts.repeat(lengths),
        np.arange(len(lengths), dtype=np.int32).repeat(lengths),
    )
    (targets,), blank_segment = (tokens.labels != NO_LABEL).nonzero(), -1
    if layout.rows and rows is not None:
        shape, size = layout.rows, layout.rows[0] * layout.rows[1]  # type: ignore[assignment]
        starts = rows * layout.rows[1] + firsts - firsts[np.searchsorted(rows, rows)]
        lengths_with_gaps = np.diff(np.union1d([*starts, *starts + lengths], np.arange(0, size + 1, layout.rows[1])))
        places, lengths = starts.repeat(lengths) + positions, lengths_with_gaps.astype(np.int64)
    elif layout.padded:
        places, size = segments * lengths.max() + positions, len(lengths) * int(lengths.max())
    elif layout.few_sizes and (filler := filler_size(size + is_side) + is_side):  # Two sides both get one.
        places, blank_segment, lengths, size = np.arange(size), len(lengths), np.append(lengths, filler), size + filler
    else:
        places = None

    def spread(values: NDArray[Any], padding: int) -> Tensor:
        if places is not None:
            (laid_out := np.full(size, padding, values.dtype))[places] = values
            values = laid_out
        return on_device(values.reshape(shape), device)

    def moved(chosen: Integers) -> Tensor:
        return on_device(chosen if places is None else places[chosen], device)

    if tokens.types is not None:
        origin["token_type_ids"] = spread(tokens.types, 0)
    if tokens.pairs is not None:
        is_pair = tokens.pairs != NO_LABEL
        origin |= {"pair_places": moved(firsts[is_pair]), "pair_labels": on_device(tokens.pairs[is_pair], device)}
    return MicroBatch(
        input_ids=spread(tokens.ids.astype(np.int64, copy=False), 0),
        position_ids=spread(positions, 0),
        segment_ids=spread(segments, blank_segment),
        cu_seqlens=on_device(np.concatenate(([0], lengths)).cumsum(dtype=np.int32), device),
        target_places=moved(targets),
        target_ids=on_device(tokens.labels[targets], device),
        lengths=lengths,
        padded=layout.padded,
        counts=counts,
        **origin,
    )
