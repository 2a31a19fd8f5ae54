"""The Bradley-Terry loss: the chosen side is to score more than the rejected one, by any margin that its record has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from padless.batching.micro_batch import MicroBatch
from padless.config.defaults import OptimizerDefaults
from padless.config.options import DataOptions
from padless.data.encoding.framing import FramedRules
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.served import TrainedOn
from padless.data.store.manifest import Ledger
from padless.errors import UserError
from padless.models.heads import Head
from padless.models.kinds import SEQUENCE_CLASSIFIERS
from padless.models.packed import PackedModel, Sums
from padless.models.source import ModelSource
from padless.tasks.language_modeling import by_label
from padless.tasks.reward.data import DATA_SPEC
from padless.tasks.reward.scorer import Scorer
from padless.tasks.task import Scores, Task


@dataclass(frozen=True)
class RewardTask(Task):
    name = "reward"
    model_kinds = SEQUENCE_CLASSIFIERS
    optimizer_defaults = OptimizerDefaults(beta2=0.999, warmup_ratio=0.05, schedule="linear")
    default_dropout = 0.0  # It would differ between the two sides, and be taken for a difference of their answers.
    pipeline_tag = "text-classification"
    metric_names = ("loss", "reward_accuracy", "reward_margin")

    def head(self, source: ModelSource, ledgers: Sequence[Ledger]) -> Head:
        return Head(("reward",), "regression")  # For which a pipeline returns the score as it is.

    def loss(self, model: PackedModel, batch: MicroBatch) -> Sums:
        logits = model.classify(batch)
        _check_is_one_score(logits.shape[1])
        gaps = logits[0::2, 0] - logits[1::2, 0]
        losses = -F.logsigmoid(gaps - batch.extras["margin"][0::2].to(gaps))
        sums = {
            "loss": losses.sum(),
            "reward_accuracy": (gaps > 0).sum(dtype=torch.float32),
            "reward_margin": gaps.detach().sum(),
        }
        return sums | by_label(batch, losses, slice(0, None, 2))

    def scores(self, sums: Mapping[str, float], counts: Mapping[str, int]) -> Scores:
        return super().scores(sums, counts) | {"unit": "pair"}

    def predictor(self, source: ModelSource, tokenizer: Tokenizer, options: DataOptions, max_length: int) -> Scorer:
        _check_is_one_score(source.config.num_labels)
        return Scorer(self.data.rules(tokenizer, options.document_end), options, max_length)

    def tokenizer_to_save(self, tokenizer: Tokenizer, trained_on: TrainedOn) -> Tokenizer:
        if isinstance(self.data.rules(tokenizer), FramedRules):
            return tokenizer
        return super().tokenizer_to_save(tokenizer, trained_on)


def _check_is_one_score(labels: int) -> None:
    if labels != 1:
        raise UserError(f"The model has {labels} labels, and a reward model has one score. Give --task classification.")


TASK = RewardTask(DATA_SPEC)
