"""The tokens of planned sequences, as NumPy arrays on the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Integers
from padless.data.store.shards import Shard
from padless.planning.sequences import Sequences, places_in_runs

Columns = Mapping[str, NDArray[Any]]


class Readable(Protocol):
    """Stored examples, by their numbers."""

    def locate(self, example: int) -> tuple[Shard, int]:
        """Return the example's shard, and its number there."""

    def place(self, example: int) -> str:
        """Return the `file:line` of the example's record."""


@dataclass(frozen=True)
class HostBatch:
    """Sequences end to end. Indexing it selects sequences."""

    lengths: Integers  # [sequences]
    ids: Integers  # [tokens]
    labels: Integers  # [tokens] What is predicted at each token, or NO_LABEL.
    token_type_ids: Integers | None = None  # [tokens]
    sequence_labels: Integers | None = None  # [sequences] A class that is predicted at the first token, or NO_LABEL.
    source: "HostBatch | None" = None  # For an encoder-decoder. The other fields are then the decoder's.
    extras: Columns = field(default_factory=dict)  # Each [sequences]. They reach the task as `MicroBatch.extras`.
    # Each [sequences]: what a sequence adds to the denominator of a loss. That of "loss" is by default its targets.
    loss_counts: Columns = field(default_factory=dict)

    @staticmethod
    def shifted(ids: Integers, trained: NDArray[np.bool_], lengths: Integers) -> "HostBatch":
        """Let each token predict the next, if that is trained. A sequence's first never is, whatever its flag."""
        labels = np.full(len(ids), NO_LABEL)
        np.copyto(labels[:-1], ids[1:], where=trained[1:])
        labels[lengths.cumsum() - 1] = NO_LABEL
        return HostBatch(lengths, ids, labels)

    @staticmethod
    def filler() -> "HostBatch":
        """Return one short sequence with no target."""
        return HostBatch.shifted(np.zeros(2, np.int64), np.zeros(2, bool), np.array([2]))

    @staticmethod
    def join(parts: Sequence["HostBatch"]) -> "HostBatch":
        joined: dict[str, Any] = {}
        for name, first in vars(parts[0]).items():
            values = [getattr(part, name) for part in parts]
            if isinstance(first, np.ndarray):
                joined[name] = np.concatenate(values)
            elif isinstance(first, HostBatch):
                joined[name] = HostBatch.join(values)
            elif isinstance(first, Mapping):
                joined[name] = {key: np.concatenate([columns[key] for columns in values]) for key in first}
        return HostBatch(**joined)

    def __getitem__(self, which: slice | NDArray[Any]) -> "HostBatch":
        lengths = self.lengths[which]
        firsts = self.lengths.cumsum()[which] - lengths
        tokens = firsts.repeat(lengths) + places_in_runs(lengths)
        return HostBatch(
            lengths=lengths,
            ids=self.ids[tokens],
            labels=self.labels[tokens],
            token_type_ids=None if self.token_type_ids is None else self.token_type_ids[tokens],
            sequence_labels=None if self.sequence_labels is None else self.sequence_labels[which],
            source=None if self.source is None else self.source[which],
            extras={name: values[which] for name, values in self.extras.items()},
            loss_counts={name: values[which] for name, values in self.loss_counts.items()},
        )

    def counts(self) -> dict[str, int]:
        """Return what these sequences add to the denominator of each loss."""
        counts = {"loss": int(np.count_nonzero(self.labels != NO_LABEL))}
        return counts | {name: int(values.sum()) for name, values in self.loss_counts.items()}


def read_spans(store: Readable, sequences: Sequences, start_id: int | None) -> tuple[Integers, NDArray[np.bool_]]:
    """Return the ids of sequences that are one stored span each, end to end, and which of the ids are targets."""
    firsts = sequences.sizes.cumsum() - sequences.sizes
    total = sequences.sizes.sum()
    ids = np.empty(total, np.int64)
    trained = np.ones(total, bool)
    # A prefixed sequence is read from one token early. That token becomes BOS, and the next is no target.
    columns = (firsts, sequences.examples, sequences.starts - sequences.prefixed, sequences.sizes)
    for first, example, start, size in zip(*(column.tolist() for column in columns), strict=True):
        shard, number = store.locate(example)
        ids[first : first + size], flags = shard.span(number, start, size)
        if flags is not None:
            trained[first : first + size] = flags
    trained[firsts] = False
    if start_id is not None:
        prefixed = firsts[sequences.prefixed]
        ids[prefixed] = start_id
        trained[prefixed + 1] = False
    return ids, trained
