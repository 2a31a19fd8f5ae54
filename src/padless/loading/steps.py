"""A planned step, read from the store as its micro-batches are asked for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from padless.loading.batch import MicroBatch, collate
from padless.planning.micro import Layout, micro_batches
from padless.planning.pieces import Pieces, places_in_runs
from padless.store.store import Store


@dataclass(frozen=True)
class Step:
    store: Store
    pieces: Pieces
    layout: Layout
    device: torch.device

    @property
    def tokens(self) -> int:
        return int(self.pieces.sizes.sum())

    @property
    def targets(self) -> int:
        return int(self.pieces.targets.sum())

    def __iter__(self) -> Iterator[MicroBatch]:
        counts = {"loss": self.targets}
        for pieces in micro_batches(self.pieces, self.layout):
            # A prefixed piece is read from one token early. That token becomes BOS, and the next is no target.
            positions = places_in_runs(pieces.sizes) + np.repeat(pieces.starts - pieces.prefixed, pieces.sizes)
            ids, trained = self.store.tokens(np.repeat(pieces.examples, pieces.sizes), positions)
            if (start := self.store.manifest.start_id) is not None:
                firsts = (pieces.sizes.cumsum() - pieces.sizes)[pieces.prefixed]
                ids[firsts], trained[firsts + 1] = start, False
            yield collate(ids, trained, pieces.sizes, counts, self.layout, self.device)
