"""What a `train` command means, given what its --out already holds: a new run, a resumed one, or a fork."""

import shutil
from dataclasses import dataclass, replace
from typing import Any

from padless.config import defaults
from padless.config.commands import TrainConfig
from padless.config.options import MOST_EPOCHS, PlanOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.held_out import training_use
from padless.distributed.ranks import Ranks
from padless.errors import UserError, warn
from padless.files.paths import cache_folder
from padless.models.experts import balance_coefficient
from padless.models.finding import find_model
from padless.models.layers import positions_of
from padless.models.source import ModelSource
from padless.models.weights import empty_model
from padless.optim.schedules import learning_rate
from padless.planning.mixture import MixturePlan
from padless.training import checkpoints
from padless.training.checks import check_training, with_model_defaults
from padless.training.data_sources import Stored, Streamed, supply
from padless.training.folder import RunFolder
from padless.training.forks import parent_of, supply_fork, with_parents_vocabulary
from padless.training.identity import RunIdentity, check_same, fork_offset, inherit, left_to_fit, options_of
from padless.training.resuming import Earlier, Start, earlier_run, newest_whole, why_not_so_long
from padless.training.stores import Stores, fork_advice, with_pinned_vocabulary


@dataclass(frozen=True)
class Outline:
    config: TrainConfig  # With every default filled in, but for the machine's.
    source: ModelSource
    tokenizer: Tokenizer
    data: Stored | Streamed
    stores: Stores
    definition: RunIdentity
    start: Start | None


def outline(config: TrainConfig, run: RunFolder, ranks: Ranks) -> Outline | None:
    """None if the folder holds this very run, finished."""
    cache = cache_folder(config.machine.cache_dir)
    earlier = earlier_run(run, ranks)
    config = replace(config, from_checkpoint=config.from_checkpoint and config.from_checkpoint.rstrip("/"))
    start = parent = None
    if earlier:
        config = inherit(config, earlier.definition, fork=False)
    elif config.from_checkpoint:
        start = Start(*checkpoints.read_named(config.from_checkpoint, cache, ranks), is_own=False)
        parent = parent_of(start, inherit(config, start.about.definition, fork=True), cache, ranks)
        config = inherit(config, start.about.definition, fork=True, but=start.about.definition.fitted)
    fitted = left_to_fit(config)

    if not earlier:
        check_training(config, cache, parent.definition if parent else None)
    datas = config.sources or [config.data]
    model = config.model
    if earlier:
        model = with_pinned_vocabulary(config, run.folder, earlier.stores)
    elif parent:
        model = with_parents_vocabulary(config, parent)
    source, tokenizer = find_model(model, config.task, cache, config.data, datas, training_use(config))
    if not earlier:
        config = with_model_defaults(config, source)
    if config.lora.rank and source.options.from_scratch:
        raise UserError(
            f"{config.model.name} starts from random weights, which LoRA would freeze. Leave out --lora-rank."
        )
    empty = empty_model(source)
    positions, balance = positions_of(empty), balance_coefficient(empty)
    if earlier:
        stores, data = _supply_resumed(config, run, earlier, tokenizer, positions)
    elif parent:
        stores, data = supply_fork(config, parent, tokenizer, run.folder, positions)
        if _keeps_its_parents_plan(parent.definition, parent.inherited.plan, data):
            data = supply(replace(config, plan=parent.inherited.plan), stores, positions)
    else:
        stores = Stores(config, tokenizer, run.folder, {})
        data = supply(config, stores, positions)
    inputs = _inputs(source, tokenizer, data)
    if earlier:
        _check_found_again(run, earlier, stores, inputs)
    if any(theirs != inputs for theirs in ranks.run_on_all_ranks(lambda: inputs)):
        raise UserError("The ranks read different data or models. Give every machine the same files, or URLs.")
    model = replace(config.model, revision=source.revision, from_scratch=source.options.from_scratch)
    config = replace(
        config,
        model=model,
        plan=data.options,
        save_dtype=config.save_dtype or source.precision,
        lora=defaults.lora(config.lora),
    )

    first_step, offset = 0, config.skip_steps
    if earlier:
        first_step, offset = earlier.definition.first_step, earlier.definition.offset
        fitted = earlier.definition.fitted_after(options_of(config))
        balance = earlier.definition.balance
    if parent:
        first_step, balance = parent.start.about.progress.step, parent.definition.balance
        changes = parent.definition.changes(options_of(config), inputs)
        offset += fork_offset(parent.definition, first_step, str(config.from_checkpoint), changes)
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
    definition = RunIdentity(options_of(config), inputs, steps, first_step, offset, fitted, balance)

    if earlier:
        obstacle = why_not_so_long(steps, earlier, optimizer)
        check_same(str(run.folder), earlier.definition, definition, _newest(run, earlier), obstacle)
        if earlier.is_finished and steps == earlier.definition.steps:
            return None
        start = earlier.start or newest_whole(run.folder, earlier.saved, ranks)
    if balance != balance_coefficient(empty):
        warn("the run goes on as it began, without the balance loss that its config asks for. A new run has that loss.")
    if (warmup := optimizer.warmup_steps or 0) > steps:
        warn(
            f"warm-up outlasts the run: {warmup:,} steps of {steps:,}, so the rate only reaches "
            f"{steps / warmup:.2%} of --lr. Lower --warmup-steps."
        )
    if optimizer.schedule == "polynomial" and not learning_rate(steps, optimizer, steps) and optimizer.lr:
        warn(f"the rate is 0 after step {optimizer.decay_steps} of {steps}. Raise --decay-steps or --end-lr.")
    if held_out.command and not shutil.which(program := held_out.words[0]):
        warn(f"--score-command: {program} is no program here, so the first score will stop the run.")
    return Outline(config, source, tokenizer, data, stores, definition, start)


