"""The spans that tags such as B-PER and I-PER mark, read as the CoNLL shared tasks' script and seqeval read them."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from padless.data.store.index import Integers

_TAG = re.compile(r"([BIMELSU])(?:-(.*))?")  # Of the schemes IOB1, IOB2, BIOES, BILOU and BMES.
_OPENS = "BSU"
_CLOSES = "ELSU"


def marks_entities(names: Iterable[str]) -> bool:
    names = set(names)
    return names >= {"B", "I", "O"} or any(name.startswith(("B-", "I-")) for name in names)


def entities(tags: Integers, is_first: NDArray[np.bool_], names: Sequence[str]) -> set[tuple[int, int, int]]:
    """Return the first word, the last word and the type of each. `is_first` marks the words that begin a sentence.

    An I- tag that continues no entity of its type begins one.
    """
    parsed = [_TAG.fullmatch(name) for name in names]
    type_names = [tag[2] if tag else "" for tag in parsed]
    types = np.array([type_names.index(tag[2]) if tag else -1 for tag in parsed])[tags]
    opens = np.array([bool(tag and tag[1] in _OPENS) for tag in parsed])[tags]
    closes = np.array([bool(tag and tag[1] in _CLOSES) for tag in parsed])[tags]

    is_edge = np.ones(len(tags) + 1, bool)  # Before each word, and after the last.
    is_edge[1:-1] = is_first[1:] | opens[1:] | closes[:-1] | (types[1:] != types[:-1])
    firsts = np.flatnonzero(is_edge[:-1] & (types >= 0))
    lasts = np.flatnonzero(is_edge[1:] & (types >= 0))
    return set(zip(firsts.tolist(), lasts.tolist(), types[firsts].tolist(), strict=True))


def filled_in(tags: Sequence[str | None], names: Sequence[str]) -> list[str]:
    """Return a tag for each word that has none, such that the entities stay as the others' tags have them."""
    outside = "O" if "O" in names else names[0]
    following: list[str | None] = [None] * len(tags)
    for word in reversed(range(len(tags) - 1)):
        following[word] = tags[word + 1] or following[word + 1]
    filled: list[str] = []
    for tag, after in zip(tags, following, strict=True):
        filled.append(tag or _inside(filled[-1] if filled else "", after or "", names) or outside)
    return filled


def _inside(before: str, after: str, names: Sequence[str]) -> str | None:
    """Return the tag of a word between these two, if they belong to one entity."""
    first = _TAG.fullmatch(before)
    second = _TAG.fullmatch(after)
    if not first or not second or first[2] != second[2] or first[1] in _CLOSES or second[1] in _OPENS:
        return None
    return next((name for name in ("I" + after[1:], "M" + after[1:]) if name in names), None)
