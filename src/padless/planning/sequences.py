"""Examples to sequences: text is split, and a chat is cut after a whole answer or dropped."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.data.store.index import Index, Integers, StoredSequences


@dataclass(frozen=True)
class Sequences:
    """A table with a line for each planned sequence: an example's stored tokens from `starts`, `sizes` ids in all.

    Steps, ranks and micro-batches take whole lines. So sequences that must share a micro-batch are one line
    together, and `group_sizes` says how many they are.
    """

    examples: Integers
    starts: Integers
    sizes: Integers  # With the tokens that splitting adds.
    prefixed: NDArray[np.bool_]  # Whether BOS is put before the stored tokens.
    targets: Integers
    group_sizes: Integers | None = None
    group_longest: Integers | None = None  # The size of the longest sequence of each such line.
    rows: Integers | None = None  # Rising, where they have been packed into rows.
    columns: Mapping[str, Integers] = field(default_factory=dict)  # Whatever else the splitter needs to read them.

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Sequences":
        arrays = {name: array[which] for name, array in self._arrays().items()}
        return Sequences(**arrays, columns={name: array[which] for name, array in self.columns.items()})

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @property
    def longest(self) -> Integers:
        """The size of each line's longest sequence."""
        return self.sizes if self.group_longest is None else self.group_longest

    def amounts(self, unit: str) -> Integers:
        """Return what each adds to a step that is measured in tokens, targets or examples."""
        return {"tokens": self.sizes, "targets": self.targets}.get(unit, np.ones_like(self.sizes))

    def for_each_sequence(self, values: Integers) -> Integers:
        """Return a value of each line for each of the line's sequences, as a new array."""
        return values.copy() if self.group_sizes is None else values.repeat(self.group_sizes)

    @staticmethod
    def none() -> "Sequences":
        empty = np.zeros(0, np.int64)
        return Sequences(empty, empty, empty, empty > 0, empty)

    @staticmethod
    def join(parts: Sequence["Sequences"]) -> "Sequences":
        """Return the lines of all parts, without their rows."""
        names = parts[0]._arrays().keys() - {"rows"}
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        return Sequences(**arrays, columns=columns)


