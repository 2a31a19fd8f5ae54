"""Optimizers."""

from typing import Any

import torch
from torch import nn

from padless.config.options import OptimizerOptions

STATES = {"adamw": 2, "momentum": 1}  # The numbers that an optimizer keeps for each weight.


def build_optimizer(network: nn.Module, options: OptimizerOptions) -> torch.optim.Optimizer:
    """With its state in place, at zero, to be measured and loaded into. The loop sets the rate."""
    optimizer = _optimizer(network, options)
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()  # At rate 0.
    optimizer.zero_grad()
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()
    return optimizer


def _optimizer(network: nn.Module, options: OptimizerOptions) -> torch.optim.Optimizer:
    """Norms and biases are not decayed; those of experts and heads are stacked, so are 2-D."""
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    for name, parameter in network.named_parameters():
        owner = type(network.get_submodule(name.rpartition(".")[0])).__name__
        is_matrix = parameter.ndim > 1 and not name.endswith("bias") and not owner.endswith("Norm")
        (decayed if is_matrix else exempt).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": decayed, "weight_decay": options.weight_decay},
        {"params": exempt, "weight_decay": 0.0},
    ]
    if options.name == "momentum":
        return torch.optim.SGD(groups, lr=0.0, momentum=0.9)
    return torch.optim.AdamW(groups, lr=0.0, betas=(0.9, 0.95), eps=1e-8, fused=True)
