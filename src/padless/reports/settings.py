"""What a run is about to do."""

from collections.abc import Mapping
from typing import Any

from padless.config.commands import TrainConfig
from padless.config.defaults import MAX_LENGTH
from padless.config.options import PlanOptions
from padless.reports.terminal import Rows, count


def probe_rows(name: str, verdict: Mapping[str, Any]) -> Rows:
    errors = "equal to each example alone (loss {loss_error:.0e}, gradient {gradient_error:.0e})".format_map(verdict)
    if verdict["path"] == "packed":
        rows = [("Probe", f"packed: {errors}")]
    else:
        rows = [("Probe", f"padded: {name} cannot be packed: {verdict['reason']}. Padded, it is slower and {errors}")]
    if not verdict["chunked_head"]:
        rows.append(("", "its head is not a plain linear layer, so all of a micro-batch's logits exist at once"))
    if verdict["compile_failure"]:
        rows.append(("", f"it trains without torch.compile, because compiled {verdict['compile_failure']}"))
    return rows


def lora_rows(lora: Mapping[str, Any] | None) -> Rows:
    if not lora:
        return []
    rows = f", with the rows of {count(len(lora['rows']), 'token')}" * bool(lora["rows"])
    trained = f"{lora['trained']:,} weights are trained{rows}, {lora['trained'] / lora['of']:.2%} of the model's"
    return [("LoRA", f"{trained}; the frozen layers are in {lora['frozen']}")]


def plan_row(
    plan: PlanOptions, unit: str, seed: int, steps: int, step_tokens: int, epoch_steps: int | None, offset: int = 0
) -> tuple[str, str]:
    sequences = f"up to {plan.step_examples:,} sequences, " if plan.step_examples else ""
    size = f"{sequences}about {step_tokens:,} {'target tokens' if unit == 'targets' else 'tokens'}"
    epochs = f"epochs {(steps + offset) / epoch_steps:.3g}, " if epoch_steps else ""
    limit = f"max length {plan.max_length:,}" if plan.max_length else f"max length {MAX_LENGTH:,} but for chats"
    return "Plan", f"{count(steps, 'step')} of {size}, {epochs}{limit}, seed {seed}"


def setting_rows(config: TrainConfig, *, highest_rate: float | None) -> Rows:
    optimizer = config.optimizer
    machine = config.machine
    rate = f"rate {optimizer.lr:g}"
    if highest_rate not in (None, optimizer.lr):
        rate = f"rate {highest_rate:.3g} at most after the fork, on a schedule whose peak is {optimizer.lr:g}"
    updates = f"{optimizer.name}, {rate}, {count(optimizer.warmup_steps or 0, 'warm-up step')}, "
    updates += f"{optimizer.schedule}, weight decay {optimizer.weight_decay:g}, clip norm {optimizer.clip_norm:g}"
    passes = f"{machine.device}, {machine.precision}, micro-batches of {machine.micro_tokens:,} tokens"
    passes += ", activation checkpointing" * machine.activation_checkpointing + ", compiled" * bool(machine.compile)
    return [
        ("Optimizer", updates + " for each tensor" * (optimizer.clip_by == "tensor")),
        ("Machine", f"{passes}; saving in {config.save_dtype}"),
    ]


def start_rows(config: TrainConfig, step: int, ranks: int, shards: int) -> Rows:
    options = config.checkpoints
    spread = "each with a copy of the model" if shards == 1 else f"with each copy of the model sharded over {shards}"
    steps = f" and every {count(options.save_every, 'step')}" if options.save_every else ""
    milestones = f", and one every {count(options.keep_every, 'step')}" if options.keep_every else ""
    saving = f"every {options.save_minutes:g} minutes{steps}; keeping the last {options.keep_last}{milestones}"
    return [
        *[("", f"{ranks} ranks, {spread}")] * (ranks > 1),
        ("Saving", saving if options.keep_last else "no checkpoints"),
        *[("Resuming", f"from the checkpoint of step {step}")] * (step > 0),
    ]
