"""A planned step, read from the store as its micro-batches are asked for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from padless.loading.batch import MicroBatch, collate, on_device
from padless.planning.micro import Layout, passes
from padless.planning.mixture import Mixture
from padless.planning.pieces import Pieces
from padless.planning.reading import Readable, read_pieces


@dataclass(frozen=True)
class Step:
    """`tokens` and `targets` are the whole step's. Iterating gives this rank's micro-batches."""

    store: Readable
    pieces: Pieces
    layout: Layout
    device: torch.device
    rank: int = 0
    ranks: int = 1
    epochs: Sequence[float] = ()  # For each label, once this step is done.

    @property
    def tokens(self) -> int:
        return int(self.pieces.sizes.sum())

    @property
    def targets(self) -> int:
        return int(self.pieces.targets.sum())

    @property
    def state(self) -> dict[str, Any] | None:
        """What its number alone does not tell of the place in the data after it."""
        return None

    @cached_property
    def _dealt(self) -> list[list[Pieces]]:
        return passes(self.pieces, self.layout, self.ranks)

    @cached_property
    def _mixture(self) -> Mixture | None:
        return self.store if isinstance(self.store, Mixture) and self.store.labels else None

    def __len__(self) -> int:
        """The passes that every rank makes."""
        return max(map(len, self._dealt))

    def __iter__(self) -> Iterator[MicroBatch]:
        """A rank that is short of work makes up the number with micro-batches that have no target."""
        counts, ours = {"loss": self.targets}, self._dealt[self.rank]
        for number in range(len(self)):
            pieces = ours[number] if number < len(ours) else Pieces.none()
            ids, trained = read_pieces(self.store, pieces)
            lengths = pieces.sizes
            if not len(pieces) and not self.layout.rows:
                ids, trained, lengths = np.zeros(2, np.int64), np.zeros(2, bool), np.array([2])
            labels = self._mixture.label_of(pieces.examples) if self._mixture else pieces.examples[:0]
            yield collate(
                ids,
                trained,
                lengths,
                counts,
                self.layout,
                self.device,
                pieces.rows,
                example_ids=on_device(pieces.examples.copy(), self.device),
                offsets=on_device(pieces.starts.copy(), self.device),
                label_ids=on_device(labels, self.device),
                label_names=self._mixture.labels if self._mixture else (),
                place=self.store.place,
            )

    def figures(self, sums: Mapping[str, list[float]]) -> dict[str, Any]:
        """What a network has summed over the step beside its loss, as it is logged."""
        found: dict[str, Any] = {name: total / self.targets for name, (total, *_) in sums.items() if name != "labels"}
        if mixture := self._mixture:
            labels, count = mixture.label_of(self.pieces.examples), len(mixture.labels)
            tokens, targets = (
                np.bincount(labels, of, count).astype(int).tolist() for of in (self.pieces.sizes, self.pieces.targets)
            )
            found["labels"] = {
                label: {"loss": total / scored if scored else None, "tokens": size, "targets": scored, "epochs": epochs}
                for label, total, size, scored, epochs in zip(
                    mixture.labels, sums["labels"], tokens, targets, self.epochs, strict=True
                )
            }
        return found
