"""The base of the tasks whose loss is the cross-entropy of their targets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from padless.batching.micro_batch import MicroBatch
from padless.config.task_settings import from_config
from padless.models.packed import PackedModel, PackedOutput, Sums
from padless.tasks.task import BY_LABEL, Scores, Task

_LARGEST_EXPONENT = 700  # Beyond about this, a float overflows.


@dataclass(frozen=True)
class LanguageModeling(Task):
    flags: ClassVar[tuple[str, ...]] = ("--z-loss", "--label-smoothing")
    metric_names: ClassVar[tuple[str, ...]] = ("loss", "perplexity", "accuracy")

    z_loss: float = from_config(0.0)
    label_smoothing: float = from_config(0.0)

    def loss(self, model: PackedModel, batch: MicroBatch) -> Sums:
        return self.token_sums(model, model.run(batch), batch)

    def token_sums(self, model: PackedModel, output: PackedOutput, batch: MicroBatch) -> Sums:
        """Return the targets' loss, and what is logged beside it. Held-out data is scored by plain cross-entropy."""
        z_loss = self.z_loss if model.training else 0.0
        label_smoothing = self.label_smoothing if model.training else 0.0
        result = output.cross_entropy(z_loss=z_loss, label_smoothing=label_smoothing)
        sums = {"loss": result.total}
        if label_smoothing:
            sums["cross_entropy"] = result.per_target.sum()
        elif z_loss:
            sums["z_loss"] = result.total.detach() - result.per_target.sum()
        if not torch.is_grad_enabled():
            sums["accuracy"] = result.hits.sum(dtype=torch.float32)
        return sums | by_label(batch, result.per_target)

    def scores(self, sums: Mapping[str, float], counts: Mapping[str, int]) -> Scores:
        scores = super().scores(sums, counts)
        loss = scores["cross_entropy" if "cross_entropy" in scores else "loss"]
        return scores | {"perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)}


def by_label(batch: MicroBatch, losses: Tensor, sequences: slice | None = None) -> Sums:
    """Return the sum from which a mixture logs the mean of `losses` for each label. Other data has none.

    There is a loss for each target, or else for each of these `sequences`.
    """
    if not batch.label_names:
        return {}
    values = torch.stack([losses.detach(), torch.ones_like(losses)])
    totals = values.new_zeros(2, len(batch.label_names))
    label_ids = batch.label_ids[sequences or batch.target_sequences]
    return {BY_LABEL: totals.index_add_(1, label_ids, values).flatten()}
