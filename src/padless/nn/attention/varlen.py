"""The CUDA back end: one FlashAttention call for the whole micro-batch."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from padless.nn.attention.metadata import AttentionMetadata, PathMetadata
from padless.nn.attention.settings import AttentionSettings

# The kernel shares key heads among query heads in every version; after torch 2.11 it has to be asked to.
_OPTIONS: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _runs_on(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def supports(query: Tensor, value: Tensor, settings: AttentionSettings) -> bool:
    """Return whether FlashAttention can compute this call."""
    head_size = query.shape[-1]
    return (
        _runs_on(query.device)
        and query.dtype in (torch.bfloat16, torch.float16)
        and head_size == value.shape[-1]
        and head_size % 8 == 0
        and head_size <= (192 if settings.dropout else 256)  # Some cards lack the backward pass for more.
        and not settings.needs_scores
        and settings.bias is None
    )


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_metadata: AttentionMetadata,
    key_metadata: AttentionMetadata,
    settings: AttentionSettings,
) -> Tensor:
    """Return attention's output, with no sequence seeing another. All tensors are [tokens, heads, head size]."""
    if isinstance(key_metadata, PathMetadata):  # The kernel aligns a suffix's last query with its path's last key.
        key = key.index_select(0, key_metadata.index)
        value = value.index_select(0, key_metadata.index)
    reach = settings.window - 1 if settings.window else -1  # The kernel takes -1 for no limit.
    if settings.dropout:  # `varlen_attn` takes none, though the kernel under it does.
        return torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            query_metadata.cu_seqlens,
            key_metadata.cu_seqlens,
            query_metadata.max_seqlen,
            key_metadata.max_seqlen,
            settings.dropout,
            settings.causal and not settings.window,
            return_debug_mask=False,
            scale=settings.scale,
            window_size_left=reach,
            window_size_right=0 if settings.causal else reach,
        )[0]
    return varlen_attn(  # type: ignore[return-value]
        query,
        key,
        value,
        query_metadata.cu_seqlens,
        key_metadata.cu_seqlens,
        query_metadata.max_seqlen,
        key_metadata.max_seqlen,
        scale=settings.scale,
        window_size=(reach, 0 if settings.causal else reach),
        **_OPTIONS,
    )
