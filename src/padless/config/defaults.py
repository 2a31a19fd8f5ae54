"""The defaults that follow from the data and the model. None of them depends on the machine."""

import math
from dataclasses import replace

from padless.config.options import OptimizerOptions, PlanOptions
from padless.errors import UserError

MAX_LENGTH = 8192
DOCUMENT_STEP_TOKENS, CHAT_STEP_TOKENS = 4 * 2**20, 32 * 2**10
STEPS_ON_SMALL_DATA = 200
ATTENTION_PAR = 20_000.0  # For dealing steps to ranks where the model is not known: that of about a billion weights.


def max_length(given: int | None, positions: int | None) -> int:
    if given and positions and given > positions:
        raise UserError(f"--max-length is {given}, but the model has {positions} positions. Give {positions} or less.")
    return given if given is not None else min(MAX_LENGTH, positions or MAX_LENGTH)


def plan(given: PlanOptions, *, chats: bool, tokens: int | None, longest: int) -> PlanOptions:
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
    usual_step_tokens, usual_epochs = (CHAT_STEP_TOKENS, 2) if chats else (DOCUMENT_STEP_TOKENS, 1)
    whole = given.tokens or (tokens * (given.epochs or usual_epochs) if tokens else None)
    fitted = math.ceil(whole / STEPS_ON_SMALL_DATA) if whole else CHAT_STEP_TOKENS
    return replace(
        given,
        step_tokens=given.step_tokens or max(longest, min(usual_step_tokens, fitted)),
        epochs=given.epochs or (None if given.steps or given.tokens else usual_epochs),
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
