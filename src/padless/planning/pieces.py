"""Examples to pieces: text is split, and a chat is cut after a whole answer or dropped."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.store.index import Index, Integers


@dataclass(frozen=True)
class Pieces:
    """Each holds an example's stored tokens from `starts`, and `sizes` ids in all, those that it adds included."""

    examples: Integers
    starts: Integers
    sizes: Integers
    prefixed: NDArray[np.bool_]  # With BOS, in causal training.
    targets: Integers
    rows: Integers | None = None  # Rising, where they have been packed.
    # In masked training:
    epochs: Integers | None = None  # For which its masks are drawn.
    seconds: Integers | None = None  # [pieces, 3] Its second part: how many examples further on, a start and a size.

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Pieces":
        return Pieces(**{name: column[which] for name, column in vars(self).items() if column is not None})

    def amounts(self, unit: str) -> Integers:
        """What each adds to a step that is measured in tokens, targets or examples."""
        return {"tokens": self.sizes, "targets": self.targets}.get(unit, np.ones_like(self.sizes))

    @staticmethod
    def none() -> "Pieces":
        empty = np.zeros(0, np.int64)
        return Pieces(empty, empty, empty, empty > 0, empty, empty, empty, empty.reshape(0, 3))

    @staticmethod
    def join(parts: Sequence["Pieces"]) -> "Pieces":
        """Without their rows."""
        names = [name for name, column in vars(parts[0]).items() if column is not None and name != "rows"]
        return Pieces(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})


@dataclass(frozen=True)
class Tally:
    """Tokens stored + added = planned + cut + dropped."""

    examples: int = 0
    pieces: int = 0
    targets: int = 0
    tokens_stored: int = 0
    tokens_added: int = 0
    tokens_planned: int = 0
    tokens_cut: int = 0
    tokens_dropped: int = 0
    documents_split: int = 0
    examples_cut: int = 0
    examples_dropped: int = 0
    pairs: int = 0  # Of sentences, drawn from documents;
    pairs_exchanged: int = 0  # and those from two, in the first epoch.

    def amount(self, unit: str) -> int:
        return {"tokens": self.tokens_planned, "targets": self.targets, "examples": self.pieces}[unit]

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Made:
    pieces: Pieces
    tally: Tally
    cut: Integers  # The examples that lost their end.
    dropped: Integers
    bound: int = 0  # On the size of a piece in any epoch, where that may exceed the largest of these.
    lengths: Integers | None = None  # Of the examples, as the limit sees them, where that is not their stored length.

    def length_counts(self, index: Index, chosen: NDArray[np.bool_]) -> dict[str, int]:
        """The number of examples up to each power of two, and above the one before."""
        powers = np.frexp((index.lengths if self.lengths is None else self.lengths)[chosen] - 1)[1]
        return {str(2**power): number for power, number in enumerate(np.bincount(powers).tolist()) if number}


def places_in_runs(counts: Integers) -> Integers:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def make_pieces(index: Index, chosen: NDArray[np.bool_], max_length: int, *, bos: bool) -> Made:
    documents, chats = (np.flatnonzero(chosen & kind) for kind in (index.splittable, ~index.splittable))

    # A later piece repeats BOS and the last token before it, so that its first new token has something to follow.
    repeated = 1 + bos
    stride = max_length - repeated
    counts = 1 + -(-np.maximum(index.lengths[documents] - max_length, 0) // stride)
    owners, numbers = np.repeat(documents, counts), places_in_runs(counts)
    later = numbers > 0
    starts = np.where(later, max_length + (numbers - 1) * stride - 1, 0)
    stored = np.minimum(index.lengths[owners], max_length + numbers * stride) - starts
    split = Pieces(owners + index.first, starts, stored + (later & bos), later & bos, stored - 1)

    fitting = np.concatenate([[0], np.cumsum(index.cuts <= max_length)])
    turns = fitting[index.cut_offsets[chats + 1]] - fitting[index.cut_offsets[chats]]
    kept, dropped = chats[turns > 0], chats[turns == 0]
    last = index.cut_offsets[kept] + turns[turns > 0] - 1
    overlong = index.lengths[kept] > max_length
    sizes = np.where(overlong, index.cuts[last], index.lengths[kept])
    whole = Pieces(kept + index.first, np.zeros_like(kept), sizes, np.zeros(len(kept), bool), index.cut_targets[last])

    pieces = Pieces.join([split, whole])
    tally = Tally(
        examples=int(chosen.sum()),
        pieces=len(pieces),
        targets=int(pieces.targets.sum()),
        tokens_stored=int(index.lengths[chosen].sum()),
        tokens_added=int(later.sum()) * repeated,
        tokens_planned=int(pieces.sizes.sum()),
        tokens_cut=int((index.lengths[kept] - sizes).sum()),
        tokens_dropped=int(index.lengths[dropped].sum()),
        documents_split=int((counts > 1).sum()),
        examples_cut=int(overlong.sum()),
        examples_dropped=len(dropped),
    )
    return Made(pieces, tally, kept[overlong] + index.first, dropped + index.first)
