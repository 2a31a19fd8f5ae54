"""What a `train` command means, given what its --out already holds: a new run, a resumed one, or a fork."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from padless.api.networks import find_source, find_tokenizer
from padless.config import defaults
from padless.config.options import TrainConfig
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError, warn
from padless.files.folders import Folder, open_folder
from padless.files.paths import cache_folder
from padless.models.export import source_dtype
from padless.models.source import Source
from padless.optim.schedules import rate
from padless.planning.account import Data, select
from padless.planning.plan import Plan
from padless.preparing.prepare import STORES, Pinned, alike, open_data
from padless.store.copies import upload
from padless.store.manifest import MANIFEST, is_store, read_manifest
from padless.store.store import Store
from padless.training import checkpoints
from padless.training.checkpoints import Checkpoint
from padless.training.definition import Definition, check_same, fork_offset, inherit, inputs_of, options_of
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
    data: Data
    held_out: Data | None
    plan: Plan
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
    data, held_out = _data(config, tokenizer, max_length, run, run.earlier["stores"] if earlier else {})
    inputs = inputs_of(source, data.store, held_out.store if held_out else None)
    if any(theirs != inputs for theirs in ranks.each(lambda: inputs)):
        raise UserError("The ranks read different data or models. Give every machine the same files, or URLs.")
    config, plan = _planned(config, source, data, max_length)

    first_step, offset = (earlier.first_step, earlier.offset) if earlier else (0, config.skip_steps)
    if start:
        parent, first_step = start.about.definition, start.about.progress.step
        offset += fork_offset(
            parent, first_step, str(config.from_checkpoint), parent.changes(options_of(config), inputs)
        )
    epochs = config.plan.epochs
    steps = min(
        limit for limit in (config.plan.steps, epochs and epochs * plan.epoch_steps - offset) if limit is not None
    )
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
    return Outline(config, source, tokenizer, data, held_out, plan, definition, start)


def pins(ours: Outline) -> dict[str, Any]:
    """What lets a later command find the run's stores without reading the data."""
    return {
        role: {"folder": str(store.folder.absolute()), "key": store.manifest.key, "sources": store.manifest.sources}
        for role, store in _stores(ours).items()
    }


def upload_stores(ours: Outline, folder: Folder) -> None:
    """Those that the run made for itself, so that a machine with an empty disk need not make them again."""
    for role, store in _stores(ours).items():
        if folder.is_remote and store.folder.is_relative_to(cache_folder(ours.config.machine.cache_dir) / STORES):
            upload(store, folder, f"{STORES}/{role}/")


def _stores(ours: Outline) -> dict[str, Store]:
    held_out = {"held-out": ours.held_out.store} if ours.held_out and ours.config.eval.paths else {}
    return {"training": ours.data.store, **held_out}


def _data(
    config: TrainConfig, tokenizer: Tokenizer, max_length: int, run: RunFolder, pinned: dict[str, Any]
) -> tuple[Data, Data | None]:
    cache, fraction = cache_folder(config.machine.cache_dir), config.eval.fraction

    def pin(role: str) -> Pinned | None:
        if (found := pinned.get(role)) is None:
            return None
        return Pinned(found["key"], found["sources"], partial(_reopen, Path(found["folder"]), run.folder, role))

    store = open_data(config.data, tokenizer, config.task, cache, run.folder.local, pin("training"))
    data = select(store, max_length, hold_out=fraction)
    if config.eval.paths:
        options = replace(alike(store, config.data), paths=config.eval.paths)
        return data, select(
            open_data(options, tokenizer, config.task, cache, run.folder.local, pin("held-out")), max_length
        )
    return data, select(store, max_length, hold_out=fraction, held=True) if fraction else None


def _reopen(path: Path, folder: Folder, role: str) -> Store | None:
    if is_store(path) and all((path / shard.file).is_file() for shard in read_manifest(path).shards):
        return Store(path)
    return Store(folder.fetch(f"{STORES}/{role}")) if MANIFEST in folder.names(f"{STORES}/{role}") else None


def _planned(config: TrainConfig, source: Source, data: Data, max_length: int) -> tuple[TrainConfig, Plan]:
    ledger, selection = data.account.ledger, data.selection
    options = defaults.plan(
        replace(config.plan, max_length=max_length),
        chats=ledger.chats > ledger.documents,
        tokens=selection.tally.tokens_planned,
        longest=selection.longest,
    )
    assert options.step_tokens
    model, save_dtype = replace(config.model, revision=source.revision), config.save_dtype or source_dtype(source)
    return replace(config, model=model, plan=options, save_dtype=save_dtype), Plan(
        selection, options.step_tokens, config.seed
    )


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
