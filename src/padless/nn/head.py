"""The vocabulary head, a chunk of targets at a time, so that the logits of a whole micro-batch never exist.

`chunked_cross_entropy` computes each chunk's gradient in the forward pass, while its logits exist. `map_logits` serves
any other loss, and computes the logits again in the backward pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 2**26  # The most logits that exist at once.
LEAST_CHUNK = 256  # A chunk may have this many targets even so: fewer would make the matrix products slow.
_CACHED_ROWS_PER_THREAD = 8
_COLUMNS_PER_THREAD = 256  # Logits by column take about a tenth less time in chunks of such a round, small size.

Observer = Callable[[Tensor, Tensor], None]  # Is shown each chunk's logits and targets, and must not keep them.
# From a chunk's logits, [chunk, vocabulary] in fp32, and its place among all targets, to a tensor [chunk, ...].
LogitFunction = Callable[[Tensor, slice], Tensor]


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output x: scale * x, then cap * tanh(x / cap)."""

    scale: float = 1.0
    cap: float | None = None
    is_offset: bool = False  # Whether the model first adds its buffer `final_logits_bias`.
    held_row: int | None = None  # A row of the head's weight that gets no gradient.

    def apply(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return self.cap * torch.tanh(logits * (self.scale / self.cap))
        return logits if self.scale == 1 else logits * self.scale

    def apply_(self, logits: Tensor) -> Tensor:
        """Return the same as `apply`, computed in place."""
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
    compiled: bool = False  # Whether `torch.compile` fuses the cross-entropy and its gradient, on a GPU.


@dataclass(frozen=True)
class CrossEntropy:
    total: Tensor  # The sum over the targets, with any z-loss and label smoothing. It alone has a gradient.
    per_target: Tensor  # [targets] The plain cross-entropy.
    hits: Tensor  # [targets] Whether the target has the largest logit. Empty while gradients are enabled.


@dataclass(frozen=True)
class _LossSettings:
    gain: Tensor | None  # In fp16, what the gradients are multiplied by until the backward pass, or they would vanish.
    z_loss: float
    label_smoothing: float
    observer: Observer | None
    computes_gradients: bool  # Inside an autograd function's `forward`, torch's own flag is always off.


def chunked_cross_entropy(
    hidden: Tensor,
    targets: Tensor,
    head: LinearHead,
    *,
    gain: Tensor | float = 1.0,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    observer: Observer | None = None,
) -> CrossEntropy:
    """Return the cross-entropy of `targets` [targets], given what enters the head, `hidden` [targets, hidden].

    `gain` is about what the total will be multiplied by. fp16 needs it now, or the loss scale would come too late.
    """
    settings = _LossSettings(
        gain=hidden.new_ones((), dtype=torch.float32) * gain if head.dtype == torch.float16 else None,
        z_loss=z_loss,
        label_smoothing=label_smoothing,
        observer=observer,
        computes_gradients=torch.is_grad_enabled(),
    )
    trained_weight = head.weight if head.trained_rows is None else head.trained_rows[1]
    total, per_target, hits = _ChunkedCrossEntropy.apply(hidden, trained_weight, head.bias, targets, head, settings)
    return CrossEntropy(total, per_target, hits)


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    observer: Observer | None = None,
) -> CrossEntropy:
    """Return the cross-entropy of `targets` from all their `logits` at once, for a head that cannot be chunked."""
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
    hits = targets.new_empty(0, dtype=torch.bool) if torch.is_grad_enabled() else logits.argmax(1) == targets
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
    separate_rows = head.trained_rows
    if separate_rows is None and head.rule.held_row is not None:
        separate_rows = [head.rule.held_row], head.weight[head.rule.held_row, None].detach()
    if separate_rows is not None:
        numbers, values = separate_rows
        logits[:, numbers] = hidden @ values.to(head.dtype).T
    logits = logits.float()
    if head.bias is not None:
        logits = logits + head.bias
    return head.rule.apply(logits)


