"""A micro-batch: the tensors of one forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padless.batching.prefix_tree import PrefixTree, Trunk
from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Integers
from padless.errors import UserError
from padless.planning.host_batch import HostBatch

_EMPTY = torch.zeros(0, dtype=torch.long)
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Targets:
    """What is predicted, and at which tokens."""

    indices: Tensor = _EMPTY  # [targets] Of the tokens, counted through any trunk and the micro-batch. One may repeat.
    ids: Tensor = _EMPTY  # [targets]

    def __len__(self) -> int:
        return len(self.ids)

    def to(self, device: torch.device) -> "Targets":
        return Targets(on_device(self.indices, device), on_device(self.ids, device))


@dataclass(frozen=True)
class SharedPrefixes:
    """How a micro-batch's suffixes continue their prefixes. Any filler is one more suffix, which has no prefix."""

    tree: PrefixTree
    sequences: HostBatch  # Whole.
    target_sequences: Tensor
    offsets: Integers  # The tokens before each suffix. On the host.
    key_places: Integers  # Of each suffix's whole path, end to end. On the host,
    key_index: Tensor  # and on the device.
    cu_seqlens_k: Tensor  # int32. The edges of those paths.

    def to(self, device: torch.device) -> "SharedPrefixes":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: on_device(value, device) for name, value in tensors.items()})  # type: ignore[arg-type]


@dataclass(frozen=True)
class MicroBatch:
    """Token tensors are flat, [tokens]. In the padded layout they hold `len(lengths)` rows of one width, end to end.

    In fixed rows they are [rows, length], and all indices count through the rows, end to end. With `shared` prefixes
    they hold suffixes in place of sequences, and `lengths`, `cu_seqlens` and `segment_ids` are the suffixes' too.
    """

    input_ids: Tensor
    position_ids: Tensor
    segment_ids: Tensor  # int32. The sequence of each token; -1 on padding.
    cu_seqlens: Tensor  # int32, [len(lengths) + 1]
    lengths: Integers  # Of the sequences, and of any filler after them. On the host.
    num_sequences: int  # Without filler.
    padded: bool
    targets: Targets
    counts: Mapping[str, int]  # What each loss is divided by: the whole step's count, on all ranks.
    own_count: int  # This micro-batch's part of `counts["loss"]`.
    token_type_ids: Tensor | None = None
    sequence_targets: Targets = Targets()  # Classes of whole sequences, each predicted at its sequence's first token.
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # Each [num_sequences], such as a label.
    statistics: Mapping[str, Tensor] = field(default_factory=dict)  # `Task.step_statistics`, of the whole step.
    source: "MicroBatch | None" = None  # For an encoder-decoder. The other tensors are then the decoder's.
    shared: SharedPrefixes | None = None
    opens: Trunk | None = None  # Its tokens are this trunk's. It has no target, and its backward pass waits.
    closes: Trunk | None = None  # It computes nothing, and its backward pass is this trunk's.
    # For each sequence that comes from stored data:
    example_ids: Tensor = _EMPTY  # Its example's index in the store,
    offsets: Tensor = _EMPTY  # where its first stored token lies in that example,
    label_ids: Tensor = _EMPTY  # and, in a mixture, its label's index in `label_names`.
    label_names: Sequence[str] = ()
    place: Callable[[int], str] = str  # From an example's index to its file and line.

    @property
    def labels(self) -> Tensor:
        """What is predicted at each token, or -100. For a causal model they are already shifted."""
        if self.shared:
            raise UserError(
                "This micro-batch shares prefixes, so a token may predict several targets, and it has no `labels`. "
                "Give it to `padless.wrap(model)`, or read `targets`, or pass share_prefixes=False."
            )
        if self.input_ids.is_cpu:  # Where NumPy's calls cost a third of torch's.
            labels = np.full(self.input_ids.shape, NO_LABEL)
            labels.ravel()[self.targets.indices.numpy()] = self.targets.ids.numpy()
            return torch.from_numpy(labels)
        blank = torch.full_like(self.input_ids, NO_LABEL)
        return blank.view(-1).index_copy_(0, self.targets.indices, self.targets.ids).view_as(blank)

    @property
    def target_sequences(self) -> Tensor:
        """[targets] The sequence that each target belongs to."""
        if self.shared:
            return self.shared.target_sequences
        return self.segment_ids.flatten()[self.targets.indices]

    @property
    def max_seqlen(self) -> int:
        return int(self.lengths.max())

    @property
    def computed_spans(self) -> tuple[Integers, Integers]:
        """The first position and the length of each run of real tokens that the model computes."""
        if self.shared:
            return self.shared.tree.offsets, self.shared.tree.lengths
        lengths = self.lengths[: self.num_sequences]  # A filler comes after the sequences.
        return np.zeros_like(lengths), lengths

    @property
    def pair_places(self) -> Tensor:
        """The first token of each sentence pair."""
        return self.sequence_targets.indices

    @property
    def pair_labels(self) -> Tensor:
        """For each sentence pair, 1 if its second part is from another document."""
        return self.sequence_targets.ids

    @property
    def piece_labels(self) -> list[str]:
        """In a mixture, the label of each sequence's source."""
        return [self.label_names[number] for number in self.label_ids.tolist()]

    @property
    def places(self) -> list[str]:
        """The `file:line` of each sequence's record."""
        return [self.place(example) for example in self.example_ids.tolist()]

    def to_host_batch(self) -> HostBatch:
        """Return the model's inputs and targets, with any filler as a sequence. The batch must not be padded."""
        if self.shared:
            return self.shared.sequences
        host = self.to("cpu")
        sequence_labels = np.full(len(self.lengths), NO_LABEL)
        labelled = np.searchsorted(self.lengths.cumsum(), host.sequence_targets.indices.numpy(), "right")
        sequence_labels[labelled] = host.sequence_targets.ids.numpy()
        return HostBatch(
            lengths=self.lengths,
            ids=host.input_ids.numpy().ravel(),
            labels=host.labels.numpy().ravel(),
            token_type_ids=None if host.token_type_ids is None else host.token_type_ids.numpy().ravel(),
            sequence_labels=sequence_labels,
            source=None if self.source is None else self.source.to_host_batch(),
        )

    def to(self, device: torch.device | str) -> "MicroBatch":
        device = torch.device(device)
        moved: dict[str, Any] = {"extras": {name: on_device(values, device) for name, values in self.extras.items()}}
        for name in (part.name for part in fields(self)):
            value = getattr(self, name)
            if isinstance(value, Tensor):
                moved[name] = on_device(value, device)
            elif isinstance(value, Targets | SharedPrefixes | MicroBatch):
                moved[name] = value.to(device)
        return replace(self, **moved)


def on_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Return the values on the device. A copy to a GPU goes through pinned memory, so it waits for no queued work."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device == _CPU and tensor.is_cpu:
        return tensor
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
