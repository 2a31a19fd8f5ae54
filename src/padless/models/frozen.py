"""A frozen linear layer that keeps its weight in bf16 or in 4 bits, and widens it only for the length of a product.

bitsandbytes does the quantizing, but its `Linear4bit` is not used. That layer keeps its scales outside its parameters
and buffers, where FSDP does not shard them. Built on the meta device it stays at full size and unquantized, so an empty
model could be neither measured nor loaded into. And it stands in for `nn.Linear` alone, not for GPT-2's `Conv1D`.
"""

from functools import cache
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from padless.config.options import Frozen
from padless.models.lazy import LazyTensor, deferred
from padless.nn.autocast import computing_dtype

LinearLayer: TypeAlias = nn.Linear | Conv1D  # GPT-2's Conv1D is a linear layer with a transposed weight.

BLOCK = 64  # NF4 weights that share a scale.
_WEIGHTS_PER_FLOAT = 8


def compact(layer: LinearLayer, frozen: Frozen, device: torch.device) -> None:
    """Change the layer in place to keep its weight as `frozen`. `device` does the quantizing."""
    weight = layer.weight.detach()
    if frozen == "fp32" or (frozen == "4bit" and weight.numel() % BLOCK):
        layer.float()
        return
    layer.full_shape = weight.shape
    if frozen == "4bit":
        is_lazy = isinstance(weight, LazyTensor)
        values, scales = deferred(_quantize, weight, device) if is_lazy else _quantize(weight, device)
        layer.weight = nn.Parameter(values, requires_grad=False)
        layer.register_parameter("scales", nn.Parameter(scales, requires_grad=False))
    else:
        layer.weight = nn.Parameter(weight.bfloat16(), requires_grad=False)
        layer.register_parameter("scales", None)
    layer.__class__ = _widening_subclass(layer.__class__)  # type: ignore[arg-type]


def _quantize(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the NF4 values and each block's scale. The values are packed into floats, as FSDP shards nothing else."""
    if weight.is_meta:
        values = torch.empty(weight.numel() // _WEIGHTS_PER_FLOAT, device="meta")
        scales = torch.empty(weight.numel() // BLOCK, device="meta")
        return values, scales
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(weight.to(device, torch.float32), blocksize=BLOCK, quant_type="nf4")
    return packed.flatten().view(torch.float32).to(weight.device), state.absmax.to(weight.device)


def _widen(layer: LinearLayer, values: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return the layer's weight in `dtype`, as [out_features, in_features]."""
    if scales is not None:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = QuantState(scales, layer.full_shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
        values = dequantize_4bit(values.view(torch.uint8)[:, None], state)
    if not isinstance(layer, nn.Linear):
        values = values.T
    return values.to(dtype)


class _FrozenLinear(torch.autograd.Function):
    """Widens the weight again in the backward pass. Autograd would keep the widened one until then."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, values: Tensor, scales: Tensor | None, layer: LinearLayer) -> Tensor:
        ctx.save_for_backward(values, scales)
        ctx.layer = layer
        return F.linear(inputs, _widen(layer, values, scales, inputs.dtype), layer.bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        values, scales = ctx.saved_tensors
        return grad_output @ _widen(ctx.layer, values, scales, grad_output.dtype), None, None, None


@cache
def _widening_subclass(layer_class: type[nn.Module]) -> type[LinearLayer]:
    def forward(self: LinearLayer, inputs: Tensor) -> Tensor:
        dtype = computing_dtype(inputs.device, inputs.dtype)
        if self.scales is None and dtype == self.weight.dtype:
            return layer_class.forward(self, inputs)
        return _FrozenLinear.apply(inputs.to(dtype), self.weight, self.scales, self)

    return type(layer_class.__name__, (layer_class,), {"forward": forward})
