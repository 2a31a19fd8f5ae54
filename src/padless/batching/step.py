"""A planned step, read from the store as its micro-batches are asked for."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from padless.batching.assignment import BatchLayout, passes
from padless.batching.micro_batch import MicroBatch, collate, on_device
from padless.planning.host_batch import HostBatch, Readable
from padless.planning.mixture import Mixture
from padless.planning.sequences import Sequences
from padless.planning.splitter import Splitter

FILLER = HostBatch.shifted(np.zeros(2, np.int64), np.zeros(2, bool), np.array([2]))


@dataclass(frozen=True)
class Step:
    """`tokens`, `targets` and `counts` are the whole step's. Iterating gives this rank's micro-batches."""

    store: Readable
    objective: Splitter
    sequences: Sequences
    layout: BatchLayout
    device: torch.device
    rank: int = 0
    ranks: int = 1
    epochs: Sequence[float] = ()  # For each label, once this step is done.
    gather: Callable[[Any], list[Any]] | None = None  # From this rank's value to every rank's.

    @property
    def tokens(self) -> int:
        return int(self.sequences.sizes.sum())

    @property
    def targets(self) -> int:
        return self.counts["loss"]

    @cached_property
    def counts(self) -> dict[str, int]:
        """What each loss is divided by. A rank that can ask neither the plan nor the others reads their shares too."""
        if planned := self.objective.counts(self.sequences):
            return planned
        ours = added(tokens.counts() for tokens in self._read_ahead)
        if self.gather:
            return added(self.gather(ours))
        others = (sequences for rank, share in enumerate(self._dealt) if rank != self.rank for sequences in share)
        return added([ours, *(self.objective.read(self.store, sequences).counts() for sequences in others)])

    @property
    def state(self) -> dict[str, Any] | None:
        """What its number alone does not tell of the place in the data after it."""
        return None

    @cached_property
    def _dealt(self) -> list[list[Sequences]]:
        return passes(self.sequences, self.layout, self.ranks)

    @cached_property
    def _read_ahead(self) -> list[HostBatch]:
        """This rank's share, where it must be read to be counted."""
        ours = [] if self.objective.counts(self.sequences) else self._dealt[self.rank]
        return [self.objective.read(self.store, sequences) for sequences in ours]

    @cached_property
    def _mixture(self) -> Mixture | None:
        return self.store if isinstance(self.store, Mixture) and self.store.labels else None

    def prepare(self) -> None:
        """Do now what would hold up the thread that trains."""
        _ = self._dealt, self._read_ahead

    def __len__(self) -> int:
        """The passes that every rank makes."""
        return max(map(len, self._dealt))

    def __iter__(self) -> Iterator[MicroBatch]:
        return self.batches(self.counts)

    def batches(self, counts: Mapping[str, int]) -> Iterator[MicroBatch]:
        """A rank that is short of work makes up the number with micro-batches that have no target."""
        ours, read = self._dealt[self.rank], iter(self._read_ahead)
        for number in range(len(self)):
            sequences = ours[number] if number < len(ours) else Sequences.none()
            is_filler = not len(sequences) and not self.layout.rows
            labels = self._mixture.label_of(sequences.examples) if self._mixture else sequences.examples[:0]
            yield collate(
                FILLER if is_filler else next(read, None) or self.objective.read(self.store, sequences),
                counts,
                self.layout,
                self.device,
                sequences.rows,
                example_ids=on_device(sequences.examples.copy(), self.device),
                offsets=on_device(sequences.starts.copy(), self.device),
                label_ids=on_device(labels, self.device),
                label_names=self._mixture.labels if self._mixture else (),
                place=self.store.place,
            )

    def figures(self, sums: Mapping[str, list[float]]) -> dict[str, Any]:
        """What a network has summed over the step beside its loss, as it is logged."""
        found = means(sums, self.counts)
        if mixture := self._mixture:
            tokens = np.bincount(mixture.label_of(self.sequences.examples), self.sequences.sizes, len(mixture.labels))
            totals, targets = np.reshape(sums["labels"], (2, -1)).tolist()
            found["labels"] = {
                label: {
                    "loss": total / scored if scored else None,
                    "tokens": int(size),
                    "targets": int(scored),
                    "epochs": epochs,
                }
                for label, total, size, scored, epochs in zip(
                    mixture.labels, totals, tokens, targets, self.epochs, strict=True
                )
            }
        return found


def added(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total)


def means(sums: Mapping[str, Sequence[float]], counts: Mapping[str, int]) -> dict[str, Any]:
    """A sum such as `x_accuracy` is over the same things as `x_loss`. Any other is over the targets."""
    divisors = {name: counts.get(name.replace("accuracy", "loss"), counts["loss"]) for name in sums if name != "labels"}
    return {name: sums[name][0] / divisor if divisor else None for name, divisor in divisors.items()}