@dataclass(frozen=True)
class Tally:
    """Tokens stored + added = planned + cut + dropped."""

    examples: int = 0
    sequences: int = 0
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

    @staticmethod
    def of_whole_examples(index: Index, kept: Sequences, dropped: Integers) -> "Tally":
        """Count examples that are either `kept` as they are stored, or `dropped`: those are places in `index`."""
        tokens_planned = int(kept.sizes.sum())
        tokens_dropped = int(index.lengths[dropped].sum())
        return Tally(
            examples=len(kept) + len(dropped),
            sequences=len(kept),
            targets=int(kept.targets.sum()),
            tokens_stored=tokens_planned + tokens_dropped,
            tokens_planned=tokens_planned,
            tokens_dropped=tokens_dropped,
            examples_dropped=len(dropped),
        )

    def amount(self, unit: str) -> int:
        return {"tokens": self.tokens_planned, "targets": self.targets, "examples": self.sequences}[unit]

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(left + right for left, right in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class SplitResult:
    sequences: Sequences
    tally: Tally
    cut: Integers  # The examples that lost some of their tokens, but not all.
    dropped: Integers
    bound: int = 0  # On the size of a sequence in any epoch, where that may exceed the largest of these.
    lengths: Integers | None = None  # Of the examples, as the limit sees them, where that is not their stored length.
    # For each sequence, a key that those share which belong in one step, or 0. None stands for all 0.
    ties: Integers | None = None

    def tie_keys(self) -> Integers:
        return np.zeros(len(self.sequences), np.int64) if self.ties is None else self.ties

    def length_counts(self, index: Index, chosen: NDArray[np.bool_]) -> dict[str, int]:
        """Return the number of examples up to each power of two, and above the one before."""
        lengths = index.lengths if self.lengths is None else self.lengths
        _, powers = np.frexp(lengths[chosen] - 1)
        return {str(2**power): number for power, number in enumerate(np.bincount(powers).tolist()) if number}


def places_in_runs(counts: Integers) -> Integers:
    """Return each item's index within its run, for runs of these lengths: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def split_examples(
    index: Index, chosen: NDArray[np.bool_], max_length: int, *, bos: bool, max_chat_length: int | None = None
) -> SplitResult:
    """Return the sequences of the chosen examples. The limits apply to each of an example's sequences."""
    stored = StoredSequences.of(index)
    is_document = index.splittable[stored.owners]
    is_chosen = chosen[stored.owners]
    split, later = _split(stored[is_chosen & is_document], max_length, bos=bos)
    whole = _cut(index, stored[is_chosen & ~is_document], max_chat_length or max_length)
    sequences = Sequences.join([split, whole])

    added = np.zeros_like(sequences.sizes)
    added[: len(split)][later] = 2 if bos else 1
    kept = np.zeros_like(index.lengths)  # Of each example's stored tokens.
    np.add.at(kept, sequences.examples, sequences.sizes - added)
    cut = np.flatnonzero((kept > 0) & (kept < index.lengths))
    dropped = np.flatnonzero(chosen & (kept == 0))
    tally = Tally(
        examples=int(chosen.sum()),
        sequences=len(sequences),
        targets=int(sequences.targets.sum()),
        tokens_stored=int(index.lengths[chosen].sum()),
        tokens_added=int(added.sum()),
        tokens_planned=int(sequences.sizes.sum()),
        tokens_cut=int((index.lengths - kept)[cut].sum()),
        tokens_dropped=int(index.lengths[dropped].sum()),
        documents_split=len(np.unique(split.examples[later])),
        examples_cut=len(cut),
        examples_dropped=len(dropped),
    )
    ties = np.append(np.zeros_like(split.examples), _ties(index, whole.examples))
    sequences = replace(sequences, examples=sequences.examples + index.first)
    return SplitResult(sequences, tally, cut + index.first, dropped + index.first, lengths=stored.longest(), ties=ties)


def _ties(index: Index, owners: Integers) -> Integers:
    """Return, for sequences of these examples, the key of their trace, or else of their record if it has several."""
    has_several = np.bincount(owners)[owners] > 1
    records = np.where(has_several, index.first + owners + 1, 0)
    traces = index.traces[owners]
    return np.where(traces != 0, traces, records)


def _split(documents: StoredSequences, max_length: int, *, bos: bool) -> tuple[Sequences, NDArray[np.bool_]]:
    """Return sequences that hold each target once, and which of them go on from an earlier one."""
    # A later sequence repeats BOS and the last token before it, so that its first new token has something to follow.
    stride = max_length - (2 if bos else 1)
    counts = 1 + -(-np.maximum(documents.lengths - max_length, 0) // stride)
    numbers = places_in_runs(counts)
    later = numbers > 0
    starts = np.where(later, max_length + (numbers - 1) * stride - 1, 0)
    stored = np.minimum(documents.lengths.repeat(counts), max_length + numbers * stride) - starts
    prefixed = later & bos
    starts += documents.starts.repeat(counts)
    sequences = Sequences(
        examples=documents.owners.repeat(counts),
        starts=starts,
        sizes=stored + prefixed,
        prefixed=prefixed,
        targets=stored - 1,
    )
    return sequences, later


def _cut(index: Index, chats: StoredSequences, max_length: int) -> Sequences:
    """Return each sequence whole or, if overlong, up to its last cut that fits. One with no such cut is left out."""
    bases = index.lengths.cumsum() - index.lengths
    cuts = index.cuts + bases.repeat(np.diff(index.cut_offsets))  # Counted through all examples, so they rise.
    begins = bases[chats.owners] + chats.starts
    first = np.searchsorted(cuts, begins, "right")
    last = np.searchsorted(cuts, begins + np.minimum(chats.lengths, max_length), "right") - 1
    fits = last >= first
    chats = chats[fits]
    first = first[fits]
    last = last[fits]
    sizes = np.where(chats.lengths > max_length, index.cuts[last] - chats.starts, chats.lengths)
    earlier_targets = np.where(first > index.cut_offsets[chats.owners], index.cut_targets[first - 1], 0)
    return Sequences(
        examples=chats.owners,
        starts=chats.starts,
        sizes=sizes,
        prefixed=np.zeros(len(sizes), bool),
        targets=index.cut_targets[last] - earlier_targets,
    )
