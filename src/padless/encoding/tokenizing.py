"""Texts to the ids that one call of the tokenizer gives each, in less time and in bounded memory."""

import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.uint32]
Tokens = NDArray[np.int64]  # A row for each token: its id, its first character, and the character after its last.

WINDOW, OVERLAP = 2**17, 2**11  # In characters. The tokenizer needs over 100 bytes for each that it is given at once.
_WINDOWS_AT_ONCE = 16
_REMEMBERED_CHARACTERS = 2**20  # About 100,000 words.

# A word ends before a space that follows no white space.
_WORD = re.compile(r".[^ ]*+(?:(?<=\s) [^ ]*+)*+", re.DOTALL)
_WORD_END = re.compile(r"(?<=\S) ")
# The branches of GPT-2's, Llama 3's, Qwen's, Mistral's and gpt-oss's expressions. None matches across a word's end.
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LETTERS = (r"\p{L}+", r"[\p{L}\p{M}]+", f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
_BRANCHES_WITHIN_WORDS = {
    "",
    *_CONTRACTIONS[4:-1].split("|"),
    *(r"[^\r\n\p{L}\p{N}]?" + letters for letters in _LETTERS),
    *(r" ?[^\s\p{L}\p{N}]+" + ends for ends in ("", r"[\r\n]*", r"[\r\n/]*")),
    *(r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", r" ?\p{L}+", r" ?\p{N}+", r"\p{N}", r"\p{N}{1,3}"),
    *(r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
}


class Tokenize:
    def __init__(self, backend: Any, state: dict[str, Any]) -> None:
        """`state` is the backend's tokenizer.json."""
        self._backend, self.by_words = backend, _reads_words_alone(state)
        self._words: dict[str, bytes] = {}
        self._remembered = 0

    def ids(self, texts: Sequence[str]) -> list[Ids]:
        """Where no word's tokens depend on its neighbours, only the words not seen lately are tokenized."""
        if not self.by_words:
            return [np.frombuffer(ids, np.uint32) for ids in self._plainly(texts)]
        short = iter(self._by_words([text for text in texts if len(text) <= WINDOW]))
        joined = (
            next(short) if len(text) <= WINDOW else b"".join(self._by_words([part])[0] for part in parts(text))
            for text in texts
        )
        return [np.frombuffer(ids, np.uint32) for ids in joined]

    def tokens(self, texts: Sequence[str]) -> list[Tokens]:
        short = iter(self._tokens([text for text in texts if len(text) <= WINDOW]))
        return [next(short) if len(text) <= WINDOW else np.concatenate([*self._stitched(text)]) for text in texts]

    def _by_words(self, texts: list[str]) -> list[bytes]:
        if self._remembered > _REMEMBERED_CHARACTERS:
            self._words, self._remembered = {}, 0
        split = [_WORD.findall(text) for text in texts]
        new = list(set(chain.from_iterable(split)).difference(self._words))
        self._words.update(zip(new, self._plainly(new), strict=True))
        self._remembered += sum(map(len, new))
        return [b"".join(map(self._words.__getitem__, words)) for words in split]

    def _plainly(self, texts: Sequence[str]) -> list[bytes]:
        short = iter(self._backend.encode_batch_fast([t for t in texts if len(t) <= WINDOW], add_special_tokens=False))
        return [
            array("I", next(short).ids).tobytes()
            if len(text) <= WINDOW
            else b"".join(tokens[:, 0].astype(np.uint32).tobytes() for tokens in self._stitched(text))
            for text in texts
        ]

    def _tokens(self, texts: list[str]) -> list[Tokens]:
        return [
            np.column_stack([np.array(found.ids, np.int64), np.array(found.offsets, np.int64).reshape(-1, 2)])
            for found in self._backend.encode_batch(texts, add_special_tokens=False)
        ]

    def _windows(self, text: str, spans: list[tuple[int, int]]) -> list[Tokens]:
        found = self._tokens([text[start:end] for start, end in spans])
        return [tokens + np.array([0, start, start]) for tokens, (start, _) in zip(found, spans, strict=True)]

    def _stitched(self, text: str) -> Iterator[Tokens]:
        """A long text in overlapping windows, joined only where both give the same tokens, away from their edges."""
        spans = [(start, start + WINDOW + OVERLAP) for start in range(0, len(text) - OVERLAP, WINDOW)]
        batches = (spans[first : first + _WINDOWS_AT_ONCE] for first in range(0, len(spans), _WINDOWS_AT_ONCE))
        windows = chain.from_iterable(self._windows(text, batch) for batch in batches)
        current, begun, done = next(windows), 0, 0
        for (start, end), following in zip(spans[1:], windows, strict=True):
            seam = start + OVERLAP // 4
            if not _agree(current, following, seam):  # As in "aaaa...", where it matters where one began to count.
                start = int(current[:, 1].max(initial=begun, where=current[:, 1] <= start))
                (following,) = self._windows(text, [(start, end)])
            if not _agree(current, following, seam):
                (current,) = self._windows(text, [(begun, len(text))])
                break
            yield current[(current[:, 1] >= done) & (current[:, 1] < seam)]
            current, begun, done = following, start, seam
        yield current[current[:, 1] >= done]


def _agree(left: Tokens, right: Tokens, seam: int) -> bool:
    """Whether the two have the same tokens from the one that holds `seam`, through the middle half of the overlap."""
    left, right = (tokens[(tokens[:, 2] > seam) & (tokens[:, 1] < seam + OVERLAP // 2)] for tokens in (left, right))
    return np.array_equal(left, right)


def parts(text: str) -> Iterator[str]:
    """About a window at a time, in whole words."""
    start = 0
    while end := _WORD_END.search(text, start + WINDOW):
        yield text[start : end.start()]
        start = end.start()
    yield text[start:]


def _reads_words_alone(state: dict[str, Any]) -> bool:
    """True only of pipelines that are known to split at every word's end, and to look no further."""

    def steps(stage: dict[str, Any] | None, inner: str) -> list[dict[str, Any]]:
        return [] if stage is None else stage.get(inner, [stage])

    def splits(step: dict[str, Any]) -> bool:
        if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
            branches = re.sub(re.escape(_CONTRACTIONS) + r"\??", "", step["pattern"].get("Regex", "")).split("|")
            return branches[-1] == r"\s+" and _BRANCHES_WITHIN_WORDS.issuperset(branches)
        return step["type"] == "BertPreTokenizer" or (step["type"] == "ByteLevel" and step["use_regex"])

    normalizers = {step["type"] for step in steps(state["normalizer"], "normalizers")}
    first = next((step for step in steps(state["pre_tokenizer"], "pretokenizers") if step["type"] != "Digits"), None)
    return (
        first is not None
        and splits(first)
        and all(step["type"] != "Metaspace" for step in steps(state["pre_tokenizer"], "pretokenizers"))
        and normalizers <= ({"BertNormalizer"} if first["type"] == "BertPreTokenizer" else {"NFC", "Lowercase"})
        and not any(token["rstrip"] or _WORD_END.search(token["content"]) for token in state["added_tokens"])
    )
