"""A step's sums and gradient norms, added up over its micro-batches and its ranks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padless.batching.step import Step
from padless.distributed.parallelize import Parallel
from padless.errors import UserError
from padless.models.balance import BALANCE_LOSS, EXPERT_LOAD, relative_load
from padless.models.packed import Sums
from padless.models.weights import local
from padless.optim.norms import squared_norms
from padless.optim.scale import LossScale, LossScaler
from padless.tasks.task import BY_LABEL, Task


@dataclass(frozen=True)
class StepTotals:
    """On the host, and the same on every rank."""

    loss: float
    sums: dict[str, list[float]]  # The task's others.
    expert_load: NDArray[np.float64] | None  # [layers, experts], of a mixture of experts.
    grad_norm: float
    is_finite: bool
    idle_weights: list[int]  # The places, among the updater's weights, of those whose gradient is all zeros.
    next_scale: LossScale

    def task_metrics(self, task: Task, step: Step, taken: Collection[str]) -> dict[str, Any]:
        """Return what is logged beside the loss: the task's metrics and, in a mixture, each label's figures."""
        sums = {name: values[0] for name, values in self.sums.items() if name != BY_LABEL}
        metrics = task.metrics({"loss": self.loss * step.targets, **sums}, step.counts)
        metrics.pop("loss", None)
        if self.expert_load is not None:
            if BALANCE_LOSS in sums:
                metrics[BALANCE_LOSS] = sums[BALANCE_LOSS] / max(1, step.targets)
            metrics["max_expert_load"] = float(relative_load(self.expert_load).max())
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


class DeviceTotals:
    """The totals where the update needs them. Making them moves the loss scale on, and waits for nothing."""

    @torch.no_grad()
    def __init__(self, parallel: Parallel, results: Sequence[Sums], weights: list[Tensor], scaler: LossScaler) -> None:
        """`results` are the micro-batches' sums, of which "loss" is their share of the step's."""
        sums = {name: torch.stack([result[name].view(-1) for result in results]).sum(0) for name in results[0]}
        zero = sums["loss"].new_zeros(1)
        self.loss_scale = scaler.value
        squares = squared_norms([zero if weight.grad is None else local(weight.grad) for weight in weights])
        squares = squares / self.loss_scale / self.loss_scale
        if parallel.copy != 0:  # Every copy of the model has the same gradient, which must count once.
            squares = squares * 0
        self._load_shape = results[0][EXPERT_LOAD].shape if EXPERT_LOAD in sums else None
        self._sizes = {name: len(values) for name, values in sums.items()}
        reduced = parallel.ranks.all_reduce(torch.cat([*sums.values(), squares]))
        *of_sums, squares = reduced.split([*self._sizes.values(), len(weights)])
        loss = of_sums[list(sums).index("loss")][0]
        self.squared_norms = squares.float()  # Of each weight's gradient, without the loss scale.
        grad_norm = self.squared_norms.sum().sqrt()
        is_finite = loss.isfinite() & grad_norm.isfinite()

        self._has_gradient = [weight.grad is not None for weight in weights]
        has_idle_weights = (squares == 0).sum() > self._has_gradient.count(False)
        self.is_irregular = ~is_finite | has_idle_weights  # If not, every gradient goes to the optimizer.

        self._scaler = scaler
        scalars = torch.stack([grad_norm, is_finite, *scaler.update(is_finite)])
        self._numbers = torch.cat([reduced, scalars])

    def start_copy(self) -> None:
        """Queue the copy to the host. `read` may then be called once the device has passed this point."""
        self._numbers = self._numbers.to("cpu", non_blocking=self._numbers.is_cuda)

    def read(self) -> StepTotals:
        """Without `start_copy`, this waits for all that the device has queued."""
        self._numbers = self._numbers.cpu()
        numbers = iter(self._numbers.tolist())
        sums = {name: list(islice(numbers, size)) for name, size in self._sizes.items()}
        squares = list(islice(numbers, len(self._has_gradient)))
        grad_norm, is_finite, *next_scale = numbers
        idle = [index for index, square in enumerate(squares) if square == 0 and self._has_gradient[index]]
        (loss,) = sums.pop("loss")
        load = np.reshape(sums.pop(EXPERT_LOAD), self._load_shape) if self._load_shape else None
        return StepTotals(loss, sums, load, grad_norm, bool(is_finite), idle, self._scaler.from_numbers(next_scale))
