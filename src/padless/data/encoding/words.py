"""Most tokenizers read each word alone. A text's ids are then its words' ids, and most words were seen before.

A word here ends before a space that follows no white space, so it carries its leading space and its punctuation.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ids = NDArray[np.uint32]

REMEMBERED_BYTES = 2**20  # About 100,000 words.
_PART = 2**20
_LONGEST_REMEMBERED = 64
# In UTF-8, the last byte but one of each white space character beyond ASCII, and of some others.
_WIDE_SPACE = np.isin(np.arange(256), [0xC2, 0x9A, 0x80, 0x81])
WORD_END = re.compile(r"(?<=\S) ")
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


class Words:
    def __init__(self, tokenize: Callable[[list[str]], tuple[Ids, NDArray[np.int64]]]) -> None:
        """`tokenize` gives the ids of all its texts in one array, and the number of each one's."""
        self._tokenize, self._calls = tokenize, 0
        self._words = _strings(b"", np.zeros(1, np.int64))
        self._ids, self._counts, self._last_call = np.zeros(0, np.uint32), np.zeros(0, np.int64), np.zeros(0, np.int64)

    def ids(self, texts: Sequence[str]) -> list[Ids]:
        short = iter(self._looked_up([text for text in texts if len(text) <= _PART]))
        return [next(short) if len(text) <= _PART else self._of_long_text(text) for text in texts]

    def _of_long_text(self, text: str) -> Ids:
        found = []
        for part in parts(text):
            if len(part) > 2 * _PART:  # Mostly one huge word, which would take many times its size to look up.
                found.append(self._tokenize([part])[0])
            else:
                found += self._looked_up([part])
        return np.concatenate(found)

    def _looked_up(self, texts: list[str]) -> list[Ids]:
        if not texts:
            return []
        encoded = [text.encode() for text in texts]
        data, edges = np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        spaces = np.flatnonzero(data[2:] == 32) + 2
        is_start = np.zeros(len(data) + 1, bool)
        is_start[edges] = is_start[spaces[(data[spaces - 1] > 32) & ~_WIDE_SPACE[data[spaces - 2]]]] = True
        starts = np.flatnonzero(is_start).astype(np.int64)

        # Arrow numbers words as they first appear, so those that we know keep their numbers.
        known = len(self._words)
        coded = pa.concat_arrays([self._words, _strings(data, starts)]).dictionary_encode()
        numbers = np.frombuffer(coded.indices.buffers()[1], np.int32, len(coded))[known:]
        ids, counts = self._tokenize(coded.dictionary[known:].to_pylist())
        self._words = coded.dictionary
        self._calls += 1
        self._ids, self._counts = np.append(self._ids, ids), np.append(self._counts, counts)
        self._last_call = np.append(self._last_call, np.zeros_like(counts))
        self._last_call[numbers] = self._calls

        found, ends = self._ids_of(numbers), np.append(0, self._counts[numbers].cumsum())
        self._forget()
        return np.split(found, ends[np.searchsorted(starts, edges[1:-1])])

    def _ids_of(self, numbers: NDArray[Any]) -> Ids:
        counts = self._counts[numbers]
        shifts = self._counts.cumsum()[numbers] - counts.cumsum()
        return self._ids[np.arange(counts.sum()) + np.repeat(shifts, counts)]

    def _forget(self) -> None:
        """Keep the short words that were seen last."""
        sizes = np.diff(np.frombuffer(self._words.buffers()[1], np.int64, len(self._words) + 1))
        if sizes.sum() > REMEMBERED_BYTES:
            kept = np.argsort(-self._last_call, kind="stable")
            kept = kept[sizes[kept] <= _LONGEST_REMEMBERED]
            kept = kept[sizes[kept].cumsum() <= REMEMBERED_BYTES * 3 // 4].astype(np.int64)
            self._words = self._words.take(pa.Array.from_buffers(pa.int64(), len(kept), [None, pa.py_buffer(kept)]))
            self._ids, self._counts, self._last_call = self._ids_of(kept), self._counts[kept], self._last_call[kept]


def _strings(data: Any, offsets: NDArray[np.int64]) -> Any:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def parts(text: str) -> Iterator[str]:
    """About a megabyte at a time, in whole words."""
    start = 0
    while end := WORD_END.search(text, start + _PART):
        yield text[start : end.start()]
        start = end.start()
    yield text[start:]


def reads_words_alone(state: dict[str, Any]) -> bool:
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
    if first is None or not splits(first):
        return False
    # BERT's normalizer deletes characters, which may bring the spaces of two words together.
    is_bert = first["type"] == "BertPreTokenizer"
    reaching = re.compile(r"\s") if is_bert else WORD_END
    return (
        all(step["type"] != "Metaspace" for step in steps(state["pre_tokenizer"], "pretokenizers"))
        and normalizers <= ({"BertNormalizer"} if is_bert else {"NFC", "Lowercase"})
        and not any(token["rstrip"] or reaching.search(token["content"]) for token in state["added_tokens"])
    )
