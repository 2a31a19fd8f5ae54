"""Stacked experts whose products follow autocast."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from padless.models.frozen import full_shapes

_AUTOCAST_EXPERTS = "padless"
_ALIGNMENT = 8  # `grouped_mm` takes rows of a multiple of 16 bytes.


def keep_expert_capacity(model: nn.Module) -> None:
    """NLLB-MoE's router sets its capacity by each batch that it evaluates, and would go on to train with that."""
    for module in model.modules():
        if hasattr(module, "expert_capacity"):
            module.register_forward_hook(partial(_set_capacity, module.expert_capacity))


def _set_capacity(capacity: object, router: Any, _arguments: object, _output: object) -> None:
    router.expert_capacity = capacity


def autocast_experts(model: nn.Module) -> None:
    """Make stacked experts compute in autocast's type. `grouped_mm` ignores autocast, and takes the weights' type."""
    stacks: list[Any] = [module for module in model.modules() if {"has_gate", "config"} <= vars(module).keys()]
    stacks = [stack for stack in stacks if getattr(stack.config, "_experts_implementation", None) != "eager"]
    shapes = [shape for stack in stacks for shape in full_shapes(stack).values() if len(shape) == 3]
    is_aligned = all(size % _ALIGNMENT == 0 for shape in shapes for size in shape[1:])
    for stack in stacks:
        # The eager loop over the experts follows autocast by itself.
        stack.config._experts_implementation = _AUTOCAST_EXPERTS if is_aligned else "eager"


class _CastExperts:
    """A view of a stack of experts whose weights read as `dtype`."""

    def __init__(self, experts: nn.Module, dtype: torch.dtype) -> None:
        self._experts = experts
        self._dtype = dtype

    def __getattr__(self, name: str) -> object:
        value = getattr(self._experts, name)
        return value.to(self._dtype) if isinstance(value, Tensor) else value


def _experts_forward(experts: Any, hidden_states: Tensor, *routing: Tensor, **keywords: Tensor) -> Tensor:
    device_type = hidden_states.device.type
    if torch.is_autocast_enabled(device_type):
        experts = _CastExperts(experts, torch.get_autocast_dtype(device_type))
    return grouped_mm_experts_forward(experts, hidden_states, *routing, **keywords)


ExpertsInterface.register(_AUTOCAST_EXPERTS, _experts_forward)
