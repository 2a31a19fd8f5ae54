"""The tokens of planned pieces."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from padless.planning.pieces import Pieces
from padless.store.index import Integers


class Readable(Protocol):
    @property
    def start_id(self) -> int | None: ...

    def span(self, example: int, start: int, size: int) -> tuple[NDArray[np.integer], NDArray[np.bool_] | None]:
        """Some of an example's ids, and which are trained: None for a document, in which all but the first are."""

    def place(self, example: int) -> str: ...


def read_pieces(store: Readable, pieces: Pieces) -> tuple[Integers, NDArray[np.bool_]]:
    """Their ids end to end, and which are targets."""
    firsts = pieces.sizes.cumsum() - pieces.sizes
    ids, trained = np.empty(total := pieces.sizes.sum(), np.int64), np.ones(total, bool)
    # A prefixed piece is read from one token early. That token becomes BOS, and the next is no target.
    spans = (column.tolist() for column in (firsts, pieces.examples, pieces.starts - pieces.prefixed, pieces.sizes))
    for first, example, start, size in zip(*spans, strict=True):
        ids[first : first + size], flags = store.span(example, start, size)
        if flags is not None:
            trained[first : first + size] = flags
    trained[firsts] = False
    if store.start_id is not None:
        ids[firsts[pieces.prefixed]], trained[firsts[pieces.prefixed] + 1] = store.start_id, False
    return ids, trained
