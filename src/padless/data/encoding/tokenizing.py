"""Texts to the ids that one call of the tokenizer gives each, in less time and in bounded memory."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.words import WORD_END, Ids, Words, reads_words_alone

# A row for each token: its id, its first character, the character after its last and, if `words` are asked for, 1 if
# it goes on with the word of the token before it.
Tokens = NDArray[np.int64]

WINDOW, OVERLAP = 2**17, 2**11  # In characters. The tokenizer needs over 100 bytes for each that it is given at once.
_WINDOWS_AT_ONCE = 8


class _Window(NamedTuple):
    start: int
    stop: int
    head: str = ""  # Read before it: the beginning of the long word that it starts in, which decides where that ends.


class Tokenize:
    def __init__(self, backend: Any, state: dict[str, Any]) -> None:
        """`state` is the backend's tokenizer.json."""
        self._backend = backend
        self._merges_pairs = state["model"]["type"] == "BPE"
        self.words = Words(self._flat) if reads_words_alone(state) else None

    def ids(self, texts: Sequence[str]) -> list[Ids]:
        if self.words:
            return self.words.ids(texts)
        ids, counts = self._flat(texts)
        return np.split(ids, counts.cumsum())[:-1]

    def tokens(self, texts: Sequence[str], *, words: bool = False) -> list[Tokens]:
        short = iter(self._tokens([text for text in texts if len(text) <= WINDOW], words))
        return [
            next(short) if len(text) <= WINDOW else np.concatenate([*self._stitched(text, words)]) for text in texts
        ]

    def _flat(self, texts: Sequence[str]) -> tuple[Ids, NDArray[np.int64]]:
        short = iter(self._backend.encode_batch_fast([t for t in texts if len(t) <= WINDOW], add_special_tokens=False))
        ids, ends = array("I"), [0]
        for text in texts:
            if len(text) <= WINDOW:
                ids.fromlist(next(short).ids)
            else:
                for tokens in self._stitched(text):
                    ids.frombytes(tokens[:, 0].astype(np.uint32).tobytes())
            ends.append(len(ids))
        return np.frombuffer(ids, np.uint32), np.diff(ends)

    def _tokens(self, texts: list[str], words: bool) -> list[Tokens]:
        tables = []
        for found in self._backend.encode_batch(texts, add_special_tokens=False):
            columns = [np.array(found.ids, np.int64), np.array(found.offsets, np.int64).reshape(-1, 2)]
            tables.append(np.column_stack(columns + ([np.diff(found.word_ids, prepend=-1) == 0] if words else [])))
        return tables

    def _stitched(self, text: str, words: bool = False) -> Iterator[Tokens]:
        """A long text in overlapping windows, joined only where both give the same tokens, away from their edges."""
        columns = 4 if words else 3
        windows = [_Window(start, start + WINDOW + OVERLAP) for start in range(0, len(text) - OVERLAP, WINDOW)]
        plain = [window for window in windows if not window.start or not _is_in_a_run(text, window.start)]
        batches = (plain[first : first + _WINDOWS_AT_ONCE] for first in range(0, len(plain), _WINDOWS_AT_ONCE))
        read_ahead = chain.from_iterable(self._read(text, batch) for batch in batches)
        window, current, done = windows[0], next(read_ahead), 0
        for following in windows[1:]:
            start = following.start
            is_in_a_run = _is_in_a_run(text, start)
            if is_in_a_run and not self._merges_pairs:
                continue
            if window.stop < start + OVERLAP:  # The last seam did not hold. Doubling keeps the work linear.
                window = window._replace(stop=2 * (start + OVERLAP) - window.start)
                (current,) = self._read(text, [window])
            if is_in_a_run:
                following = self._in_step(text, window, current, following)
                (tokens,) = self._read(text, [following])
            else:
                tokens = next(read_ahead)
            if _agree(current, tokens, start):
                seam = start + OVERLAP // 4
                yield current[(current[:, 1] >= done) & (current[:, 1] < seam), :columns]
                window, current, done = following, tokens, seam
        if window.stop < len(text):
            (current,) = self._read(text, [window._replace(stop=len(text))])
        yield current[current[:, 1] >= done, :columns]

    def _read(self, text: str, windows: list[_Window]) -> list[Tokens]:
        """Each one's tokens, with their places in `text` and their words."""
        found = self._tokens([window.head + text[window.start : window.stop] for window in windows], words=True)
        for tokens, window in zip(found, windows, strict=True):
            tokens[:, 1:3] += window.start - len(window.head)
        return found

    def _in_step(self, text: str, window: _Window, current: Tokens, following: _Window) -> _Window:
        """`following`, which begins inside a run, moved on until its tokens fall as those of `window` do, if they will.

        BPE gives a word the one spelling in which each two neighbours are what it gives those two alone, so spellings
        that agree for a stretch can be joined there.
        """
        start, head = following.start, window.head
        word_starts = current[(current[:, 3] == 0) & (current[:, 1] >= window.start) & (current[:, 1] < start), 1]
        if len(word_starts):
            head = text[word_starts[-1] : min(start, word_starts[-1] + OVERLAP // 16)]
        near = current[current[:, 2] > start]
        for moved in range(start, start + OVERLAP // 8):
            (tokens,) = self._read(text, [_Window(moved, start + OVERLAP, head)])
            if _agree(near, tokens, start):
                return _Window(moved, following.stop, head)
        return _Window(start, following.stop, head)


def _is_in_a_run(text: str, start: int) -> bool:
    """Whether the window that begins here would be joined inside "aaaa...", whose tokens depend on where it begins."""
    seam, stop = start + OVERLAP // 4, start + 3 * OVERLAP // 4
    return not WORD_END.search(text, seam, stop) and text.find(text[seam : seam + OVERLAP // 8], seam + 1, stop) >= 0


def _agree(earlier: Tokens, later: Tokens, start: int) -> bool:
    """Whether two windows have the same tokens in the middle of their overlap, which begins at `start`."""
    seam, stop = start + OVERLAP // 4, start + 3 * OVERLAP // 4
    ours, theirs = (tokens[(tokens[:, 2] > seam) & (tokens[:, 1] < stop)] for tokens in (earlier, later))
    return len(ours) > 0 and np.array_equal(ours, theirs)  # A normalizer may have stripped a window bare.
