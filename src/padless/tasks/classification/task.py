"""A head on each sequence. The labels decide the loss, as `problem_type` does in transformers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from padless.batching.micro_batch import MicroBatch
from padless.config.options import DataOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.models.heads import Head
from padless.models.kinds import SEQUENCE_CLASSIFIERS
from padless.models.packed import PackedModel, Sums
from padless.models.source import ModelSource
from padless.planning.data_spec import DataSpec
from padless.planning.labels import LabelledData, LabelSet
from padless.tasks.classification.data import DATA_SPEC
from padless.tasks.classification.labels import MULTI, REGRESSION, SINGLE
from padless.tasks.classification.predictor import ClassificationPredictor
from padless.tasks.classification.splitter import LABEL
from padless.tasks.labelling import NO_CLASS, Labelling, f1_scores
from padless.tasks.language_modeling import by_label
from padless.tasks.task import ROWS, Rows, Scores, Task


@dataclass(frozen=True)
class Classification(Labelling):
    """Once its labels are known, it is one of the three subclasses."""

    name = "classification"
    model_kinds = SEQUENCE_CLASSIFIERS
    pipeline_tag = "text-classification"
    metric_names: ClassVar[tuple[str, ...]] = ("loss", "accuracy", "macro_f1", "micro_f1", "pearson", "spearman")

    def labels_of(self, head: Head) -> LabelSet:
        return LabelSet(head.labels, head.problem_type or (REGRESSION if len(head.labels) == 1 else SINGLE))

    def for_data(self, data: DataSpec) -> Task:
        assert isinstance(data, LabelledData) and data.labels
        return _BY_PROBLEM_TYPE[str(data.labels.problem_type)](data)

    def loss(self, model: PackedModel, batch: MicroBatch) -> Sums:
        logits = model.classify(batch)
        labels = batch.extras[LABEL]
        losses, sums = self.losses(logits, labels)
        sums |= {"loss": losses.sum(), **by_label(batch, losses, slice(None))}
        if not model.training:
            sums[ROWS] = self.decisions(logits, labels)
        return sums

    def losses(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Sums]:
        """Return each sequence's loss, and the sums that are logged beside it."""
        raise NotImplementedError

    def decisions(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return [decisions, 2]: what is true, and what is predicted."""
        raise NotImplementedError

    def prediction(self, logits: Tensor) -> dict[str, Any]:
        """Return what `predict` prints for one record's logits."""
        raise NotImplementedError

    def row_scores(self, tables: Sequence[Rows]) -> Scores:
        macro_f1, micro_f1 = f1_scores(*np.concatenate(tables).T)
        scores = {"macro_f1": macro_f1, "micro_f1": micro_f1}
        return {name: score for name, score in scores.items() if name in self.metric_names}

    def predictor(
        self, source: ModelSource, tokenizer: Tokenizer, options: DataOptions, max_length: int
    ) -> ClassificationPredictor:
        def prediction(logits: NDArray[np.float32]) -> dict[str, Any]:
            return self.prediction(torch.from_numpy(logits))

        return ClassificationPredictor(self.data.rules(tokenizer), self.labels, options, max_length, prediction)

    def _by_name(self, probabilities: Tensor) -> dict[str, float]:
        return dict(zip(self.labels.names, probabilities.tolist(), strict=True))


@dataclass(frozen=True)
class SingleLabel(Classification):
    metric_names = ("loss", "accuracy", "macro_f1")
    default_metrics = ("macro_f1",)

    def losses(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Sums]:
        hits = logits.argmax(1) == labels
        return F.cross_entropy(logits, labels, reduction="none"), {"accuracy": hits.sum(dtype=torch.float32)}

    def decisions(self, logits: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([labels, logits.argmax(1)], 1)

    def prediction(self, logits: Tensor) -> dict[str, Any]:
        return {"label": self.labels.names[int(logits.argmax())], "scores": self._by_name(logits.softmax(0))}


@dataclass(frozen=True)
class MultiLabel(Classification):
    """A record has each class whose probability is above one half. It counts for accuracy if all are right."""

    metric_names = ("loss", "accuracy", "macro_f1", "micro_f1")
    default_metrics = ("macro_f1",)

    def losses(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Sums]:
        hits = ((logits > 0) == (labels > 0)).all(1)
        losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)
        return losses, {"accuracy": hits.sum(dtype=torch.float32)}

    def decisions(self, logits: Tensor, labels: Tensor) -> Tensor:
        has_class = torch.stack([labels > 0, logits > 0], 2)
        records, classes = has_class.any(2).nonzero(as_tuple=True)
        return torch.where(has_class[records, classes], classes[:, None], NO_CLASS)

    def prediction(self, logits: Tensor) -> dict[str, Any]:
        names = [name for name, logit in zip(self.labels.names, logits.tolist(), strict=True) if logit > 0]
        return {"label": names, "scores": self._by_name(logits.sigmoid())}


@dataclass(frozen=True)
class Regression(Classification):
    metric_names = ("loss", "pearson", "spearman")
    default_metrics = ("loss",)  # A correlation would pass over predictions that are all too high.

    def losses(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Sums]:
        return (logits[:, 0] - labels).square(), {}

    def decisions(self, logits: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([labels, logits[:, 0]], 1)

    def prediction(self, logits: Tensor) -> dict[str, Any]:
        return {"score": logits.item()}

    def row_scores(self, tables: Sequence[Rows]) -> Scores:
        rows = np.concatenate(tables).astype(np.float64)
        true, predicted = rows[np.lexsort(rows.T)].T  # In one order on any ranks, so that the sums round alike.
        return {"pearson": _correlation(true, predicted), "spearman": _correlation(_ranks(true), _ranks(predicted))}


def _correlation(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """Return Pearson's, or 0 if either side is constant."""
    if not np.ptp(first) or not np.ptp(second):
        return 0.0
    return float(np.corrcoef(first, second)[0, 1]) if np.isfinite(second).all() else math.nan


def _ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


_BY_PROBLEM_TYPE = {SINGLE: SingleLabel, MULTI: MultiLabel, REGRESSION: Regression}

TASK = Classification(DATA_SPEC)
