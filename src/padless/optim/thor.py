"""THOR (Chen et al. 2021) by MindSpore's rules: momentum on gradients that a Kronecker-factored curvature has bent.

With B sequences in the step, a layer's n rows of inputs X and of output gradients D, and s = sqrt(damping):

    dense       (G + sI)^-1 grad (A + sI)^-1    A = X'X / n,  G = B^2 D'D / n, both in diagonal blocks
    embedding   grad / (A + s) (G + sI)^-1      A = each id's count / B
    norm        grad / (grad^2 / B + s)
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from padless.config.options import OptimizerOptions
from padless.models.layers import uncompiled
from padless.models.packed import PackedModel
from padless.optim.norms import squared_norms
from padless.optim.schedules import damping
from padless.optim.updater import MomentumUpdater, Spread, is_of_a_norm

BLOCK = 128
_INVERSES = ("input_inverse", "output_inverse")


class Thor(MomentumUpdater):
    """The vocabulary head has no factors of its own: tied, it is the embedding, and otherwise it goes unbent."""

    def __init__(self, packed: PackedModel, options: OptimizerOptions, steps: int, spread: Spread) -> None:
        super().__init__(packed, options, steps, spread)
        model = packed.model
        self._norms = [weight for name, weight in model.named_parameters() if is_of_a_norm(model, name)]
        self._layers: list[Any] = [
            layer
            for layer in model.modules()
            if (type(layer) in (nn.Linear, Conv1D, nn.Embedding) or layer is model.get_input_embeddings())
            and layer is not model.get_output_embeddings()
            and layer.weight.requires_grad
        ]
        for layer in self._layers:
            inputs, outputs = layer.weight.shape[:: -1 if isinstance(layer, nn.Linear) else 1]
            shapes = [(inputs,) if isinstance(layer, nn.Embedding) else _shape(inputs), _shape(outputs)]
            self.optimizer.state[layer.weight] |= dict(zip(_INVERSES, map(layer.weight.new_zeros, shapes), strict=True))
        self._refreshed = self.optimizer.state[self.weights[0]]["refreshed"] = torch.zeros((), dtype=torch.long)
        self._packed = packed
        self._sums: dict[Tensor, list[Tensor]] = {}  # By weight, while a step sums the factors.
        self._observing = ExitStack()
        self._sequences = 0  # Of this rank in this step.
        self._gain: float | None = None  # What the current micro-batch's loss is multiplied by. None for a filler.
        packed.register_forward_pre_hook(self._note_micro_batch)

    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """THOR adds the weight decay itself, before it clips."""
        return super().make_optimizer([group | {"weight_decay": 0.0} for group in groups])

    def start_step(self, step: int, slowdown: float = 1.0) -> None:
        """The first step of each interval sums the factors or, if that makes no update, the next."""
        super().start_step(step, slowdown)
        self._observing.close()
        self._sequences = 0
        self._sums = {}
        interval = self.options.refresh_every or 1
        if (step - 1) // interval == (int(self._refreshed) - 1) // interval:
            return
        for layer in self._layers:
            factors = [torch.zeros_like(self.optimizer.state[layer.weight][name]) for name in _INVERSES]
            self._sums[layer.weight] = [*factors, torch.zeros((), dtype=torch.long, device=layer.weight.device)]
            self._observing.enter_context(layer.register_forward_hook(self._observe))
        self._observing.enter_context(uncompiled(self._packed.model))  # Compiled layers ignore new hooks.
        self._packed.computes_all_tokens = True  # Every row of a layer counts towards its factors.
        self._observing.callback(setattr, self._packed, "computes_all_tokens", False)

    def _note_micro_batch(self, packed: PackedModel, arguments: tuple[Any, ...]) -> None:
        batch, _, *loss_scale = arguments
        self._gain = None
        if packed.training and loss_scale and batch.num_sequences:
            self._sequences += batch.num_sequences
            self._gain = loss_scale[0]

    def _observe(self, layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        """Rows count once their gradient comes, which it never does for activations that are only recomputed."""
        gain = self._gain
        if gain is None:
            return
        inputs, outputs, rows = self._sums[layer.weight]
        seen = arguments[0].flatten() if isinstance(layer, nn.Embedding) else _products(arguments[0])

        def add(gradient: Tensor) -> None:
            if isinstance(layer, nn.Embedding):
                inputs.index_add_(0, seen, inputs.new_ones(len(seen)))
            else:
                inputs.add_(seen)
            outputs.add_(_products(gradient.float() / gain))
            rows.add_(gradient.shape[:-1].numel())

        if output.requires_grad:
            output.register_hook(add)

    @torch.no_grad()
    def update(self, squares: Sequence[float], scale: float) -> None:
        self._observing.close()
        self.multiply([1 / scale] * len(self.weights))
        sequences = self.spread.of_ranks(self.weights[0].new_full((), self._sequences))
        shift = damping(self.step, self.options) ** 0.5
        if self._sums:
            self._refresh(sequences, shift)
            self._refreshed.fill_(self.step)
        for weight, layer in {layer.weight: layer for layer in self._layers if layer.weight.grad is not None}.items():
            inputs, outputs = (self.optimizer.state[weight][name] for name in _INVERSES)
            first, second = (outputs, inputs) if isinstance(layer, nn.Linear) else (inputs, outputs)
            _bend_(weight.grad, first, second)
        for gradient in (weight.grad for weight in self._norms if weight.grad is not None):
            gradient.div_(gradient.square() / sequences + shift)
        for weight in (weight for weight in self.decayed if weight.grad is not None):
            weight.grad.add_(weight, alpha=self.options.weight_decay or 0)  # type: ignore[union-attr]
        gradients = [sequences[None][:0] if weight.grad is None else weight.grad for weight in self.weights]
        super().update(squared_norms(gradients).tolist(), 1)

    def _refresh(self, sequences: Tensor, shift: float) -> None:
        """The factors are summed over the ranks before they are inverted, so the ranks' number plays no part."""
        for weight, sums in self._sums.items():
            inputs, outputs, rows = map(self.spread.of_ranks, sums)
            rows, state = rows.clamp(min=1), self.optimizer.state[weight]
            found = 1 / (inputs / sequences + shift) if inputs.ndim == 1 else _inverse(inputs / rows, shift)
            state["input_inverse"].copy_(found)
            state["output_inverse"].copy_(_inverse(outputs * sequences.square() / rows, shift))
        self._sums = {}


