"""THOR (Chen et al. 2021) by MindSpore's rules: momentum SGD with a Kronecker-factored preconditioner.

With B sequences in the step, a layer's n rows of inputs X and of output gradients D, and s = sqrt(damping):

    dense       (G + sI)^-1 grad (A + sI)^-1    A = X'X / n,  G = B^2 D'D / n, both in diagonal blocks
    embedding   grad / (A + s) (G + sI)^-1      A = each id's count / B
    norm        grad / (grad^2 / B + s)
"""

import math
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from padless.config.options import OptimizerOptions
from padless.models.layers import uncompiled
from padless.models.packed import PackedModel
from padless.optim.norms import squared_norms
from padless.optim.schedules import damping
from padless.optim.updater import MomentumUpdater, Spread, is_norm_weight

BLOCK = 128  # The size of a factor's diagonal blocks.

_Layer: TypeAlias = nn.Linear | Conv1D | nn.Embedding


class _FactorSums(NamedTuple):
    """What a step adds up for one weight."""

    inputs: Tensor  # X'X in blocks or, for an embedding, each id's count.
    outputs: Tensor  # D'D in blocks.
    rows: Tensor  # n


class Thor(MomentumUpdater):
    """The vocabulary head has no factors of its own: tied, it is the embedding, and otherwise not preconditioned."""

    def __init__(self, packed: PackedModel, options: OptimizerOptions, steps: int, spread: Spread) -> None:
        super().__init__(packed, options, steps, spread)
        model = packed.model
        self._packed = packed
        self._norm_weights = [weight for name, weight in model.named_parameters() if is_norm_weight(model, name)]
        self._layers = _preconditioned_layers(model)
        for layer in self._layers:
            self._allocate_inverses(layer)
        self._refreshed_step = torch.zeros((), dtype=torch.long)
        self.optimizer.state[self.weights[0]]["refreshed"] = self._refreshed_step  # So that checkpoints hold it.
        self._sums: dict[Tensor, _FactorSums] = {}  # By weight. Empty unless this step refreshes the factors.
        self._observing = ExitStack()
        self._num_sequences = 0  # Of this rank in this step.
        # What the current micro-batch's loss is multiplied by. None for a filler.
        self._gain: Tensor | float | None = None
        packed.register_forward_pre_hook(self._note_micro_batch)

    @classmethod
    def state_bytes(cls, model: PreTrainedModel) -> int:
        shapes = [shape for layer in _preconditioned_layers(model) for shape in _inverse_shapes(layer)]
        return super().state_bytes(model) + torch.float32.itemsize * sum(map(math.prod, shapes))

    def _allocate_inverses(self, layer: _Layer) -> None:
        input_shape, output_shape = _inverse_shapes(layer)
        state = self.optimizer.state[layer.weight]
        state["input_inverse"] = layer.weight.new_zeros(input_shape)
        state["output_inverse"] = layer.weight.new_zeros(output_shape)

    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Return SGD without weight decay, which THOR adds itself before it clips."""
        return super().make_optimizer([group | {"weight_decay": 0.0} for group in groups])

    def start_step(self, step: int, lr_multiplier: float = 1.0) -> None:
        """Also start to sum the factors, in the first step of each interval or, if that made no update, the next."""
        super().start_step(step, lr_multiplier)
        self._observing.close()
        self._num_sequences = 0
        self._sums = {}
        interval = self.options.refresh_every or 1
        if (step - 1) // interval != (int(self._refreshed_step) - 1) // interval:
            self._start_observing()

    def _start_observing(self) -> None:
        for layer in self._layers:
            state = self.optimizer.state[layer.weight]
            self._sums[layer.weight] = _FactorSums(
                inputs=torch.zeros_like(state["input_inverse"]),
                outputs=torch.zeros_like(state["output_inverse"]),
                rows=torch.zeros((), dtype=torch.long, device=layer.weight.device),
            )
            self._observing.enter_context(layer.register_forward_hook(self._observe))
        self._observing.enter_context(uncompiled(self._packed.model))  # Compiled layers ignore new hooks.
        self._packed.computes_all_tokens = True  # Every row of a layer counts towards its factors.
        self._observing.callback(setattr, self._packed, "computes_all_tokens", False)

    def _note_micro_batch(self, packed: PackedModel, arguments: tuple[Any, ...]) -> None:
        """`arguments` are those of `PackedModel.forward`. Only a training step gives the loss scale."""
        batch, _, *loss_scale = arguments
        self._gain = None
        if packed.training and loss_scale and batch.num_sequences:
            self._num_sequences += batch.num_sequences
            self._gain = loss_scale[0]

    def _observe(self, layer: _Layer, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        """Add a call's rows once their gradient comes, which it never does for activations that are only recomputed."""
        gain = self._gain
        if gain is None:
            return
        sums = self._sums[layer.weight]
        is_embedding = isinstance(layer, nn.Embedding)
        ids_or_gram = arguments[0].flatten() if is_embedding else _gram_blocks(arguments[0])

        def add(gradient: Tensor) -> None:
            if is_embedding:
                sums.inputs.index_add_(0, ids_or_gram, sums.inputs.new_ones(len(ids_or_gram)))
            else:
                sums.inputs.add_(ids_or_gram)
            sums.outputs.add_(_gram_blocks(gradient.float() / gain))
            sums.rows.add_(gradient.shape[:-1].numel())

        if output.requires_grad:
            output.register_hook(add)

    @property
    def skips_on_device(self) -> bool:
        """The host must know whether a step has refreshed the factors."""
        return False

    @torch.no_grad()
    def update(self, squares: Tensor, scale: Tensor | float, skip: Tensor | None = None) -> None:
        self._observing.close()
        if isinstance(scale, Tensor) or scale != 1:
            self.divide_gradients(squares.new_ones(()) * scale)
        num_sequences = self.spread.of_ranks(self.weights[0].new_full((), self._num_sequences))
        shift = damping(self.step, self.options) ** 0.5
        if self._sums:
            self._refresh_inverses(num_sequences, shift)
            self._refreshed_step.fill_(self.step)
        self._precondition(num_sequences, shift)
        for weight in self.decayed:
            if weight.grad is not None:
                weight.grad.add_(weight, alpha=self.options.weight_decay or 0)
        no_gradient = num_sequences.new_zeros(0)
        gradients = [no_gradient if weight.grad is None else weight.grad for weight in self.weights]
        super().update(squared_norms(gradients), scale=1)

    def _refresh_inverses(self, num_sequences: Tensor, shift: float) -> None:
        """Invert the factors, once they are summed over the ranks, so that the number of ranks plays no part."""
        for weight, sums in self._sums.items():
            inputs, outputs, rows = map(self.spread.of_ranks, sums)
            rows = rows.clamp(min=1)
            state = self.optimizer.state[weight]
            if inputs.ndim == 1:  # An embedding's factor is diagonal.
                state["input_inverse"].copy_(1 / (inputs / num_sequences + shift))
            else:
                state["input_inverse"].copy_(_shifted_inverse(inputs / rows, shift))
            state["output_inverse"].copy_(_shifted_inverse(outputs * num_sequences.square() / rows, shift))
        self._sums = {}

    def _precondition(self, num_sequences: Tensor, shift: float) -> None:
        layers_by_weight = {layer.weight: layer for layer in self._layers}  # Layers may share one.
        for weight, layer in layers_by_weight.items():
            if weight.grad is None:
                continue
            state = self.optimizer.state[weight]
            if isinstance(layer, nn.Linear):  # Its weight is [outputs, inputs], and the others' [inputs, outputs].
                _multiply_sides_(weight.grad, left=state["output_inverse"], right=state["input_inverse"])
            else:
                _multiply_sides_(weight.grad, left=state["input_inverse"], right=state["output_inverse"])
        for weight in self._norm_weights:
            if weight.grad is not None:
                weight.grad.div_(weight.grad.square() / num_sequences + shift)


