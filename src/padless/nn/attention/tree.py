"""The CPU's back end for shared prefixes: no key is gathered, and no mask exists.

Each suffix attends to itself, causally. Each stretch of a prefix is attended to once, by all the suffixes that go on
from it. The parts of a query's softmax are then merged by their log-sum-exp.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from padless.nn.attention.metadata import Block, PathMetadata
from padless.nn.attention.settings import AttentionSettings

# The kernels of `scaled_dot_product_attention`, which keeps the log-sum-exp to itself.
_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def supports(query: Tensor, value: Tensor, paths: PathMetadata, settings: AttentionSettings) -> bool:
    """Return whether the CPU's fused kernel can compute this call."""
    return (
        query.is_cpu
        and query.shape[-1] == value.shape[-1]
        and (not settings.window or settings.window >= paths.max_seqlen)
        and not settings.dropout
        and not settings.needs_scores
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The number of blocks differs in every micro-batch.
def attend(query: Tensor, key: Tensor, value: Tensor, paths: PathMetadata, settings: AttentionSettings) -> Tensor:
    """Return attention's output. All tensors are [tokens, heads, head size]; keys and values begin with any trunk's."""
    return _BlockAttention.apply(query, key, value, paths.blocks, settings.scale)


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float) -> Tensor:
        q, k, v = _for_kernel(query.shape[1], query, key, value)
        dtype = torch.promote_types(query.dtype, torch.float32)
        output = torch.empty(query.shape, dtype=dtype, device=query.device)
        logsumexp = output.new_empty(query.shape[:2])
        for queries, keys, is_causal in blocks:
            part, part_logsumexp = _flash_attention(
                q[:, :, queries], k[:, :, keys], v[:, :, keys], is_causal=is_causal, scale=scale
            )
            part = _by_token(part)
            part_logsumexp = _by_token(part_logsumexp)
            if is_causal:  # These come first.
                output[queries] = part
                logsumexp[queries] = part_logsumexp
                continue
            share = torch.sigmoid(part_logsumexp - logsumexp[queries])
            output[queries].lerp_(part.to(dtype), share.unsqueeze(-1))
            logsumexp[queries] = torch.logaddexp(logsumexp[queries], part_logsumexp)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.blocks = blocks
        ctx.scale = scale
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        """Given the whole softmax's output and log-sum-exp, the kernel gives a block's exact part of each gradient."""
        query, key, value, output, logsumexp = ctx.saved_tensors
        heads = query.shape[1]
        # In half precision this kernel takes up to ten times as long on short blocks, and gains little on long ones.
        widened = [tensor.to(logsumexp.dtype) for tensor in (output_grad, query, key, value, output)]
        grad, q, k, v, out = _for_kernel(heads, *widened)
        total = logsumexp.T.unsqueeze(0)
        gradients = [logsumexp.new_zeros(len(tensor), *query.shape[1:]) for tensor in (query, key, value)]
        for queries, keys, is_causal in ctx.blocks:
            inputs = (grad[:, :, queries], q[:, :, queries], k[:, :, keys], v[:, :, keys])
            parts = _flash_attention_backward(
                *inputs, out[:, :, queries], total[:, :, queries], 0.0, is_causal, scale=ctx.scale
            )
            for gradient, tokens, part in zip(gradients, (queries, keys, keys), parts, strict=True):
                gradient[tokens] += _by_token(part)
        query_grad, *others = gradients
        key_grad, value_grad = (gradient.unflatten(1, (key.shape[1], -1)).sum(2) for gradient in others)
        return query_grad.to(query.dtype), key_grad.to(key.dtype), value_grad.to(value.dtype), None, None


def _for_kernel(heads: int, *tensors: Tensor) -> list[Tensor]:
    """Return each as [1, heads, tokens, head size]. Shared heads are repeated, or each would get only one thread."""
    repeated = (x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1) for x in tensors)
    return [(x if x.stride(-1) == 1 else x.contiguous()).transpose(0, 1).unsqueeze(0) for x in repeated]


def _by_token(result: Tensor) -> Tensor:
    """Return [tokens, heads, ...], from the kernel's [1, heads, tokens, ...]."""
    return result[0].transpose(0, 1)
