"""The vocabulary head and its cross-entropy, a chunk of targets at a time.

Each chunk's gradient is computed while its logits exist, in the forward pass, so no logits are kept or recomputed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 2**26  # Logits that exist at once,
LEAST_CHUNK = 256  # unless that would be fewer targets than keep the matrix products efficient.

Observer = Callable[[Tensor, Tensor], None]  # Is shown each chunk's logits and targets, and must not keep them.
# From a chunk's logits, [chunk, vocabulary] in fp32, and its place among all targets, to a tensor [chunk, ...].
LogitFunction = Callable[[Tensor, slice], Tensor]


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output x: scale * x, then cap * tanh(x / cap)."""

    scale: float = 1.0
    cap: float | None = None
    is_offset: bool = False  # It first adds a buffer, `final_logits_bias`.
    held_row: int | None = None  # Of the head's weight, which gets no gradient.

    def apply(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return self.cap * torch.tanh(logits * (self.scale / self.cap))
        return logits if self.scale == 1 else logits * self.scale

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


@dataclass(frozen=True)
class LinearHead:
    """A vocabulary head whose logits can be computed a chunk at a time."""

    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None
    rule: LogitRule = LogitRule()
    dtype: torch.dtype = torch.float32  # Of the products.
    # Some rows of a frozen `weight`: their numbers, and a tensor of their values that takes their gradient.
    trained_rows: tuple[list[int], Tensor] | None = None


@dataclass(frozen=True)
class CrossEntropy:
    total: Tensor  # The sum over the targets, with any z-loss and label smoothing. It alone has a gradient.
    per_target: Tensor  # [targets] The plain cross-entropy.
    hits: Tensor  # [targets] Whether the target has the largest logit. Empty while gradients are enabled.


def chunked_cross_entropy(
    hidden: Tensor,
    targets: Tensor,
    head: LinearHead,
    *,
    gain: float = 1.0,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    observer: Observer | None = None,
) -> CrossEntropy:
    """Return the cross-entropy of `targets` [targets], given what enters the head, `hidden` [targets, hidden].

    `gain` is about what the total will be multiplied by. fp16 needs it now, or the loss scale would come too late.
    """
    if head.dtype != torch.float16:
        gain = 1.0
    columns, trained = head.trained_rows or (slice(None), head.weight)
    total, per_target, hits = _Head.apply(
        hidden,
        trained,
        head.bias,
        head.weight.detach(),
        columns,
        targets,
        head.rule,
        head.dtype,
        gain,
        (z_loss, label_smoothing),
        torch.is_grad_enabled(),
        observer,
    )
    return CrossEntropy(total, per_target, hits)


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    observer: Observer | None = None,
) -> CrossEntropy:
    """Return the same from all the logits at once, for a head that cannot be chunked."""
    if observer:
        observer(logits.detach(), targets)
    logits = logits.float()
    per_target = F.cross_entropy(logits, targets, reduction="none")
    if label_smoothing:
        total = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=label_smoothing)
    else:
        total = per_target.sum()
    if z_loss:
        total = total + z_loss * logits.logsumexp(1).square().sum()
    hits = targets[:0] > 0 if torch.is_grad_enabled() else logits.argmax(1) == targets
    return CrossEntropy(total, per_target.detach(), hits)


def map_logits(hidden: Tensor, head: LinearHead, function: LogitFunction) -> Tensor:
    """Return `function` of each chunk's logits, concatenated, with a gradient for any use of the result.

    No logits are kept: the backward pass computes each chunk's again, which costs one more product than
    `chunked_cross_entropy` does.
    """

    def of_chunk(states: Tensor, chunk: slice) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            return function(_logits(states, head), chunk)

    size = _chunk_size(len(hidden), len(head.weight))
    results = []
    for number, states in enumerate(hidden.split(size)):  # With no target, one empty chunk keeps the graph whole.
        chunk = slice(number * size, number * size + len(states))
        results.append(checkpoint(of_chunk, states, chunk, use_reentrant=False))
    return torch.cat(results)


def _logits(hidden: Tensor, head: LinearHead) -> Tensor:
    """Return [targets, vocabulary] in fp32, differentiably."""
    hidden = hidden.to(head.dtype)
    logits = hidden @ head.weight.to(head.dtype).T
    own_rows = head.trained_rows
    if own_rows is None and head.rule.held_row is not None:
        own_rows = [head.rule.held_row], head.weight[head.rule.held_row, None].detach()
    if own_rows is not None:
        numbers, values = own_rows
        logits[:, numbers] = hidden @ values.to(head.dtype).T
    logits = logits.float()
    if head.bias is not None:
        logits = logits + head.bias
    return head.rule.apply(logits)


