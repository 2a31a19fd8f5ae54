"""What `predict` does with a text, a pair or a chat: it is encoded and cut just as in training."""

from collections.abc import Callable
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
from padless.tasks.classification.encoder import ClassificationEncoder
from padless.tasks.classification.splitter import ClassificationSplitter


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
        self._remarks: dict[int, dict[str, Any]] = {}  # By the id of a record, from `encode` until `describe`.

    def reader(self) -> Reader:
        return self._contents.reader()

    def encode(self, record: Record) -> HostBatch:
        content, _ = self._contents(record)
        (example,) = self._encoder.encode(
            [content if isinstance(content, Dropped) else self._encoder.draft_of(content)]
        )
        if not isinstance(example, Example):
            self._remarks[id(record)] = {"label": None, "dropped": example.reason}
            return HostBatch.filler()[:0]
        sequences = self._splitter.unlabelled([(example.ids, example.cuts)])
        if len(sequences.ids) < len(example.ids):
            self._remarks[id(record)] = {"tokens_cut": len(example.ids) - len(sequences.ids)}
        return sequences

    def describe(self, record: Record, logits: NDArray[np.float32]) -> dict[str, Any]:
        remarks = self._remarks.pop(id(record), {})
        return self._prediction(logits[0]) | remarks if len(logits) else remarks
