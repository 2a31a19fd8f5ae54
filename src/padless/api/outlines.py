"""What a `train` command means, given what its --out already holds: a new run, a resumed one, or a fork."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from padless.api.sources import find_model, max_length_of
from padless.api.stores import Stores
from padless.api.supplies import Stored, Streamed, supply
from padless.config import defaults
from padless.config.commands import TrainConfig
from padless.config.options import MOST_EPOCHS, OptimizerOptions
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError, warn
from padless.files.folders import Folder
from padless.files.paths import cache_folder
from padless.models.source import Source
from padless.optim.schedules import rate
from padless.planning.mixture import MixturePlan
from padless.preparing.held_out import training_use
from padless.training import checkpoints
from padless.training.checkpoints import Checkpoint
from padless.training.definition import Definition, check_same, fork_offset, inherit, options_of
from padless.training.folder import RunFolder
from padless.training.ranks import Ranks


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run goes on from."""

    about: Checkpoint
    path: Path
    is_own: bool
    damaged: Sequence[int] = ()  # The steps of later ones.


@dataclass(frozen=True)
class Outline:
    config: TrainConfig  # With every default filled in, but for the machine's.
    source: Source
    tokenizer: Tokenizer
    data: Stored | Streamed
    stores: Stores
    definition: Definition
    start: Start | None


def outline(config: TrainConfig, run: RunFolder, ranks: Ranks) -> Outline | None:
    """None if the folder holds this very run, finished."""
    cache, finished = cache_folder(config.machine.cache_dir), run.has_model()
    saved = ranks.first(lambda: checkpoints.steps_in(run.folder))
    # A run that left neither a model nor a checkpoint gives way.
    earlier = Definition(**run.earlier["definition"]) if finished or saved else None
    config, start = replace(config, from_checkpoint=config.from_checkpoint and config.from_checkpoint.rstrip("/")), None
    if earlier:
        config = inherit(config, earlier, fork=False)
    elif config.from_checkpoint:
        start = Start(*checkpoints.read_named(config.from_checkpoint, cache, ranks), is_own=False)
        config = inherit(config, start.about.definition, fork=True)

    datas = config.sources or [config.data]
    source, tokenizer = find_model(config.model, config.task, cache, config.data, datas, training_use(config))
    if config.lora.rank and source.options.from_scratch:
        raise UserError(
            f"{config.model.name} starts from random weights, which LoRA would freeze. Leave out --lora-rank."
        )
    max_length = max_length_of(source, config.plan.max_length)
    stores = Stores(config, tokenizer, run.folder, run.earlier["stores"] if earlier else {})
    newest = f"{run.folder}/{checkpoints.name_of(saved[-1])}" if saved else None
    try:
        data = supply(config, stores, max_length)
    except UserError as error:
        if not stores.lost:
            raise
        raise UserError(f"{stores.explain_loss(newest)}\n{error}") from None
    inputs = _inputs(source, tokenizer, data)
    if earlier and stores.lost and any(earlier.inputs[part] != inputs[part] for part in ("data", "held-out data")):
        raise UserError(stores.explain_loss(newest))
    if any(theirs != inputs for theirs in ranks.each(lambda: inputs)):
        raise UserError("The ranks read different data or models. Give every machine the same files, or URLs.")
    model = replace(config.model, revision=source.revision, from_scratch=source.options.from_scratch)
    config = replace(
        config,
        model=model,
        plan=data.options,
        save_dtype=config.save_dtype or source.precision,
        lora=defaults.lora(config.lora),
    )

    first_step, offset = (earlier.first_step, earlier.offset) if earlier else (0, config.skip_steps)
    if start:
        parent, first_step = start.about.definition, start.about.progress.step
        offset += fork_offset(
            parent, first_step, str(config.from_checkpoint), parent.changes(options_of(config), inputs)
        )
    steps = last_step(data, offset)
    if steps <= first_step and not earlier:
        raise UserError(
            f"No step is left after step {first_step}, where this run would begin. Raise --steps or --epochs."
        )
    optimizer = defaults.optimizer(
        config.optimizer,
        defaults.job(config.task),
        from_scratch=model.from_scratch,
        steps=steps,
        lora=bool(config.lora.rank),
    )
    if (
        start
        and optimizer.schedule == "wsd"
        and optimizer.decay_steps
        and "--decay-steps" not in config.given
        and steps != start.about.definition.steps
    ):
        optimizer = replace(optimizer, decay_steps=min(optimizer.decay_steps, steps - first_step))  # No sudden drop.
    held_out = defaults.held_out(config.eval, config.task, optimizer.schedule, steps, is_there=bool(data.held_out))
    config = replace(config, optimizer=optimizer, eval=held_out)
    definition = Definition(options_of(config), inputs, steps, first_step, offset)

    if earlier:
        check_same(str(run.folder), earlier, definition, newest, _why_not_so_long(steps, earlier, saved, optimizer))
        if finished and steps == earlier.steps:
            return None
        start = _newest_whole(run.folder, saved, ranks)
    if (warmup := optimizer.warmup_steps or 0) > steps:
        warn(
            f"warm-up outlasts the run: {warmup:,} steps of {steps:,}, so the rate only reaches "
            f"{steps / warmup:.2%} of --lr. Lower --warmup-steps."
        )
    if optimizer.schedule == "polynomial" and not rate(steps, optimizer, steps) and optimizer.lr:
        warn(f"the rate is 0 after step {optimizer.decay_steps} of {steps}. Raise --decay-steps or --end-lr.")
    if held_out.command and not shutil.which(program := held_out.words[0]):
        warn(f"--score-command: {program} is no program here, so the first score will stop the run.")
    return Outline(config, source, tokenizer, data, stores, definition, start)


