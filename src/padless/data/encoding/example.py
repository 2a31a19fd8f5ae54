"""A record as tokens: what the encoders make, and a store holds."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class Kind(IntEnum):
    DOCUMENT = 0  # Split when overlong.
    CHAT = 1  # Cut after a whole answer when overlong. A joined prompt and completion is a chat of one turn.
    MASKABLE = 2  # A document for masked training.
    MASKED = 3  # One that came with its masks. Dropped when overlong.
    PAIR = 4  # A source, and its target after the one cut. Dropped when overlong.


@dataclass(frozen=True)
class Example:
    kind: Kind
    ids: NDArray[np.uint32]
    trained: NDArray[np.bool_]
    cuts: NDArray[np.int64]  # The length up to the end of each trained turn or, for masked training, each sentence.
    unknown: int = 0  # Tokens that stand for text which the vocabulary cannot spell.
    # Where each sequence but the first begins, if the record makes several that must not read each other. They lie end
    # to end in `ids`, and `cuts` count from the start of the first.
    breaks: tuple[int, ...] = ()
    # For masked training:
    joined: NDArray[np.bool_] | None = None  # The tokens that go on with a word,
    ready: NDArray[np.int64] | None = None  # and what `ready_masks` gives.
