"""From a step's gradients to new weights: the learning rate, clipping, weight decay and the optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.config.options import OptimizerOptions
from padless.errors import warn
from padless.models.layers import trained_count
from padless.models.packed import PackedModel
from padless.models.weights import local
from padless.optim.lamb import Lamb
from padless.optim.momentum import Momentum
from padless.optim.schedules import learning_rate

_LATE_STEP = 2**24  # A step by which Adam's bias correction is 1, and beyond which a float does not count.


class Spread(Protocol):
    """The ranks that a model lies on."""

    def of_ranks(self, values: Tensor) -> Tensor:
        """Return the values summed over all ranks, in place."""

    def of_shards(self, values: Tensor) -> Tensor:
        """Return the values summed over the ranks that hold one copy of the model between them."""


class Updater(ABC):
    """An optimizer with its schedule and clipping. Its state exists from the start, to be measured and loaded into."""

    def __init__(self, packed: PackedModel, options: OptimizerOptions, steps: int, spread: Spread) -> None:
        model = packed.model
        self.options = options
        self.steps = steps
        self.spread = spread
        self.step = 0
        self.learning_rate = 0.0
        self.decayed, exempt = _split_by_decay(model, options.decay_filter)
        self.weights = [*self.decayed, *exempt]
        groups: list[dict[str, Any]] = [
            {"params": self.decayed, "weight_decay": options.weight_decay},
            {"params": exempt, "weight_decay": 0.0},
        ]
        self.optimizer = self.make_optimizer(groups)
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight)
        self.optimizer.step()  # At a learning rate of 0, this only allocates the state.
        self.optimizer.zero_grad()
        for state in self.optimizer.state.values():
            for name, tensor in state.items():
                tensor.fill_(_LATE_STEP if name == "step" and not options.bias_correction else 0)

    @classmethod
    def state_bytes(cls, model: PreTrainedModel) -> int:
        """Return the size of the state for this model, step counts aside: by default, that of Adam's two moments."""
        return 2 * trained_bytes(model)

    @abstractmethod
    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Return the optimizer of these parameter groups, at a learning rate of 0. Its state must start at zero."""

    def start_step(self, step: int, lr_multiplier: float = 1.0) -> None:
        """Set the learning rate of the step that begins. `lr_multiplier` comes from the plateau schedule."""
        self.step = step
        self.learning_rate = learning_rate(step, self.options, self.steps) * lr_multiplier
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate

    @property
    def skips_on_device(self) -> bool:
        """Whether `update` takes `skip`, as it does if the optimizer takes torch's `grad_scale` and `found_inf`."""
        return getattr(self.optimizer, "_step_supports_amp_scaling", False) and not self.weights[0].is_mps

    @torch.no_grad()
    def update(self, squares: Tensor, scale: Tensor | float, skip: Tensor | None = None) -> None:
        """Clip the gradients and step, with no wait for the device. If `skip` is true there, nothing changes.

        The gradients are `scale` times the true ones, whose squared norms are `squares`, [len(weights)].
        """
        divisors = self._clipping_divisors(squares) * scale
        changes_nothing = divisors.is_cpu and bool((divisors == 1).all())
        grad_scale = None
        if not changes_nothing and self.skips_on_device and divisors.ndim == 0:
            grad_scale = divisors  # The optimizer divides as it reads them, which saves a pass over the gradients.
        elif not changes_nothing:
            self.divide_gradients(divisors)
        vars(self.optimizer).update(grad_scale=grad_scale, found_inf=None if skip is None else skip.float())
        self.optimizer.step()

    def _clipping_divisors(self, squares: Tensor) -> Tensor:
        """Return one for all gradients, or one for each."""
        max_norm = self.options.clip_norm
        if not max_norm:
            return squares.new_ones(())
        norms = squares.sqrt() if self.options.clip_by == "tensor" else squares.sum().sqrt() + 1e-6
        return (norms / max_norm).clamp(min=1)

    def divide_gradients(self, divisors: Tensor) -> None:
        """Divide the gradients by a scalar, or that of each of `weights` by its own element."""
        used = [index for index, weight in enumerate(self.weights) if weight.grad is not None]
        gradients = [local(weight.grad) for weight in self.weights if weight.grad is not None]
        if gradients and divisors.ndim == 0:
            torch._foreach_div_(gradients, divisors)
        elif gradients:
            torch._foreach_div_(gradients, [divisors[index] for index in used])


class AdamWUpdater(Updater):
    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        settings: dict[str, Any] = {"betas": self.options.betas, "eps": self.options.eps}
        return torch.optim.AdamW(groups, lr=0.0, fused=True, **settings)


class LambUpdater(Updater):
    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return Lamb(groups, {"lr": 0.0, "betas": self.options.betas, "eps": self.options.eps}, self.spread.of_shards)


class MomentumUpdater(Updater):
    @classmethod
    def state_bytes(cls, model: PreTrainedModel) -> int:
        return trained_bytes(model)

    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return Momentum(groups, self.options.momentum or 0.0)


def trained_bytes(model: PreTrainedModel) -> int:
    """Return the size of one fp32 number for each trained weight."""
    return torch.float32.itemsize * trained_count(model)


def is_norm_weight(model: nn.Module, name: str) -> bool:
    """Return whether the parameter of this name belongs to a LayerNorm, an RMSNorm or the like."""
    module = model.get_submodule(name.rpartition(".")[0])
    return type(module).__name__.endswith("Norm")


def _split_by_decay(model: nn.Module, decay_filter: Sequence[str] | None) -> tuple[list[Tensor], list[Tensor]]:
    """Return the trainable weights that decay, and those that do not."""
    all_names = " ".join(name.lower() for name, _ in model.named_parameters())
    unmatched = [word for word in decay_filter or () if word.lower() not in all_names]
    if unmatched:
        warn(f"--decay-filter {' '.join(unmatched)}: is in the name of no weight, so spares none from decay.")
    decayed: list[Tensor] = []
    exempt: list[Tensor] = []
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        if decay_filter:
            is_exempt = any(word.lower() in name.lower() for word in decay_filter)
        else:  # The biases of experts and heads are stacked, so have two dimensions.
            is_exempt = weight.ndim < 2 or name.endswith("bias") or is_norm_weight(model, name)
        if is_exempt:
            exempt.append(weight)
        else:
            decayed.append(weight)
    return decayed, exempt
