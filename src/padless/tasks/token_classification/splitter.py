"""A sequence for each sentence. An overlong one is split between words, so every word is still tagged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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

_FIRST_WORD = "first word"  # A column of the plan.


class Window(NamedTuple):
    """The part of an example that makes one sequence, once it is framed."""

    start: int
    tokens: int
    first_word: int
    words: int


@dataclass(frozen=True)
class SentenceSplitter(Splitter):
    frame: Frame
    labels: LabelSet

    def __post_init__(self) -> None:
        if self.settings.max_length <= self._frame_size:
            raise UserError(f"--max-length {self.settings.max_length} leaves no room for a word. Raise it.")

    @property
    def _frame_size(self) -> int:
        return sum(map(len, self.frame.single))

    def windows(self, firsts: Integers, length: int) -> Iterator[Window]:
        """Yield parts of about one size. `firsts` are the words' first tokens. A word that fills one alone is cut."""
        room = self.settings.max_length - self._frame_size
        edges = np.append(firsts, length - len(self.frame.single[1]))
        word = 0
        while word < len(firsts):
            start = int(edges[word])
            left = int(edges[-1]) - start
            even = -(-left // -(-left // room))
            last_fitting = int(np.searchsorted(edges, start + room, "right")) - 1
            stop = max(word + 1, min(last_fitting, int(np.searchsorted(edges, start + even))))
            yield Window(start, min(room, int(edges[stop]) - start), word, stop - word)
            word = stop

    def split(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        fits = index.lengths <= self.settings.max_length
        whole = np.flatnonzero(chosen & fits)
        overlong = np.flatnonzero(chosen & ~fits)
        starts = np.full(len(whole), len(self.frame.single[0]))
        words = np.diff(index.cut_offsets)[whole]
        parts = [np.column_stack([whole, starts, index.lengths[whole] - self._frame_size, np.zeros_like(whole), words])]
        for example in overlong.tolist():
            firsts = index.cuts[index.cut_offsets[example] : index.cut_offsets[example + 1]]
            parts.append(np.array([(example, *window) for window in self.windows(firsts, index.lengths[example])]))
        examples, starts, tokens, first_words, words = np.concatenate(parts).T.copy()

        sizes = tokens + self._frame_size
        no_prefix = np.zeros(len(sizes), bool)
        sequences = Sequences(
            examples + index.first, starts, sizes, no_prefix, words, columns={_FIRST_WORD: first_words}
        )
        kept = np.bincount(examples, tokens, len(chosen)).astype(np.int64) + self._frame_size
        cut = np.flatnonzero(chosen & (kept < index.lengths))
        tally = Tally(
            examples=int(chosen.sum()),
            sequences=len(sequences),
            targets=int(words.sum()),
            tokens_stored=int(index.lengths[chosen].sum()),
            tokens_added=int(len(sequences) - chosen.sum()) * self._frame_size,
            tokens_planned=int(sizes.sum()),
            tokens_cut=int((index.lengths - kept)[cut].sum()),
            documents_split=len(np.setdiff1d(overlong, cut)),
            examples_cut=len(cut),
        )
        return SplitResult(sequences, tally, cut + index.first, dropped=cut[:0])

    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        tokens = sequences.sizes - self._frame_size
        columns = (sequences.examples, sequences.starts, tokens, sequences.columns[_FIRST_WORD], sequences.targets)
        spans = []
        tags: list[int] = []
        for example, start, size, first_word, words in zip(*(column.tolist() for column in columns), strict=True):
            shard, number = store.locate(example)
            spans.append(shard.span(number, start, size))
            tags += [self.labels.ids[tag] for tag in shard.labels(number)[first_word : first_word + words]]
        return self.framed(spans, tags)

    def framed(
        self, spans: Sequence[tuple[NDArray[np.integer], NDArray[np.bool_] | None]], tags: Sequence[int]
    ) -> HostBatch:
        """Return a sequence for each span: its ids, and which of them begin a word. `tags` are all those words'."""
        opening, closing = (np.array(part, np.int64) for part in self.frame.single)
        ids = np.concatenate([part for body, _ in spans for part in (opening, body, closing)], dtype=np.int64)
        is_first = np.concatenate([part for _, firsts in spans for part in (opening < 0, firsts, closing < 0)])
        labels = np.full(len(ids), NO_LABEL)
        labels[is_first] = tags
        return HostBatch(np.array([len(body) + self._frame_size for body, _ in spans]), ids, labels)
