"""Context parallelism by DeepSpeed's Ulysses method: the ranks of a group share the work of each micro-batch.

Each has the whole micro-batch's ids, and computes an equal slice of its tokens. Around attention they exchange heads
for tokens, so that it sees whole sequences, with fewer heads. The vocabulary head takes an equal slice of the targets.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class ContextGroup:
    """One rank of such a group. All of them must make the same calls. In a group of one, no call changes anything."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext  # Entered around each collective.

    @property
    def spreads_tokens(self) -> bool:
        return self.size > 1

    def own(self, count: int) -> slice:
        """Return this rank's share of so many things."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def own_tokens(self, values: Tensor) -> Tensor:
        """Return this rank's slice of [tokens]. Zeros at the end make all slices as long, and no token reads them."""
        if self.size == 1:
            return values
        return _sliced(values, self.size)[self.rank]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def to_heads(self, query: Tensor, key: Tensor, value: Tensor, tokens: int) -> tuple[Tensor, ...]:
        """Return each as [tokens, own heads, head size], from [own tokens, heads, head size]."""
        copies = self.size // math.gcd(self.size, key.shape[1])
        if copies > 1:  # Ranks whose queries share a key head each need it.
            key = key.repeat_interleave(copies, dim=1)
            value = value.repeat_interleave(copies, dim=1)
        inputs = (query, key, value)
        parts = [x.reshape(len(x), self.size, -1).transpose(0, 1) for x in inputs]  # [ranks, own tokens, features]
        received = _AllToAll.apply(torch.cat(parts, dim=2), self).flatten(0, 1)[:tokens]
        outputs = received.split([part.shape[2] for part in parts], dim=1)
        return tuple(output.unflatten(1, (-1, x.shape[2])) for output, x in zip(outputs, inputs, strict=True))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def to_tokens(self, output: Tensor) -> Tensor:
        """Return [own tokens, heads, head size], from [tokens, own heads, head size]."""
        received = _AllToAll.apply(_sliced(output, self.size), self)
        return received.transpose(0, 1).flatten(1, 2)

    def select(self, rows: Tensor, indices: Tensor, earlier: Sequence[tuple[int, int]] = ()) -> Tensor:
        """Return the rows of the tokens at `indices`, given this rank's `rows`. Each rank may ask for other tokens.

        The rows may begin with those of `earlier` micro-batches, each given as its tokens and a rank's rows of them.
        """
        if self.size == 1:
            return rows.index_select(0, indices)
        last_width = len(rows) - sum(width for _, width in earlier)
        owners = torch.zeros_like(indices)
        places = torch.zeros_like(indices)
        first_token = 0
        first_row = 0
        for tokens, width in (*earlier, (last_width * self.size, last_width)):
            offsets = indices - first_token
            owners = owners.where(offsets < 0, offsets // width)
            places = places.where(offsets < 0, first_row + offsets % width)
            first_token += tokens
            first_row += width
        return _Select.apply(rows, owners[:, None], places, self)

    def sum(self, values: Tensor) -> Tensor:
        """Return the values summed over the ranks, with a gradient."""
        return values if self.size == 1 else _AllReduce.apply(values, self)

    def join(self, values: Tensor, count: int) -> Tensor:
        """Return [count, ...], with a gradient, from each rank's values for `own(count)`."""
        if self.size == 1:
            return values
        whole = values.new_zeros(count, *values.shape[1:])
        whole[self.own(count)] = values
        return self.sum(whole.to(torch.uint8)).bool() if values.dtype == torch.bool else self.sum(whole)

    def once(self, value: Tensor) -> Tensor:
        """Return what every rank has computed alike, such that it counts once in a sum over the ranks.

        The other ranks keep its graph, since their backward passes must take part in the exchanges.
        """
        return value if self.rank == 0 else value * 0


ALONE = ContextGroup()


def _sliced(values: Tensor, slices: int) -> Tensor:
    """Return [slices, tokens in each, ...], from [tokens, ...] with zeros added."""
    missing = -len(values) % slices
    if missing:
        values = F.pad(values, (0, 0) * (values.ndim - 1) + (0, missing))
    return values.unflatten(0, (slices, -1))


class _AllToAll(torch.autograd.Function):
    """Sends `values[r]` to rank r, and returns what each has sent here."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, context: ContextGroup) -> Tensor:
        ctx.context = context
        values = values.contiguous()
        received = torch.empty_like(values)
        with context.waiting():
            dist.all_to_all_single(received, values, group=context.group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.context), None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, context: ContextGroup) -> Tensor:
        ctx.context = context
        total = values.clone(memory_format=torch.contiguous_format)
        with context.waiting():
            dist.all_reduce(total, group=context.group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.context), None


class _Select(torch.autograd.Function):
    """Each rank's rows go round in turn. So none holds them all, and the host need not know which are wanted."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, owners: Tensor, places: Tensor, context: ContextGroup) -> Tensor:
        ctx.save_for_backward(owners, places)
        ctx.context = context
        ctx.shape = rows.shape
        selected = rows.new_zeros(len(places), rows.shape[1])
        for owner in range(context.size):
            theirs = rows.contiguous() if owner == context.rank else rows.new_empty(rows.shape)
            with context.waiting():
                dist.broadcast(theirs, group=context.group, group_src=owner)
            selected = theirs.index_select(0, places).where(owners == owner, selected)
        return selected

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        owners, places = ctx.saved_tensors
        context = ctx.context
        for owner in range(context.size):
            theirs = gradient.new_zeros(ctx.shape).index_add_(0, places, gradient.where(owners == owner, 0))
            with context.waiting():
                dist.reduce(theirs, group=context.group, group_dst=owner)
            if owner == context.rank:
                own = theirs
        return own, None, None, None
