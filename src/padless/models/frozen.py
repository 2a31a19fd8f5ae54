"""A frozen linear layer that keeps its weight in bf16 or in 4 bits, and widens it only for the length of a product."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.config.options import Frozen
from padless.nn.autocast import computing_dtype

BLOCK = 64  # NF4 weights that share a scale.


def compact(layer: Any, kind: Frozen, device: torch.device) -> None:
    """`layer` is a Linear, or GPT-2's transposed Conv1D. `device` does the quantising."""
    weight = layer.weight.detach()
    if kind == "fp32" or (kind == "4bit" and weight.numel() % BLOCK):
        layer.float()
        return
    layer.full_shape, layer.is_transposed = weight.shape, not isinstance(layer, nn.Linear)
    values, scales = _quantised(weight, device) if kind == "4bit" else (weight.bfloat16(), None)
    layer.weight = nn.Parameter(values, requires_grad=False)
    layer.register_parameter("scales", None if scales is None else nn.Parameter(scales, requires_grad=False))
    layer.__class__ = _widening(layer.__class__)


def _quantised(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Eight weights in the bits of each float, since FSDP shards floats alone."""
    if weight.is_meta:
        return tuple(torch.empty(weight.numel() // each, device="meta") for each in (8, BLOCK))  # type: ignore[return-value]
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(weight.to(device, torch.float32), blocksize=BLOCK, quant_type="nf4")
    return packed.flatten().view(torch.float32).to(weight.device), state.absmax.to(weight.device)


def _matrix(layer: Any, values: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs]"""
    if scales is not None:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = QuantState(scales, layer.full_shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
        values = dequantize_4bit(values.view(torch.uint8)[:, None], state)
    return (values.T if layer.is_transposed else values).to(dtype)


class _Product(torch.autograd.Function):
    """Autograd would keep the widened weight for the way back."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, values: Tensor, scales: Tensor | None, layer: Any) -> Tensor:
        ctx.save_for_backward(values, scales)
        ctx.layer = layer
        return F.linear(inputs, _matrix(layer, values, scales, inputs.dtype), layer.bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        values, scales = ctx.saved_tensors
        return upstream @ _matrix(ctx.layer, values, scales, upstream.dtype), None, None, None


@cache
def _widening(stock: Any) -> type:
    def forward(self: Any, inputs: Tensor) -> Tensor:
        dtype = computing_dtype(inputs.device, inputs.dtype)
        if self.scales is None and dtype == self.weight.dtype:
            return stock.forward(self, inputs)
        return _Product.apply(inputs.to(dtype), self.weight, self.scales, self)

    return type(stock.__name__, (stock,), {"forward": forward})
