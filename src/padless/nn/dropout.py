"""Dropout that is quick on a CPU, where torch draws a double for each element in one thread."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16


def dropout(values: Tensor, probability: float) -> Tensor:
    """Return the values with some zeroed and the others scaled up. torch's generator seeds the draws.

    On a CPU each element takes 16 random bits, so the probability is rounded to 1/65,536.
    """
    dropped_levels = round(probability * _LEVELS)
    if not 0 < dropped_levels < _LEVELS or not values.is_cpu or torch.compiler.is_compiling():
        return F.dropout(values, probability)
    seed = int(torch.randint(2**62, ()))
    bits = np.random.SFC64(seed).random_raw(values.numel() // 4 + 1).view(np.int16)
    draws = torch.from_numpy(bits[: values.numel()]).view(values.shape)
    is_kept = torch.ge(draws, dropped_levels - _LEVELS // 2).view(torch.uint8)  # Bytes convert far faster than flags.
    return _Masking.apply(values, is_kept, _LEVELS / (_LEVELS - dropped_levels))


class _Masking(torch.autograd.Function):
    """Keeps a byte for each element, where a product would keep a float."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, values: Tensor, is_kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(is_kept)
        ctx.scale = scale  # type: ignore[attr-defined]
        kept = is_kept.to(values.dtype)
        return torch.addcmul(values.new_zeros(()), values, kept, value=scale, out=kept)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _Masking.apply(upstream, *ctx.saved_tensors, ctx.scale), None, None  # type: ignore[attr-defined]


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input


def quicken_dropout(model: nn.Module) -> None:
    """Turn each `nn.Dropout` of the model into a `Dropout`, in place."""
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = Dropout
