"""AdamW with its moments in 8 bits (Dettmers et al. 2022), by the kernel of bitsandbytes.

That library's own optimizer waits for the device after each weight, and keeps a state that is not all tensors. Its
blocks also run on from one row to the next, where a shard may end. Here each row has blocks of its own, so any number
of shards computes and saves the same.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed.tensor as dtensor
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw
from transformers import PreTrainedModel

from padless.config.options import OptimizerOptions
from padless.models.layers import trained_count
from padless.models.packed import PackedModel
from padless.models.weights import local
from padless.optim.updater import Spread, Updater

BLOCK = 256  # The elements that share a scale, as the kernel has it.
LEAST_QUANTIZED = 4096  # Elements of a weight.
LEAST_WIDTH = BLOCK // 2  # Elements of a row. Fewer would leave most of their block empty.


class EightBitUpdater(Updater):
    """Small weights and embeddings keep their moments in fp32, as in transformers' `Trainer`. So do narrow ones."""

    def __init__(self, packed: PackedModel, options: OptimizerOptions, steps: int, spread: Spread) -> None:
        self._quantized = _quantized_weights(packed.model)
        super().__init__(packed, options, steps, spread)

    @classmethod
    def state_bytes(cls, model: PreTrainedModel) -> int:
        quantized = _quantized_weights(model)
        blocks = sum(len(weight) * _blocks_in_a_row(weight) for weight in quantized)
        in_fp32 = trained_count(model) - sum(weight.numel() for weight in quantized) + blocks
        return 2 * (blocks * BLOCK + torch.float32.itemsize * in_fp32)

    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return AdamW8bit(groups, {"lr": 0.0, "betas": self.options.betas, "eps": self.options.eps}, self._quantized)


def _quantized_weights(model: PreTrainedModel) -> set[Tensor]:
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    large = {weight for weight in model.parameters() if weight.requires_grad and weight.numel() >= LEAST_QUANTIZED}
    return {weight for weight in large - embeddings if _width(weight) >= LEAST_WIDTH}


def _width(weight: Tensor) -> int:
    return math.prod(weight.shape[1:])


def _blocks_in_a_row(weight: Tensor) -> int:
    return math.ceil(_width(weight) / BLOCK)


def _zeros_by_row(weight: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Return [the weight's rows, width], sharded as the weight is."""
    if isinstance(weight, dtensor.DTensor):
        return dtensor.zeros(
            len(weight), width, dtype=dtype, device_mesh=weight.device_mesh, placements=weight.placements
        )
    return weight.new_zeros(len(weight), width, dtype=dtype)


class AdamW8bit(torch.optim.Optimizer):
    """Each moment of a `quantized` weight is a code for each element, and the largest magnitude of each block.

    A row's last block is filled with zeros.
    """

    def __init__(self, groups: list[dict[str, Any]], settings: dict[str, Any], quantized: Collection[Tensor]) -> None:
        from bitsandbytes.functional import create_dynamic_map

        super().__init__(groups, settings)
        self._quantized = quantized
        weights = [weight for group in self.param_groups for weight in group["params"]]
        self._code_values = [create_dynamic_map(signed).to(weights[0].device) for signed in (True, False)]
        for weight in weights:
            is_quantized = weight in quantized
            state = self.state[weight]
            state["step"] = torch.zeros((), device="cpu" if is_quantized else weight.device)
            for name in ("exp_avg", "exp_avg_sq"):
                if is_quantized:
                    state[name] = _zeros_by_row(weight, _blocks_in_a_row(weight) * BLOCK, torch.uint8)
                    state[f"{name}_absmax"] = _zeros_by_row(weight, _blocks_in_a_row(weight), torch.float32)
                else:
                    state[name] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            self._step_in_fp32([weight for weight in weights if weight not in self._quantized], group)
            for weight in weights:
                if weight in self._quantized:
                    self._step_in_8_bits(weight, group)

    def _step_in_fp32(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[weight] for weight in weights]
        adamw(
            [local(weight) for weight in weights],
            [local(weight.grad) for weight in weights if weight.grad is not None],
            [local(state["exp_avg"]) for state in states],
            [local(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )

    def _step_in_8_bits(self, weight: Tensor, group: dict[str, Any]) -> None:
        from bitsandbytes.functional import optimizer_update_8bit_blockwise

        assert weight.grad is not None
        state = self.state[weight]
        state["step"] += 1
        rows = local(weight).view(-1, _width(weight))
        gradient = local(weight.grad).flatten(1).contiguous()
        if not len(rows):
            return
        missing = -_width(weight) % BLOCK
        filled = F.pad(rows, (0, missing)) if missing else rows
        optimizer_update_8bit_blockwise(
            "adam",
            g=F.pad(gradient, (0, missing)) if missing else gradient,
            p=filled,
            state1=local(state["exp_avg"]),
            state2=local(state["exp_avg_sq"]),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            beta3=0.0,
            alpha=0.0,
            eps=group["eps"],
            step=int(state["step"]),
            lr=group["lr"],
            qmap1=self._code_values[0],
            qmap2=self._code_values[1],
            absmax1=local(state["exp_avg_absmax"]).view(-1),
            absmax2=local(state["exp_avg_sq_absmax"]).view(-1),
            weight_decay=group["weight_decay"],
        )
        if missing:
            rows.copy_(filled[:, :-missing])
