"""Optimizers."""

from typing import Any

import torch
from torch import nn

from padless.config.options import OptimizerOptions


def build_optimizer(network: nn.Module, options: OptimizerOptions) -> torch.optim.Optimizer:
    """The loop sets the rate. Norms and biases are not decayed; those of experts and heads are stacked, so are 2-D."""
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
        # Not fused: that kernel fails when a weight gets its first gradient later than the others, as an expert may.
        return torch.optim.SGD(groups, momentum=0.9)
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8, fused=True)
