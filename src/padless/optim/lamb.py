"""LAMB (You et al. 2020): AdamW's direction, at a length that is the rate times the tensor's own norm."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from padless.models.weights import local
from padless.optim.norms import squared_norms

LARGE = 2**16
_PLAIN: dict[str, Any] = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "maximize": False}


class Lamb(torch.optim.Optimizer):
    """u = m / (sqrt(v) + eps) + decay w, and w -= rate u |w| / |u|, or rate u where either norm is 0.

    It overwrites the gradients. `of_shards` adds up what the ranks have found for their parts of each tensor.
    """

    def __init__(self, groups: Any, settings: dict[str, Any], of_shards: Callable[[Tensor], Tensor]) -> None:
        super().__init__(groups, settings)
        self._of_shards = of_shards

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            used = [weight for weight in group["params"] if weight.grad is not None]
            if together := [weight for weight in used if not weight.is_cpu or weight.numel() < LARGE]:
                self._step_all(together, group)
            for weight in used:
                if weight.is_cpu and weight.numel() >= LARGE:
                    self._step_one(weight, group)

    def _step_all(self, used: list[Tensor], group: dict[str, Any]) -> None:
        """In few calls, and with no wait for a GPU."""
        weights, directions = [local(weight) for weight in used], self._adams_directions(used, group)
        if group["weight_decay"]:
            torch._foreach_add_(directions, weights, alpha=group["weight_decay"])
        ours, theirs = self._of_shards(squared_norms(weights + directions)).view(2, -1)
        sizes = torch.where((ours > 0) & (theirs > 0), ours / theirs, 1).sqrt() * -group["lr"]
        for weight, direction, size in zip(weights, directions, sizes, strict=True):
            weight.addcmul_(direction, size)

    def _step_one(self, weight: Tensor, group: dict[str, Any]) -> None:
        """A large tensor, for which a CPU waits on memory: while it is in the cache, and without writing u."""
        w, a, decay = local(weight).view(-1), self._adams_directions([weight], group)[0].view(-1), group["weight_decay"]
        both, ours, adams = self._of_shards(torch.stack([w.dot(a), w.dot(w), a.dot(a)])).tolist()
        theirs = adams + 2 * decay * both + decay**2 * ours
        rate = group["lr"] * (math.sqrt(ours / theirs) if min(ours, theirs) > 0 else 1)
        torch._fused_sgd_([w], [a], [], lr=rate, weight_decay=decay, is_first_step=False, **_PLAIN)

    def _adams_directions(self, used: list[Any], group: dict[str, Any]) -> list[Tensor]:
        """At a rate and a decay of -1, fused AdamW replaces its "weights", here the gradients, by its direction."""
        for weight in used:
            if not (state := self.state[weight]):
                state |= {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                state["step"] = torch.zeros((), device=weight.device)
        means, squares, steps = (
            [local(self.state[w][name]) for w in used] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        gradients, (beta1, beta2) = [local(weight.grad) for weight in used], group["betas"]
        torch._foreach_add_(steps, 1)
        settings = {"beta1": beta1, "beta2": beta2, "eps": group["eps"], "amsgrad": False, "maximize": False}
        torch._fused_adamw_(gradients, gradients, means, squares, [], steps, lr=-1.0, weight_decay=-1.0, **settings)
        return gradients
