"""The defaults that follow from the data and the model. None of them depends on the machine."""

import math
from dataclasses import replace

from padless.config.options import OptimizerOptions, PlanOptions
from padless.errors import UserError

MAX_LENGTH = 8192
DOCUMENT_STEP_TOKENS, CHAT_STEP_TOKENS = 4 * 2**20, 32 * 2**10
STEPS_ON_SMALL_DATA = 200


def max_length(given: int | None, positions: int | None) -> int:
    if given and positions and given > positions:
        raise UserError(f"--max-length is {given}, but the model has {positions} positions. Give {positions} or less.")
    return given or min(MAX_LENGTH, positions or MAX_LENGTH)


def plan(given: PlanOptions, *, chats: bool, tokens: int, longest: int) -> PlanOptions:
    if given.step_tokens and given.step_tokens < longest:
        raise UserError(
            f"--step-tokens is {given.step_tokens}, but the longest piece has {longest} tokens. "
            f"Give at least {longest}, or lower --max-length."
        )
    usual_step_tokens, usual_epochs = (CHAT_STEP_TOKENS, 2) if chats else (DOCUMENT_STEP_TOKENS, 1)
    fitted = math.ceil(tokens * (given.epochs or usual_epochs) / STEPS_ON_SMALL_DATA)
    return replace(
        given,
        step_tokens=given.step_tokens or max(longest, min(usual_step_tokens, fitted)),
        epochs=given.epochs or (None if given.steps else usual_epochs),
    )


def optimizer(given: OptimizerOptions, *, from_scratch: bool, steps: int) -> OptimizerOptions:
    if given.decay_steps is not None and given.schedule != "wsd":
        raise UserError("--decay-steps belongs to the warm-up-stable-decay schedule. Add --schedule wsd.")
    return replace(
        given,
        decay_steps=round(0.1 * steps) if given.decay_steps is None and given.schedule == "wsd" else given.decay_steps,
        lr=(5e-4 if from_scratch else 2e-5) if given.lr is None else given.lr,
        warmup_steps=round(0.02 * steps) if given.warmup_steps is None else given.warmup_steps,
        weight_decay=(0.01 if given.name == "adamw" else 0.0) if given.weight_decay is None else given.weight_decay,
    )
