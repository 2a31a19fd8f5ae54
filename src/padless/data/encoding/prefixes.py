"""The tokens of texts that begin alike, as a chat's sequences do. What one shares with the last is tokenized once."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np

from padless.data.encoding.controls import STAND_IN
from padless.data.encoding.tokenizing import END, OFFSETS, Tokenize, Tokens

_CHARACTERS_AT_ONCE = 2**20
_WORTH_SHARING = 1024  # In characters.


def tokens_of(tokenize: Tokenize, texts: list[str]) -> Iterator[Tokens]:
    """Yield what `tokenize.tokens` gives each text. No token spans a control token, so texts can be joined at one."""
    overlaps = [_overlap(earlier, text) for earlier, text in pairwise(["", *texts])]
    tails = [text[start:] for text, (start, _) in zip(texts, overlaps, strict=True)]
    tokenized = chain.from_iterable(map(tokenize.tokens, _in_batches(tails)))
    tokens = np.zeros((0, 3), np.int64)
    for tail, (start, seam) in zip(tokenized, overlaps, strict=True):
        if start:
            tail[:, OFFSETS] += start
            before_seam = tokens[: np.searchsorted(tokens[:, END], seam, "right")]
            after_seam = tail[np.searchsorted(tail[:, END], seam, "right") :]
            tokens = np.concatenate([before_seam, after_seam])
        else:
            tokens = tail
        yield tokens


def _overlap(earlier: str, text: str) -> tuple[int, int]:
    """Return where the last two control tokens begin that both texts share, or zeros.

    The text is read from the first and joined at the second, as tokenizers treat a text's beginning in their own way.
    """
    if len(text) < _WORTH_SHARING or not earlier.startswith(text[:_WORTH_SHARING]):
        return 0, 0
    shared = bisect_left(range(len(text)), True, key=lambda last: not earlier.startswith(text[: last + 1]))
    head = text[:shared].rpartition(">")[0]  # Less a control token of which they share only a part.
    seam = max(head.rfind(STAND_IN), 0)
    return max(head.rfind(STAND_IN, 0, seam), 0), seam


def _in_batches(texts: list[str]) -> Iterator[list[str]]:
    """Yield batches of bounded size: a chat's sequences repeat its history, so they may far outgrow its record."""
    start = 0
    size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= _CHARACTERS_AT_ONCE or end == len(texts):
            yield texts[start:end]
            start = end
            size = 0
