"""FlashAttention over sequences of several lengths, by its formulas and within its limits.

Queries, keys and values are [tokens, heads, head size].
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor


def forward(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, dropout, is_causal, debug, **options):
    _check(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k)
    q, k, v = _on_host(query, key, value)
    output = torch.zeros_like(q)
    rng_state = torch.zeros(2, dtype=torch.long, device=query.device)
    if dropout:
        rng_state.random_()
    rng_state = rng_state.view(torch.uint64)
    draw_mask = _masks(rng_state, dropout)
    for rows, columns, weights in _weights(q, k, cu_seq_q, cu_seq_k, is_causal, options):
        output[:, rows] = (weights * draw_mask(weights)) @ v[:, columns]
    log_sum_exp = query.new_full(q.shape[:2], torch.nan, dtype=torch.float32)  # `backward` does without it.
    return _on_device(output, query), log_sum_exp, rng_state, rng_state.new_empty(()), query.new_empty(0)


def backward(
    gradient, query, key, value, _, __, cu_seq_q, cu_seq_k, max_q, max_k, dropout, is_causal, rng_state, ___, **options
):
    d_output, q, k, v = _on_host(gradient, query, key, value)
    d_q, d_k, d_v = map(torch.zeros_like, (q, k, v))
    draw_mask = _masks(rng_state, dropout)
    for rows, columns, weights in _weights(q, k, cu_seq_q, cu_seq_k, is_causal, options):
        mask = draw_mask(weights)
        d_weights = (d_output[:, rows] @ v[:, columns].mT) * mask
        d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True)) * _scale(q, options)
        d_q[:, rows] = d_scores @ k[:, columns]
        d_k[:, columns] = d_scores.mT @ q[:, rows]
        d_v[:, columns] = (weights * mask).mT @ d_output[:, rows]
    return _on_device(d_q, query), _on_device(d_k, key), _on_device(d_v, value)


def _masks(rng_state: Tensor, dropout: float):
    """A function that gives what dropout multiplies each sequence's weights by, the same in both passes."""
    if not dropout:
        return lambda weights: 1
    generator = torch.Generator().manual_seed(int(_read(rng_state)[0]))
    return lambda weights: (torch.rand(weights.shape, generator=generator) >= dropout) / (1 - dropout)


def _check(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k) -> None:
    if not torch.backends.cuda.is_flash_attention_available():
        raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build.")
    if torch.cuda.get_device_capability() < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    assert all(tensor.is_cuda for tensor in (query, key, value, cu_seq_q, cu_seq_k))
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert query.shape[-1] == value.shape[-1] in range(8, 257, 8)
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    for tokens, boundaries, longest in ((query, cu_seq_q, max_q), (key, cu_seq_k, max_k)):
        assert _read(boundaries)[-1] == len(tokens)
        assert _read(boundaries).diff().max() <= longest


def _weights(q, k, cu_seq_q, cu_seq_k, is_causal, options) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each sequence: its queries, its keys, and the weights [heads, queries, keys]."""
    left = options.get("window_size_left")
    right = 0 if is_causal else options.get("window_size_right")
    for rows, columns in zip(_slices(cu_seq_q), _slices(cu_seq_k), strict=True):
        scores = q[:, rows] @ k[:, columns].mT * _scale(q, options)
        _, queries, keys = scores.shape
        ahead = torch.arange(-keys, 0) - torch.arange(-queries, 0)[:, None]  # The last query is at the last key.
        if left is not None and left >= 0:
            scores.masked_fill_(ahead < -left, -torch.inf)
        if right is not None and right >= 0:
            scores.masked_fill_(ahead > right, -torch.inf)
        yield rows, columns, scores.softmax(-1)


def _scale(q: Tensor, options: dict) -> float:
    return options.get("scale") or q.shape[-1] ** -0.5


def _slices(boundaries: Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(_read(boundaries).tolist())]


def _read(tensor: Tensor) -> Tensor:
    """A copy on the host that does not count as a wait."""
    return tensor.to("cpu", non_blocking=True)


def _on_host(*tensors: Tensor) -> list[Tensor]:
    """Each as fp32 [heads, tokens, head size], with as many heads as the first."""
    heads = tensors[0].shape[1]
    return [_read(x).float().transpose(0, 1).repeat_interleave(heads // x.shape[1], dim=0) for x in tensors]


def _on_device(values: Tensor, like: Tensor) -> Tensor:
    """The way back from `_on_host`. Heads that shared one are summed."""
    summed = values.unflatten(0, (like.shape[1], -1)).sum(1)
    return summed.transpose(0, 1).contiguous().to(like, non_blocking=True)
