"""The fastest layout in which a run fits its devices or, if none does, the settings with which it would."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from transformers import PreTrainedModel

from padless.config import defaults
from padless.config.commands import TrainConfig
from padless.config.options import CheckpointingMode, LoraOptions, Precision, TrainingMachineOptions
from padless.distributed.parallelize import shard_choices
from padless.errors import UserError
from padless.models.adapters import adapt
from padless.models.devices import HOST
from padless.models.layers import weight_count
from padless.models.probing.context_parallel import check_can_split
from padless.models.source import ModelSource
from padless.models.weights import empty_model
from padless.optim.registry import state_bytes
from padless.training.estimate import HEADROOM, Estimate, Footprint, Layout
from padless.training.lora_setup import new_lora

BUSY_TOKENS = 4096  # In a smaller micro-batch a GPU waits for weights, which costs more than recomputing does.
_DOUBTFUL = 0.4  # Of the activations. Compiling keeps fewer, so no run is refused on account of this share.
_MOST_DEVICES = 4096
_SHORTEST_ADVISED = 128  # Tokens.


@dataclass(frozen=True)
class Devices:
    count: int
    per_machine: int
    memory: int  # The bytes that are free on each.


@dataclass(frozen=True)
class Demand:
    """A run, as far as its memory goes. The config's machine has a precision."""

    config: TrainConfig
    source: ModelSource
    empty: PreTrainedModel  # On the meta device, with any adapter.
    longest: int  # The most tokens that must share a micro-batch.
    step_tokens: int
    teacher: PreTrainedModel | None = None  # On the meta device, and frozen.

    @cached_property
    def footprint(self) -> Footprint:
        precision = self.config.machine.precision
        assert precision
        teacher = Footprint(self.teacher, precision, 0) if self.teacher else None
        return Footprint(self.empty, precision, state_bytes(self.empty, self.config.optimizer), teacher)

    @property
    def can_shard(self) -> bool:
        return not self.source.loaded and self.config.optimizer.name != "thor"

    def least_tokens(self, devices: Devices) -> int:
        """Return the size of the largest micro-batch that the run cannot avoid."""
        return self._tokens(self.config.machine.micro_tokens or 0, devices)

    def wanted_tokens(self, devices: Devices) -> int:
        """Return the size of micro-batch for which room is made, by recomputing if need be."""
        if self.config.machine.micro_tokens or self.config.machine.device == "cpu":
            return self.least_tokens(devices)
        return self._tokens(BUSY_TOKENS * self.config.machine.context_parallel, devices)

    def _tokens(self, micro_tokens: int, devices: Devices) -> int:
        """Return the largest micro-batch under this limit, which a step may not fill, and one sequence may pass."""
        in_step = self.step_tokens * self.config.machine.context_parallel // devices.count
        return max(self.longest, min(micro_tokens, in_step))

    def layouts(self, devices: Devices) -> list[Layout]:
        return open_layouts(self.config.machine, self.empty, devices)

    def estimate(self, layout: Layout, devices: Devices, tokens: int | None = None) -> Estimate:
        """Return the memory of a device with a micro-batch of so many tokens, or else of as many as are wanted."""
        tokens = tokens or self.wanted_tokens(devices)
        return self.footprint.estimate(layout, tokens // self.config.machine.context_parallel)

    def roomy_layout(self, devices: Devices) -> Layout | None:
        """Return the fastest layout that fits with room to spare, or None. The leanest may take small micro-batches."""
        room = devices.memory * HEADROOM
        layouts = self.layouts(devices)
        for layout in layouts:
            if self.estimate(layout, devices).total <= room:
                return layout
        return layouts[-1] if self.estimate(layouts[-1], devices, self.least_tokens(devices)).total <= room else None

    def with_options(self, section: str, **changes: object) -> "Demand":
        """Return this demand with other values in a section of its config."""
        changed = replace(getattr(self.config, section), **changes)
        return replace(self, config=replace(self.config, **{section: changed}))


def open_layouts(machine: TrainingMachineOptions, empty: PreTrainedModel, devices: Devices) -> list[Layout]:
    """Return the layouts that the options leave open, the fastest first."""
    modes: list[CheckpointingMode | None] = [machine.checkpointing]
    if chooses_checkpointing(machine, empty):
        modes = [None, "selective", "full"]
    shards = shard_choices(machine, devices.count, devices.per_machine)
    return [Layout(count, mode) for count in shards for mode in modes]


def chooses_checkpointing(machine: TrainingMachineOptions, model: PreTrainedModel) -> bool:
    """Return whether the options and the model leave activation checkpointing to padless."""
    is_open = machine.activation_checkpointing is None and machine.checkpointing is None
    return is_open and model.supports_gradient_checkpointing


def check_fit(demand: Demand, devices: Devices, layout: Layout, device: torch.device) -> None:
    """Refuse a run that cannot fit in this layout."""
    tokens = demand.least_tokens(devices)
    needed = demand.estimate(layout, devices, tokens)
    if needed.total - _DOUBTFUL * needed.activations <= devices.memory:
        return
    state = needed.weights + needed.gradients + needed.optimizer
    teacher = " and the teacher's weights" if demand.teacher else ""
    raise UserError(
        f"{demand.source.options.name}: its {weight_count(empty_model(demand.source)) / 1e9:.2f} billion weights need "
        f"{gigabytes(state)} on each rank with their gradients and optimizer state{teacher}, and about "
        f"{gigabytes(needed.total)} with a micro-batch of {tokens:,} tokens, and {device} has "
        f"{gigabytes(devices.memory)} free. To make it fit, {', or '.join(remedies(demand, devices))}."
    )


def remedies(demand: Demand, devices: Devices) -> list[str]:
    """Return the changes of which each, by the same estimate, would make the run fit."""
    working = _single_changes(demand, devices)
    can_add_sharding = devices.count > 1 and demand.can_shard and not demand.config.machine.is_sharded
    if can_add_sharding and "pass --shard" not in working:
        with_sharding = _single_changes(demand.with_options("machine", shard=True), devices)
        working += [f"pass --shard and also {advice}" for advice in with_sharding if advice not in working]
    on_more_devices = _on_more_devices(demand, devices)
    if on_more_devices:
        working.append(on_more_devices)
    return working or ["choose a smaller --model"]


def _single_changes(demand: Demand, devices: Devices) -> list[str]:
    working = [advice for advice, changed in _changed_options(demand, devices) if changed.roomy_layout(devices)]
    for find in (_with_lora, _shorter, _with_context_parallel):
        advice = find(demand, devices)
        if advice:
            working.append(advice)
    return working


def _changed_options(demand: Demand, devices: Devices) -> Iterator[tuple[str, Demand]]:
    machine = demand.config.machine
    if machine.micro_tokens:
        yield "leave out --micro-tokens", demand.with_options("machine", micro_tokens=None)
    if machine.checkpointing != "full" and demand.empty.supports_gradient_checkpointing:
        full = demand.with_options("machine", activation_checkpointing=True, activation_checkpointing_mode=None)
        flag = "--activation-checkpointing-mode full" if machine.checkpointing else "--activation-checkpointing"
        yield f"pass {flag}", full
    if devices.count > 1 and demand.can_shard:
        flag = f"--shard-size {devices.count}" if machine.shard_size else "--shard"
        yield f"pass {flag}", demand.with_options("machine", shard=True, shard_size=None)
    if demand.config.lora.rank or demand.config.optimizer.dtype == "8bit":
        return
    if demand.config.optimizer.name == "adamw":
        yield "pass --optimizer-dtype 8bit", demand.with_options("optimizer", dtype="8bit")
    yield "pass --optimizer momentum", demand.with_options("optimizer", name="momentum")


def _with_lora(demand: Demand, devices: Devices) -> str | None:
    if demand.source.options.from_scratch:
        return None
    given = demand.config.lora
    if given.rank:
        choices = {"--frozen-dtype 4bit": replace(given, frozen="4bit")}
    else:
        choices = {
            "--lora-rank 16": LoraOptions(rank=16),
            "--lora-rank 16 --frozen-dtype 4bit": LoraOptions(rank=16, frozen="4bit"),
        }
    for flags, options in choices.items():
        empty = empty_to_train(demand.source, options, demand.config.machine.precision)
        if replace(demand, empty=empty).roomy_layout(devices):
            return f"pass {flags}"
    return None


def _shorter(demand: Demand, devices: Devices) -> str | None:
    length = 2 ** math.floor(math.log2(max(1, demand.longest - 1)))
    while length >= _SHORTEST_ADVISED:
        if replace(demand, longest=length).roomy_layout(devices):
            return f"pass --max-length {length}"
        length //= 2
    return None


def _with_context_parallel(demand: Demand, devices: Devices) -> str | None:
    if demand.config.optimizer.name == "thor":
        return None
    for size in range(demand.config.machine.context_parallel + 1, devices.count + 1):
        if devices.count % size:
            continue
        with suppress(UserError):
            check_can_split(demand.source, size, demand.longest)
            if demand.with_options("machine", context_parallel=size).roomy_layout(devices):
                return f"pass --context-parallel {size}"
    return None


def _on_more_devices(demand: Demand, devices: Devices) -> str | None:
    if not demand.can_shard:
        return None
    sharded = demand.with_options("machine", shard=True, shard_size=None)
    count = 2 * devices.count
    while count <= _MOST_DEVICES:
        if sharded.roomy_layout(replace(devices, count=count)):
            return f"shard it over {count} such devices (torchrun and --shard)"
        count *= 2
    return None


def empty_to_train(source: ModelSource, lora: LoraOptions, precision: Precision | None) -> PreTrainedModel:
    """Return the model on the meta device, with any adapter that the options ask for."""
    empty = empty_model(source)
    if lora.rank:
        adapt(empty, new_lora(source, empty, defaults.lora(lora), precision), HOST)
    return empty


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 10**8 else f"{size / 1e6:.1f} MB"
