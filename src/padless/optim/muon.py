"""Muon (Jordan et al. 2024) for the layers' matrices, and AdamW for all other weights.

The rule is that of `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, and so is the iteration. That class itself
takes neither shards nor stacked experts, and cannot skip a step on the device.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from padless.config.options import OptimizerOptions
from padless.models.layers import layer_stack
from padless.models.packed import PackedModel
from padless.models.weights import local
from padless.optim.updater import Spread, Updater

_BATCH_ELEMENTS = 2**24  # Matrices of one shape are orthogonalized together, up to this many elements on a rank.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Each iteration takes a singular value s to a s + b s^3 + c s^5.
_ITERATIONS = 5
_LEAST_NORM = 1e-7
_UPDATE_RMS = 0.2  # About that of AdamW's updates, so that its learning rates carry over.


class MuonUpdater(Updater):
    def __init__(self, packed: PackedModel, options: OptimizerOptions, steps: int, spread: Spread) -> None:
        self._matrices = hidden_matrices(packed.model)
        self._dtype = torch.bfloat16 if packed.precision == "bf16" else torch.float32
        super().__init__(packed, options, steps, spread)

    @classmethod
    def state_bytes(cls, model: PreTrainedModel) -> int:
        with_one_moment = sum(weight.numel() for weight in hidden_matrices(model) if weight.requires_grad)
        return super().state_bytes(model) - torch.float32.itemsize * with_one_moment

    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        matrix_groups = []
        other_groups = []
        for group in groups:
            matrices = [weight for weight in group["params"] if weight in self._matrices]
            others = [weight for weight in group["params"] if weight not in self._matrices]
            matrix_groups.append(group | {"params": matrices, "momentum": self.options.momentum})
            other_groups.append(group | {"params": others})
        settings: dict[str, Any] = {"betas": self.options.betas, "eps": self.options.eps}
        return Muon(matrix_groups, torch.optim.AdamW(other_groups, lr=0.0, fused=True, **settings), self._dtype)


def hidden_matrices(model: PreTrainedModel) -> set[Tensor]:
    """Return the weights of the layers' linear maps, LoRA's among them, and of their stacked experts."""
    matrices: set[Tensor] = set()
    for module in layer_stack(model).modules():
        if isinstance(module, nn.Linear | Conv1D):
            matrices.add(module.weight)
        elif hasattr(module, "num_experts"):
            matrices.update(weight for weight in module.parameters(recurse=False) if weight.ndim == 3)
    return matrices


class Muon(torch.optim.Optimizer):
    """Steps `groups` by Muon, with the iteration in `dtype`, and then steps `others`, whose state it also holds."""

    _step_supports_amp_scaling = True  # Like torch's fused optimizers, it heeds the two attributes below.
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(self, groups: list[dict[str, Any]], others: torch.optim.Optimizer, dtype: torch.dtype) -> None:
        super().__init__([*groups, *others.param_groups], {"lr": 0.0})
        others.state = self.state
        self._matrix_groups = groups
        self._others = others
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self._matrix_groups:
            for weights in _batches([weight for weight in group["params"] if weight.grad is not None]):
                self._step_batch(weights, group)
        vars(self._others).update(grad_scale=self.grad_scale, found_inf=self.found_inf)
        self._others.step()

    def _step_batch(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        shards = [local(weight) for weight in weights]
        gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
        buffers = [local(self.state[weight]["momentum_buffer"]) for weight in weights]
        # From zero and at a learning rate of -1, SGD leaves Nesterov's direction in its "weights".
        directions = [torch.zeros_like(shard) for shard in shards]
        self._sgd(directions, gradients, buffers, lr=-1.0, momentum=group["momentum"], grad_scale=self.grad_scale)

        stacked = torch.stack(directions).to(self._dtype)
        torch._foreach_copy_(directions, _orthogonalize_shards(stacked, weights[0]).unbind())
        torch._foreach_mul_(directions, _UPDATE_RMS * math.sqrt(max(weights[0].shape[-2:])))
        self._sgd(shards, directions, [], lr=group["lr"], weight_decay=group["weight_decay"])

    def _sgd(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        buffers: list[Tensor],
        *,
        lr: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        grad_scale: Tensor | None = None,
    ) -> None:
        """Take a step of SGD with Nesterov's momentum, unless `found_inf` is set."""
        torch._fused_sgd_(
            weights,
            gradients,
            buffers if momentum else [],
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            dampening=0.0,
            nesterov=momentum > 0,
            maximize=False,
            is_first_step=False,
            grad_scale=grad_scale,
            found_inf=self.found_inf,
        )


def _batches(weights: list[Tensor]) -> list[list[Tensor]]:
    """Return the weights in batches of one shape. Sharded matrices come in multiples of their number of shards."""
    by_shape = defaultdict(list)
    for weight in weights:
        by_shape[weight.shape].append(weight)
    batches = []
    for alike in by_shape.values():
        first = alike[0]
        size = max(1, _BATCH_ELEMENTS // first.numel())
        if isinstance(first, DTensor) and first.ndim == 2:
            size *= first.device_mesh.size(-1)
        batches += [alike[start : start + size] for start in range(0, len(alike), size)]
    return batches


def _orthogonalize_shards(shards: Tensor, weight: Tensor) -> Tensor:
    """Return [count, ...]: this rank's shards of the orthogonalized tensors, each of which lies as `weight` does.

    Ranks exchange their rows of all matrices for all rows of some, so that each matrix is orthogonalized once.
    """
    if not isinstance(weight, DTensor) or weight.ndim == 3:  # A rank holds whole experts.
        return _orthogonalize(shards)
    mesh = weight.device_mesh
    by_rows = [Shard(1) if placement.is_shard() else placement for placement in weight.placements]
    by_matrices = [Shard(0) if placement.is_shard() else placement for placement in weight.placements]
    whole = torch.empty(len(shards), *weight.shape, device="meta")
    stacked = DTensor.from_local(shards, mesh, by_rows, shape=whole.shape, stride=whole.stride())
    stacked = stacked.redistribute(placements=by_matrices)
    own_matrices = stacked.to_local()
    own_matrices.copy_(_orthogonalize(own_matrices))
    return stacked.redistribute(placements=by_rows).to_local()


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Return [..., rows, columns] with each matrix's singular values near 1, by a Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:  # The Gram matrix is taken of the shorter side.
        return _orthogonalize(matrices.mT).mT
    linear, cubic, quintic = _COEFFICIENTS
    batch = matrices.flatten(0, -3)
    batch = batch / torch.linalg.matrix_norm(batch, keepdim=True).clamp(min=_LEAST_NORM)
    for _ in range(_ITERATIONS):
        gram = batch @ batch.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        batch = torch.baddbmm(batch, polynomial, batch, beta=linear)
    return batch.reshape(matrices.shape)
