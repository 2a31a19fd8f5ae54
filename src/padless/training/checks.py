"""A command against its task and its model: what it takes from the model, and what it says to no effect."""

import shlex
from dataclasses import replace
from pathlib import Path

from padless.config.commands import TrainConfig
from padless.config.options import DataOptions, HeldOutOptions, LoraOptions, ModelOptions
from padless.data.preparing import unused
from padless.errors import UserError, naming
from padless.models.source import ModelSource, is_preset
from padless.models.weights import has_dropout
from padless.tasks.registry import check_data_flags, check_task_flags
from padless.tasks.task import Task
from padless.training.identity import RunIdentity, options_of


def check_training(config: TrainConfig, task: Task, cache: Path, parent: RunIdentity | None = None) -> None:
    """Refuse the flags that a new run would ignore. A fork is not blamed for those that are as in its parent."""
    blamed = set(config.changed())
    if parent:
        options = options_of(config)
        blamed = {flag for flag in config.given if flag not in options or not parent.agrees_on(options, [flag])}
    check_task_flags(config, task, blamed)
    check_metrics(config.eval, task)

    if config.plan.stream and task.precomputes:
        raise UserError("The reference runs once over a store, and --stream makes none. Leave out --stream.")

    idle = unused_model_flags(config.model, config.data, cache)
    if not config.eval.paths:  # Those files are read by the same options.
        idle |= unused.of_reading(config.data, cache)
    if not config.plan.stream:
        idle |= unused.among(config.plan, ["--buffer-mb"], "it belongs to --stream")
    if not config.sources:
        idle |= unused.among(config.plan, ["--shares-of"], "it belongs to --sources")
    unused.refuse(idle, blamed)
    unused.check_one_tokenizer(config.sources or (), config.data)
    for source in config.sources or ():
        with naming(f"Source {source.name}"):
            check_data_flags(source, task.data)


def check_metrics(options: HeldOutOptions, task: Task) -> None:
    """Refuse a metric that the task does not score."""
    for name in (*(options.metrics or ()), options.selected_metric):
        if name is not None and name not in task.metric_names:
            raise UserError(
                f"{name} is not a metric of --task {task.name}. Give one of {', '.join(task.metric_names)}."
            )


def unused_model_flags(model: ModelOptions, data: DataOptions, cache: Path) -> unused.Unused:
    """Return the flags that would do nothing with this model, or with none."""
    owner = model.tokenizer or (None if is_preset(model.name) else model.name)
    idle = unused.of_vocabulary(data, owner, cache)
    if not model.name:  # `inspect` needs none.
        idle |= unused.among(model, ("--revision", "--model-config", "--weights"), "it belongs to --model")
    return idle


def with_model_defaults(config: TrainConfig, task: Task, source: ModelSource) -> TrainConfig:
    """Return the config with the settings that the model brings: an adapter's, and any that the task takes from it."""
    if config.dropout and not has_dropout(source.config):
        unused.refuse({"--dropout": f"the config of {config.model.name} has no dropout"})
    if config.dropout is None:
        config = replace(config, dropout=task.default_dropout)
    if source.adapter:
        config = replace(config, lora=_lora_of_adapter(config, source))
    if not config.from_checkpoint:
        config = replace(config, **task.options_from_model(source, config.given))  # type: ignore[arg-type]
    if config.lora.rank and source.options.from_scratch:
        raise UserError(
            f"{config.model.name} starts from random weights, which LoRA would freeze. Leave out --lora-rank."
        )
    return config


def _lora_of_adapter(config: TrainConfig, source: ModelSource) -> LoraOptions:
    """Return the adapter's own settings: it is trained further as it is, so that the result fits the same base."""
    assert source.adapter
    name = config.model.name
    settings = source.adapter.settings
    given = config.lora
    merging = f"give --model its merge, which `padless export {shlex.quote(str(source.folder))} --out DIR` writes"
    if source.loaded:
        merging = "give its merge, from model.merge_and_unload()"
    obstacle = source.adapter.why_not_trainable()
    if obstacle:
        raise UserError(f"{name}: this adapter {obstacle}, so it is not trained further. To go on from it, {merging}.")
    rank = settings.get("r", 8)  # PEFT's defaults.
    alpha = float(settings.get("lora_alpha", 8))
    for flag, asked, own in (("--lora-rank", given.rank, rank), ("--lora-alpha", given.alpha, alpha)):
        if asked not in (None, own):
            raise UserError(f"{flag} is {asked:g}, and the adapter {name} has {own:g}. Give that, or {merging}.")
    for flag in given.changed():
        if flag in ("--lora-targets", "--modules-to-save", "--rslora"):
            raise UserError(f"{flag} is for a new adapter, and {name} keeps its own. Leave it out, or {merging}.")
    if given.frozen == "4bit" and settings.get("use_dora"):
        raise UserError(f"{name}: is a DoRA adapter, which needs its base's whole weights. Give --frozen-dtype bf16.")
    is_dropout_given = given.dropout or "--lora-dropout" in config.given
    dropout = given.dropout if is_dropout_given else float(settings.get("lora_dropout", 0))
    if dropout and settings.get("target_parameters"):
        raise UserError(f"{name}: adapts stacked weights, on which PEFT has no dropout. Leave out --lora-dropout.")
    return replace(given, rank=rank, alpha=alpha, dropout=dropout)
