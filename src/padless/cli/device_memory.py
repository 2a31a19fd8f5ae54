"""`inspect --device-memory`: what a run would need on GPUs that are not at hand, from its model's config alone."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from padless.config import defaults
from padless.config.commands import InspectConfig
from padless.config.options import MOST_STEP_TOKENS
from padless.distributed.ranks import check_context_size
from padless.files.paths import cache_folder
from padless.models.finding import find_source
from padless.models.probing.context_parallel import check_can_split
from padless.models.second import common_positions, empty_teacher, with_teacher
from padless.models.source import ModelSource
from padless.reports.terminal import Rows, count
from padless.tasks.registry import find_task
from padless.tasks.task import Task
from padless.training.checks import with_model_defaults
from padless.training.estimate import HEADROOM, Estimate, Layout
from padless.training.fitting import Demand, Devices, empty_to_train, gigabytes, remedies

MACHINE_DEVICES = 8
_PARTS = ("weights", "gradients", "optimizer", "activations", "working", "total")


@dataclass(frozen=True)
class MemoryReport:
    demand: Demand
    devices: Devices
    estimates: dict[Layout, Estimate]  # The fastest first.
    chosen: Layout | None
    remedies: list[str]  # If no layout fits.

    def to_json(self) -> dict[str, Any]:
        layouts = [
            {"flags": self._flags(layout), **asdict(estimate), "total": estimate.total}
            for layout, estimate in self.estimates.items()
        ]
        return {
            "devices": self.devices.count,
            "device_bytes": self.devices.memory,
            "micro_tokens": self.demand.wanted_tokens(self.devices),
            "layouts": layouts,
            "fits": self._flags(self.chosen) if self.chosen else None,
            "remedies": self.remedies,
        }

    def rows(self) -> Rows:
        config = self.demand.config
        hardware = f"{count(self.devices.count, 'device')} of {gigabytes(self.devices.memory)}"
        tokens = self.demand.wanted_tokens(self.devices)
        settings = f"{config.machine.precision}, {config.optimizer.name}, micro-batches of {tokens:,} tokens"
        header = "  ".join(part.rjust(7) for part in _PARTS)
        rows = [("Memory", f"in GB on each of {hardware}, with {settings}"), ("", header)]
        for layout, estimate in self.estimates.items():
            cells = [f"{getattr(estimate, part) / 1e9:{max(len(part), 7)}.1f}" for part in _PARTS]
            rows.append(("", "  ".join([*cells, " ".join(self._flags(layout))]).rstrip()))
        room = int(HEADROOM * self.devices.memory)
        if self.chosen is None:
            advice = ", or ".join(self.remedies)
            return [*rows, ("Fits", f"none within {gigabytes(room)}, which leaves room. To make it fit, {advice}.")]
        flags = " ".join(self._flags(self.chosen)) or "no further flag"
        total = self.estimates[self.chosen].total
        how = f"about {gigabytes(total)}" if total <= room else "smaller micro-batches"
        return [*rows, ("Fits", f"with {flags}, in {how}")]

    def _flags(self, layout: Layout) -> list[str]:
        flags = []
        if layout.shards > 1:
            is_one_machine = layout.shards == self.devices.count == self.devices.per_machine
            flags += ["--shard"] if is_one_machine else ["--shard-size", str(layout.shards)]
        if layout.checkpointing == "full":
            flags.append("--activation-checkpointing")
        elif layout.checkpointing:
            flags += ["--activation-checkpointing-mode", layout.checkpointing]
        return flags


def memory_without_data(config: InspectConfig) -> MemoryReport:
    """Return the report for sequences as long as the options allow."""
    task = find_task(config.task).configured(config)
    cache = cache_folder(config.machine.cache_dir)
    source = find_source(config.model, task.model_kinds, cache)
    source = with_teacher(source, task.teacher, None, cache, config.plan.max_length)
    return memory_report(config, task, source, None, config.plan.step_tokens or MOST_STEP_TOKENS)


def memory_report(
    config: InspectConfig, task: Task, source: ModelSource, longest: int | None, step_tokens: int
) -> MemoryReport:
    """Return the estimate of each layout that the options leave open. Sharding is open unless they say how."""
    assert config.device_bytes
    number = config.devices or config.machine.context_parallel
    per_machine = max(size for size in range(1, MACHINE_DEVICES + 1) if number % size == 0)
    devices = Devices(number, per_machine, config.device_bytes)
    precision = config.machine.precision or config.machine.gpu_precision or "bf16"
    run = with_model_defaults(config, task, source)
    run = replace(run, machine=replace(run.machine, device="cuda", precision=precision))
    empty = empty_to_train(source, run.lora, precision)
    longest = longest or defaults.max_length(config.plan.max_length, common_positions(source))
    check_context_size(config.machine.context_parallel, number)
    check_can_split(source, config.machine.context_parallel, longest)
    demand = Demand(run, source, empty, longest, step_tokens, empty_teacher(source, precision))

    demands = [demand]
    if demand.can_shard:
        demands.append(demand.with_options("machine", shard=True))
    estimates = {layout: each.estimate(layout, devices) for each in demands for layout in each.layouts(devices)}
    roomy = (layout for layout, estimate in estimates.items() if estimate.total <= HEADROOM * devices.memory)
    chosen = next(roomy, None) or demands[-1].roomy_layout(devices)
    return MemoryReport(demand, devices, estimates, chosen, [] if chosen else remedies(demand, devices))
