"""A record as tokens: what the encoders make, and a store holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

Labels = str | list[str]  # The name of a class or a number, as text; or several.


class Kind(IntEnum):
    DOCUMENT = 0  # Split when overlong.
    CHAT = 1  # Cut after a whole answer when overlong. A joined prompt and completion is a chat of one turn.
    MASKABLE = 2  # A document for masked training.
    MASKED = 3  # One that came with its masks. Dropped when overlong.
    PAIR = 4  # A source, and its target after the one cut. Dropped when overlong.
    GROUP = 5  # Sequences that are trained side by side, such as two answers. Dropped when any is overlong.
    LABELLED = 6  # A text or a pair of texts with a label, or words with tags. Its task says what `cuts` are.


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
    extras: Mapping[str, float] = field(default_factory=dict)  # Numbers for the loss, such as a label or a weight.
    trace: int = 0  # Of a logged call: a key that it shares with those that it continues, or that continue it.
    labels: Labels | None = None  # Of the whole example or, where tokens are `trained`, one for each of those.

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.trained)) or int(self.labels is not None)

    @staticmethod
    def group(sequences: Sequence[tuple[Sequence[int], Sequence[int]]], **extras: float) -> "Example":
        """Return an example of several sequences, each given as the ids of its context and those that are predicted."""
        ids: list[int] = []
        trained: list[bool] = []
        starts = []
        for context, predicted in sequences:
            starts.append(len(ids))
            ids += [*context, *predicted]
            trained += [False] * len(context) + [True] * len(predicted)
            trained[starts[-1]] = False  # Nothing comes before a first token to predict it from.
        cuts = np.array([len(ids)])
        breaks = tuple(starts[1:])
        return Example(Kind.GROUP, np.array(ids, np.uint32), np.array(trained), cuts, breaks=breaks, extras=extras)
