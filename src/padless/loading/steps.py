"""A planned step, read from the store as its micro-batches are asked for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from padless.loading.batch import MicroBatch, blank, collate
from padless.planning.micro import Layout, deal, micro_batches
from padless.planning.pieces import Pieces, places_in_runs
from padless.store.store import Store


@dataclass(frozen=True)
class Step:
    store: Store
    pieces: Pieces
    layout: Layout
    device: torch.device
    rank: int = 0
    ranks: int = 1

    @property
    def tokens(self) -> int:
        return int(self.pieces.sizes.sum())

    @property
    def targets(self) -> int:
        return int(self.pieces.targets.sum())

    @cached_property
    def _dealt(self) -> list[list[Pieces]]:
        return [micro_batches(share, self.layout) for share in deal(self.pieces, self.layout, self.ranks)]

    def __len__(self) -> int:
        """The passes that every rank makes."""
        return max(map(len, self._dealt))

    def __iter__(self) -> Iterator[MicroBatch]:
        """This rank's micro-batches. A rank that is short of work makes up the number with some that have no target."""
        counts = {"loss": self.targets}
        for pieces in self._dealt[self.rank]:
            # A prefixed piece is read from one token early. That token becomes BOS, and the next is no target.
            positions = places_in_runs(pieces.sizes) + np.repeat(pieces.starts - pieces.prefixed, pieces.sizes)
            ids, trained = self.store.tokens(np.repeat(pieces.examples, pieces.sizes), positions)
            if (start := self.store.manifest.start_id) is not None:
                firsts = (pieces.sizes.cumsum() - pieces.sizes)[pieces.prefixed]
                ids[firsts], trained[firsts + 1] = start, False
            yield collate(ids, trained, pieces.sizes, counts, self.layout, self.device)
        for _ in range(len(self._dealt[self.rank]), len(self)):
            yield replace(blank(np.array([2]), self.layout, self.device, trained=False), counts=counts)
