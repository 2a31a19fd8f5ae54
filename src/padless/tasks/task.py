"""What a model is trained to do: its data, its loss and its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from padless.batching.micro_batch import MicroBatch
from padless.batching.step import AllGather
from padless.config.defaults import OptimizerDefaults
from padless.config.options import DataOptions
from padless.config.task_settings import TaskSettings
from padless.config.tree import Section
from padless.data.encoding.shapes import Dropped
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.served import TrainedOn
from padless.data.readers.read import Reader
from padless.data.readers.record import Record
from padless.data.store.manifest import Ledger
from padless.errors import UserError
from padless.models.decoding import with_stops
from padless.models.heads import Head
from padless.models.kinds import DECODER, ModelKind
from padless.models.packed import PackedModel, Sums
from padless.models.source import ModelSource
from padless.planning.account import Data
from padless.planning.data_spec import DataSpec
from padless.planning.host_batch import HostBatch

Scores = dict[str, Any]
Rows = NDArray[Any]  # [rows, columns], in no fixed order.
ROWS = "rows"  # Among a loss's sums when `model.training` is false: a table that is gathered, and not added up.
# The name of a sum that is [2 * labels]: for each label of a mixture its summed loss, and then for each its targets.
BY_LABEL = "labels"


class ScoringFailed(UserError):
    """A score could not be computed. The weights are sound, so a run saves them before it stops."""


@dataclass(frozen=True)
class HeldOutSet:
    data: Data
    files: DataOptions | None = None  # How its files are read, unless it came as a store or out of the training data.


class GenerationScorer(Protocol):
    """Computes the metrics for which the model has to write text."""

    def generate(self, model: PreTrainedModel | None, share: slice, all_gather: AllGather) -> dict[str, list[str]]:
        """Return the texts of each held-out set. Every rank calls this, and writes its `share` of the batches."""

    def score(
        self, texts: dict[str, list[str]], metrics: Collection[str], save: Callable[[bytes], None]
    ) -> tuple[Scores, dict[str, Scores]]:
        """Return the scores of all the texts together, and of each set. Rank 0 alone calls this."""


@dataclass(frozen=True)
class Query:
    """A record as a classifier's input, and the way from its logits to its line of JSON."""

    sequences: HostBatch  # A token head classifies the tokens that have `labels`.
    prediction: Callable[[NDArray[np.float32]], dict[str, Any]]  # Given a row for each sequence, or each such token.


class Predictor(Protocol):
    """Reads and encodes the records of `predict`, which need no label."""

    result_key: str  # The key that is null in the line of a record with no prediction.

    def reader(self) -> Reader:
        """Return the reader of its files."""

    def encode(self, record: Record) -> Query | Dropped:
        """Return the record's query, or why it has none. Raise `RecordError` if it is malformed."""


