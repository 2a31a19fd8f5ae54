"""The defaults that follow from the job, the data and the model. None of them depends on the machine."""

import math
from dataclasses import dataclass, replace
from typing import Any, get_args

from padless.config.options import (
    HeldOutOptions,
    LoraOptions,
    OptimizerOptions,
    PlanOptions,
    PreferenceOptions,
    Schedule,
)
from padless.errors import UserError

MAX_LENGTH = 8192
DOCUMENT_STEP_TOKENS = 4 * 2**20
CHAT_STEP_TOKENS = 32 * 2**10
STEPS_ON_SMALL_DATA = 200
ATTENTION_PAR = 20_000.0  # For balancing ranks where the model is not known: that of about a billion weights.


@dataclass(frozen=True)
class PlanDefaults:
    """What a kind of data is trained with, unless flags say otherwise."""

    step_tokens: int = CHAT_STEP_TOKENS  # At most. Small data gets smaller steps.
    epochs: int = 1
    step_examples: int | None = None  # In place of `step_tokens`, where the data is in a store.


@dataclass(frozen=True)
class OptimizerDefaults:
    """What a task is trained with, unless flags say otherwise."""

    lr: float = 2e-5  # AdamW's, for a model that has been trained.
    lora_lr: float = 2e-4
    beta2: float = 0.95
    warmup_ratio: float = 0.02
    max_warmup_steps: float = math.inf
    schedule: Schedule = "cosine"


SCORES_IN_A_RUN = 10
LEAST_BETWEEN_SCORES = 100

_SCRATCH_LR = 5e-4
_TIMES_ADAMW = {"lamb": 10, "thor": 100}  # So stood their best learning rates in `make bench-optimizers`.
# MindSpore's.
_THOR = {"damping": 0.007035, "end_damping": 1e-6, "damping_power": 4.0, "damping_steps": 30000, "refresh_every": 100}
# The options that mean nothing with any other optimizer or schedule.
OWNERS = {
    **dict.fromkeys(("betas", "eps", "bias_correction"), ("adamw", "lamb", "muon")),
    **dict.fromkeys(_THOR, ("thor",)),
    **dict.fromkeys(("end_lr", "power"), ("polynomial",)),
    "momentum": ("momentum", "muon", "thor"),
    "decay_steps": ("wsd", "polynomial", "inverse-sqrt"),
    **dict.fromkeys(("plateau_factor", "plateau_patience"), ("plateau",)),
}


def max_length(given: int | None, positions: int | None, usual: int = MAX_LENGTH) -> int:
    """Return the given limit, or else the `usual` one as far as the model's `positions` allow."""
    if given and positions and given > positions:
        raise UserError(f"--max-length is {given}, but the model has {positions} positions. Give {positions} or less.")
    return given if given is not None else min(usual, positions or MAX_LENGTH)


def plan(given: PlanOptions, usual: PlanDefaults, *, tokens: int | None, longest: int) -> PlanOptions:
    """Return the options with the batch size and the length of the run filled in.

    `tokens` is those of an epoch, which a stream or a mixture of shares alone does not have.
    """
    if tokens is None and (given.epochs or not (given.steps or given.tokens)):
        raise UserError(
            "A stream, or a mixture in which every source has a share, has no epochs. Give --steps or --tokens or, "
            "in a mixture, give one source repeats in place of its share."
        )
    if given.step_tokens and given.step_tokens < longest:
        raise UserError(
            f"--step-tokens is {given.step_tokens}, but the longest sequence has {longest} tokens. "
            f"Give at least {longest}, or lower --max-length."
        )
    epochs = given.epochs
    if not (epochs or given.steps or given.tokens):
        epochs = usual.epochs

    step_tokens = given.step_tokens
    if not (step_tokens or given.step_examples or given.stream):
        given = replace(given, step_examples=usual.step_examples)
    if not (step_tokens or given.step_examples):
        run_tokens = given.tokens or (tokens or 0) * (given.epochs or usual.epochs)
        fitted = math.ceil(run_tokens / STEPS_ON_SMALL_DATA) if run_tokens else CHAT_STEP_TOKENS
        step_tokens = max(longest, min(usual.step_tokens, fitted))
    return replace(given, step_tokens=step_tokens, epochs=epochs)