def _chunk_size(targets: int, vocabulary: int) -> int:
    """Return the targets in a chunk, such that the chunks are few and about equal."""
    most = max(LEAST_CHUNK, CHUNK_LOGITS // vocabulary)
    chunks = math.ceil(targets / most)
    return math.ceil(targets / chunks) if targets else 1


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        trained: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        columns: slice | list[int],
        targets: Tensor,
        rule: LogitRule,
        dtype: torch.dtype,
        gain: float,
        extras: tuple[float, float],
        training: bool,
        observer: Observer | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        for_hidden, for_weight, for_bias = (training and needed for needed in ctx.needs_input_grad[:3])
        count, vocabulary = len(targets), len(weight)
        rows = _chunk_size(count, vocabulary)
        inputs, matrix = hidden.to(dtype), weight.to(dtype)
        buffer = inputs.new_empty(rows * vocabulary)
        # MKL fills a tall matrix a fifth faster than a wide one.
        by_column = training and hidden.is_cpu and dtype == torch.float32
        # Half-precision logits are widened for the softmax. On a CPU, that is done for as many as stay in its cache.
        cached = 8 * torch.get_num_threads() if hidden.is_cpu and not by_column else rows
        losses, hits = (
            hidden.new_empty(count, dtype=torch.float32),
            targets.new_empty(count * (not training), dtype=torch.bool),
        )
        hidden_grad = torch.empty_like(inputs) if for_hidden else None
        weight_grad = (
            (torch.empty_like if count else torch.zeros_like)(trained, dtype=torch.float32) if for_weight else None
        )
        bias_grad = losses.new_zeros(vocabulary) if for_bias else None
        penalties: list[Tensor] = []

        for start in range(0, count, rows):
            chunk = slice(start, start + rows)
            room = buffer[: len(inputs[chunk]) * vocabulary]
            room = room.view(vocabulary, -1).T if by_column else room.view(-1, vocabulary)
            logits = torch.mm(inputs[chunk], matrix.T, out=room)
            if bias is not None:
                logits += bias
            if not training:
                torch.eq(logits.argmax(1), targets[chunk], out=hits[chunk])
            for part, wanted, loss in zip(
                *(x.split(cached) for x in (logits, targets[chunk], losses[chunk])), strict=True
            ):
                rule.apply_(part)
                if observer:
                    observer(part, wanted)
                penalties += _cross_entropy_(part, wanted, loss, rule, gain, *extras, gradient=training)
            if hidden_grad is not None:
                torch.mm(logits, matrix, out=hidden_grad[chunk])
            if weight_grad is not None:
                _accumulate(weight_grad, logits[:, columns].T, inputs[chunk], first=start == 0)
            if bias_grad is not None:
                bias_grad += logits.sum(0, dtype=torch.float32)

        if weight_grad is not None and rule.held_row is not None and isinstance(columns, slice):
            weight_grad[rule.held_row] = 0
        ctx.grads, ctx.scale = (hidden_grad, weight_grad, bias_grad), rule.scale / gain
        ctx.mark_non_differentiable(losses, hits)
        return torch.cat([losses, *penalties]).sum(), losses, hits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and let go of, so that autograd can keep the weight's buffer as `.grad` without a copy.
        grads, factor = ctx.grads, upstream * ctx.scale
        del ctx.grads
        return (*(None if grad is None else grad.float().mul_(factor) for grad in grads), *[None] * 9)


def _cross_entropy_(
    logits: Tensor,
    targets: Tensor,
    losses: Tensor,
    rule: LogitRule,
    gain: float,
    z_loss: float,
    smoothing: float,
    *,
    gradient: bool,
) -> list[Tensor]:
    """Write each row's loss to `losses`, and return what z-loss and smoothing add to it.

    `logits` have been through `rule`. It overwrites them with `gain` times their gradient, but for `rule.scale`.
    """
    targets = targets.unsqueeze(1)
    slope = (logits.float() / rule.cap).square_().neg_().add_(1) if rule.cap is not None and gradient else None
    wanted = logits.gather(1, targets).float() if z_loss else None
    if logits.is_contiguous():
        log_probabilities = torch.log_softmax(logits, 1, dtype=torch.float32)
        picked, mean = log_probabilities.gather(1, targets), log_probabilities.mean(1) if smoothing else None
        torch.exp(log_probabilities if gain == 1 else log_probabilities.add_(math.log(gain)), out=logits)
    else:  # Stored by column, which softmax's own kernels read slowly.
        picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, targets)
        mean = logits.mean(1) if smoothing else None
        totals = logits.exp_().sum(1, keepdim=True)
        mean = None if mean is None else mean - totals.squeeze(1).log()
        picked -= totals.log()
        logits.mul_(totals.reciprocal())
    torch.neg(picked.squeeze(1), out=losses)
    log_total = None if wanted is None else wanted - picked
    if gradient:
        at_target = picked.expm1()  # p - 1, taken before p is rounded.
        if log_total is not None:
            at_target += 2 * z_loss * log_total * picked.exp()
            logits.mul_(1 + 2 * z_loss * log_total)
        if smoothing:
            at_target += smoothing - (each := smoothing / logits.shape[1])
            logits.sub_(gain * each)
        logits.scatter_(1, targets, at_target.mul_(gain).to(logits.dtype))
        if slope is not None:
            logits.mul_(slope)
    added = [] if mean is None else [smoothing * (-mean - losses)]
    return added if log_total is None else [*added, z_loss * log_total.squeeze(1).square()]


def _accumulate(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """Add a product to an fp32 `total`, whose content is ignored the `first` time."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    elif first:
        total.copy_(left @ right)
    else:
        total += left @ right
