"""What `predict` does with a sentence: each word gets a tag, however long the sentence, and even if it has no token."""

from functools import partial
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
from padless.planning.host_batch import HostBatch
from padless.planning.labels import LabelSet
from padless.planning.splitter import SplitSettings
from padless.tasks.task import Query
from padless.tasks.token_classification.encoder import SentenceEncoder
from padless.tasks.token_classification.entities import filled_in
from padless.tasks.token_classification.splitter import SentenceSplitter


class SentencePredictor:
    result_key = "tags"

    def __init__(self, rules: FramedRules, labels: LabelSet, options: DataOptions, max_length: int) -> None:
        self._encoder = SentenceEncoder(rules, options, needs_tags=False)
        self._contents = Contents(self._encoder.shapes, options)
        self._splitter = SentenceSplitter(SplitSettings(max_length), rules.frame, labels)
        self._names = labels.names

    def reader(self) -> Reader:
        return self._contents.reader()

    def encode(self, record: Record) -> Query | Dropped:
        sentence, _ = self._contents(record)
        if isinstance(sentence, Dropped):
            return sentence
        ((example, words),) = self._encoder.with_words([sentence])
        if not isinstance(example, Example):
            return Query(HostBatch.filler()[:0], partial(self._tagged, sentence.words, []))
        windows = self._splitter.windows(example.cuts, len(example.ids))
        spans = [slice(window.start, window.start + window.tokens) for window in windows]
        parts = [(example.ids[span], example.trained[span]) for span in spans]
        sequences = self._splitter.framed(parts, [0] * len(words))
        return Query(sequences, partial(self._tagged, sentence.words, words.tolist()))

    def _tagged(self, words: list[str], with_tokens: list[int], logits: NDArray[np.float32]) -> dict[str, Any]:
        """Return the words and their tags. `logits` has a row for each word whose number is in `with_tokens`."""
        tags: list[str | None] = [None] * len(words)
        for word, of_word in zip(with_tokens, logits, strict=True):
            tags[word] = self._names[of_word.argmax()]
        return {"tokens": words, "tags": filled_in(tags, self._names)}