def _shape(width: int) -> tuple[int, int, int]:
    return -(-width // BLOCK), min(BLOCK, width), min(BLOCK, width)


def _blocks(matrix: Tensor) -> Tensor:
    """From [rows, width] to [blocks, rows, block]. A short last block is filled with zeros."""
    count, size, _ = _shape(width := matrix.shape[1])
    return (F.pad(matrix, (0, -width % size)) if width % size else matrix).unflatten(1, (count, size)).transpose(0, 1)


def _products(rows: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        blocks = _blocks(rows.detach().flatten(0, -2).float())
        return blocks.mT @ blocks


def _inverse(blocks: Tensor, shift: float) -> Tensor:
    blocks = blocks if blocks.is_mps else blocks.double()
    return torch.linalg.inv_ex(blocks + shift * torch.eye(blocks.shape[1], device=blocks.device)).inverse


def _bend_(gradient: Tensor, first: Tensor, second: Tensor) -> None:
    """In place: `first` (a diagonal, or blocks) times the gradient times `second`."""
    rows, columns = gradient.shape
    bent = (_blocks(gradient) @ second).transpose(0, 1).flatten(1)[:, :columns]
    if first.ndim == 1:
        torch.mul(bent, first[:, None], out=gradient)
    else:
        gradient.copy_((first @ _blocks(bent.T).mT).flatten(0, 1)[:rows])
