"""`export`: checkpoints or an adapter to a model, or a store to Parquet."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from padless.config.commands import ExportConfig
from padless.config.options import TASKS, DataOptions, LoraOptions, ModelOptions
from padless.data.store.copies import store_folder
from padless.data.store.store import Store
from padless.distributed.ranks import Ranks
from padless.errors import UserError, warn
from padless.files import hub
from padless.files.folders import Folder, open_folder
from padless.files.paths import cache_folder
from padless.models.adapters import LoraSpec, adapt
from padless.models.devices import HOST
from padless.models.export import CARD, Export, plan_export
from padless.models.finding import find_source, with_tokenizer
from padless.models.loaded import DIGEST_PREFIX
from padless.models.source import ModelSource, open_source
from padless.models.weight_files import ignored_patterns
from padless.models.weights import allocate, empty_model, load_model, stored_tensors
from padless.planning.account import Account, select
from padless.redaction import redacted
from padless.reports.card import card_scores, without_secrets
from padless.reports.run_files import ADAPTER_MARK, MODEL_MARK
from padless.tasks.registry import find_data_spec, find_task, task_of
from padless.training import checkpoints
from padless.training.checkpoint_format import Checkpoint
from padless.training.unsharded import adapter_alone, merge


def export(config: ExportConfig) -> int | tuple[int, Account] | None:
    """Export checkpoints, an adapter or a store, whichever the config names.

    Return the last checkpoint's step; for a store, the rows written and the account of its tokens; else None.
    """
    cache = cache_folder(config.cache_dir)
    out = open_folder(config.out, cache)
    if out.names():
        raise UserError(f"{out}: already holds something. Choose another --out.")
    if len(config.folders) == 1:
        store = store_folder(config.folders[0], cache)
        if store:
            _refuse_other_flags(config, "a store", "--max-length", "--pack")
            return _export_parquet(config, Store(store), out)
        if hub.ADAPTER_CONFIG in open_folder(config.folders[0], cache).names():
            _refuse_other_flags(config, "an adapter", "--save-dtype")
            _export_adapter(config, out, cache)
            return None
    _refuse_other_flags(config, "a checkpoint", "--which", "--adapter", "--save-dtype")
    return _export_checkpoints(config, out, cache)


def _refuse_other_flags(config: ExportConfig, kind: str, *own_flags: str) -> None:
    for flag in config.changed():
        if flag not in (*own_flags, "FOLDER", "--out", "--trust-remote-code", "--cache-dir"):
            raise UserError(f"{flag} does nothing to {config.folders[0]}, which is {kind}. Leave it out.")


def _export_adapter(config: ExportConfig, out: Folder, cache: Path) -> None:
    options = ModelOptions(name=config.folders[0], trust_remote_code=config.trust_remote_code)
    source = find_source(options, (), cache)  # Not every adapter names its task, so its base's config decides.
    task = task_of(source)
    source, tokenizer = with_tokenizer(source, task.data, DataOptions())
    model = load_model(source, HOST, lazy=True)
    generation = task.generation_config(source, model, tokenizer, [])
    plan = plan_export(source, model, tokenizer, [], config.save_dtype or source.precision, generation)
    with out.writing("", last=MODEL_MARK) as target:
        plan.save(model, target.resolve())


def _export_parquet(config: ExportConfig, store: Store, out: Folder) -> tuple[int, Account]:
    if config.pack and not config.max_length:
        raise UserError("--pack needs the length of a row. Add --max-length.")
    spec = find_data_spec(store.manifest.task)
    data = select(store, spec.store_splitter(store, config.max_length or 2**31 - 1))
    file = out.local
    held_out = len(data.store) - data.selection.tally.examples
    if held_out:
        warn(f"{held_out:,} examples that the store holds out are not exported.")
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = spec.write_parquet(data, file, config.max_length if config.pack else None)
    out.send(file, "")
    out.forget("")
    return rows, data.account


def _export_checkpoints(config: ExportConfig, out: Folder, cache: Path) -> int:
    """Save the mean of the checkpoints' weights as a model or an adapter, and return the last one's step."""
    last, paths = _read_checkpoints(config.folders, cache)
    model_files = paths[-1] / checkpoints.ABOUT_MODEL
    task_name = last.identity.options["--task"]
    kinds = find_task(task_name).model_kinds if task_name in TASKS else ()
    source = open_source(ModelOptions(name=str(model_files), trust_remote_code=config.trust_remote_code), kinds)
    plan = _stored_plan(config, last, model_files)
    if last.lora:
        model = _lora_model(config, last, source, paths, plan)
    elif config.adapter:
        raise UserError(f"{config.folders[-1]}: is of a run without LoRA, so has no adapter. Leave out --adapter.")
    else:
        model = empty_model(source)
        allocate(model, HOST)
        model.tie_weights()
        checkpoints.load_mean(paths, checkpoints.state_of(model), config.which)
    ignored = [] if config.adapter else ignored_patterns(source, model)
    if ignored:
        warn(
            f"A checkpoint lacks any weights of its source that match {' or '.join(ignored)}, which transformers "
            "does not load, and so does this export. The model that a run saves at its end has them."
        )
    save = plan.save_adapter if config.adapter else plan.save
    with out.writing("", last=ADAPTER_MARK if config.adapter else MODEL_MARK) as target:
        save(model, target.resolve())
    return last.state.step


def _read_checkpoints(folders: Sequence[str], cache: Path) -> tuple[Checkpoint, list[Path]]:
    """Return the last checkpoint and the paths of all. Refuse those that cannot be averaged."""
    read = [checkpoints.read_named(folder, cache, Ranks()) for folder in folders]
    last, _ = read[-1]
    for folder, (checkpoint, _) in zip(folders, read, strict=True):
        if _starting_point(checkpoint) != _starting_point(last):
            raise UserError(f"{folder}: is of another model than {folders[-1]}. Average the checkpoints of one run.")
    return last, [path for _, path in read]


def _stored_plan(config: ExportConfig, checkpoint: Checkpoint, model_files: Path) -> Export:
    """Return the files that the checkpoint keeps for its model, with its scores in the card if they apply."""
    options = checkpoint.identity.options
    files = hub.read_files(model_files, ("**/*",))
    files[CARD] = without_secrets(files[CARD].decode(), options).encode()
    plan = Export(options["--save-dtype"], files)
    plan = plan.in_precision(config.save_dtype or plan.dtype)
    # With --smoothing, the run's scores are those of the moving average.
    if len(config.folders) == 1 and config.which == "model" and not options["--smoothing"]:
        plan = plan.with_card(card_scores(checkpoint.state.evaluations, checkpoint.state.step))
    return plan


def _lora_model(
    config: ExportConfig, checkpoint: Checkpoint, source: ModelSource, paths: list[Path], plan: Export
) -> nn.Module:
    """Return the adapter or its merge. A checkpoint holds no frozen weight, so those come from the run's base."""
    assert checkpoint.lora
    options = checkpoint.identity.options
    base_name = checkpoint.lora["base"]
    adapter = LoraSpec(
        LoraOptions(rank=options["--lora-rank"], alpha=options["--lora-alpha"], dropout=options["--lora-dropout"]),
        task_type=source.kind.peft_task_type,
        rows=checkpoint.lora["rows"],
        pairs=options["--next-sentence"],
        settings=checkpoint.lora.get("settings", {}),
    )
    empty = empty_model(source)
    adapt(empty, adapter, HOST)
    trained = {name: torch.empty(weight.shape) for name, weight in stored_tensors(empty).items()}
    checkpoints.load_mean(paths, {checkpoints.WEIGHTS + name: mean for name, mean in trained.items()}, config.which)
    if config.adapter:
        return adapter_alone(source, adapter, redacted(base_name), options["--revision"], trained)

    base_digest = checkpoint.identity.inputs["starting model"]
    if base_digest.startswith(DIGEST_PREFIX):
        raise UserError(
            f"{config.folders[-1]}: was trained on a model in memory, of which it holds no copy. Pass --adapter, and "
            "then export that adapter if its base is on disk."
        )
    base_options = replace(
        source.options,
        name=base_name,
        config=options["--model-config"] and tuple(options["--model-config"]),
        revision=options["--revision"],
        tokenizer=options["--tokenizer"],
        weights=options["--weights"],
    )
    base = find_source(base_options, [source.kind], cache_folder(config.cache_dir))
    base = base.grown(source.config.get_text_config().vocab_size)
    if source.head:
        base = base.with_head_settings(json.loads(plan.files[hub.ADAPTER_BASE])["head"])
    return merge(base, base_digest, adapter, trained, plan.dtype)


def _starting_point(checkpoint: Checkpoint) -> list[object]:
    """Return what decided the run's first weights. Only weights that began alike can be averaged."""
    options = checkpoint.identity.options
    inputs = checkpoint.identity.inputs
    point = [inputs["starting model"], inputs["vocabulary"]]
    if checkpoint.lora:
        point += [checkpoint.lora["rows"], options["--lora-rank"], options["--lora-alpha"]]
        point += [options.get(flag) or None for flag in ("--lora-targets", "--modules-to-save", "--rslora")]
    if checkpoint.lora or options["--from-scratch"]:
        point.append(options["--seed"])
    return point
