"""Texts to the ids that one call of the tokenizer gives each, in less time and in bounded memory."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.encoding.words import WORD_END, Ids, Words, reads_words_alone

# A row for each token: its id, its first character, the character after its last and, if `words` are asked for, 1 if
# it goes on with the word of the token before it.
Tokens = NDArray[np.int64]

WINDOW, OVERLAP = 2**17, 2**11  # In characters. The tokenizer needs over 100 bytes for each that it is given at once.
_WINDOWS_AT_ONCE = 16


class Tokenize:
    def __init__(self, backend: Any, state: dict[str, Any]) -> None:
        """`state` is the backend's tokenizer.json."""
        self._backend = backend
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

        def read(spans: list[tuple[int, int]]) -> list[Tokens]:
            found = self._tokens([text[start:end] for start, end in spans], words)
            for tokens, (start, _) in zip(found, spans, strict=True):
                tokens[:, 1:3] += start
            return found

        spans = [(start, start + WINDOW + OVERLAP) for start in range(0, len(text) - OVERLAP, WINDOW)]
        batches = (spans[first : first + _WINDOWS_AT_ONCE] for first in range(0, len(spans), _WINDOWS_AT_ONCE))
        windows = chain.from_iterable(map(read, batches))
        current, (begun, reach), done = next(windows), spans[0], 0
        for (start, end), following in zip(spans[1:], windows, strict=True):
            seam, stop = start + OVERLAP // 4, start + 3 * OVERLAP // 4
            # In "aaaa..." the tokens depend on where the run begins and ends, however far away that is.
            if WORD_END.search(text, seam, stop) or text.find(text[seam : seam + OVERLAP // 8], seam + 1, stop) < 0:
                if reach < start + OVERLAP:  # The last seam did not hold. Doubling keeps the work linear.
                    (current,) = read([(begun, reach := 2 * (start + OVERLAP) - begun)])
                shared = [tokens[(tokens[:, 2] > seam) & (tokens[:, 1] < stop)] for tokens in (current, following)]
                if np.array_equal(shared[0], shared[1]):
                    yield current[(current[:, 1] >= done) & (current[:, 1] < seam)]
                    current, begun, reach, done = following, start, end, seam
        if reach < len(text):
            (current,) = read([(begun, len(text))])
        yield current[current[:, 1] >= done]
