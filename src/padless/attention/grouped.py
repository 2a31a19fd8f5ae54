"""The back end for any device: a few calls on groups of like length."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from padless.attention.boundaries import Boundaries
from padless.attention.settings import Settings

QUERY_BLOCK = 512  # Masks and explicit scores exist for this many queries at a time.


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The number of groups differs in every micro-batch.
def attend(query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, settings: Settings) -> Tensor:
    """All tensors are [tokens, heads, head size]."""
    groups = boundaries.groups
    cells = [count * width for count, width in groups.shapes]
    parts = [
        (x if groups.gather is None else x.index_select(0, groups.gather)).split(cells) for x in (query, key, value)
    ]
    outputs = []
    for shape, *flat in zip(groups.shapes, *parts, strict=True):
        q, k, v = (x.unflatten(0, shape).transpose(1, 2) for x in flat)  # [pieces, heads, width, head size]
        outputs.append(_group(q, k, v, settings).transpose(1, 2).flatten(0, 1))
    output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return output if groups.scatter is None else output.index_select(0, groups.scatter)


def _group(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
    width = q.shape[2]
    if k.shape[1] != q.shape[1] and (not q.is_cpu or width > QUERY_BLOCK or settings.needs_scores):
        # Given shared heads, SDPA in fp32 on a GPU holds all the scores, and on a CPU it uses one thread for each.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    window = min(settings.window or width, width)
    if window == width and not settings.needs_scores:
        return _fused(q, k, v, None, settings)
    if width <= QUERY_BLOCK:
        return _block(q, k, v, window, settings)
    blocks = []
    for start in range(0, width, QUERY_BLOCK):
        keys = slice(max(0, start - window + 1), start + QUERY_BLOCK)
        arguments = (q[:, :, start : start + QUERY_BLOCK], k[:, :, keys], v[:, :, keys], window, settings)
        # Scores are recomputed in the backward pass: kept, they would grow with the square of the length.
        blocks.append(
            checkpoint(_block, *arguments, use_reentrant=False) if settings.needs_scores else _block(*arguments)
        )
    return torch.cat(blocks, dim=2)


def _block(q: Tensor, k: Tensor, v: Tensor, window: int, settings: Settings) -> Tensor:
    """The queries are the last of the keys' tokens."""
    ahead = k.shape[2] - q.shape[2]
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(ahead).triu(ahead - window + 1)
    if not settings.needs_scores:
        return _fused(q, k, v, seen, settings)
    scores = (q @ k.mT).float() * settings.scale
    if settings.softcap is not None:
        scores = torch.tanh(scores / settings.softcap) * settings.softcap
    scores = scores.masked_fill(~seen, -torch.inf)
    if settings.sinks is not None:
        scores = torch.cat([scores, settings.sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = F.dropout(scores.softmax(-1)[..., : k.shape[2]], settings.dropout)
    return weights.to(v.dtype) @ v


def _fused(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, settings: Settings) -> Tensor:
    shared = k.shape[1] != q.shape[1]
    return F.scaled_dot_product_attention(
        q, k, v, seen, settings.dropout, is_causal=seen is None, scale=settings.scale, enable_gqa=shared
    )
