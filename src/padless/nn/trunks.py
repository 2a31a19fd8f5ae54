"""What a model keeps of an open trunk, and how its branches' gradients get back into it.

The branches read detached copies of the trunk's keys, values and last states, so each branch's backward pass ends at
those, and leaves the trunk's graph whole. The trunk's own backward pass then starts from the gradients they gathered.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from padless.batching.micro_batch import MicroBatch
from padless.batching.prefix_tree import Trunk
from padless.errors import UserError

_OUT_OF_ORDER = (
    "These micro-batches share a prefix, and have been run out of order. Run all of a step's, in their order, and "
    "call backward on each before the next."
)


@dataclass
class TrunkState:
    size: int  # The trunk's tokens.
    outputs: dict[Hashable, Tensor] = field(default_factory=dict)  # With their graph.
    copies: dict[Hashable, Tensor] = field(default_factory=dict)
    sums: dict[str, Tensor] = field(default_factory=dict)  # The task's: zeros that depend on every weight.
    awaits_gradients: bool = False


class TrunkTensors:
    """One run of a model on a micro-batch that reads open trunks, or is one, or both."""

    def __init__(self, read: list[TrunkState], written: TrunkState | None, run: int) -> None:
        self.written = written
        self._read = read
        self._run = run
        self._needs_gradients = torch.is_grad_enabled()

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Each layer has another name.
    def joined(self, name: Hashable, own: Tensor) -> Tensor:
        """Return the trunks' tensor of this name, [tokens, ...], followed by the micro-batch's `own`."""
        if self.written is not None:
            self.keep(name, own[: self.written.size])  # Without any filler.
        if not self._read:
            return own
        return torch.cat([*(state.copies[self._run, name].to(own.dtype) for state in self._read), own])

    def keep(self, name: Hashable, output: Tensor) -> None:
        """Keep a tensor for the branches, if this micro-batch is a trunk."""
        if self.written is None:
            return
        if self._needs_gradients and not torch.is_grad_enabled():
            raise UserError(
                "The model runs its layers without gradients at first, so a shared prefix would lose some. Give "
                "gradient checkpointing use_reentrant=False, or leave out share_prefixes."
            )
        self.written.outputs[self._run, name] = output
        # Many branches' gradients are added up, which half precision would do badly.
        dtype = torch.promote_types(output.dtype, torch.float32) if output.requires_grad else output.dtype
        self.written.copies[self._run, name] = output.detach().to(dtype).requires_grad_(output.requires_grad)

    def kept(self, name: Hashable) -> Tensor:
        """Return the tensor that one of the open trunks keeps under this name."""
        return next(state.copies[self._run, name] for state in self._read if (self._run, name) in state.copies)

    @property
    def read_sizes(self) -> list[int]:
        """The tokens of each open trunk, the outermost first."""
        return [state.size for state in self._read]

    def sizes(self, name: Hashable) -> list[tuple[int, int]]:
        """Return each trunk's tokens and its rows in `joined`, which are fewer if ranks hold slices of them."""
        return [(state.size, len(state.copies[self._run, name])) for state in self._read]


@contextmanager
def trunk_tensors(batch: MicroBatch, model: nn.Module, run: int) -> Iterator[TrunkTensors | None]:
    """Yield what the model's `run`-th run on this micro-batch reads and keeps, or None if it has nothing of a trunk."""
    read: list[TrunkState] = []
    trunk = batch.shared.tree.trunk if batch.shared else None
    while trunk:
        read.insert(0, _state(trunk, model))
        read[0].awaits_gradients |= torch.is_grad_enabled()
        trunk = trunk.parent
    if not batch.opens:
        yield TrunkTensors(read, None, run) if read else None
        return
    tensors = TrunkTensors(read, _state(batch.opens, model), run)
    try:
        yield tensors
    finally:
        tensors.written = None  # Activation checkpointing runs the layers again, which must keep nothing.


def close_trunk(trunk: Trunk, model: nn.Module) -> dict[str, Tensor]:
    """Return the trunk's sums. A backward pass from their "loss" carries its branches' gradients through it."""
    state = _state(trunk, model)
    del trunk.states[model]
    if not torch.is_grad_enabled():
        return state.sums
    names = [name for name, output in state.outputs.items() if output.requires_grad]
    copies = [state.copies[name] for name in names]
    outputs = [state.outputs[name] for name in names]
    return state.sums | {"loss": _WithGradients.apply(state.sums["loss"], copies, state.awaits_gradients, *outputs)}


def _state(trunk: Trunk, model: nn.Module) -> TrunkState:
    if model not in trunk.states:
        raise UserError(_OUT_OF_ORDER)
    return trunk.states[model]


class _WithGradients(torch.autograd.Function):
    """Returns the loss, and gives each output the gradient of its copy, which has any loss scale already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, copies: list[Tensor], awaits_gradients: bool, *_outputs: Tensor) -> Tensor:
        ctx.copies = copies
        ctx.awaits_gradients = awaits_gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [copy.grad for copy in ctx.copies]
        del ctx.copies
        if gradients and ctx.awaits_gradients and all(gradient is None for gradient in gradients):
            raise UserError(_OUT_OF_ORDER)
        return loss_grad, None, None, *gradients
