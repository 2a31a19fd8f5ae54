"""The vocabulary head, a chunk of targets at a time, so that the logits of a whole micro-batch never exist.

A `ChunkLoss` computes each chunk's gradient in the forward pass, while its logits exist. `map_logits` serves any other
loss, and computes the logits again in the backward pass.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 2**26  # The most logits that exist at once.
LEAST_CHUNK = 256  # A chunk may have this many targets even so: fewer would make the matrix products slow.
_CACHED_ROWS_PER_THREAD = 8
_FP32_ROWS_PER_THREAD = 256  # On a CPU, fp32 products take about a tenth less time in chunks of such a round size.

# From a chunk's logits, [chunk, vocabulary] in fp32, and its place among all targets, to a tensor [chunk, ...].
LogitFunction = Callable[[Tensor, slice], Tensor]
Result = TypeVar("Result")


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


def map_logits(hidden: Tensor, head: LinearHead, function: LogitFunction) -> Tensor:
    """Return `function` of each chunk's logits, concatenated, with a gradient for any use of the result.

    No logits are kept: the backward pass computes each chunk's again, which costs one more product than a
    `ChunkLoss` does.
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


class ChunkLoss(ABC):
    """A sum over the targets, whose gradient at a chunk's logits depends on that chunk alone. It is computed once."""

    def __init__(
        self, hidden: Tensor, head: LinearHead, gain: Tensor | float, *, heads: int = 1, may_fuse: bool = True
    ) -> None:
        """`hidden`, [targets, hidden], enters the head. So many `heads` have their logits at the same time.

        `gain` is about what the sum will be multiplied by. fp16 needs it now, or the loss scale would come too late.
        """
        self.hidden = hidden
        self.head = head
        # In fp16, what the gradients are multiplied by until the backward pass, or they would vanish.
        self.gain = hidden.new_ones((), dtype=torch.float32) * gain if head.dtype == torch.float16 else None
        self.computes_gradients = torch.is_grad_enabled()  # Inside an autograd function, torch's own flag is off.
        # On a CPU the compiled loss is the slower, by a tenth in fp32 and more in bf16. A single target would be
        # compiled for anew.
        is_worth_fusing = self.computes_gradients and not hidden.is_cpu and len(hidden) > 1
        self.is_fused = may_fuse and head.compiled and is_worth_fusing
        self.by_column = False  # How the logits lie in memory.
        self.chunk_size = _chunk_size(len(hidden), heads * len(head.weight))
        self.trains_on_cpu_in_fp32 = self.computes_gradients and hidden.is_cpu and head.dtype == torch.float32
        if self.trains_on_cpu_in_fp32:
            self.chunk_size = min(self.chunk_size, _FP32_ROWS_PER_THREAD * torch.get_num_threads())
        self._heads = heads

    @property
    def softmax_rows(self) -> int:
        """The rows that are widened to fp32 together. On a CPU, they are as many as stay in its cache."""
        if self.hidden.is_cpu and not self.by_column:
            return _CACHED_ROWS_PER_THREAD // self._heads * torch.get_num_threads()
        return self.chunk_size

    def compute(self) -> Tensor:
        """Return the sum, with its gradient."""
        head = self.head
        trained_weight = head.weight if head.trained_rows is None else head.trained_rows[1]
        return _ChunkedLoss.apply(self.hidden, trained_weight, head.bias, self)

    @abstractmethod
    def add_chunk_(self, products: Tensor, chunk: slice) -> None:
        """Take in these targets' `products` with the head's weight, [chunk, vocabulary], before its bias and rule.

        If gradients are computed, overwrite them with `gain` times their gradient, less the part of the rule's scale.
        """

    @abstractmethod
    def total(self) -> Tensor:
        """Return the sum over all chunks."""


class ChunkProducts:
    """The products of a head's inputs with its weight. Each chunk's overwrite those of the one before."""

    def __init__(self, hidden: Tensor, head: LinearHead, chunk_size: int, *, by_column: bool = False) -> None:
        self.inputs = hidden.detach().to(head.dtype)
        self.weight = head.weight.detach().to(head.dtype)
        self._buffer = self.inputs.new_empty(chunk_size * len(self.weight))
        self._by_column = by_column

    def __call__(self, chunk: slice) -> Tensor:
        """Return [chunk, vocabulary]."""
        inputs = self.inputs[chunk]
        vocab_size = len(self.weight)
        used = self._buffer[: len(inputs) * vocab_size]
        products = used.view(vocab_size, -1).T if self._by_column else used.view(-1, vocab_size)
        return torch.mm(inputs, self.weight.T, out=products)


def run_compiled(function: Callable[..., Result], by_row: Sequence[Tensor], *others: object) -> Result:
    """Return `function(*by_row, *others)`, compiled once for any number of rows in the tensors `by_row`."""
    detached = [tensor.detach() for tensor in by_row]  # The bases of views would be compiled in.
    for tensor in detached:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return compiled(function)(*detached, *others)


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


class _ChunkedLoss(torch.autograd.Function):
    """The tensors are those of `loss` and its head, given apart because autograd sees only tensor arguments."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, trained_weight: Tensor, _bias: Tensor | None, loss: ChunkLoss) -> Tensor:
        head = loss.head
        products = ChunkProducts(hidden, head, loss.chunk_size, by_column=loss.by_column)
        needs_grad = ctx.needs_input_grad[:3] if loss.computes_gradients else (False, False, False)
        gradients = _Gradients(head, products.inputs, products.weight, trained_weight, *needs_grad)
        for start in range(0, len(hidden), loss.chunk_size):
            chunk = slice(start, start + loss.chunk_size)
            logits = products(chunk)
            loss.add_chunk_(logits, chunk)
            gradients.add_chunk(chunk, logits_grad=logits)
        ctx.gradients = gradients.finish()
        ctx.scale = head.rule.scale if loss.gain is None else head.rule.scale / loss.gain
        return loss.total()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and let go of, so that autograd can keep the weight's buffer as `.grad` without a copy.
        gradients = ctx.gradients
        del ctx.gradients
        factor = total_grad * ctx.scale
        scaled = [None if gradient is None else gradient.float().mul_(factor) for gradient in gradients]
        return *scaled, None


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


def _add_product_(total: Tensor, left: Tensor, right: Tensor, *, overwrite: bool) -> None:
    """Add `left @ right` to `total`, which is in fp32 whatever their type."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=0 if overwrite else 1)
    elif overwrite:
        total.copy_(left @ right)
    else:
        total += left @ right
