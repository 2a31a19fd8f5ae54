"""`export`: checkpoints or an adapter to a model, or a store to Parquet."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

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
from padless.models.kinds import ALL_KINDS
from padless.models.loaded import DIGEST_PREFIX
from padless.models.source import ModelSource, open_source
from padless.models.weights import allocate, empty_model, load_model, stored_tensors
from padless.planning.account import Account, select
from padless.redaction import redacted
from padless.reports.card import card_scores, without_secrets
from padless.reports.run_files import ADAPTER_MARK, MODEL_MARK
from padless.tasks.registry import find_data_spec, find_task, pretraining_task
from padless.training import checkpoints
from padless.training.checkpoint_format import Checkpoint
from padless.training.unsharded import adapter_alone, merge


def export(config: ExportConfig) -> int | tuple[int, Account] | None:
    """Returns a checkpoint's step; of a store, the rows written and what became of its tokens; of an adapter, None."""
    cache = cache_folder(config.cache_dir)
    if (out := open_folder(config.out, cache)).names():
        raise UserError(f"{out}: already holds something. Choose another --out.")
    if store := len(config.folders) == 1 and store_folder(config.folders[0], cache):
        _refuse_others(config, "a store", "--max-length", "--pack")
        return _parquet(config, Store(store), out)
    if len(config.folders) == 1 and hub.ADAPTER_CONFIG in open_folder(config.folders[0], cache).names():
        _refuse_others(config, "an adapter", "--save-dtype")
        _merge_adapter(config, out, cache)
        return None
    _refuse_others(config, "a checkpoint", "--which", "--adapter", "--save-dtype")
    return _model(config, out, cache)


def _refuse_others(config: ExportConfig, kind: str, *own_flags: str) -> None:
    for flag in config.changed():
        if flag not in (*own_flags, "FOLDER", "--out", "--trust-remote-code", "--cache-dir"):
            raise UserError(f"{flag} does nothing to {config.folders[0]}, which is {kind}. Leave it out.")


def _merge_adapter(config: ExportConfig, out: Folder, cache: Path) -> None:
    options = ModelOptions(name=config.folders[0], trust_remote_code=config.trust_remote_code)
    source = find_source(options, ALL_KINDS, cache)  # Not every adapter names its task, so its base's config decides.
    task = pretraining_task(source.kind)
    source, tokenizer = with_tokenizer(source, task.data, DataOptions())
    model = load_model(source, HOST)
    generation = task.generation_config(source, model, tokenizer, [])
    plan = plan_export(source, model, tokenizer, [], config.save_dtype or source.precision, generation)
    with out.writing("", last=MODEL_MARK) as target:
        plan.save(model, target.resolve())


def _parquet(config: ExportConfig, store: Store, out: Folder) -> tuple[int, Account]:
    if config.pack and not config.max_length:
        raise UserError("--pack needs the length of a row. Add --max-length.")
    spec = find_data_spec(store.manifest.task)
    data = select(store, spec.store_splitter(store, config.max_length or 2**31 - 1))
    file = out.local
    if held := len(data.store) - data.selection.tally.examples:
        warn(f"{held:,} examples that the store holds out are not exported.")
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = spec.write_parquet(data, file, config.max_length if config.pack else None)
    out.send(file, "")
    out.forget("")
    return rows, data.account


def _model(config: ExportConfig, out: Folder, cache: Path) -> int:
    read = [checkpoints.read_named(folder, cache, Ranks()) for folder in config.folders]
    about, files = read[-1][0], read[-1][1] / checkpoints.ABOUT_MODEL
    for folder, (other, _) in zip(config.folders, read, strict=True):
        if _origin(other) != _origin(about):
            raise UserError(
                f"{folder}: is of another model than {config.folders[-1]}. Average the checkpoints of one run."
            )
    options, step = about.identity.options, about.state.step
    kinds = find_task(options["--task"]).model_kinds if options["--task"] in TASKS else ALL_KINDS
    saved = open_source(ModelOptions(name=str(files), trust_remote_code=config.trust_remote_code), kinds)
    stored = hub.read_files(files, ("**/*",))
    plan = Export(options["--save-dtype"], stored | {CARD: without_secrets(stored[CARD].decode(), options).encode()})
    plan = plan.in_precision(config.save_dtype or plan.dtype)
    if len(read) == 1 and config.which == "model" and not options["--smoothing"]:  # The scores are the average's.
        plan = plan.with_card(card_scores(about.state.evaluations, step))
    if config.adapter and not about.lora:
        raise UserError(f"{config.folders[-1]}: is of a run without LoRA, so has no adapter. Leave out --adapter.")
    paths = [path for _, path in read]
    if about.lora:
        model = _of_lora(config, about, saved, paths, plan)
    else:
        allocate(model := empty_model(saved), HOST)
        model.tie_weights()
        checkpoints.load_mean(paths, checkpoints.state_of(model), config.which)
    with out.writing("", last=ADAPTER_MARK if config.adapter else MODEL_MARK) as target:
        (plan.save_adapter if config.adapter else plan.save)(model, target.resolve())
    return step


def _of_lora(config: ExportConfig, about: Checkpoint, saved: ModelSource, paths: list[Path], plan: Export) -> Any:
    """Its checkpoint holds no frozen weight, so for a merge those come from where the run found them."""
    assert about.lora
    options, base = about.identity.options, about.lora["base"]
    lora = LoraOptions(**{name: options[f"--lora-{name}"] for name in ("rank", "alpha", "dropout")})
    adapter = LoraSpec(
        lora, saved.kind.peft_task_type, about.lora["rows"], options["--next-sentence"], about.lora.get("settings", {})
    )
    adapt(empty := empty_model(saved), adapter, HOST)
    trained = {name: torch.empty(weight.shape) for name, weight in stored_tensors(empty).items()}
    checkpoints.load_mean(paths, {checkpoints.WEIGHTS + name: mean for name, mean in trained.items()}, config.which)
    if config.adapter:
        return adapter_alone(saved, adapter, redacted(base), options["--revision"], trained)
    if about.identity.inputs["starting model"].startswith(DIGEST_PREFIX):
        raise UserError(
            f"{config.folders[-1]}: was trained on a model in memory, of which it holds no copy. Pass --adapter, and "
            "then export that adapter if its base is on disk."
        )
    named = {name: options[f"--{name}"] for name in ("revision", "tokenizer", "weights")}
    changes = options["--model-config"] and tuple(options["--model-config"])
    model = replace(saved.options, name=base, config=changes, **named)
    source = find_source(model, [saved.kind], cache_folder(config.cache_dir)).grown(
        saved.config.get_text_config().vocab_size
    )
    return merge(source, about.identity.inputs["starting model"], adapter, trained, plan.dtype)


def _origin(about: Checkpoint) -> list[Any]:
    """Only weights that began alike can be averaged."""
    options, inputs = about.identity.options, about.identity.inputs
    lora = about.lora and [about.lora["rows"], options["--lora-rank"], options["--lora-alpha"]]
    seed = [options["--seed"]] if options["--from-scratch"] or lora else None
    return [inputs["starting model"], inputs["vocabulary"], lora, seed]
