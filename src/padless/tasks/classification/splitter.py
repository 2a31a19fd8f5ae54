"""A sequence for each labelled example. An overlong one is cut, as the stock tokenizer's `truncation=True` does."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.framing import Frame
from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Index, Integers
from padless.errors import UserError
from padless.planning.host_batch import HostBatch, Readable
from padless.planning.labels import LabelSet
from padless.planning.sequences import Sequences, SplitResult, Tally
from padless.planning.splitter import Splitter
from padless.tasks.classification.labels import as_array

LABEL = "label"  # Among a micro-batch's extras.


@dataclass(frozen=True)
class ClassificationSplitter(Splitter):
    frame: Frame
    labels: LabelSet

    def __post_init__(self) -> None:
        least = sum(map(len, self.frame.pair)) + 2
        if self.settings.max_length < least:
            raise UserError(f"--max-length {self.settings.max_length} leaves no room for text. Give {least} or more.")

    def split(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        examples = np.flatnonzero(chosen)
        lengths = index.lengths[examples]
        sizes = np.minimum(lengths, self.settings.max_length)
        numbers = examples + index.first
        sequences = Sequences(numbers, np.zeros_like(sizes), sizes, np.zeros(len(sizes), bool), np.ones_like(sizes))
        cut = numbers[sizes < lengths]
        tally = Tally(
            examples=len(examples),
            sequences=len(examples),
            targets=len(examples),
            tokens_stored=int(lengths.sum()),
            tokens_planned=int(sizes.sum()),
            tokens_cut=int((lengths - sizes).sum()),
            examples_cut=len(cut),
        )
        return SplitResult(sequences, tally, cut, dropped=cut[:0])

    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        examples = []
        labels = []
        for example in sequences.examples.tolist():
            shard, number = store.locate(example)
            ids, _ = shard.span(number, 0, int(shard.column("length", number)))
            _, cuts, _ = shard.cuts(slice(number, number + 1))
            examples.append((ids, cuts))
            labels.append(shard.labels(number))
        extras = {LABEL: as_array(labels, self.labels)}
        return replace(self.unlabelled(examples), extras=extras, loss_counts={"loss": np.ones(len(labels), np.int64)})

    def unlabelled(self, examples: Iterable[tuple[NDArray[np.integer], Integers]]) -> HostBatch:
        """Return the sequences of examples, each given as its ids and its cuts."""
        sequences = []
        types = []
        for whole, whole_cuts in examples:
            ids, first_end = _fitted(whole, whole_cuts.tolist(), self.settings.max_length)
            sequences.append(ids)
            second_from = len(ids) if first_end is None else first_end + (self.frame.first_type_between or 0)
            types.append(np.arange(len(ids)) >= second_from)
        ids = np.concatenate(sequences, dtype=np.int64)
        token_type_ids = None if self.frame.first_type_between is None else np.concatenate(types, dtype=np.int64)
        return HostBatch(np.array([*map(len, sequences)]), ids, np.full(len(ids), NO_LABEL), token_type_ids)

    def filler(self) -> HostBatch:
        return replace(super().filler(), extras={LABEL: as_array([], self.labels)})

    @property
    def fits_rows(self) -> bool:
        return False


def _fitted(ids: NDArray[np.integer], cuts: list[int], max_length: int) -> tuple[NDArray[np.integer], int | None]:
    """Return at most `max_length` of an example's ids and, for a pair, where its first text then ends.

    A text loses its end, and of a pair the longer does first. A chat loses its beginning, as its last turn is judged.
    """
    excess = max(0, len(ids) - max_length)
    match cuts:
        case [start]:
            return np.concatenate([ids[:start], ids[start + excess :]]), None
        case [_, end]:
            return np.concatenate([ids[: end - excess], ids[end:]]), None
    start, first_end, second_start, end = cuts
    first = first_end - start
    second = end - second_start
    room = first + second - excess
    kept_first = min(first, room // 2) if first <= second else room - min(second, room // 2)
    second_end = second_start + room - kept_first
    return np.concatenate([ids[: start + kept_first], ids[first_end:second_end], ids[end:]]), start + kept_first