def _chunk_size(num_targets: int, vocab_size: int) -> int:
    """Return the targets in a chunk, such that the chunks are few and about equal."""
    if not num_targets:
        return 1
    largest = max(LEAST_CHUNK, CHUNK_LOGITS // vocab_size)
    num_chunks = math.ceil(num_targets / largest)
    return math.ceil(num_targets / num_chunks)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """`trained_weight` and `bias` are those of `head`, given apart because autograd sees only tensor arguments."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        trained_weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: LinearHead,
        settings: _LossSettings,
    ) -> tuple[Tensor, Tensor, Tensor]:
        num_targets = len(targets)
        vocab_size = len(head.weight)
        chunk_size = _chunk_size(num_targets, vocab_size)
        inputs = hidden.to(head.dtype)
        weight = head.weight.detach().to(head.dtype)
        # MKL fills a tall matrix a fifth faster than a wide one.
        by_column = settings.computes_gradients and hidden.is_cpu and head.dtype == torch.float32
        if by_column:
            chunk_size = min(chunk_size, _COLUMNS_PER_THREAD * torch.get_num_threads())
        # On a CPU the compiled loss is the slower, by a tenth in fp32 and more in bf16.
        is_fused = head.compiled and settings.computes_gradients and not hidden.is_cpu and not settings.observer
        is_fused = is_fused and num_targets > 1  # A single one would be compiled for anew.
        # Half-precision logits are widened for the softmax. On a CPU, that is done for as many as stay in its cache.
        softmax_rows = chunk_size
        if hidden.is_cpu and not by_column:
            softmax_rows = _CACHED_ROWS_PER_THREAD * torch.get_num_threads()

        buffer = inputs.new_empty(chunk_size * vocab_size)
        losses = hidden.new_empty(num_targets, dtype=torch.float32)
        hits = targets.new_empty(0 if settings.computes_gradients else num_targets, dtype=torch.bool)
        penalties: list[Tensor] = []
        needs_grad = ctx.needs_input_grad[:3] if settings.computes_gradients else (False, False, False)
        gradients = _Gradients(head, inputs, weight, trained_weight, *needs_grad)

        for start in range(0, num_targets, chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = _logits_into(buffer, inputs[chunk], weight, None if is_fused else bias, by_column=by_column)
            if is_fused:
                losses[chunk], penalty = _run_fused(logits, bias, targets[chunk], head.rule, settings)
                penalties.append(penalty)
                gradients.add_chunk(chunk, logits_grad=logits)
                continue
            if not settings.computes_gradients:
                torch.eq(logits.argmax(1), targets[chunk], out=hits[chunk])
            parts = [tensor.split(softmax_rows) for tensor in (logits, targets[chunk], losses[chunk])]
            for part_logits, part_targets, part_losses in zip(*parts, strict=True):
                head.rule.apply_(part_logits)
                if settings.observer:
                    settings.observer(part_logits, part_targets)
                penalties += _cross_entropy_(part_logits, part_targets, part_losses, head.rule.cap, settings)
            gradients.add_chunk(chunk, logits_grad=logits)

        ctx.gradients = gradients.finish()
        ctx.scale = head.rule.scale if settings.gain is None else head.rule.scale / settings.gain
        ctx.mark_non_differentiable(losses, hits)
        return torch.cat([losses, *penalties]).sum(), losses, hits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, total_grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and let go of, so that autograd can keep the weight's buffer as `.grad` without a copy.
        gradients = ctx.gradients
        del ctx.gradients
        factor = total_grad * ctx.scale
        scaled = [None if gradient is None else gradient.float().mul_(factor) for gradient in gradients]
        return *scaled, None, None, None


class _Gradients:
    """The gradients of the head's input, weight and bias, which are built up from those of each chunk's logits."""

    def __init__(
        self,
        head: LinearHead,
        inputs: Tensor,
        weight: Tensor,
        trained_weight: Tensor,
        for_hidden: bool,
        for_weight: bool,
        for_bias: bool,
    ) -> None:
        """`inputs` and `weight` are in the type of the products."""
        self._head = head
        self._inputs = inputs
        self._weight = weight
        self._hidden_grad = torch.empty_like(inputs) if for_hidden else None
        self._weight_grad = None
        if for_weight:
            allocate = torch.empty_like if len(inputs) else torch.zeros_like  # The first chunk overwrites it.
            self._weight_grad = allocate(trained_weight, dtype=torch.float32)
        self._bias_grad = inputs.new_zeros(len(weight), dtype=torch.float32) if for_bias else None

    def add_chunk(self, chunk: slice, logits_grad: Tensor) -> None:
        if self._hidden_grad is not None:
            torch.mm(logits_grad, self._weight, out=self._hidden_grad[chunk])
        if self._weight_grad is not None:
            trained_rows = self._head.trained_rows
            columns = logits_grad if trained_rows is None else logits_grad[:, trained_rows[0]]
            _add_product_(self._weight_grad, columns.T, self._inputs[chunk], overwrite=chunk.start == 0)
        if self._bias_grad is not None:
            self._bias_grad += logits_grad.sum(0, dtype=torch.float32)

    def finish(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Return the gradients of the input, the trained weight and the bias. One that is not needed is None."""
        held_row = self._head.rule.held_row
        if self._weight_grad is not None and held_row is not None and self._head.trained_rows is None:
            self._weight_grad[held_row] = 0
        return self._hidden_grad, self._weight_grad, self._bias_grad


def _logits_into(buffer: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None, *, by_column: bool) -> Tensor:
    """Return the linear layer's output, [len(inputs), vocabulary], as a view of the flat `buffer`."""
    vocab_size = len(weight)
    used = buffer[: len(inputs) * vocab_size]
    logits = used.view(vocab_size, -1).T if by_column else used.view(-1, vocab_size)
    torch.mm(inputs, weight.T, out=logits)
    if bias is not None:
        logits += bias
    return logits


def _cross_entropy_(
    logits: Tensor, targets: Tensor, losses: Tensor, cap: float | None, settings: _LossSettings
) -> list[Tensor]:
    """Write each row's loss to `losses`, and return what label smoothing and z-loss add to it, each [rows].

    `logits` have been scaled and capped. They are overwritten with `gain` times their gradient, less the scale's part.
    """
    targets = targets.unsqueeze(1)  # [rows, 1], as is all that is gathered by it.
    cap_slope = None
    if cap is not None and settings.computes_gradients:
        cap_slope = (logits.float() / cap).square_().neg_().add_(1)  # tanh' = 1 - tanh^2
    target_logits = logits.gather(1, targets).float() if settings.z_loss else None

    softmax_ = _softmax_by_row_ if logits.is_contiguous() else _softmax_by_column_
    target_logprobs, mean_logprobs = softmax_(logits, targets, settings)
    torch.neg(target_logprobs.squeeze(1), out=losses)
    log_z = None if target_logits is None else target_logits - target_logprobs

    if settings.computes_gradients:
        _probabilities_to_gradient_(logits, targets, target_logprobs, log_z, settings)
        if cap_slope is not None:
            logits.mul_(cap_slope)

    penalties = []
    if mean_logprobs is not None:
        penalties.append(settings.label_smoothing * (-mean_logprobs - losses))
    if log_z is not None:
        penalties.append(settings.z_loss * log_z.squeeze(1).square())
    return penalties


def _softmax_by_row_(logits: Tensor, targets: Tensor, settings: _LossSettings) -> tuple[Tensor, Tensor | None]:
    """Overwrite the logits with `gain` times their softmax.

    Return the targets' log-probabilities, [rows, 1], and for label smoothing each row's mean log-probability, [rows].
    """
    logprobs = torch.log_softmax(logits, 1, dtype=torch.float32)
    target_logprobs = logprobs.gather(1, targets)
    mean_logprobs = logprobs.mean(1) if settings.label_smoothing else None
    if settings.gain is not None:
        logprobs.add_(settings.gain.log())
    torch.exp(logprobs, out=logits)
    return target_logprobs, mean_logprobs


def _softmax_by_column_(logits: Tensor, targets: Tensor, settings: _LossSettings) -> tuple[Tensor, Tensor | None]:
    """Do as `_softmax_by_row_`, for fp32 logits stored by column, which softmax's own kernels read slowly."""
    logits.sub_(logits.amax(1, keepdim=True))
    target_logits = logits.gather(1, targets)
    mean_logits = logits.mean(1) if settings.label_smoothing else None
    totals = logits.exp_().sum(1, keepdim=True)
    logits.mul_(totals.reciprocal())
    log_totals = totals.log()
    mean_logprobs = None if mean_logits is None else mean_logits - log_totals.squeeze(1)
    return target_logits - log_totals, mean_logprobs


def _probabilities_to_gradient_(
    probabilities: Tensor, targets: Tensor, target_logprobs: Tensor, log_z: Tensor | None, settings: _LossSettings
) -> None:
    """Turn `gain` times p into `gain` times the logits' gradient: p (1 + 2 z_loss log Z) - the smoothed labels."""
    gain = 1.0 if settings.gain is None else settings.gain
    at_targets = target_logprobs.expm1()  # p - 1, taken before p is rounded.
    if log_z is not None:
        z_slope = 2 * settings.z_loss * log_z
        at_targets += z_slope * target_logprobs.exp()
        probabilities.mul_(1 + z_slope)
    if settings.label_smoothing:
        uniform_share = settings.label_smoothing / probabilities.shape[1]
        at_targets += settings.label_smoothing - uniform_share
        probabilities.sub_(gain * uniform_share)
    probabilities.scatter_(1, targets, at_targets.mul_(gain).to(probabilities.dtype))


def _run_fused(
    logits: Tensor, bias: Tensor | None, targets: Tensor, rule: LogitRule, settings: _LossSettings
) -> tuple[Tensor, Tensor]:
    """Call the compiled `_fused_cross_entropy_` so that one compilation serves any number of rows."""
    logits = logits.detach()  # These two are views, whose bases and offsets would be compiled in.
    targets = targets.clone()
    for tensor in (logits, targets):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compiled_cross_entropy()(logits, None if bias is None else bias.detach(), targets, rule, settings)


@cache
def _compiled_cross_entropy() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_fused_cross_entropy_)


