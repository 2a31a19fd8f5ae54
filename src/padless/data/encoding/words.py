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
_PART = 2**20  # The characters of a long text that are looked up at once.
_LONGEST_REMEMBERED = 64  # In bytes.
_SPACE = ord(" ")
# In UTF-8, the last byte but one of each white space character beyond ASCII, and of some others.
_WIDE_SPACE = np.isin(np.arange(256), [0xC2, 0x9A, 0x80, 0x81])
WORD_END = re.compile(r"(?<=\S) ")
# The branches of GPT-2's, Llama 3's, Qwen's, Mistral's and gpt-oss's expressions. None matches across a word's end.
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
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
    """A cache of the ids of recent words, held in arrays so that no Python code runs for each word."""

    def __init__(self, tokenize: Callable[[list[str]], tuple[Ids, NDArray[np.int64]]]) -> None:
        """`tokenize` returns the ids of all its texts in one array, and how many each text has."""
        self._tokenize = tokenize
        self._calls = 0
        self._words = _string_array(b"", np.zeros(1, np.int64))  # [words]
        self._ids = np.zeros(0, np.uint32)  # The ids of all words, end to end.
        self._counts = np.zeros(0, np.int64)  # [words] How many ids each has.
        self._last_call = np.zeros(0, np.int64)  # [words] When each was last seen.

    def ids(self, texts: Sequence[str]) -> list[Ids]:
        """Return the ids of each text."""
        short = iter(self._look_up([text for text in texts if len(text) <= _PART]))
        return [next(short) if len(text) <= _PART else self._long_text_ids(text) for text in texts]

    def _long_text_ids(self, text: str) -> Ids:
        part_ids = []
        for part in parts(text):
            if len(part) > 2 * _PART:  # Mostly one huge word, which would take many times its size to look up.
                ids, _ = self._tokenize([part])
            else:
                (ids,) = self._look_up([part])
            part_ids.append(ids)
        return np.concatenate(part_ids)

    def _look_up(self, texts: list[str]) -> list[Ids]:
        if not texts:
            return []
        encoded = [text.encode() for text in texts]
        data = np.frombuffer(b"".join(encoded), np.uint8)
        text_offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        word_offsets = _word_offsets(data, text_offsets)

        indices = self._remember(_string_array(data, word_offsets))
        ids = self._ids_of(indices)
        id_offsets = np.append(0, self._counts[indices].cumsum())
        self._evict()
        first_words = np.searchsorted(word_offsets, text_offsets[1:-1])
        return np.split(ids, id_offsets[first_words])

    def _remember(self, words: pa.LargeStringArray) -> NDArray[np.int32]:
        """Tokenize those of the words that are new, and return each word's index in the cache."""
        # Arrow numbers words as they first appear, so those in the cache keep their indices.
        cached = len(self._words)
        coded = pa.concat_arrays([self._words, words]).dictionary_encode()
        indices = np.frombuffer(coded.indices.buffers()[1], np.int32, len(coded))[cached:]
        new_ids, new_counts = self._tokenize(coded.dictionary[cached:].to_pylist())

        self._words = coded.dictionary
        self._ids = np.append(self._ids, new_ids)
        self._counts = np.append(self._counts, new_counts)
        self._calls += 1
        self._last_call = np.append(self._last_call, np.zeros_like(new_counts))
        self._last_call[indices] = self._calls
        return indices

    def _ids_of(self, indices: NDArray[np.integer]) -> Ids:
        """Return the ids of these cached words, end to end."""
        counts = self._counts[indices]
        shifts = self._counts.cumsum()[indices] - counts.cumsum()
        return self._ids[np.arange(counts.sum()) + np.repeat(shifts, counts)]

    def _evict(self) -> None:
        """If the cache is full, keep only the short words that were seen last."""
        sizes = np.diff(np.frombuffer(self._words.buffers()[1], np.int64, len(self._words) + 1))
        if sizes.sum() <= REMEMBERED_BYTES:
            return
        kept = np.argsort(-self._last_call, kind="stable")
        kept = kept[sizes[kept] <= _LONGEST_REMEMBERED]
        kept = kept[sizes[kept].cumsum() <= REMEMBERED_BYTES * 3 // 4].astype(np.int64)
        self._words = self._words.take(pa.Array.from_buffers(pa.int64(), len(kept), [None, pa.py_buffer(kept)]))
        self._ids = self._ids_of(kept)
        self._counts = self._counts[kept]
        self._last_call = self._last_call[kept]


def _word_offsets(data: NDArray[np.uint8], text_offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the byte at which each word of these UTF-8 texts begins, and last their total size."""
    spaces = np.flatnonzero(data[2:] == _SPACE) + 2
    ends_a_word = (data[spaces - 1] > _SPACE) & ~_WIDE_SPACE[data[spaces - 2]]
    is_start = np.zeros(len(data) + 1, bool)
    is_start[text_offsets] = True
    is_start[spaces[ends_a_word]] = True
    return np.flatnonzero(is_start).astype(np.int64)


def _string_array(data: bytes | NDArray[np.uint8], offsets: NDArray[np.int64]) -> pa.LargeStringArray:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def parts(text: str) -> Iterator[str]:
    """Yield the text about a megabyte at a time, in whole words."""
    start = 0
    while end := WORD_END.search(text, start + _PART):
        yield text[start : end.start()]
        start = end.start()
    yield text[start:]


def reads_words_alone(state: dict[str, Any]) -> bool:
    """Return whether the pipeline in this tokenizer.json is known to split at every word's end, and look no further."""
    pre_tokenizers = _steps(state["pre_tokenizer"], "pretokenizers")
    first = next((step for step in pre_tokenizers if step["type"] != "Digits"), None)
    if first is None or not _splits_at_word_ends(first):
        return False
    if any(step["type"] == "Metaspace" for step in pre_tokenizers):
        return False

    if first["type"] == "BertPreTokenizer":
        safe_normalizers = {"BertNormalizer"}
        # BERT's normalizer deletes characters, which may bring the spaces of two words together.
        spans_words = re.compile(r"\s")
    else:
        safe_normalizers = {"NFC", "Lowercase"}
        spans_words = WORD_END
    if any(step["type"] not in safe_normalizers for step in _steps(state["normalizer"], "normalizers")):
        return False
    return not any(token["rstrip"] or spans_words.search(token["content"]) for token in state["added_tokens"])


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Return the steps of a stage of the pipeline, which is absent, one step, or a list of them under `key`."""
    return [] if stage is None else stage.get(key, [stage])


def _splits_at_word_ends(step: dict[str, Any]) -> bool:
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        pattern = step["pattern"].get("Regex", "")
        branches = re.sub(re.escape(_CONTRACTIONS) + r"\??", "", pattern).split("|")
        return branches[-1] == r"\s+" and _BRANCHES_WITHIN_WORDS.issuperset(branches)
    return step["type"] == "BertPreTokenizer" or (step["type"] == "ByteLevel" and step["use_regex"])
