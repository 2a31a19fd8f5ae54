"""LAMB (You et al. 2020): AdamW's direction, at a length of the learning rate times the tensor's norm."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from padless.models.weights import local
from padless.optim.norms import squared_norms

LARGE = 2**16  # On a CPU, a tensor of this many elements is stepped by itself.


class Lamb(torch.optim.Optimizer):
    """u = m / (sqrt(v) + eps) + decay w, and w -= lr u |w| / |u|, or lr u where either norm is 0.

    It overwrites the gradients. `sum_over_shards` adds up the ranks' values for their parts of each tensor.
    """

    _step_supports_amp_scaling = True  # Like torch's fused optimizers, it heeds the two attributes below.
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(self, groups: ParamsT, settings: dict[str, Any], sum_over_shards: Callable[[Tensor], Tensor]) -> None:
        super().__init__(groups, settings)
        self._sum_over_shards = sum_over_shards

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights and self.grad_scale is not None:
                torch._foreach_div_([local(weight.grad) for weight in weights], self.grad_scale)
            batched = [weight for weight in weights if not _is_large_on_cpu(weight)]
            if batched:
                self._step_batched(batched, group)
            for weight in filter(_is_large_on_cpu, weights):
                self._step_large(weight, group)

    def _step_batched(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Step many tensors in few calls, and with no wait for a GPU."""
        shards = [local(weight) for weight in weights]
        updates = self._adam_directions(weights, group)
        if group["weight_decay"]:
            torch._foreach_add_(updates, shards, alpha=group["weight_decay"])
        weight_squares, update_squares = self._sum_over_shards(squared_norms(shards + updates)).view(2, -1)
        has_ratio = (weight_squares > 0) & (update_squares > 0)
        trust_ratios = torch.where(has_ratio, weight_squares / update_squares, 1).sqrt()
        torch._foreach_mul_(updates, trust_ratios.unbind())
        self._descend(shards, updates, group["lr"], weight_decay=0.0)

    def _step_large(self, weight: Tensor, group: dict[str, Any]) -> None:
        """Step a tensor for which a CPU waits on memory: while it is in the cache, and without writing u."""
        decay = group["weight_decay"]
        shard = local(weight).view(-1)
        direction = self._adam_directions([weight], group)[0].view(-1)
        products = torch.stack([shard.dot(direction), shard.dot(shard), direction.dot(direction)])
        cross_product, weight_square, direction_square = self._sum_over_shards(products).tolist()
        update_square = direction_square + 2 * decay * cross_product + decay**2 * weight_square
        trust_ratio = math.sqrt(weight_square / update_square) if min(weight_square, update_square) > 0 else 1
        self._descend([shard], [direction], group["lr"] * trust_ratio, decay)

    def _descend(self, shards: list[Tensor], directions: list[Tensor], lr: float, weight_decay: float) -> None:
        torch._fused_sgd_(
            shards,
            directions,
            [],
            lr=lr,
            weight_decay=weight_decay,
            momentum=0.0,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,
            found_inf=self.found_inf,
        )

    def _adam_directions(self, weights: list[Tensor], group: dict[str, Any]) -> list[Tensor]:
        """Update the moments, and return m / (sqrt(v) + eps) for each weight's shard, in its gradient's memory."""
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
                state["step"] = torch.zeros((), device=weight.device)
        gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
        steps = [local(state["step"]) for state in states]
        beta1, beta2 = group["betas"]
        torch._foreach_add_(steps, 1)
        # At a learning rate and a decay of -1, fused AdamW turns its "weights", the gradients, into its direction.
        torch._fused_adamw_(
            gradients,
            gradients,
            [local(state["exp_avg"]) for state in states],
            [local(state["exp_avg_sq"]) for state in states],
            [],
            steps,
            lr=-1.0,
            weight_decay=-1.0,
            beta1=beta1,
            beta2=beta2,
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
            found_inf=self.found_inf,
        )
        if self.found_inf is not None:
            torch._foreach_sub_(steps, [self.found_inf] * len(steps))
        return gradients


def _is_large_on_cpu(weight: Tensor) -> bool:
    return weight.is_cpu and weight.numel() >= LARGE
