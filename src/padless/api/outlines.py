"""What a `train` command means, given what its --out already holds: a new run, a resumed one, or a fork."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from padless.api.networks import find_source, find_tokenizer
from padless.api.supplies import Stored, Stores, Streamed, supply
from padless.config import defaults
from padless.config.options import TrainConfig
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError, warn
from padless.files.folders import Folder, open_folder
from padless.files.paths import cache_folder
from padless.models.export import source_dtype
from padless.models.source import Source
from padless.optim.schedules import rate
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
    start = None
    if earlier:
        config = inherit(config, earlier, fork=False)
    elif config.from_checkpoint:
        start = Start(*checkpoints.read(open_folder(config.from_checkpoint, cache), "", ranks), is_own=False)
        config = inherit(config, start.about.definition, fork=True)

    source = find_source(config.model, cache)
    tokenizer = find_tokenizer(source, config.data)
    max_length = defaults.max_length(config.plan.max_length, source.positions)
    stores = Stores(config, tokenizer, run.folder, run.earlier["stores"] if earlier else {})
    data = supply(config, stores, max_length)
    if config.eval.every and not data.held_out:
        raise UserError("--eval-every has nothing to score. Add --eval-data or --eval-fraction.")
    inputs = _inputs(source, tokenizer, data)
    if any(theirs != inputs for theirs in ranks.each(lambda: inputs)):
        raise UserError("The ranks read different data or models. Give every machine the same files, or URLs.")
    model, save_dtype = replace(config.model, revision=source.revision), config.save_dtype or source_dtype(source)
    config = replace(config, model=model, plan=data.options, save_dtype=save_dtype)

    first_step, offset = (earlier.first_step, earlier.offset) if earlier else (0, config.skip_steps)
    if start:
        parent, first_step = start.about.definition, start.about.progress.step
        offset += fork_offset(
            parent, first_step, str(config.from_checkpoint), parent.changes(options_of(config), inputs)
        )
    steps = _last_step(data, offset)
    if steps <= first_step and not earlier:
        raise UserError(
            f"No step is left after step {first_step}, where this run would begin. Raise --steps or --epochs."
        )
    optimizer = defaults.optimizer(config.optimizer, from_scratch=config.model.from_scratch, steps=steps)
    config = replace(config, optimizer=optimizer)
    definition = Definition(options_of(config), inputs, steps, first_step, offset)

    if earlier:
        newest = f"{run.folder}/{checkpoints.name_of(saved[-1])}" if saved else None
        rates = {rate(min(saved[-1], steps), optimizer, length) for length in (earlier.steps, steps) if saved}
        check_same(str(run.folder), earlier, definition, newest, decayed=len(rates) > 1)
        if finished and steps == earlier.steps:
            return None
        start = _newest_whole(run.folder, saved, ranks)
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


def _last_step(data: Stored | Streamed, offset: int) -> int:
    """Whichever limit comes first."""
    options, limits = data.options, [data.options.steps]
    if options.tokens:
        limits.append(-(-options.tokens // data.step_tokens))
    if options.epochs and data.epoch_steps:
        limits.append(options.epochs * data.epoch_steps - offset)
    return min(limit for limit in limits if limit is not None)


def _newest_whole(folder: Folder, saved: list[int], ranks: Ranks) -> Start:
    for step in reversed(saved):
        try:
            return Start(*checkpoints.read(folder, checkpoints.name_of(step), ranks), is_own=True)
        except checkpoints.Damaged as damage:
            if step == saved[0]:
                remedy = f"Restore it, or delete {folder}/{checkpoints.CHECKPOINTS} to start over."
                raise UserError(f"{damage} No earlier one is left. {remedy}") from None
            warn(f"{damage} The one before it is used.")
    raise AssertionError
