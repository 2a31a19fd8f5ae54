"""A step's sums and gradient norms, added up over its micro-batches and its ranks."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from padless.batching.step import Step
from padless.distributed.parallelize import Parallel
from padless.errors import UserError
from padless.models.packed import Sums
from padless.models.weights import local
from padless.optim.norms import squared_norms
from padless.tasks.language_modeling import BY_LABEL
from padless.tasks.task import Task


@dataclass(frozen=True)
class StepTotals:
    """The same on every rank."""

    loss: float
    sums: dict[str, list[float]]  # The task's others.
    squared_norms: list[float]  # Of each weight's gradient, without the loss scale.

    @property
    def grad_norm(self) -> float:
        return math.sqrt(sum(self.squared_norms))

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    def task_metrics(self, task: Task, step: Step, taken: Collection[str]) -> dict[str, Any]:
        """Return what is logged beside the loss: the task's metrics and, in a mixture, each label's figures."""
        sums = {name: values[0] for name, values in self.sums.items() if name != BY_LABEL}
        metrics = task.metrics({"loss": self.loss * step.targets, **sums}, step.counts)
        metrics.pop("loss", None)
        for name in metrics.keys() & taken:
            raise UserError(f'The task {task.name} logs "{name}", which every step logs already. Give it another name.')
        if step.label_totals:
            metrics["labels"] = self._by_label(step)
        return metrics

    def _by_label(self, step: Step) -> dict[str, dict[str, Any]]:
        figures: dict[str, dict[str, Any]] = {label: dict(totals) for label, totals in step.label_totals.items()}
        values = self.sums.get(BY_LABEL)
        if values:
            losses, targets = values[: len(figures)], values[len(figures) :]
            for of_label, loss, count in zip(figures.values(), losses, targets, strict=True):
                of_label["loss"] = loss / count if count else None
                of_label["targets"] = int(count)
        return figures


@torch.no_grad()
def reduce_step(parallel: Parallel, results: Sequence[Sums], weights: list[Tensor], loss_scale: float) -> StepTotals:
    """Add up the micro-batches' sums, of which "loss" is their share of the step's, in one wait for the device.

    A weight that no rank has used loses its gradient of zeros, so that it is left alone as it is in one process.
    """
    sums = {name: torch.stack([result[name].view(-1) for result in results]).sum(0) for name in results[0]}
    zero = sums["loss"].new_zeros(1)
    squares = squared_norms([zero if weight.grad is None else local(weight.grad) for weight in weights])
    squares = squares / loss_scale / loss_scale
    if parallel.copy != 0:  # Every copy of the model has the same gradient, which must count once.
        squares = squares * 0
    values = iter(parallel.ranks.all_reduce(torch.cat([*sums.values(), squares])).tolist())
    totals = {name: list(islice(values, len(own))) for name, own in sums.items()}
    total_squares = list(values)
    for weight, square in zip(weights, total_squares, strict=True):
        if square == 0:
            weight.grad = None
    (loss,) = totals.pop("loss")
    return StepTotals(loss, totals, total_squares)
