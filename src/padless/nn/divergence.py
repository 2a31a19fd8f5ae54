"""The KL divergence between a vocabulary head and a teacher's, mixed with the cross-entropy of the targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from padless.nn.head import ChunkLoss, ChunkProducts, LinearHead, LogitRule, run_compiled


@dataclass(frozen=True)
class DivergenceSettings:
    """The loss of a target is (1 - share) * temperature^2 * KL + share * cross-entropy."""

    direction: Literal["forward", "reverse"] = "forward"  # Forward is KL(teacher || student).
    temperature: float = 1.0  # Of both distributions in the KL. Its square keeps the gradient's size.
    cross_entropy_share: float = 0.0


@dataclass(frozen=True)
class Divergence:
    total: Tensor  # The sum of the targets' losses. It alone has a gradient.
    figures: Tensor  # [targets, figures], in the order of `FIGURES`. While gradients are enabled, only the first three.


FIGURES = ("loss", "kl", "cross_entropy", "teacher_cross_entropy", "accuracy", "teacher_agreement")
_IN_TRAINING = 3


@dataclass(frozen=True)
class _Finish:
    """What makes logits of a head's products."""

    bias: Tensor | None
    rule: LogitRule

    @staticmethod
    def of(head: LinearHead | None) -> "_Finish":
        if head is None:
            return _Finish(None, LogitRule())
        return _Finish(None if head.bias is None else head.bias.detach(), head.rule)

    def __call__(self, products: Tensor) -> Tensor:
        return self.rule.apply(products if self.bias is None else products + self.bias)


@dataclass(frozen=True)
class _Arguments:
    settings: DivergenceSettings
    student: _Finish
    teacher: _Finish
    gain: Tensor | None
    computes_gradients: bool


def divergence(
    states: Tensor,
    head: LinearHead | None,
    teacher_states: Tensor,
    teacher_head: LinearHead | None,
    targets: Tensor,
    settings: DivergenceSettings,
    *,
    gain: Tensor | float = 1.0,
) -> Divergence:
    """Return the loss of `targets` [targets], given what enters each head or, where there is none, the logits.

    The teacher's logits beyond the student's vocabulary are left out, and those that it lacks equal its smallest.
    """
    if head is not None:
        loss = _ChunkedDivergence(states, head, gain, teacher_states, teacher_head, targets, settings)
        return Divergence(loss.compute(), loss.figures)

    arguments = _Arguments(settings, _Finish.of(None), _Finish.of(teacher_head), None, torch.is_grad_enabled())
    gradient = states.detach().to(torch.float32, copy=True)
    with torch.no_grad():
        teacher_products = _products_of(teacher_states, teacher_head, len(targets))(slice(None))
        figures = _divergence_(gradient, teacher_products, targets, arguments)
    carrier = (states * gradient).sum()  # It has that gradient.
    return Divergence(figures[:, 0].sum() + (carrier - carrier.detach()), figures)


def _products_of(states: Tensor, head: LinearHead | None, chunk_size: int) -> Callable[[slice], Tensor]:
    return states.__getitem__ if head is None else ChunkProducts(states, head, chunk_size)


class _ChunkedDivergence(ChunkLoss):
    def __init__(
        self,
        hidden: Tensor,
        head: LinearHead,
        gain: Tensor | float,
        teacher_states: Tensor,
        teacher_head: LinearHead | None,
        targets: Tensor,
        settings: DivergenceSettings,
    ) -> None:
        super().__init__(hidden, head, gain, heads=2, may_fuse=teacher_head is not None)
        count = _IN_TRAINING if self.computes_gradients else len(FIGURES)
        self.figures = hidden.new_empty(len(targets), count, dtype=torch.float32)
        self._teacher_products = _products_of(teacher_states, teacher_head, self.chunk_size)
        self._targets = targets
        finishes = (_Finish.of(head), _Finish.of(teacher_head))
        self._arguments = _Arguments(settings, *finishes, self.gain, self.computes_gradients)
        rows = 0 if self.is_fused else min(self.softmax_rows, self.chunk_size)
        self._scratch = hidden.new_empty(2, 2, rows, len(head.weight), dtype=torch.float32)

    def add_chunk_(self, products: Tensor, chunk: slice) -> None:
        by_row = (products, self._teacher_products(chunk), self._targets[chunk].clone())  # No offset is compiled in.
        if self.is_fused:
            self.figures[chunk] = run_compiled(_divergence_, by_row, self._arguments)
            return
        parts = zip(*(tensor.split(self.softmax_rows) for tensor in by_row), strict=True)
        figures = [_divergence_(own, teacher, ids, self._arguments, self._scratch) for own, teacher, ids in parts]
        self.figures[chunk] = torch.cat(figures)

    def total(self) -> Tensor:
        return self.figures[:, 0].sum()


