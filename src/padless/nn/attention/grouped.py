"""The back end for any device: a few calls on groups of like length."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from padless.nn.attention.metadata import AttentionMetadata
from padless.nn.attention.settings import AttentionSettings
from padless.nn.dropout import dropout

QUERY_BLOCK = 512  # Masks and explicit scores exist for this many queries at a time.


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The number of groups differs in every micro-batch.
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: AttentionMetadata,
    keys: AttentionMetadata,
    settings: AttentionSettings,
) -> Tensor:
    """All tensors are [tokens, heads, head size]."""
    reals = [None] * len(keys.groups.shapes) if settings.causal else keys.groups.reals
    parts = zip(queries.groups.split(query), keys.groups.split(key), keys.groups.split(value), reals, strict=True)
    return queries.groups.join([_group(*part, settings) for part in parts])


def _group(q: Tensor, k: Tensor, v: Tensor, real: Tensor | None, settings: AttentionSettings) -> Tensor:
    """`q`, `k` and `v` are [sequences, heads, width, head size]. `real` marks the keys that are no padding."""
    width = q.shape[2]
    is_explicit = settings.needs_scores or (q.is_cpu and settings.dropout > 0)  # A CPU's fused kernel has no dropout.
    if k.shape[1] != q.shape[1] and (not q.is_cpu or width > QUERY_BLOCK or is_explicit):
        # Given shared heads, SDPA in fp32 on a GPU holds all the scores, and on a CPU it uses one thread for each.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    window = settings.window if settings.window and settings.window < width else None
    if not window and not is_explicit:
        return _fused(q, k, v, real, settings)
    if width <= QUERY_BLOCK:
        return _block(q, k, v, real, 0, window, is_explicit, settings)
    blocks = []
    for start in range(0, width, QUERY_BLOCK):
        stop, reach = start + QUERY_BLOCK, window - 1 if window else k.shape[2]
        keys = slice(first := max(0, start - reach), stop if settings.causal else stop + reach)
        tensors = (q[:, :, start:stop], k[:, :, keys], v[:, :, keys], None if real is None else real[..., keys])
        arguments = (*tensors, start - first, window, is_explicit, settings)
        # Scores are recomputed in the backward pass: kept, they would grow with the square of the length.
        blocks.append(checkpoint(_block, *arguments, use_reentrant=False) if is_explicit else _block(*arguments))
    return torch.cat(blocks, dim=2)


def _block(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    real: Tensor | None,
    ahead: int,
    window: int | None,
    is_explicit: bool,
    settings: AttentionSettings,
) -> Tensor:
    """The queries begin so many tokens `ahead` of the keys."""
    seen = real
    if window or settings.causal:
        band = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
        band = band.tril(ahead if settings.causal or not window else ahead + window - 1)
        band = band.triu(ahead - window + 1) if window else band
        # A query in the padding must see something too, or its softmax would be NaN.
        seen = band if real is None else band & (real | ~real[..., ahead : ahead + q.shape[2]].mT)
    return _explicit(q, k, v, seen, ahead, settings) if is_explicit else _fused(q, k, v, seen, settings)


def _explicit(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, ahead: int, settings: AttentionSettings) -> Tensor:
    scores = (q := q * settings.scale) @ k.mT
    if (table := settings.relative) is not None:
        table, most = table.to(q.dtype), len(table) // 2
        places = [torch.arange(x.shape[2], device=q.device) for x in (q, k)]
        rows = ((places[1] - places[0][:, None] - ahead).clamp(-most, most) + most).expand_as(scores)
        scores = scores + (q @ table.T).gather(-1, rows)
    scores = scores.float()
    if settings.softcap is not None:
        scores = torch.tanh(scores / settings.softcap) * settings.softcap
    if seen is not None:
        scores = scores.add_(torch.where(seen, 0.0, -torch.inf))
    if settings.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = settings.sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
    output = (weights := dropout(weights, settings.dropout)).to(v.dtype) @ v
    if table is not None:
        by_row = weights.new_zeros(*scores.shape[:-1], len(table)).scatter_add(-1, rows, weights)
        output = output + by_row.to(v.dtype) @ table
    return output


def _fused(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, settings: AttentionSettings) -> Tensor:
    is_causal, shared = settings.causal and seen is None, k.shape[1] != q.shape[1]
    return F.scaled_dot_product_attention(
        q, k, v, seen, settings.dropout, is_causal=is_causal, scale=settings.scale, enable_gqa=shared
    )
