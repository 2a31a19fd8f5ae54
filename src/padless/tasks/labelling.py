"""The base of the tasks that train a head for labels, which are found in the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from padless.config.defaults import OptimizerDefaults
from padless.data.encoding.pipeline import with_config
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.served import TrainedOn, with_template_arguments
from padless.data.store.index import Integers
from padless.data.store.manifest import Ledger
from padless.models.heads import Head
from padless.models.source import ModelSource
from padless.planning.labels import TRAINED_MAX_LENGTH, LabelledData, LabelSet
from padless.tasks.task import Task

NO_CLASS = -1


@dataclass(frozen=True)
class Labelling(Task):
    optimizer_defaults = OptimizerDefaults(lr=5e-5, lora_lr=5e-4, beta2=0.999, warmup_ratio=0.06, schedule="linear")

    data: LabelledData

    @property
    def labels(self) -> LabelSet:
        assert self.data.labels
        return self.data.labels

    def labels_of(self, head: Head) -> LabelSet:
        return LabelSet(head.labels)

    def for_model(self, source: ModelSource) -> Task:
        return self.for_data(replace(self.data, labels=self.labels_of(source.head))) if source.head else self

    def head(self, source: ModelSource, ledgers: Sequence[Ledger]) -> Head:
        return Head(self.labels.names, self.labels.problem_type)

    def tokenizer_to_save(self, tokenizer: Tokenizer, trained_on: TrainedOn) -> Tokenizer:
        """With the run's limit, at which `truncation=True` then cuts too, and the arguments of its chat template."""
        tokenizer = with_template_arguments(tokenizer, trained_on.encodings)
        limits = dict.fromkeys(("model_max_length", TRAINED_MAX_LENGTH), trained_on.max_length)
        return replace(tokenizer, files=with_config(tokenizer.files, **limits))


def f1_scores(true: Integers, predicted: Integers) -> tuple[float, float]:
    """Return the macro and the micro F1 of these decisions, either side of which may be `NO_CLASS`.

    The macro mean is over the classes that are true or predicted at least once.
    """
    named = np.concatenate([true, predicted])
    occurrences = np.bincount(named[named != NO_CLASS])
    hits = np.bincount(true[true == predicted], minlength=len(occurrences))
    occurs = occurrences > 0
    if not occurs.any():
        return 0.0, 0.0
    return float(np.mean(2 * hits[occurs] / occurrences[occurs])), float(2 * hits.sum() / occurrences.sum())
