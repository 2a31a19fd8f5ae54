"""The tokens of planned sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Integers
from padless.data.store.shards import Shard
from padless.planning.sequences import Sequences, places_in_runs

PAIR_LOSS = "next_sentence_loss"


class Readable(Protocol):
    def locate(self, example: int) -> tuple[Shard, int]:
        """Its shard, and its number there."""

    def place(self, example: int) -> str: ...


@dataclass(frozen=True)
class HostBatch:
    """Sequences end to end."""

    lengths: Integers
    ids: Integers
    labels: Integers  # What is predicted at each token, or NO_LABEL.
    types: Integers | None = None  # 1 in the second part of a pair.
    pairs: Integers | None = None  # For each sequence: 1 if its second part is from another document, 0, or NO_LABEL.
    source: "HostBatch | None" = None  # In translation, where the others are the decoder's.

    @staticmethod
    def shifted(ids: Integers, trained: NDArray[np.bool_], lengths: Integers) -> "HostBatch":
        """Each token predicts the next, if that is trained. A sequence's first never is, whatever its flag."""
        labels = np.full(len(ids), NO_LABEL)
        np.copyto(labels[:-1], ids[1:], where=trained[1:])
        labels[lengths.cumsum() - 1] = NO_LABEL
        return HostBatch(lengths, ids, labels)

    @staticmethod
    def join(parts: Sequence["HostBatch"]) -> "HostBatch":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        joined: list[Any] = [
            None
            if column[0] is None
            else HostBatch.join(column)
            if isinstance(column[0], HostBatch)
            else np.concatenate(column)
            for column in columns
        ]
        return HostBatch(*joined)

    def __getitem__(self, sequences: slice | NDArray[Any]) -> "HostBatch":
        lengths = self.lengths[sequences]
        at = (self.lengths.cumsum()[sequences] - lengths).repeat(lengths) + places_in_runs(lengths)
        types, pairs = (
            None if self.types is None else self.types[at],
            None if self.pairs is None else self.pairs[sequences],
        )
        return HostBatch(lengths, self.ids[at], self.labels[at], types, pairs, self.source and self.source[sequences])

    def counts(self) -> dict[str, int]:
        """What each loss sums over."""
        terms = {"loss": self.labels, PAIR_LOSS: self.pairs}
        return {name: int((labels != NO_LABEL).sum()) for name, labels in terms.items() if labels is not None}


def read_spans(store: Readable, sequences: Sequences, start_id: int | None) -> tuple[Integers, NDArray[np.bool_]]:
    """Of sequences that are one span each: their ids end to end, and which are targets."""
    firsts = sequences.sizes.cumsum() - sequences.sizes
    ids, trained = np.empty(total := sequences.sizes.sum(), np.int64), np.ones(total, bool)
    # A prefixed sequence is read from one token early. That token becomes BOS, and the next is no target.
    spans = (
        column.tolist()
        for column in (firsts, sequences.examples, sequences.starts - sequences.prefixed, sequences.sizes)
    )
    for first, example, start, size in zip(*spans, strict=True):
        shard, number = store.locate(example)
        ids[first : first + size], flags = shard.span(number, start, size)
        if flags is not None:
            trained[first : first + size] = flags
    trained[firsts] = False
    if start_id is not None:
        ids[firsts[sequences.prefixed]], trained[firsts[sequences.prefixed] + 1] = start_id, False
    return ids, trained