def _newest(run: RunFolder, earlier: Earlier) -> str | None:
    return f"{run.folder}/{checkpoints.name_of(earlier.saved[-1])}" if earlier.saved else None


def _supply_resumed(
    config: TrainConfig, run: RunFolder, earlier: Earlier, tokenizer: Tokenizer, positions: int | None
) -> tuple[Stores, Stored | Streamed]:
    stores = Stores(config, tokenizer, run.folder, earlier.stores, earlier.definition.stream_fingerprint)
    try:
        return stores, supply(config, stores, positions)
    except UserError as error:
        if not stores.lost:
            raise
        raise UserError(f"{stores.explain_loss(_newest(run, earlier))}\n{error}") from None


def _check_found_again(run: RunFolder, earlier: Earlier, stores: Stores, inputs: dict[str, Any]) -> None:
    """Refuse, by its cause, a change of data that a later padless may have made, and not the user."""
    before, newest = earlier.definition, _newest(run, earlier)
    if stores.lost and any(before.inputs[part] != inputs[part] for part in ("data", "held-out data")):
        raise UserError(stores.explain_loss(newest))
    is_old_stream = before.stream_fingerprint and run.earlier.get("padless_run") == 1
    if is_old_stream and stores.config.plan.stream and before.stream_fingerprint != inputs["data"][0]:
        raise UserError(
            f"{run.folder}: its stream began with other files: they have changed, or the padless that began it also "
            f"read some that are now left out. Name each file that it read, in order, or {fork_advice(newest)}"
        )


def _keeps_its_parents_plan(parent: RunIdentity, inherited: PlanOptions, data: Stored | Streamed) -> bool:
    """Whether a fork, planned with its own defaults, must be planned again: on the same data, it keeps its order."""
    is_same_data = data.digest == parent.inputs["data"] and inherited.max_length == parent.options["--max-length"]
    return is_same_data and bool(parent.fitted) and inherited != data.options


def _inputs(source: ModelSource, tokenizer: Tokenizer, data: Stored | Streamed) -> dict[str, Any]:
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
