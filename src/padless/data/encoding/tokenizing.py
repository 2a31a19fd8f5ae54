"""Texts to the ids that one call of the tokenizer gives each, in less time and in bounded memory."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from padless.data.encoding.words import WORD_END, Ids, Words, reads_words_alone

Tokens = NDArray[np.int64]  # [tokens, 3], or [tokens, 4] if `words` are asked for. The columns are:
ID = 0
START = 1  # The token's first character.
END = 2  # The character after its last.
CONTINUES_WORD = 3  # 1 if it goes on with the word of the token before it.
OFFSETS = slice(START, END + 1)

WINDOW = 2**17  # In characters. The tokenizer needs over 100 bytes for each that it is given at once.
OVERLAP = 2**11
_WINDOWS_AT_ONCE = 8


class _Window(NamedTuple):
    start: int
    stop: int
    head: str = ""  # Read before it: the beginning of the long word that it starts in, which decides where that ends.


class Tokenize:
    """Wraps a tokenizer with a cache of words, and reads long texts in windows. It adds no special tokens."""

    def __init__(self, backend: tokenizers.Tokenizer, state: dict[str, Any]) -> None:
        """`state` is the backend's tokenizer.json."""
        self._backend = backend
        self._is_bpe = state["model"]["type"] == "BPE"
        self.words = Words(self._flat_ids) if reads_words_alone(state) else None

    def ids(self, texts: Sequence[str]) -> list[Ids]:
        """Return the ids of each text."""
        if self.words:
            return self.words.ids(texts)
        ids, counts = self._flat_ids(texts)
        return np.split(ids, counts.cumsum())[:-1]

    def tokens(self, texts: Sequence[str], *, words: bool = False) -> list[Tokens]:
        """Return the ids of each text with their character offsets and, if asked, their words."""
        short = iter(self._encode_with_offsets([text for text in texts if len(text) <= WINDOW], words))
        tables = []
        for text in texts:
            if len(text) <= WINDOW:
                tables.append(next(short))
            else:
                tables.append(np.concatenate(list(self._encode_in_windows(text, words))))
        return tables

    def _flat_ids(self, texts: Sequence[str]) -> tuple[Ids, NDArray[np.int64]]:
        """Return the ids of all texts in one array, and how many each text has."""
        short_texts = [text for text in texts if len(text) <= WINDOW]
        short = iter(self._backend.encode_batch_fast(short_texts, add_special_tokens=False))
        ids = array("I")
        ends = [0]
        for text in texts:
            if len(text) <= WINDOW:
                ids.fromlist(next(short).ids)
            else:
                for tokens in self._encode_in_windows(text):
                    ids.frombytes(tokens[:, ID].astype(np.uint32).tobytes())
            ends.append(len(ids))
        return np.frombuffer(ids, np.uint32), np.diff(ends)

    def _encode_with_offsets(self, texts: list[str], words: bool) -> list[Tokens]:
        tables = []
        for encoding in self._backend.encode_batch(texts, add_special_tokens=False):
            columns = [np.array(encoding.ids, np.int64), np.array(encoding.offsets, np.int64).reshape(-1, 2)]
            if words:
                columns.append(np.diff(np.asarray(encoding.word_ids), prepend=-1) == 0)
            tables.append(np.column_stack(columns))
        return tables

    def _encode_in_windows(self, text: str, words: bool = False) -> Iterator[Tokens]:
        """Yield a long text's tokens from overlapping windows, joined only where both agree, away from their edges."""
        columns = 4 if words else 3
        windows = [_Window(start, start + WINDOW + OVERLAP) for start in range(0, len(text) - OVERLAP, WINDOW)]
        plain = [window for window in windows if not window.start or not _is_in_a_run(text, window.start)]
        batches = (plain[first : first + _WINDOWS_AT_ONCE] for first in range(0, len(plain), _WINDOWS_AT_ONCE))
        read_ahead = chain.from_iterable(self._read(text, batch) for batch in batches)

        window = windows[0]
        tokens = next(read_ahead)
        done = 0  # The tokens that begin before this character have been yielded.
        for next_window in windows[1:]:
            start = next_window.start
            is_in_a_run = _is_in_a_run(text, start)
            if is_in_a_run and not self._is_bpe:
                continue
            if window.stop < start + OVERLAP:  # The last seam did not hold. Doubling keeps the work linear.
                window = window._replace(stop=2 * (start + OVERLAP) - window.start)
                (tokens,) = self._read(text, [window])
            if is_in_a_run:
                next_window = self._align(text, window, tokens, next_window)
                (next_tokens,) = self._read(text, [next_window])
            else:
                next_tokens = next(read_ahead)
            if _agree(tokens, next_tokens, start):
                seam = start + OVERLAP // 4
                yield tokens[(tokens[:, START] >= done) & (tokens[:, START] < seam), :columns]
                window = next_window
                tokens = next_tokens
                done = seam
        if window.stop < len(text):
            (tokens,) = self._read(text, [window._replace(stop=len(text))])
        yield tokens[tokens[:, START] >= done, :columns]

    def _read(self, text: str, windows: list[_Window]) -> list[Tokens]:
        """Return each window's tokens, with their words and their offsets into `text`."""
        texts = [window.head + text[window.start : window.stop] for window in windows]
        tables = self._encode_with_offsets(texts, words=True)
        for tokens, window in zip(tables, windows, strict=True):
            tokens[:, OFFSETS] += window.start - len(window.head)
        return tables

    def _align(self, text: str, window: _Window, tokens: Tokens, next_window: _Window) -> _Window:
        """Return `next_window`, which begins inside a run, moved on until its tokens fall as `tokens` do, if they will.

        BPE gives a word the one spelling in which each two neighbors are what it gives those two alone, so spellings
        that agree for a stretch can be joined there.
        """
        start = next_window.start
        head = window.head
        is_before = (tokens[:, START] >= window.start) & (tokens[:, START] < start)
        word_starts = tokens[is_before & (tokens[:, CONTINUES_WORD] == 0), START]
        if len(word_starts):
            head = text[word_starts[-1] : min(start, word_starts[-1] + OVERLAP // 16)]
        overlap = tokens[tokens[:, END] > start]
        for moved_start in range(start, start + OVERLAP // 8):
            (candidate,) = self._read(text, [_Window(moved_start, start + OVERLAP, head)])
            if _agree(overlap, candidate, start):
                return _Window(moved_start, next_window.stop, head)
        return _Window(start, next_window.stop, head)


def _overlap_middle(start: int) -> tuple[int, int]:
    """Return the middle half of the overlap that begins at `start`. Two windows are joined where that begins."""
    return start + OVERLAP // 4, start + 3 * OVERLAP // 4


def _is_in_a_run(text: str, start: int) -> bool:
    """Return whether a window that begins here would be joined inside "aaaa...", whose tokens depend on its start."""
    seam, stop = _overlap_middle(start)
    if WORD_END.search(text, seam, stop):
        return False
    sample = text[seam : seam + OVERLAP // 8]
    return text.find(sample, seam + 1, stop) >= 0


def _agree(earlier: Tokens, later: Tokens, start: int) -> bool:
    """Return whether two windows have the same tokens in the middle of their overlap, which begins at `start`."""
    seam, stop = _overlap_middle(start)
    earlier = earlier[(earlier[:, END] > seam) & (earlier[:, START] < stop)]
    later = later[(later[:, END] > seam) & (later[:, START] < stop)]
    return len(earlier) > 0 and np.array_equal(earlier, later)  # A normalizer may have stripped a window bare.
