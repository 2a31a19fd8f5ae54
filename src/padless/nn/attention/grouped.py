"""The back end for any device: a few calls on groups of sequences of similar length."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from padless.nn.attention.metadata import AttentionMetadata, Groups, PathMetadata
from padless.nn.attention.settings import AttentionSettings
from padless.nn.dropout import dropout

QUERY_BLOCK = 512  # Masks and explicit scores exist for this many queries at a time.
# Up to so many keys, a CPU's backward pass is quicker in fp32 than in half precision: ten times, for 40 keys.
_WIDENED_KEYS = 384


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The number of groups differs in every micro-batch.
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_metadata: AttentionMetadata,
    key_metadata: AttentionMetadata,
    settings: AttentionSettings,
) -> Tensor:
    """Return attention's output, with no sequence seeing another. All tensors are [tokens, heads, head size]."""
    query_groups = query_metadata.groups
    key_groups = key_metadata.groups
    if isinstance(key_metadata, PathMetadata):
        # Each group's keys are gathered again in the backward pass, so that those of one group exist at a time.
        outputs = [
            checkpoint(_attend_paths, q, key, value, key_groups, number, settings, use_reentrant=False)
            for number, q in enumerate(query_groups.split(query))
        ]
        return query_groups.join(outputs)
    # Padding lies on the right, where causal attention never looks.
    key_masks = [None] * len(key_groups.shapes) if settings.causal else key_groups.token_masks
    groups = zip(query_groups.split(query), key_groups.split(key), key_groups.split(value), key_masks, strict=True)
    return query_groups.join([_attend_group(*group, 0, settings) for group in groups])


def _attend_paths(
    q: Tensor, key: Tensor, value: Tensor, paths: Groups, number: int, settings: AttentionSettings
) -> Tensor:
    query_offset = paths.query_offsets[number]
    key_mask = paths.token_masks[number] if query_offset else None  # Only then is there padding on the left.
    return _attend_group(q, paths.take(key, number), paths.take(value, number), key_mask, query_offset, settings)


def _attend_group(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, query_offset: int, settings: AttentionSettings
) -> Tensor:
    """`q`, `k` and `v` are [sequences, heads, width, head size]. `key_mask` marks the keys that are no padding."""
    width = query_offset + q.shape[2]
    is_explicit = _needs_explicit_scores(q, settings)
    if settings.window and settings.window >= width:
        settings = replace(settings, window=None)
    if not settings.window and not is_explicit and not query_offset and settings.bias is None:
        return _fused_attention(q, k, v, key_mask, settings)
    if width <= QUERY_BLOCK:
        return _attend_block(q, k, v, key_mask, query_offset, settings)

    reach = settings.window - 1 if settings.window else k.shape[2]
    outputs = []
    for number, queries in enumerate(q.split(QUERY_BLOCK, dim=2)):
        start = query_offset + number * QUERY_BLOCK
        stop = start + QUERY_BLOCK
        keys = slice(max(0, start - reach), stop if settings.causal else stop + reach)
        block_mask = None if key_mask is None else key_mask[..., keys]
        block = (queries, k[:, :, keys], v[:, :, keys], block_mask, start - keys.start, settings)
        # Kept for the backward pass, scores and masks without a window would grow with the square of the length.
        if is_explicit or not settings.window:
            outputs.append(checkpoint(_attend_block, *block, use_reentrant=False))
        else:
            outputs.append(_attend_block(*block))
    return torch.cat(outputs, dim=2)


def _with_all_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys and values with a head for each of the queries'."""
    repeats = q.shape[1] // k.shape[1]
    if repeats == 1:
        return k, v
    return k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)


def _needs_explicit_scores(q: Tensor, settings: AttentionSettings) -> bool:
    return settings.needs_scores or (q.is_cpu and settings.dropout > 0)  # A CPU's fused kernel has no dropout.


def _attend_block(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, query_offset: int, settings: AttentionSettings
) -> Tensor:
    """The first query is the same token as the key at `query_offset`."""
    mask = key_mask
    if settings.window or settings.causal:
        mask = _band_mask(q, k, query_offset, settings)
        if key_mask is not None:
            # A query in the padding must see something too, or its softmax would be NaN.
            is_padding_query = ~key_mask[..., query_offset : query_offset + q.shape[2]].mT
            mask = mask & (key_mask | is_padding_query)
    if settings.bias is not None:
        bias = settings.bias[None, :, query_offset : query_offset + q.shape[2], : k.shape[2]]
        mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
    if _needs_explicit_scores(q, settings):
        return _explicit_attention(q, k, v, mask, query_offset, settings)
    return _fused_attention(q, k, v, mask, settings)


def _band_mask(q: Tensor, k: Tensor, query_offset: int, settings: AttentionSettings) -> Tensor:
    """Return [queries, keys]: the keys that a causal or windowed query sees."""
    reach = settings.window - 1 if settings.window else 0
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    mask = mask.tril(query_offset if settings.causal else query_offset + reach)
    return mask.triu(query_offset - reach) if settings.window else mask


def _explicit_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, query_offset: int, settings: AttentionSettings
) -> Tensor:
    k, v = _with_all_heads(q, k, v)
    q = q * settings.scale
    scores = q @ k.mT  # [sequences, heads, queries, keys]
    if settings.relative is None:
        return _attention_weights(scores, mask, settings).to(v.dtype) @ v

    table = settings.relative.to(q.dtype)  # [distances, head size]
    farthest = len(table) // 2
    query_positions = torch.arange(q.shape[2], device=q.device)
    key_positions = torch.arange(k.shape[2], device=q.device)
    distances = key_positions - query_positions[:, None] - query_offset
    table_rows = (distances.clamp(-farthest, farthest) + farthest).expand_as(scores)
    scores = scores + (q @ table.T).gather(-1, table_rows)
    weights = _attention_weights(scores, mask, settings)
    output = weights.to(v.dtype) @ v
    weights_by_distance = weights.new_zeros(*scores.shape[:-1], len(table)).scatter_add(-1, table_rows, weights)
    return output + weights_by_distance.to(v.dtype) @ table


def _attention_weights(scores: Tensor, mask: Tensor | None, settings: AttentionSettings) -> Tensor:
    """Return the softmax of the scores in fp32, after dropout. The scores may be overwritten.

    As in SDPA, the mask either marks the keys that are seen, or is added.
    """
    scores = scores.float()
    if settings.softcap is not None:
        scores = torch.tanh(scores / settings.softcap) * settings.softcap
    if mask is not None:
        scores = scores.add_(mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf))
    if settings.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = settings.sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
    return dropout(weights, settings.dropout)


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, settings: AttentionSettings) -> Tensor:
    if q.is_cpu and q.element_size() < 4 and k.shape[2] <= _WIDENED_KEYS:
        with torch.autocast("cpu", enabled=False):
            return _fused_attention(q.float(), k.float(), v.float(), mask, settings).to(q.dtype)
    if not q.is_cpu or k.shape[2] > QUERY_BLOCK:
        # Given shared heads, SDPA in fp32 on a GPU holds all the scores, and on a CPU it uses one thread for each.
        k, v = _with_all_heads(q, k, v)
    if mask is not None and mask.is_floating_point():
        mask = mask.to(q.dtype)
    return F.scaled_dot_product_attention(
        q,
        k,
        v,
        attn_mask=mask,
        dropout_p=settings.dropout,
        is_causal=settings.causal and mask is None,
        scale=settings.scale,
        enable_gqa=k.shape[1] != q.shape[1],
    )
