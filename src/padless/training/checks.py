"""A command against its model: what it takes from the model, and what it says to no effect."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from padless.config.commands import EvalConfig, TrainConfig
from padless.config.options import DataOptions, LoraOptions, ModelOptions
from padless.data.preparing import unused
from padless.data.store.manifest import Ledger
from padless.errors import UserError, naming
from padless.models.decoding import saved_search
from padless.models.source import ModelSource, is_preset
from padless.models.weights import has_dropout
from padless.reports.ledger import draws_masks
from padless.training.identity import RunIdentity, options_of


def check_training(config: TrainConfig, cache: Path, parent: RunIdentity | None = None) -> None:
    """Refuse the flags that a new run would ignore. A fork is not blamed for those that are as in its parent."""
    given = config.given if config.from_checkpoint else None
    found = unused.of_other_tasks(config, config.task) | _of_model(config.model, config.data, config.task, cache)
    if not config.eval.paths:  # Those files are read by the same options.
        found |= unused.of_reading(config.data, cache)
    if not config.plan.stream:
        found |= unused.among(config.plan, ["--buffer-mb"], "it belongs to --stream")
    if not config.sources:
        found |= unused.among(config.plan, ["--shares-of"], "it belongs to --sources")
    if parent:
        options = options_of(config)
        found = {flag: reason for flag, reason in found.items() if not parent.agrees_on(options, [flag])}
    unused.refuse(found, given)
    unused.check_one_tokenizer(config.sources or (), config.data)
    for source in config.sources or ():
        with naming(f"Source {source.name}"):
            unused.refuse(unused.of_other_tasks(source, config.task))


def check_evaluation(config: EvalConfig, cache: Path) -> None:
    """Refuse the flags that `eval` would ignore."""
    found = unused.of_other_tasks(config, config.task) | _of_model(config.model, config.data, config.task, cache)
    unused.refuse(found | unused.of_reading(config.data, cache))


def check_masking(config: TrainConfig, ledgers: Sequence[Ledger]) -> None:
    """Refuse the flags for drawing masks if all the data comes with its own."""
    if not any(map(draws_masks, ledgers)):
        flags = ("--mask-rate", "--max-predictions", "--whole-word")
        unused.refuse(unused.among(config.masking, flags, "every record comes with its own masks"))


def _of_model(model: ModelOptions, data: DataOptions, task: str, cache: Path) -> unused.Unused:
    found: unused.Unused = {}
    if not model.name:  # `inspect` needs none.
        found |= unused.among(model, ("--revision", "--model-config", "--weights"), "it belongs to --model")
    if task == "translation":
        owner = model.tokenizer or (None if is_preset(model.name) else model.name)
        found |= unused.of_vocabulary(data, owner, cache)
    return found


def with_model_defaults(config: TrainConfig, source: ModelSource) -> TrainConfig:
    """`config`, with the LoRA settings of an adapter, and the search of a translation model."""
    if config.dropout and not has_dropout(source.config):
        unused.refuse({"--dropout": f"the config of {config.model.name} has no dropout"})
    if source.adapter:
        config = replace(config, lora=_lora_of_adapter(config, source))
    if config.task == "translation" and not config.from_checkpoint:
        config = replace(config, search=saved_search(source, config.search, config.given))
    return config


def _lora_of_adapter(config: TrainConfig, source: ModelSource) -> LoraOptions:
    """An adapter is trained further as it is, so that the result belongs on the same base."""
    assert source.adapter
    name, settings, given = config.model.name, source.adapter.settings, config.lora
    merging = f"give --model its merge, which `padless export {shlex.quote(str(source.folder))} --out DIR` writes"
    obstacle = source.adapter.why_not_trainable()
    if obstacle:
        raise UserError(f"{name}: this adapter {obstacle}, so it is not trained further. To go on from it, {merging}.")
    rank = settings.get("r", 8)  # PEFT's defaults.
    alpha = float(settings.get("lora_alpha", 8))
    for flag, asked, own in (("--lora-rank", given.rank, rank), ("--lora-alpha", given.alpha, alpha)):
        if asked not in (None, own):
            raise UserError(f"{flag} is {asked:g}, and the adapter {name} has {own:g}. Give that, or {merging}.")
    if given.frozen == "4bit" and settings.get("use_dora"):
        raise UserError(f"{name}: is a DoRA adapter, which needs its base's whole weights. Give --frozen-dtype bf16.")
    is_dropout_given = given.dropout or "--lora-dropout" in config.given
    dropout = given.dropout if is_dropout_given else float(settings.get("lora_dropout", 0))
    if dropout and settings.get("target_parameters"):
        raise UserError(f"{name}: adapts stacked weights, on which PEFT has no dropout. Leave out --lora-dropout.")
    return replace(given, rank=rank, alpha=alpha, dropout=dropout)