def _inputs(source: Source, tokenizer: Tokenizer, data: Stored | Streamed) -> dict[str, Any]:
    digests = tokenizer.digests(data.eval_options.document_end)
    return {
        "starting model": source.digest(),
        "vocabulary": digests["vocabulary"],
        "chat template": digests["chat template"] if any(ledger.chats for ledger in data.ledgers) else None,
        "data": data.digest,
        "held-out data": {name: held.store.manifest.digest for name, held in data.held_out.items()},
    }


def last_step(data: Stored | Streamed, offset: int) -> int:
    """Whichever limit comes first."""
    options, limits = data.options, [data.options.steps]
    if options.tokens:
        limits.append(-(-options.tokens // data.step_tokens))
    if options.epochs and data.epoch_steps:
        limits.append(options.epochs * data.epoch_steps - offset)
    steps = min(limit for limit in limits if limit is not None)
    if isinstance(data, Stored):
        passes = max(data.plan.passes(steps)) if isinstance(data.plan, MixturePlan) else steps / data.plan.epoch_steps
        if passes >= MOST_EPOCHS:
            raise UserError(f"This run would read its data {passes:,.0f} times over. Lower --tokens or --steps.")
    return steps


def _why_not_so_long(steps: int, earlier: Definition, saved: list[int], optimizer: OptimizerOptions) -> str | None:
    """A run may take another length while every rate so far would have been the same."""
    if steps == earlier.steps:
        return None
    if not saved:
        return "it kept no checkpoint"
    if steps < saved[-1]:
        return f"it has reached step {saved[-1]}"
    is_level = rate(saved[-1], optimizer, steps) == rate(saved[-1], optimizer, earlier.steps)
    return None if is_level else "its rate has begun to decay"


def _newest_whole(folder: Folder, saved: list[int], ranks: Ranks) -> Start:
    for step in reversed(saved):
        try:
            return Start(
                *checkpoints.read(folder, checkpoints.name_of(step), ranks), True, saved[saved.index(step) + 1 :]
            )
        except checkpoints.Damaged as damage:
            if step == saved[0]:
                remedy = f"Restore it, or delete {folder}/{checkpoints.CHECKPOINTS} to start over."
                raise UserError(f"{damage} No earlier one is left. {remedy}") from None
            warn(f"{damage} The one before it is used.")
    raise AssertionError
