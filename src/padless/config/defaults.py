"""The defaults that follow from the job, the data and the model. None of them depends on the machine."""

import math
from dataclasses import dataclass, replace
from typing import Any, get_args

from padless.config.options import HeldOutOptions, LoraOptions, OptimizerOptions, PlanOptions, Schedule
from padless.errors import UserError

MAX_LENGTH = 8192
DOCUMENT_STEP_TOKENS, CHAT_STEP_TOKENS = 4 * 2**20, 32 * 2**10
STEPS_ON_SMALL_DATA = 200
ATTENTION_PAR = 20_000.0  # For dealing steps to ranks where the model is not known: that of about a billion weights.


@dataclass(frozen=True)
class PlanDefaults:
    """What a kind of data is trained with, unless flags say otherwise."""

    step_tokens: int = CHAT_STEP_TOKENS  # At most. Small data gets smaller steps.
    epochs: int = 1


@dataclass(frozen=True)
class OptimizerDefaults:
    """What a task is trained with, unless flags say otherwise."""

    lr: float = 2e-5  # AdamW's, for a model that has been trained.
    beta2: float = 0.95
    warmup_ratio: float = 0.02
    max_warmup_steps: float = math.inf
    schedule: Schedule = "cosine"


SCORES_IN_A_RUN, LEAST_BETWEEN_SCORES = 10, 100

_SCRATCH_LR, _LORA_LR = 5e-4, 2e-4
_TIMES_ADAMW = {"lamb": 10, "thor": 100}  # So stood their best rates in `make bench-optimizers`.
# MindSpore's.
_THOR = {"damping": 0.007035, "end_damping": 1e-6, "damping_power": 4.0, "damping_steps": 30000, "refresh_every": 100}
# The options that mean nothing with any other optimizer or schedule.
OWNERS = {
    **dict.fromkeys(("betas", "eps", "bias_correction"), ("adamw", "lamb")),
    **dict.fromkeys(_THOR, ("thor",)),
    **dict.fromkeys(("end_lr", "power"), ("polynomial",)),
    "momentum": ("momentum", "thor"),
    "decay_steps": ("wsd", "polynomial", "inverse-sqrt"),
    **dict.fromkeys(("plateau_factor", "plateau_patience"), ("plateau",)),
}


def max_length(given: int | None, positions: int | None, usual: int = MAX_LENGTH) -> int:
    if given and positions and given > positions:
        raise UserError(f"--max-length is {given}, but the model has {positions} positions. Give {positions} or less.")
    return given if given is not None else min(usual, positions or MAX_LENGTH)


def plan(given: PlanOptions, usual: PlanDefaults, *, tokens: int | None, longest: int) -> PlanOptions:
    """`tokens` is those of an epoch, which a stream or a mixture of shares alone does not have."""
    if tokens is None and (given.epochs or not (given.steps or given.tokens)):
        raise UserError(
            "A stream, or a mixture in which every source has a share, has no epochs. Give --steps or --tokens or, "
            "in a mixture, give one source repeats in place of its share."
        )
    if given.step_tokens and given.step_tokens < longest:
        raise UserError(
            f"--step-tokens is {given.step_tokens}, but the longest piece has {longest} tokens. "
            f"Give at least {longest}, or lower --max-length."
        )
    whole = given.tokens or (tokens * (given.epochs or usual.epochs) if tokens else None)
    fitted = math.ceil(whole / STEPS_ON_SMALL_DATA) if whole else CHAT_STEP_TOKENS
    return replace(
        given,
        step_tokens=None if given.step_examples else given.step_tokens or max(longest, min(usual.step_tokens, fitted)),
        epochs=given.epochs or (None if given.steps or given.tokens else usual.epochs),
    )


def held_out(
    given: HeldOutOptions, task_metrics: tuple[str, ...], schedule: str | None, steps: int, *, is_there: bool
) -> HeldOutOptions:
    """Where the scores decide something, the run is scored about ten times."""
    chosen = [given.selected_metric] if given.selected_metric else []
    asked: dict[str, Any] = {
        "--eval-every": given.every,
        "--metrics": given.metrics,
        "--select": chosen,
        "--early-stopping": given.patience,
    }
    asked |= {"--score-command": given.command, "--schedule plateau": schedule == "plateau"}
    if not is_there:
        if flag := next((flag for flag, value in asked.items() if value), None):
            raise UserError(f"{flag} has nothing to score. Add --eval-data, --eval-source or --eval-fraction.")
        return given
    usual = task_metrics or (("loss",) if given.patience else ())
    metrics = tuple(dict.fromkeys([*(given.metrics or usual), *chosen, *["command"] * bool(given.command)]))
    if "command" in metrics and not given.command:
        raise UserError("The metric `command` needs --score-command, in a resumed run too. Add it.")
    every = max(LEAST_BETWEEN_SCORES, -(-steps // SCORES_IN_A_RUN)) if metrics or schedule == "plateau" else None
    return replace(
        given, metrics=metrics or None, select=given.select or (*metrics, None)[0], every=given.every or every
    )


def lora(given: LoraOptions) -> LoraOptions:
    return replace(given, alpha=given.alpha or 2.0 * given.rank) if given.rank else given


def optimizer(
    given: OptimizerOptions, usual: OptimizerDefaults, *, from_scratch: bool, steps: int, lora: bool = False
) -> OptimizerOptions:
    name, schedule = given.name, given.schedule or usual.schedule
    values: dict[str, Any] = {
        "schedule": schedule,
        "lr": (_SCRATCH_LR if from_scratch else _LORA_LR if lora else usual.lr) * _TIMES_ADAMW.get(name, 1),
        "warmup_steps": round(min(usual.warmup_ratio * steps, usual.max_warmup_steps)),
        "weight_decay": {"momentum": 0.0, "thor": 1e-5}.get(name, 0.01),
        "clip_by": "tensor" if name == "thor" else "global",
        "decay_steps": round(0.1 * steps) if schedule == "wsd" else None,
        **{"betas": (0.9, usual.beta2), "eps": 1e-8, "bias_correction": True, "momentum": 0.9},
        **{"end_lr": 0.0, "power": 1.0, "plateau_factor": 0.9, "plateau_patience": 8, **_THOR},
    }
    for option, owners in OWNERS.items():
        if name not in owners and schedule not in owners:
            if getattr(given, option) is not None:
                flag = "--schedule" if owners[0] in get_args(Schedule) else "--optimizer"
                raise UserError(
                    f"--{option.replace('_', '-')} belongs to {' and '.join(owners)}. Add {flag} {owners[0]}."
                )
            values.pop(option, None)
    return replace(given, **{option: value for option, value in values.items() if getattr(given, option) is None})
