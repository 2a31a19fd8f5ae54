"""Frozen linear layers and experts that keep their weights in bf16 or in 4 bits, and widen them only to use them.

bitsandbytes does the quantizing, but its `Linear4bit` is not used. That layer keeps its scales outside its parameters
and buffers, where FSDP does not shard them. Built on the meta device it stays at full size and unquantized, so an empty
model could be neither measured nor loaded into. And it stands in for `nn.Linear` alone, not for GPT-2's `Conv1D`.
"""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from padless.config.options import Frozen
from padless.models.lazy import LazyTensor, deferred
from padless.nn.autocast import computing_dtype

LinearLayer: TypeAlias = nn.Linear | Conv1D  # GPT-2's Conv1D is a linear layer with a transposed weight.

BLOCK = 64  # NF4 weights that share a scale.
_WEIGHTS_PER_FLOAT = 8
# The weights that bitsandbytes gets in one call. A stack of experts may have over 2**31, which not all its kernels can
# count, and whose copy in fp32 might not fit on the device.
PIECE = 2**28


class Change(NamedTuple):
    """What an adapter adds to a stack of experts: `scaling * left @ right`, for each expert."""

    name: str  # Of the weight.
    left: Tensor
    right: Tensor
    scaling: float


def stacked_weights(module: nn.Module) -> list[str]:
    """Return the names of a module's own weights that hold all of a layer's experts, as [experts, ..., ...]."""
    experts = getattr(module, "num_experts", None)
    return [name for name, shape in full_shapes(module).items() if len(shape) == 3 and shape[0] == experts]


def full_shapes(module: nn.Module) -> dict[str, torch.Size]:
    """Return the shapes of a module's own weights, as they were before any was packed."""
    shapes = {name: weight.shape for name, weight in module.named_parameters(recurse=False)}
    return shapes | vars(module).get("compact_shapes", {})


def compact(module: Any, frozen: Frozen, device: torch.device) -> None:
    """Change a linear layer or a stack of experts in place to keep its weights as `frozen`. `device` quantizes."""
    stacked = stacked_weights(module)
    weights = {name: module.get_parameter(name).detach() for name in stacked or ["weight"]}
    if stacked:  # In any type, since it takes adapters so.
        module.__class__ = _widening_stack(module.__class__)
    if frozen == "fp32" or (frozen == "4bit" and any(weight.numel() % BLOCK for weight in weights.values())):
        module.float()
        return
    module.compact_shapes = {name: weight.shape for name, weight in weights.items()}
    for name, weight in weights.items():
        if frozen == "4bit":
            is_lazy = isinstance(weight, LazyTensor)
            values, scales = deferred(_quantize, weight, device) if is_lazy else _quantize(weight, device)
            module.register_parameter(f"{name}_scales", nn.Parameter(scales, requires_grad=False))
        else:
            values = weight.bfloat16()
        module.register_parameter(name, nn.Parameter(values, requires_grad=False))
    if not stacked:
        module.__class__ = _widening_layer(module.__class__)


def _quantize(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the NF4 values and each block's scale. The values are packed into floats, as FSDP shards nothing else."""
    if weight.is_meta:
        values = torch.empty(weight.numel() // _WEIGHTS_PER_FLOAT, device="meta")
        scales = torch.empty(weight.numel() // BLOCK, device="meta")
        return values, scales
    from bitsandbytes.functional import quantize_4bit

    all_values = []
    all_scales = []
    for piece in weight.flatten().split(PIECE):
        packed, state = quantize_4bit(piece.to(device, torch.float32), blocksize=BLOCK, quant_type="nf4")
        all_values.append(packed.flatten().view(torch.float32).to(weight.device))
        all_scales.append(state.absmax.to(weight.device))
    return torch.cat(all_values), torch.cat(all_scales)


def _dequantize(values: Tensor, scales: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    if shape.numel() <= PIECE:
        state = QuantState(scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
        return dequantize_4bit(values.view(torch.uint8)[:, None], state)
    weight = values.new_empty(shape, dtype=dtype)
    pieces = weight.view(-1, BLOCK).split(PIECE // BLOCK)
    stored = zip(values.split(PIECE // _WEIGHTS_PER_FLOAT), scales.split(PIECE // BLOCK), strict=True)
    for piece, (own_values, own_scales) in zip(pieces, stored, strict=True):
        piece.copy_(_dequantize(own_values, own_scales, piece.shape, dtype))
    return weight


def _scales(module: nn.Module, name: str) -> Tensor | None:
    """Return the scales of a weight that is kept in 4 bits."""
    return getattr(module, f"{name}_scales", None)


def _widen(module: Any, name: str, values: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return the module's weight of this name in `dtype`."""
    if scales is None:
        return values.to(dtype)
    return _dequantize(values, scales, module.compact_shapes[name], dtype)


def _matrix(layer: LinearLayer, values: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return the layer's weight in `dtype`, as [out_features, in_features]."""
    weight = _widen(layer, "weight", values, scales, dtype)
    return weight if isinstance(layer, nn.Linear) else weight.T


class _FrozenLinear(torch.autograd.Function):
    """Widens the weight again in the backward pass. Autograd would keep the widened one until then."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, values: Tensor, scales: Tensor | None, layer: LinearLayer) -> Tensor:
        ctx.save_for_backward(values, scales)
        ctx.layer = layer
        return F.linear(inputs, _matrix(layer, values, scales, inputs.dtype), layer.bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        values, scales = ctx.saved_tensors
        return grad_output @ _matrix(ctx.layer, values, scales, grad_output.dtype), None, None, None


@cache
def _widening_layer(layer_class: type[nn.Module]) -> type[LinearLayer]:
    def forward(self: LinearLayer, inputs: Tensor) -> Tensor:
        dtype = computing_dtype(inputs.device, inputs.dtype)
        scales = _scales(self, "weight")
        if scales is None and dtype == self.weight.dtype:
            return layer_class.forward(self, inputs)
        return _FrozenLinear.apply(inputs.to(dtype), self.weight, scales, self)

    return type(layer_class.__name__, (layer_class,), {"forward": forward})


@cache
def _widening_stack(stack_class: type[nn.Module]) -> type[nn.Module]:
    def widened_forward(self: Any, changes: Sequence[Change], inputs: Tensor, *routing: Any, **keywords: Any) -> Any:
        dtype = computing_dtype(inputs.device, inputs.dtype)
        weights = {
            name: _widen(self, name, getattr(self, name), _scales(self, name), dtype) for name in stacked_weights(self)
        }
        for name, left, right, scaling in changes:
            weights[name] = torch.baddbmm(weights[name], left.to(dtype), right.to(dtype), alpha=scaling)
        view = copy.copy(self)
        view._parameters = self._parameters | weights
        return stack_class.forward(view, inputs, *routing, **keywords)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self: nn.Module, inputs: Tensor, *routing: Any, changes: Sequence[Change] = (), **keywords: Any) -> Any:
        dtype = computing_dtype(inputs.device, inputs.dtype)
        is_ready = all(
            getattr(self, name).dtype == dtype and _scales(self, name) is None for name in stacked_weights(self)
        )
        if is_ready and not changes:
            return stack_class.forward(self, inputs, *routing, **keywords)
        # Or autograd would keep a widened copy of every layer's experts until the backward pass.
        return checkpoint(widened_forward, self, changes, inputs, *routing, use_reentrant=False, **keywords)

    return type(stack_class.__name__, (stack_class,), {"forward": forward})