def _fused_cross_entropy_(
    logits: Tensor, bias: Tensor | None, targets: Tensor, rule: LogitRule, settings: _LossSettings
) -> tuple[Tensor, Tensor]:
    """Add the bias, apply the rule and do as `_cross_entropy_`. Return the losses, and what is added to each.

    Compiled, it keeps nothing as large as the logits. Run eagerly it would keep several.
    """
    scores = rule.apply(logits.float() if bias is None else logits.float() + bias)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    largest = scores.amax(1, keepdim=True)
    shifted = scores - largest
    log_totals = shifted.exp().sum(1, keepdim=True).log()
    losses = log_totals - torch.where(is_target, shifted, 0).sum(1, keepdim=True)
    probabilities = (shifted - log_totals).exp()
    gradient = torch.where(is_target, torch.expm1(-losses), probabilities)
    penalties = torch.zeros_like(losses)
    if settings.label_smoothing:
        penalties += settings.label_smoothing * (log_totals - shifted.mean(1, keepdim=True) - losses)
        gradient += settings.label_smoothing * (is_target.float() - 1 / logits.shape[1])
    if settings.z_loss:
        log_z = largest + log_totals
        penalties += settings.z_loss * log_z.square()
        gradient += 2 * settings.z_loss * log_z * probabilities
    if rule.cap is not None:
        gradient *= 1 - (scores / rule.cap).square()
    logits.copy_(gradient if settings.gain is None else gradient * settings.gain)
    return losses.squeeze(1), penalties.squeeze(1)


def _add_product_(total: Tensor, left: Tensor, right: Tensor, *, overwrite: bool) -> None:
    """Add `left @ right` to `total`, which is in fp32 whatever their type."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=0 if overwrite else 1)
    elif overwrite:
        total.copy_(left @ right)
    else:
        total += left @ right
