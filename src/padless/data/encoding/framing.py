"""The tokens that a tokenizer puts around a text or a pair of texts, such as [CLS] and [SEP]."""

from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from padless.data.encoding.tokenizer import Rules, Tokenizer

_SAMPLE = "a"


@dataclass(frozen=True)
class Frame:
    single: list[list[int]]  # Before a text, and after it.
    pair: list[list[int]]  # Before the first text, between the two, and after the second.
    # How many of the tokens between them still have the first's token type. None if the model is given no types.
    first_type_between: int | None

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Frame":
        single = tokenizer.hf_tokenizer(_SAMPLE)
        pair = tokenizer.hf_tokenizer(_SAMPLE, _SAMPLE)
        types = pair.get("token_type_ids", [])
        first_type_between = None
        if 1 in types:
            after_first = len(types) - pair.sequence_ids()[::-1].index(0)
            first_type_between = types.index(1) - after_first
        return Frame(_around_texts(single, 1), _around_texts(pair, 2), first_type_between)


def _around_texts(encoded: Any, texts: int) -> list[list[int]]:
    parts: list[list[int]] = [[] for _ in range(texts + 1)]
    done = 0
    for text, tokens in groupby(zip(encoded.sequence_ids(), encoded.input_ids, strict=True), lambda token: token[0]):
        if text is None:
            parts[done] = [token for _, token in tokens]
        else:
            done = text + 1
    return parts


@dataclass(frozen=True)
class FramedRules(Rules):
    """For a model that will be given just what `tokenizer(text)` returns."""

    frame: Frame

    @staticmethod
    def of(tokenizer: Tokenizer) -> "FramedRules":
        return FramedRules(**vars(tokenizer.rules()), frame=Frame.of(tokenizer))

    def split_settings(self) -> dict[str, Any]:
        return asdict(self.frame)
