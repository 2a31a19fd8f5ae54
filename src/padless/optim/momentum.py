"""SGD with momentum, by torch's fused kernel. `torch.optim.SGD` can use that only for weights that are whole."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from padless.models.weights import local


class Momentum(torch.optim.Optimizer):
    """b = momentum b + g + decay w, and w -= lr b."""

    _step_supports_amp_scaling = True  # Like torch's fused optimizers, it heeds the two attributes below.
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(self, groups: ParamsT, momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": momentum})
        for group in self.param_groups:
            for weight in group["params"] if momentum else ():
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            torch._fused_sgd_(
                [local(weight) for weight in weights],
                [local(weight.grad) for weight in weights],
                [local(self.state[weight]["momentum_buffer"]) for weight in weights if group["momentum"]],
                weight_decay=group["weight_decay"],
                momentum=group["momentum"],
                lr=group["lr"],
                dampening=0.0,
                nesterov=False,
                maximize=False,
                is_first_step=False,
                grad_scale=self.grad_scale,
                found_inf=self.found_inf,
            )
