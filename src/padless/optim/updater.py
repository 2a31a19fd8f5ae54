"""From a step's gradients to new weights: the rate, clipping, weight decay and the optimizer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from padless.config.options import OptimizerOptions
from padless.errors import warn
from padless.models.packed import PackedModel
from padless.models.weights import local
from padless.optim.lamb import Lamb
from padless.optim.schedules import learning_rate

_LATE = 2**24  # A step by which Adam's bias correction is 1, and beyond which a float does not count.


class Spread(Protocol):
    """The ranks that a model lies on."""

    def of_ranks(self, values: Tensor) -> Tensor:
        """Summed over all of them, in place."""

    def of_shards(self, values: Tensor) -> Tensor:
        """Summed over those that hold one copy between them."""


class Updater(ABC):
    """Its optimizer's state is in place from the start, to be measured and loaded into."""

    def __init__(self, packed: PackedModel, options: OptimizerOptions, steps: int, spread: Spread) -> None:
        model = packed.model
        self.options = options
        self.steps = steps
        self.spread = spread
        self.step = 0
        self.learning_rate = 0.0
        self.decayed, exempt = _by_decay(model, options.decay_filter)
        self.weights = [*self.decayed, *exempt]
        groups: list[dict[str, Any]] = [
            {"params": self.decayed, "weight_decay": options.weight_decay},
            {"params": exempt, "weight_decay": 0.0},
        ]
        self.optimizer = self.make_optimizer(groups)
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight)
        self.optimizer.step()  # At rate 0.
        self.optimizer.zero_grad()
        for state in self.optimizer.state.values():
            for name, tensor in state.items():
                tensor.fill_(_LATE if name == "step" and not options.bias_correction else 0)

    @abstractmethod
    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Return the optimizer of these parameter groups, at a learning rate of 0. Its state must start at zero."""

    def start_step(self, step: int, slowdown: float = 1.0) -> None:
        """Set the learning rate of the step that begins. `slowdown` is the plateau schedule's factor."""
        self.step = step
        self.learning_rate = learning_rate(step, self.options, self.steps) * slowdown
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate

    @torch.no_grad()
    def update(self, squares: Sequence[float], scale: float) -> None:
        """The gradients are `scale` times the true ones, whose squared norms are `squares`."""
        limit, norms = self.options.clip_norm or math.inf, [math.sqrt(square) for square in squares]
        if self.options.clip_by == "tensor":
            self.multiply([min(1, limit / norm) / scale if norm else 1 for norm in norms])
        else:
            self.multiply([min(1, limit / (math.hypot(*norms) + 1e-6)) / scale] * len(norms))

        self.optimizer.step()

    def multiply(self, factors: Sequence[float]) -> None:
        pairs = [
            (local(w.grad), x) for w, x in zip(self.weights, factors, strict=True) if w.grad is not None and x != 1
        ]
        if pairs:
            torch._foreach_mul_(*zip(*pairs, strict=True))


class AdamWUpdater(Updater):
    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        settings: dict[str, Any] = {"betas": self.options.betas, "eps": self.options.eps}
        return torch.optim.AdamW(groups, lr=0.0, fused=True, **settings)


class LambUpdater(Updater):
    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return Lamb(groups, {"lr": 0.0, "betas": self.options.betas, "eps": self.options.eps}, self.spread.of_shards)


class MomentumUpdater(Updater):
    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, lr=0.0, momentum=self.options.momentum or 0.0)


def is_of_a_norm(model: nn.Module, name: str) -> bool:
    return type(model.get_submodule(name.rpartition(".")[0])).__name__.endswith("Norm")


def _by_decay(model: nn.Module, words: Sequence[str] | None) -> tuple[list[Tensor], list[Tensor]]:
    """The weights that decay, and the others. The biases of experts and heads are stacked, so are 2-D."""
    names = " ".join(name.lower() for name, _ in model.named_parameters())
    if unmatched := [word for word in words or () if word.lower() not in names]:
        warn(f"--decay-filter {' '.join(unmatched)}: is in the name of no weight, so spares none from decay.")
    sides: tuple[list[Tensor], list[Tensor]] = ([], [])
    for name, weight in (named for named in model.named_parameters() if named[1].requires_grad):
        if words:
            sides[any(word.lower() in name.lower() for word in words)].append(weight)
        else:
            sides[weight.ndim < 2 or name.endswith("bias") or is_of_a_norm(model, name)].append(weight)
    return sides