class _Softmax:
    """A softmax in its parts, each in fp32: its logits less their largest, their exponentials, and the sum of those."""

    def __init__(self, logits: Tensor, temperature: float, scratch: Tensor | None = None) -> None:
        """`scratch`, [2, rows, vocabulary], takes the first two. On a CPU, new memory costs more than computing."""
        self.shifted = logits.to(torch.float32, copy=True) if scratch is None else scratch[0].copy_(logits)
        self.shifted.sub_(self.shifted.amax(1, keepdim=True))
        if temperature != 1:
            self.shifted.div_(temperature)
        self.exps = self.shifted.exp() if scratch is None else torch.exp(self.shifted, out=scratch[1])
        self.total = self.exps.sum(1, keepdim=True)

    def cross_entropy(self, targets: Tensor) -> Tensor:
        return self.total.log() - self.shifted.gather(1, targets)


def _divergence_(
    products: Tensor, teacher_products: Tensor, targets: Tensor, arguments: _Arguments, scratch: Tensor | None = None
) -> Tensor:
    """Return [rows, figures]. If gradients are computed, overwrite `products` as a `ChunkLoss` does."""
    settings = arguments.settings
    temperature = settings.temperature
    share = settings.cross_entropy_share
    gain = 1.0 if arguments.gain is None else arguments.gain
    own_scratch, teacher_scratch = (None, None) if scratch is None else scratch[:, :, : len(targets)]
    targets = targets.unsqueeze(1)  # [rows, 1], as are all figures.
    logits = arguments.student(products)
    teacher_logits = _with_width(arguments.teacher(teacher_products), logits.shape[1])

    student = _Softmax(logits, temperature, own_scratch)
    teacher = _Softmax(teacher_logits, temperature, teacher_scratch)
    kl_and_gradient_ = _forward_kl_ if settings.direction == "forward" else _reverse_kl_
    kl, gradient = kl_and_gradient_(student, teacher, (1 - share) * temperature * gain)
    plain = student if temperature == 1 and not share else _Softmax(logits, 1.0, teacher_scratch)
    cross_entropy = plain.cross_entropy(targets)
    figures = [(1 - share) * temperature**2 * kl + share * cross_entropy, kl, cross_entropy]

    if not arguments.computes_gradients:
        first = logits.argmax(1, keepdim=True)
        teacher_first = teacher_logits.argmax(1, keepdim=True)
        teacher_cross_entropy = _Softmax(teacher_logits, 1.0, teacher_scratch).cross_entropy(targets)
        return torch.cat([*figures, teacher_cross_entropy, first == targets, first == teacher_first], dim=1)

    if share:
        at_targets = plain.total * torch.expm1(-cross_entropy)  # p - 1, times the total.
        gradient.addcmul_(plain.exps.scatter_(1, targets, at_targets), share * gain / plain.total)
    cap = arguments.student.rule.cap
    if cap is not None:
        gradient.mul_(1 - (logits.float() / cap).square())  # tanh' = 1 - tanh^2
    products.copy_(gradient)
    return torch.cat(figures, dim=1)


def _with_width(logits: Tensor, width: int) -> Tensor:
    """Return so many columns. New ones have the row's smallest value: with no probability, reverse KL is infinite."""
    missing = width - logits.shape[1]
    if missing <= 0:
        return logits[:, :width]
    return torch.cat([logits, logits.amin(1, keepdim=True).expand(-1, missing)], dim=1)


def _forward_kl_(p: _Softmax, q: _Softmax, factor: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return KL(q || p), [rows, 1], and `factor` times its gradient at the logits of p, which is p - q.

    The gradient overwrites `p.exps`, and nothing of `q` is kept.
    """
    mean_gap = q.shifted.sub_(p.shifted).mul_(q.exps).sum(1, keepdim=True) / q.total
    gradient = p.exps.mul_(factor / p.total).addcmul_(q.exps, -factor / q.total)
    return mean_gap + (p.total / q.total).log(), gradient


def _reverse_kl_(p: _Softmax, q: _Softmax, factor: Tensor | float) -> tuple[Tensor, Tensor]:
    """Do the same for KL(p || q), whose gradient is p (log p - log q - KL)."""
    weighted_gaps = q.shifted.sub_(p.shifted).mul_(p.exps)  # A gap is log q - log p, but for a constant.
    mean_gap = weighted_gaps.sum(1, keepdim=True) / p.total
    gradient = p.exps.mul_(mean_gap).sub_(weighted_gaps).mul_(factor / p.total)
    return (q.total / p.total).log() - mean_gap, gradient
