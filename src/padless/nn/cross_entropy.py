"""The cross-entropy of a vocabulary head's targets, with z-loss and label smoothing."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.nn.head import ChunkLoss, LinearHead, LogitRule, run_compiled

Observer = Callable[[Tensor, Tensor], None]  # Is shown each chunk's logits and targets, and must not keep them.


@dataclass(frozen=True)
class CrossEntropy:
    total: Tensor  # The sum over the targets, with any z-loss and label smoothing. It alone has a gradient.
    per_target: Tensor  # [targets] The plain cross-entropy.
    hits: Tensor  # [targets] Whether the target has the largest logit. Empty while gradients are enabled.


@dataclass(frozen=True)
class _LossSettings:
    gain: Tensor | None
    z_loss: float
    label_smoothing: float
    computes_gradients: bool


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
    """Return the cross-entropy of `targets` [targets]. `hidden` and `gain` are as for any `ChunkLoss`."""
    loss = _ChunkedCrossEntropy(hidden, head, gain, targets, z_loss, label_smoothing, observer)
    return CrossEntropy(loss.compute(), loss.losses, loss.hits)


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


class _ChunkedCrossEntropy(ChunkLoss):
    def __init__(
        self,
        hidden: Tensor,
        head: LinearHead,
        gain: Tensor | float,
        targets: Tensor,
        z_loss: float,
        label_smoothing: float,
        observer: Observer | None,
    ) -> None:
        super().__init__(hidden, head, gain, may_fuse=observer is None)
        self.by_column = self.trains_on_cpu_in_fp32  # MKL fills a tall matrix a fifth faster than a wide one.
        self.losses = hidden.new_empty(len(targets), dtype=torch.float32)
        self.hits = targets.new_empty(0 if self.computes_gradients else len(targets), dtype=torch.bool)
        self._targets = targets
        self._settings = _LossSettings(self.gain, z_loss, label_smoothing, self.computes_gradients)
        self._observer = observer
        self._penalties: list[Tensor] = []

    def add_chunk_(self, products: Tensor, chunk: slice) -> None:
        rule = self.head.rule
        bias = None if self.head.bias is None else self.head.bias.detach()
        targets = self._targets[chunk]
        if self.is_fused:
            by_row = (products, targets.clone())  # Its offset would be compiled in.
            self.losses[chunk], penalty = run_compiled(_fused_cross_entropy_, by_row, bias, rule, self._settings)
            self._penalties.append(penalty)
            return
        if bias is not None:
            products += bias
        if not self.computes_gradients:
            torch.eq(products.argmax(1), targets, out=self.hits[chunk])
        parts = [tensor.split(self.softmax_rows) for tensor in (products, targets, self.losses[chunk])]
        for part_logits, part_targets, part_losses in zip(*parts, strict=True):
            rule.apply_(part_logits)
            if self._observer:
                self._observer(part_logits, part_targets)
            self._penalties += _cross_entropy_(part_logits, part_targets, part_losses, rule.cap, self._settings)

    def total(self) -> Tensor:
        return torch.cat([self.losses, *self._penalties]).sum()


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


def _fused_cross_entropy_(
    logits: Tensor, targets: Tensor, bias: Tensor | None, rule: LogitRule, settings: _LossSettings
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