def _preconditioned_layers(model: PreTrainedModel) -> list[_Layer]:
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    layers: list[Any] = [
        module for module in model.modules() if type(module) in (nn.Linear, Conv1D, nn.Embedding) or module is embedding
    ]
    return [layer for layer in layers if layer is not head and layer.weight.requires_grad]


def _inverse_shapes(layer: _Layer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shapes of the inverses of a layer's factors: of its inputs, and of its outputs."""
    if isinstance(layer, nn.Linear):
        out_features, in_features = layer.weight.shape
    else:
        in_features, out_features = layer.weight.shape
    input_shape = (in_features,) if isinstance(layer, nn.Embedding) else _factor_shape(in_features)
    return input_shape, _factor_shape(out_features)


def _factor_shape(width: int) -> tuple[int, int, int]:
    """Return the shape of the diagonal blocks of a [width, width] factor."""
    block_size = min(BLOCK, width)
    return math.ceil(width / BLOCK), block_size, block_size


def _column_blocks(matrix: Tensor) -> Tensor:
    """Return [blocks, rows, block size] for [rows, width]. A short last block is filled with zeros."""
    width = matrix.shape[1]
    num_blocks, block_size, _ = _factor_shape(width)
    if width % block_size:
        matrix = F.pad(matrix, (0, -width % block_size))
    return matrix.unflatten(1, (num_blocks, block_size)).transpose(0, 1)


def _gram_blocks(rows: Tensor) -> Tensor:
    """Return the diagonal blocks of X'X in fp32, for X of [..., width]."""
    with torch.autocast(rows.device.type, enabled=False):
        blocks = _column_blocks(rows.detach().flatten(0, -2).float())
        return blocks.mT @ blocks


def _shifted_inverse(blocks: Tensor, shift: float) -> Tensor:
    """Return (block + shift I)^-1 for each block, in fp64 where the device has that."""
    if not blocks.is_mps:
        blocks = blocks.double()
    identity = torch.eye(blocks.shape[1], device=blocks.device)
    return torch.linalg.inv_ex(blocks + shift * identity).inverse


def _multiply_sides_(gradient: Tensor, left: Tensor, right: Tensor) -> None:
    """Replace the gradient by `left @ gradient @ right`. Both are diagonal blocks, or `left` is a diagonal."""
    rows, columns = gradient.shape
    product = (_column_blocks(gradient) @ right).transpose(0, 1).flatten(1)[:, :columns]
    if left.ndim == 1:
        torch.mul(product, left[:, None], out=gradient)
    else:
        gradient.copy_((left @ _column_blocks(product.T).mT).flatten(0, 1)[:rows])
