"""A head on each word's first token. The loss is a mean over the step's words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F

from padless.batching.micro_batch import MicroBatch
from padless.config.options import DataOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.models.kinds import TOKEN_CLASSIFIERS
from padless.models.packed import PackedModel, Sums
from padless.models.source import ModelSource
from padless.planning.data_spec import DataSpec
from padless.planning.labels import LabelledData
from padless.tasks.labelling import Labelling, f1_scores
from padless.tasks.language_modeling import by_label
from padless.tasks.task import ROWS, Rows, Scores, Task
from padless.tasks.token_classification.data import DATA_SPEC
from padless.tasks.token_classification.entities import entities, marks_entities
from padless.tasks.token_classification.predictor import SentencePredictor


@dataclass(frozen=True)
class TokenClassification(Labelling):
    """Once its tags are known, it is one of the two subclasses."""

    name = "token-classification"
    model_kinds = TOKEN_CLASSIFIERS
    pipeline_tag = "token-classification"
    metric_names: ClassVar[tuple[str, ...]] = (
        "loss",
        "accuracy",
        "macro_f1",
        "entity_f1",
        "entity_precision",
        "entity_recall",
    )

    def for_data(self, data: DataSpec) -> Task:
        assert isinstance(data, LabelledData) and data.labels
        return Entities(data) if marks_entities(data.labels.names) else WordClasses(data)

    def loss(self, model: PackedModel, batch: MicroBatch) -> Sums:
        logits = model.classify(batch)
        tags = batch.targets.ids
        predicted = logits.argmax(1)
        losses = F.cross_entropy(logits, tags, reduction="none")
        sums = {"loss": losses.sum(), "accuracy": (predicted == tags).sum(dtype=torch.float32)}
        sums |= by_label(batch, losses)
        if not model.training:
            sequences = batch.target_sequences
            sums[ROWS] = torch.stack([batch.example_ids[sequences], batch.offsets[sequences], tags, predicted], 1)
        return sums

    def predictor(
        self, source: ModelSource, tokenizer: Tokenizer, options: DataOptions, max_length: int
    ) -> SentencePredictor:
        return SentencePredictor(self.data.rules(tokenizer), self.labels, options, max_length)


@dataclass(frozen=True)
class WordClasses(TokenClassification):
    """For tags that each stand alone, such as parts of speech."""

    metric_names = ("loss", "accuracy", "macro_f1")
    default_metrics = ("accuracy",)

    def row_scores(self, tables: Sequence[Rows]) -> Scores:
        _, _, true, predicted = np.concatenate(tables).T
        macro_f1, _ = f1_scores(true, predicted)
        return {"macro_f1": macro_f1}


@dataclass(frozen=True)
class Entities(TokenClassification):
    """An entity is right if its first word, its last and its type are, even where its sentence was split."""

    metric_names = ("loss", "accuracy", "entity_f1", "entity_precision", "entity_recall")
    default_metrics = ("entity_f1",)

    def row_scores(self, tables: Sequence[Rows]) -> Scores:
        hits = wanted = found = 0
        for table in tables:
            # The sort is stable, and a sequence's words come in their order.
            examples, _, true, predicted = table[np.lexsort([table[:, 1], table[:, 0]])].T
            is_first = np.diff(examples, prepend=-1) != 0
            true_entities = entities(true, is_first, self.labels.names)
            predicted_entities = entities(predicted, is_first, self.labels.names)
            hits += len(true_entities & predicted_entities)
            wanted += len(true_entities)
            found += len(predicted_entities)
        return {
            "entity_f1": 2 * hits / max(1, wanted + found),
            "entity_precision": hits / max(1, found),
            "entity_recall": hits / max(1, wanted),
        }


TASK = TokenClassification(DATA_SPEC)
