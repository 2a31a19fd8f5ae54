"""What `predict` does with a text, a pair or a chat: it is encoded and cut just as in training."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.config.options import DataOptions
from padless.data.encoding.framing import FramedRules
from padless.data.encoding.shapes import Dropped
from padless.data.preparing.contents import Contents
from padless.data.readers.read import Reader
from padless.data.readers.record import Record
from padless.planning.labels import LabelSet
from padless.planning.splitter import SplitSettings
from padless.tasks.classification.encoder import ClassificationEncoder
from padless.tasks.classification.labels import REGRESSION
from padless.tasks.classification.splitter import ClassificationSplitter
from padless.tasks.task import Query


class ClassificationPredictor:
    def __init__(
        self,
        rules: FramedRules,
        labels: LabelSet,
        options: DataOptions,
        max_length: int,
        prediction: Callable[[NDArray[np.float32]], dict[str, Any]],
    ) -> None:
        self._encoder = ClassificationEncoder(rules, options, needs_label=False)
        self._contents = Contents(self._encoder.shapes, options)
        self._splitter = ClassificationSplitter(SplitSettings(max_length), rules.frame, labels)
        self._prediction = prediction
        self.result_key = "score" if labels.problem_type == REGRESSION else "label"

    def reader(self) -> Reader:
        return self._contents.reader()

    def encode(self, record: Record) -> Query | Dropped:
        content, _ = self._contents(record)
        if isinstance(content, Dropped):
            return content
        (example,) = self._encoder.encode([self._encoder.draft_of(content)])
        if isinstance(example, Dropped):
            return example
        sequences = self._splitter.unlabelled([(example.ids, example.cuts)])
        tokens_cut = len(example.ids) - len(sequences.ids)
        remarks = {"tokens_cut": tokens_cut} if tokens_cut > 0 else {}
        return Query(sequences, lambda logits: self._prediction(logits[0]) | remarks)
