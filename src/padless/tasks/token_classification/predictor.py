"""What `predict` does with a sentence: each word gets a tag, however long the sentence, and even if it has no token."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.config.options import DataOptions
from padless.data.encoding.example import Example
from padless.data.encoding.framing import FramedRules
from padless.data.encoding.shapes import Dropped
from padless.data.preparing.contents import Contents
from padless.data.readers.read import Reader
from padless.data.readers.record import Record
from padless.errors import RecordError
from padless.planning.host_batch import HostBatch
from padless.planning.labels import LabelSet
from padless.planning.splitter import SplitSettings
from padless.tasks.token_classification.encoder import SentenceEncoder
from padless.tasks.token_classification.entities import filled_in
from padless.tasks.token_classification.splitter import SentenceSplitter


class SentencePredictor:
    def __init__(self, rules: FramedRules, labels: LabelSet, options: DataOptions, max_length: int) -> None:
        self._encoder = SentenceEncoder(rules, options, needs_tags=False)
        self._contents = Contents(self._encoder.shapes, options)
        self._splitter = SentenceSplitter(SplitSettings(max_length), rules.frame, labels)
        self._names = labels.names
        # By the id of a record, from `encode` until `describe`: its words, and the numbers of those that have a token.
        self._words: dict[int, tuple[list[str], list[int]]] = {}

    def reader(self) -> Reader:
        return self._contents.reader()

    def encode(self, record: Record) -> HostBatch:
        sentence, _ = self._contents(record)
        if isinstance(sentence, Dropped):
            raise RecordError(f"has nothing to tag ({sentence.reason}). Leave it out")
        ((example, words),) = self._encoder.with_words([sentence])
        if not isinstance(example, Example):
            self._words[id(record)] = (sentence.words, [])
            return HostBatch.filler()[:0]
        self._words[id(record)] = (sentence.words, words.tolist())
        windows = self._splitter.windows(example.cuts, len(example.ids))
        spans = [slice(window.start, window.start + window.tokens) for window in windows]
        return self._splitter.framed([(example.ids[span], example.trained[span]) for span in spans], [0] * len(words))

    def describe(self, record: Record, logits: NDArray[np.float32]) -> dict[str, Any]:
        words, with_tokens = self._words.pop(id(record))
        tags: list[str | None] = [None] * len(words)
        for word, of_word in zip(with_tokens, logits, strict=True):
            tags[word] = self._names[of_word.argmax()]
        return {"tokens": words, "tags": filled_in(tags, self._names)}