def held_out(
    given: HeldOutOptions, task_metrics: tuple[str, ...], schedule: str | None, steps: int, *, is_there: bool
) -> HeldOutOptions:
    """Return the options with the metrics filled in. Where they decide something, a run has about ten evaluations."""
    if not is_there:
        _refuse_evaluation_flags(given, schedule)
        return given

    metrics = list(given.metrics or task_metrics)
    if not metrics and given.patience:
        metrics.append("loss")
    if given.selected_metric:
        metrics.append(given.selected_metric)
    if given.command:
        metrics.append("command")
    if "command" in metrics and not given.command:
        raise UserError("The metric `command` needs --score-command, in a resumed run too. Add it.")

    select = given.select
    if not select and metrics:
        select = metrics[0]
    every = given.every
    if not every and (metrics or schedule == "plateau"):
        every = max(LEAST_BETWEEN_SCORES, math.ceil(steps / SCORES_IN_A_RUN))
    return replace(given, metrics=tuple(dict.fromkeys(metrics)) or None, select=select, every=every)


def _refuse_evaluation_flags(given: HeldOutOptions, schedule: str | None) -> None:
    values = {
        "--eval-every": given.every,
        "--metrics": given.metrics,
        "--select": given.selected_metric,
        "--early-stopping": given.patience,
        "--score-command": given.command,
        "--schedule plateau": schedule == "plateau",
    }
    for flag, value in values.items():
        if value:
            raise UserError(f"{flag} has nothing to score. Add --eval-data, --eval-source or --eval-fraction.")


def lora(given: LoraOptions) -> LoraOptions:
    """Return the options with alpha filled in, if LoRA is on."""
    if not given.rank:
        return given
    usual_alpha = 8.0 if given.rslora else 2.0 * given.rank  # Both scale an adapter of rank 16 by 2.
    return replace(given, alpha=given.alpha or usual_alpha)


def preference(given: PreferenceOptions) -> PreferenceOptions:
    """Return the options with all that the loss reads filled in. SimPO's are of its authors' run on Llama 3."""
    beta = given.beta or (2.5 if given.loss == "simpo" else 0.1)
    values: dict[str, Any] = {"beta": beta}
    if given.loss == "simpo":
        values["simpo_gamma"] = round(0.55 * beta, 12)
    if given.loss == "kto":
        values |= {"desirable_weight": 1.0, "undesirable_weight": 1.0}
    return replace(given, **{option: value for option, value in values.items() if getattr(given, option) is None})


def optimizer(
    given: OptimizerOptions, usual: OptimizerDefaults, *, from_scratch: bool, steps: int, lora: bool = False
) -> OptimizerOptions:
    """Return the options with all that the optimizer and the schedule read filled in. Refuse those of any other."""
    name = given.name
    schedule = given.schedule or usual.schedule
    if from_scratch:
        adamw_lr = _SCRATCH_LR
    elif lora:
        adamw_lr = usual.lora_lr
    else:
        adamw_lr = usual.lr
    values: dict[str, Any] = {
        "schedule": schedule,
        "lr": adamw_lr * _TIMES_ADAMW.get(name, 1),
        "warmup_steps": round(min(usual.warmup_ratio * steps, usual.max_warmup_steps)),
        "weight_decay": {"momentum": 0.0, "thor": 1e-5}.get(name, 0.01),
        "clip_by": "tensor" if name == "thor" else "global",
        "decay_steps": round(0.1 * steps) if schedule == "wsd" else None,
        "betas": (0.9, usual.beta2),
        "eps": 1e-8,
        "bias_correction": True,
        "momentum": 0.95 if name == "muon" else 0.9,
        "end_lr": 0.0,
        "power": 1.0,
        "plateau_factor": 0.9,
        "plateau_patience": 8,
        **_THOR,
    }
    for option, owners in OWNERS.items():
        if name in owners or schedule in owners:
            continue
        if getattr(given, option) is not None:
            flag = "--schedule" if owners[0] in get_args(Schedule) else "--optimizer"
            raise UserError(f"--{option.replace('_', '-')} belongs to {' and '.join(owners)}. Add {flag} {owners[0]}.")
        del values[option]
    return replace(given, **{option: value for option, value in values.items() if getattr(given, option) is None})
