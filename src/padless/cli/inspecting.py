"""`inspect`: a run's data and plan, made as `train` makes them."""

from dataclasses import dataclass, replace
from pathlib import Path

from padless.config.commands import InspectConfig
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.held_out import training_use
from padless.data.preparing.prepare import tokenizer_for
from padless.data.store.copies import store_folder
from padless.data.store.manifest import TOKENIZER, read_manifest
from padless.errors import UserError, warn
from padless.files.folders import fetched, open_folder
from padless.files.paths import cache_folder
from padless.models.finding import find_model
from padless.models.layers import positions_of
from padless.models.weights import empty_model
from padless.planning.costs import Costs, costs
from padless.tasks.translation.new_vocabulary import vocabulary_for
from padless.training.checks import check_training
from padless.training.data_sources import Stored, supply
from padless.training.resolve import last_step
from padless.training.stores import Stores


@dataclass(frozen=True)
class Inspection:
    tokenizer: Tokenizer
    data: Stored
    steps: int
    costs: Costs


def inspect(config: InspectConfig) -> Inspection:
    cache, datas = cache_folder(config.machine.cache_dir), config.sources or [config.data]
    if config.plan.stream:
        warn("--stream is left out: these are the figures of a store, which is made now.")
        config = replace(config, plan=replace(config.plan, stream=False, buffer_mb=None))
    store = store_folder(datas[0].paths[0], cache)
    if store and "--task" not in config.given:
        config = replace(config, task=read_manifest(store).task)  # type: ignore[arg-type]
    check_training(config, cache)
    if config.model.name:
        source, tokenizer = find_model(config.model, config.task, cache, config.data, datas, training_use(config))
        positions = positions_of(empty_model(source))
    else:
        tokenizer = _tokenizer(config, store, cache)
        positions = None
    out = open_folder(config.out, cache) if config.out else None
    data = supply(config, Stores(config, tokenizer, out, {}), positions)
    assert isinstance(data, Stored)
    if (steps := last_step(data, config.skip_steps)) < 1:
        raise UserError(f"--skip-steps {config.skip_steps} leaves no step. Lower it, or raise --epochs.")
    numbers, pairs = range(config.skip_steps, config.skip_steps + steps), config.task == "translation"
    return Inspection(
        tokenizer, data, steps, costs(data.plan.step, numbers, config.padded_batch, data.max_length, pairs=pairs)
    )


def _tokenizer(config: InspectConfig, store: Path | None, cache: Path) -> Tokenizer:
    name = str(store / TOKENIZER) if store else None
    name = fetched(config.model.tokenizer, cache) if config.model.tokenizer else name
    if config.task == "translation" and not store:
        name = vocabulary_for(name, config.sources or [config.data], cache)
    if not name:
        raise UserError("--model is missing. Give the model that you will train, or just a --tokenizer, or a store.")
    return tokenizer_for(name, config.data, config.task, trust_remote_code=config.model.trust_remote_code)
