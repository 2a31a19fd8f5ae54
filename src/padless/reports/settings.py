"""What a run is about to do."""

from collections.abc import Mapping
from typing import Any

from padless.config.commands import TrainConfig
from padless.config.defaults import MAX_LENGTH
from padless.config.options import CheckpointOptions, PlanOptions
from padless.planning.splitter import Splitter
from padless.planning.step_groups import GroupCounts
from padless.reports.terminal import Rows, count


def probe_rows(name: str, probe: Mapping[str, Any]) -> Rows:
    """Return what the probe found about the model `name`, from its result as JSON."""
    errors = "equal to each example alone (loss {loss_error:.0e}, gradient {gradient_error:.0e})".format_map(probe)
    if probe["path"] == "packed":
        rows = [("Probe", f"packed: {errors}")]
    else:
        rows = [("Probe", f"padded: {name} cannot be packed: {probe['reason']}. Padded, it is slower and {errors}")]
    if probe.get("shares_prefixes"):
        rows.append(("", "also with shared prefixes: one that several examples have is computed once, where that pays"))
    if probe.get("sharing_failure"):
        rows.append(("", f"it trains without shared prefixes, because with them {probe['sharing_failure']}"))
    if probe["chunked_head"] is False:
        rows.append(("", "its head is not a plain linear layer, so all of a micro-batch's logits exist at once"))
    if probe["compile_failure"]:
        rows.append(("", f"it trains without torch.compile, because compiled {probe['compile_failure']}"))
    if probe.get("teacher"):
        (_, text), *others = probe_rows("the teacher", probe["teacher"])
        rows += [("Teacher", text), *others]
    return rows


def lora_rows(lora: Mapping[str, Any] | None) -> Rows:
    if not lora:
        return []
    rows = f", with the rows of {count(len(lora['rows']), 'token')}" if lora["rows"] else ""
    trained = f"{lora['trained']:,} weights are trained{rows}, {lora['trained'] / lora['of']:.2%} of the model's"
    return [("LoRA", f"{trained}; the frozen layers are in {lora['frozen']}")]


def plan_rows(
    plan: PlanOptions,
    splitter: Splitter,
    seed: int,
    steps: int,
    step_tokens: int,
    epoch_steps: int | None,
    groups: GroupCounts | None,
    offset: int = 0,
) -> Rows:
    """Return the size and the number of the steps, and what they keep together. A stream's `groups` are not known."""
    bound = "about" if groups and groups.groups else "up to"
    lines = "examples" if splitter.makes_groups else "sequences"
    tokens = "target tokens" if splitter.step_unit == "targets" else "tokens"
    size = f"about {step_tokens:,} {tokens}"
    if plan.step_examples:
        size = f"{bound} {plan.step_examples:,} {lines}, {size}"
    epochs = f"epochs {(steps + offset) / epoch_steps:.3g}, " if epoch_steps else ""
    limit = f"max length {plan.max_length:,}" if plan.max_length else f"max length {MAX_LENGTH:,} but for chats"
    rows = [("Plan", f"{count(steps, 'step')} of {size}, {epochs}{limit}, seed {seed}")]
    return rows + _group_rows(plan, groups) if groups else rows


def _group_rows(plan: PlanOptions, groups: GroupCounts) -> Rows:
    where = " in the first window" if groups.is_sample else ""
    if not groups.groups:
        return [("Groups", f"--group-by-prefix finds no prefix worth a group{where}")] if plan.group_by_prefix else []
    counted = f"{count(groups.groups, 'group')} of sequences that belong together{where}"
    if not groups.cut:
        return [("Groups", f"{counted}, each in one step")]
    flag = "--step-examples" if plan.step_examples else "--step-tokens"
    return [("Groups", f"{counted}; {groups.cut:,} too large for a step, and cut into several (raise {flag})")]


def setting_rows(config: TrainConfig, *, highest_rate: float | None) -> Rows:
    """Return the optimizer's and the machine's settings. `highest_rate` is the highest learning rate of a fork."""
    optimizer = config.optimizer
    machine = config.machine
    learning_rate = f"{optimizer.lr:g}"
    if highest_rate not in (None, optimizer.lr):
        learning_rate = f"{highest_rate:.3g} at most after the fork, on a schedule whose peak is {optimizer.lr:g}"
    updates = f"{optimizer.name}, learning rate {learning_rate}, {count(optimizer.warmup_steps or 0, 'warm-up step')}, "
    updates += f"{optimizer.schedule}, weight decay {optimizer.weight_decay:g}, clip norm {optimizer.clip_norm:g}"
    if optimizer.clip_by == "tensor":
        updates += " for each tensor"

    compute = f"{machine.device}, {machine.precision}, micro-batches of {machine.micro_tokens:,} tokens"
    if machine.checkpointing:
        compute += f", {machine.checkpointing} activation checkpointing"
    if machine.compile:
        compute += ", compiled"
    return [("Optimizer", updates), ("Machine", f"{compute}; saving in {config.save_dtype}")]


def start_rows(config: TrainConfig, step: int, ranks: int, shards: int) -> Rows:
    """Return how the model is spread over the ranks, when checkpoints are saved, and from which the run resumes."""
    rows = []
    if shards > 1:
        rows.append(("", f"{ranks} ranks, with each copy of the model sharded over {shards}"))
    elif ranks > 1:
        rows.append(("", f"{ranks} ranks, each with a copy of the model"))
    if config.machine.context_parallel > 1:
        rows.append(("", f"context parallel: each micro-batch is split over {config.machine.context_parallel} ranks"))
    rows.append(("Saving", _describe_saving(config.checkpoints)))
    if step > 0:
        rows.append(("Resuming", f"from the checkpoint of step {step}"))
    return rows


def _describe_saving(options: CheckpointOptions) -> str:
    if not options.keep_last:
        return "no checkpoints"
    text = f"every {options.save_minutes:g} minutes"
    if options.save_every:
        text += f" and every {count(options.save_every, 'step')}"
    text += f"; keeping the last {options.keep_last}"
    if options.keep_every:
        text += f", and one every {count(options.keep_every, 'step')}"
    return text