@dataclass(frozen=True)
class Task(TaskSettings, ABC):
    """A subclass is a frozen dataclass with a `name`, its `data` and a `loss`. All else has a default.

    Its name, version and fields go into the run's identity, so a run resumes only with the same ones.
    """

    model_kinds: ClassVar[tuple[ModelKind, ...]] = (DECODER,)  # The first that suits the model's config is taken.
    optimizer_defaults: ClassVar[OptimizerDefaults] = OptimizerDefaults()
    default_dropout: ClassVar[float | None] = None
    """The default of `dropout`. None leaves the model its own."""
    pipeline_tag: ClassVar[str] = "text-generation"  # For the model card.
    metric_names: ClassVar[tuple[str, ...]] = ("loss",)
    """The held-out scores that the options `metrics` and `select` may name."""
    default_metrics: ClassVar[tuple[str, ...]] = ()  # Of --metrics.
    generation_metrics: ClassVar[tuple[str, ...]] = ()  # Those that `generation_scorer` computes.

    data: DataSpec

    @abstractmethod
    def loss(self, model: PackedModel, batch: MicroBatch) -> Sums:
        """Return named sums over the micro-batch, never means. It runs under autocast.

        Those named in `batch.counts`, such as "loss", are divided by those counts and trained on. The others are only
        logged. Every micro-batch must give the same names, even a filler, which has no sequence and no target.
        """

    def checked_loss(self, model: PackedModel, batch: MicroBatch) -> Sums:
        """Return the sums of `loss`, or refuse what would be trained on or logged wrongly."""
        sums = self.loss(model, batch)
        if not isinstance(sums, dict) or "loss" not in sums:
            raise UserError(f'The task {self.name} gives no "loss". Return a dict, such as {{"loss": losses.sum()}}.')
        for name, value in sums.items():
            if not isinstance(value, Tensor) or (value.ndim and name not in (ROWS, BY_LABEL)):
                raise UserError(
                    f'The "{name}" of the task {self.name} is no scalar tensor. Return its sum, as `.sum()` does.'
                )
        return sums

    def precompute(self, model: PackedModel, batch: MicroBatch) -> Sums:
        """Return named values, each [num_sequences], which `loss` then finds in `batch.extras`.

        The reference computes them without gradients, once for each sequence, and they are cached. So they may depend
        on its ids and targets, and on the fields of `identity`, but on nothing else.
        """
        return {}

    def step_statistics(self, model: PackedModel, batch: MicroBatch) -> Sums:
        """Return named sums, of which `loss` finds the whole step's in `batch.statistics`.

        They cost a first pass over each step, in eval mode and without gradients.
        """
        return {}

    @property
    def precomputes(self) -> bool:
        return type(self).precompute is not Task.precompute

    @property
    def reference_model(self) -> str | None:
        """The name of the model that runs `precompute`, or None for the run's own as it starts."""
        return None

    @property
    def has_step_statistics(self) -> bool:
        return type(self).step_statistics is not Task.step_statistics

    def metrics(self, sums: Mapping[str, float], counts: Mapping[str, int]) -> Scores:
        """Return what is logged of the sums of a step, or of a held-out set. By default, their means.

        A sum such as `x_accuracy` is over the same things as `x_loss`. Any other is over those of "loss".
        """
        means = {}
        for name, total in sums.items():
            count = counts.get(name.replace("accuracy", "loss"), counts["loss"])
            means[name] = total / count if count else None
        return means

    def scores(self, sums: Mapping[str, float], counts: Mapping[str, int]) -> Scores:
        """Return the scores of a held-out set."""
        return self.metrics(sums, counts) | {"targets": counts["loss"]}

    def row_scores(self, tables: Sequence[Rows]) -> Scores:
        """Return the scores that no sum can give, such as F1, from the `ROWS` of each of some held-out sets."""
        return {}

    def for_model(self, source: ModelSource) -> "Task":
        """Return the task with what it takes from the model before any data is read, such as a head's labels."""
        return self

    def for_data(self, data: DataSpec) -> "Task":
        """Return the task for a spec that has seen the training data. It may be of a subclass."""
        return self if data == self.data else replace(self, data=data)

    def generation_scorer(
        self, tokenizer: Tokenizer, sets: Mapping[str, HeldOutSet], max_length: int, positions: int | None
    ) -> GenerationScorer:
        """Return the scorer of `generation_metrics`, for a task that has any."""
        raise NotImplementedError

    @property
    def trains_pair_head(self) -> bool:
        """Whether the loss needs BERT's pooler and next-sentence head."""
        return False

    def head(self, source: ModelSource, ledgers: Sequence[Ledger]) -> Head | None:
        """Return the head to train on data with these ledgers, for a task whose `model_kinds` are classifiers."""
        return None

    def predictor(
        self, source: ModelSource, tokenizer: Tokenizer, options: DataOptions, max_length: int
    ) -> Predictor | None:
        """Return what `predict` needs of this task, or None if its models are no classifiers."""
        return None

    @property
    def teacher(self) -> str | None:
        """The name or folder of a frozen model of the same vocabulary, which `loss` runs as `model.teacher`."""
        return None

    def check_data(self, ledgers: Sequence[Ledger]) -> None:
        """Refuse flags that would do nothing to data with these ledgers."""
        return None

    def describe(self, ledgers: Sequence[Ledger]) -> list[tuple[str, str]]:
        """Return labelled lines about its settings, which are shown before the first step."""
        return []

    def options_from_model(self, source: ModelSource, given: Collection[str]) -> dict[str, Section]:
        """Return sections of the config, by name, with the model's own settings for the flags that were not `given`."""
        return {}

    def tokenizer_to_save(self, tokenizer: Tokenizer, trained_on: TrainedOn) -> Tokenizer:
        return self.data.tokenizer_to_save(tokenizer, trained_on)

    def generation_config(
        self, source: ModelSource, model: PreTrainedModel, tokenizer: Tokenizer, stop_ids: list[int]
    ) -> dict[str, Any]:
        """Return the saved model's generation_config.json. `model` may have no weights."""
        return with_stops(source, stop_ids)
