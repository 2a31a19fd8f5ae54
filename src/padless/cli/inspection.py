"""`inspect`: a run's data and plan, made as `train` makes them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from padless.cli.device_memory import MemoryReport, memory_report, memory_without_data
from padless.config.commands import InspectConfig
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.held_out import training_use
from padless.data.preparing.prepare import tokenizer_for
from padless.data.store.copies import store_folder
from padless.data.store.manifest import TOKENIZER, read_manifest
from padless.errors import UserError, warn
from padless.files.folders import fetched, open_folder
from padless.files.inputs import Use
from padless.files.paths import cache_folder
from padless.files.strict_json import to_json
from padless.models.second import common_positions
from padless.planning.account import Data
from padless.planning.costs import Costs, costs
from padless.planning.data_spec import DataSpec
from padless.planning.savings import Savings, grouped_ratio, larger_step, savings
from padless.reports.examples import as_record, print_examples
from padless.reports.inspection import cost_rows, length_rows, prefix_rows
from padless.reports.ledger import noun_of
from padless.reports.settings import plan_rows
from padless.reports.terminal import console, labelled
from padless.tasks.registry import find_task
from padless.training.checks import check_training
from padless.training.data_sources import DataRequest, StoreSource, open_data_source
from padless.training.narration import data_rows
from padless.training.resolve import find_model_to_train
from padless.training.stores import Stores

LONGEST_RUN = 100  # Tokens of an example that are shown at a stretch.
LONGEST_LISTED = 2**18  # Tokens of an example in --json. `show --json` lists them all.


@dataclass(frozen=True)
class _Inspection:
    spec: DataSpec
    tokenizer: Tokenizer
    data: StoreSource
    steps: int
    costs: Costs
    savings: Savings | None
    memory: MemoryReport | None

    @property
    def target_share(self) -> float:
        tallies = [part.data.account.tally for part in self.data.mixture.parts]
        return sum(tally.targets for tally in tallies) / sum(tally.tokens_planned for tally in tallies)


def run_inspect(config: InspectConfig, *, as_json: bool = False) -> None:
    if not config.sources and not config.data.paths:
        memory = memory_without_data(config)
        print(to_json({"memory": memory.to_json()}) if as_json else labelled(memory.rows()))
        return
    inspection = _inspect(config)
    if as_json:
        print(to_json(_as_json(inspection, config.limit)))
    else:
        _print(inspection, config)


def _inspect(config: InspectConfig) -> _Inspection:
    cache = cache_folder(config.machine.cache_dir)
    if config.plan.stream:
        warn("--stream is left out: these are the figures of a store, which is made now.")
        config = replace(config, plan=replace(config.plan, stream=False, buffer_mb=None))
    first_source = config.sources[0] if config.sources else config.data
    store = store_folder(first_source.paths[0], cache)
    if store and "--task" not in config.given:
        config = replace(config, task=read_manifest(store).task)
    task = find_task(config.task).configured(config)
    check_training(config, task, cache)
    use = training_use(config)
    positions = None
    if config.model.name:
        source, tokenizer = find_model_to_train(config, task, cache, use)
        task = task.for_model(source)
        positions = common_positions(source)
    else:
        tokenizer = _tokenizer(config, task.data, store, cache, use)
    out = open_folder(config.out, cache) if config.out else None
    data = open_data_source(DataRequest.of(config, positions), Stores(task.data, tokenizer, cache, use, out))
    assert isinstance(data, StoreSource)
    steps = data.last_step(config.skip_steps)
    if steps < 1:
        raise UserError(f"--skip-steps {config.skip_steps} leaves no step. Lower it, or raise --epochs.")
    numbers = range(config.skip_steps, config.skip_steps + steps)
    memory = memory_report(config, task, source, data.longest, data.step_tokens) if config.device_memory else None
    padded = costs(data.plan.step, numbers, config.padded_batch, data.splitter)
    return _Inspection(task.data, tokenizer, data, steps, padded, _savings(config, task.data, data, numbers), memory)


def _savings(config: InspectConfig, spec: DataSpec, data: StoreSource, numbers: range) -> Savings | None:
    """Return None if sharing is off, or the data is not causal, so that equal prefixes have unequal states."""
    if not spec.is_causal or not config.machine.share_prefixes:
        return None
    planned = savings(data.mixture, data.plan.step, numbers, data.step_tokens)
    if config.plan.group_by_prefix:
        return planned
    grouped = grouped_ratio(data.mixture, data.options, config.seed, is_step_given=bool(config.plan.step_tokens))
    larger = larger_step(data.mixture, data.options, config.seed, planned.ratio)
    return replace(planned, grouped_ratio=grouped, larger_step=larger)


def _tokenizer(config: InspectConfig, spec: DataSpec, store: Path | None, cache: Path, use: Use) -> Tokenizer:
    name = config.model.tokenizer and fetched(config.model.tokenizer, cache)
    if store:
        name = name or str(store / TOKENIZER)
    else:
        name = spec.find_tokenizer(name, config.sources or [config.data], cache, use)
    if not name:
        raise UserError("--model is missing. Give the model that you will train, or just a --tokenizer, or a store.")
    return tokenizer_for(name, config.data, spec, trust_remote_code=config.model.trust_remote_code)


def _as_json(inspection: _Inspection, limit: int) -> dict[str, Any]:
    data = inspection.data
    examples = []
    for part in data.mixture.parts:
        store = part.data.store
        for number in _spread(part.data, limit):
            examples.append({"place": store.place(number), **as_record(store, number, LONGEST_LISTED)})
    return {
        "steps": inspection.steps,
        "epoch_steps": data.epoch_steps,
        "step_tokens": data.step_tokens,
        "max_length": data.max_length,
        "target_share": inspection.target_share,
        **data.account(),
        "held_out": data.held_out_accounts(data.overlaps()),
        "costs": inspection.costs.to_json(),
        "prefixes": inspection.savings and inspection.savings.to_json(),
        "memory": inspection.memory and inspection.memory.to_json(),
        "examples": examples,
    }


def _print(inspection: _Inspection, config: InspectConfig) -> None:
    data = inspection.data
    rows = data_rows(data, inspection.spec, inspection.tokenizer, inspection.steps, data.overlaps())
    for part in data.mixture.parts:
        if part.name:
            rows.append(("Source", part.name))
        rows += length_rows(part.data.account.lengths, of_pairs=noun_of(part.data.store.ledger) == "pair")
    rows.append(("Targets", f"{inspection.target_share:.1%} of the planned tokens"))
    groups = data.plan.count_groups()
    rows += plan_rows(
        data.options, data.splitter, config.seed, inspection.steps, data.step_tokens, data.epoch_steps, groups
    )
    if not config.model.name and not config.plan.max_length:
        rows.append(("", "a model with fewer positions lowers that limit; give --model or --max-length"))
    rows += cost_rows(inspection.costs, data.max_length, may_share=inspection.savings is not None)
    if inspection.savings:
        rows += prefix_rows(inspection.savings)
    if inspection.memory:
        rows += inspection.memory.rows()
    print(labelled(rows), end="\n\n" if config.limit else "\n")
    for part in data.mixture.parts:
        numbers = _spread(part.data, config.limit)
        print_examples(console(), part.data.store, inspection.tokenizer.hf_tokenizer, numbers, LONGEST_RUN)


def _spread(data: Data, limit: int) -> list[int]:
    """Return examples from all through the data, whose beginning may not be like the rest."""
    return sorted({number * len(data.store) // limit for number in range(limit)})
