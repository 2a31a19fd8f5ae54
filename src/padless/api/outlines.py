"""What a `train` command means, given what its --out already holds: a new run, a resumed one, or a fork."""

import shutil
from dataclasses import dataclass, replace
from typing import Any

from padless.api.settling import check_training, with_model_defaults
from padless.api.sources import find_model
from padless.api.stores import Stores, with_pinned_vocabulary
from padless.api.supplies import Stored, Streamed, supply
from padless.config import defaults
from padless.config.commands import TrainConfig
from padless.config.options import MOST_EPOCHS, PlanOptions
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError, warn
from padless.files.paths import cache_folder
from padless.models.layers import positions_of
from padless.models.source import Source
from padless.models.weights import empty_model
from padless.optim.schedules import rate
from padless.planning.mixture import MixturePlan
from padless.preparing.held_out import training_use
from padless.training import checkpoints
from padless.training.definition import Definition, check_same, fork_offset, inherit, left_to_fit, options_of
from padless.training.folder import RunFolder
from padless.training.ranks import Ranks
from padless.training.resuming import Start, earlier_run, newest_whole, why_not_so_long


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
    cache = cache_folder(config.machine.cache_dir)
    earlier = earlier_run(run, ranks)
    config = replace(config, from_checkpoint=config.from_checkpoint and config.from_checkpoint.rstrip("/"))
    start = inherited_plan = None
    if earlier:
        config = inherit(config, earlier.definition, fork=False)
    elif config.from_checkpoint:
        start = Start(*checkpoints.read_named(config.from_checkpoint, cache, ranks), is_own=False)
        inherited_plan = inherit(config, start.about.definition, fork=True).plan
        config = inherit(config, start.about.definition, fork=True, but=start.about.definition.fitted)
    fitted = left_to_fit(config)

    if not earlier:
        check_training(config, cache)
    datas = config.sources or [config.data]
    model = with_pinned_vocabulary(config, run.folder, earlier.stores) if earlier else config.model
    source, tokenizer = find_model(model, config.task, cache, config.data, datas, training_use(config))
    if not earlier:
        config = with_model_defaults(config, source)
    if config.lora.rank and source.options.from_scratch:
        raise UserError(
            f"{config.model.name} starts from random weights, which LoRA would freeze. Leave out --lora-rank."
        )
    positions = positions_of(empty_model(source))
    stores = Stores(config, tokenizer, run.folder, earlier.stores if earlier else {})
    newest = f"{run.folder}/{checkpoints.name_of(earlier.saved[-1])}" if earlier and earlier.saved else None
    try:
        data = supply(config, stores, positions)
    except UserError as error:
        if not stores.lost:
            raise
        raise UserError(f"{stores.explain_loss(newest)}\n{error}") from None
    if start and inherited_plan and _keeps_its_parents_plan(start.about.definition, inherited_plan, data):
        data = supply(replace(config, plan=inherited_plan), stores, positions)
    inputs = _inputs(source, tokenizer, data)
    if (
        earlier
        and stores.lost
        and any(earlier.definition.inputs[part] != inputs[part] for part in ("data", "held-out data"))
    ):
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

    first_step, offset = 0, config.skip_steps
    if earlier:
        first_step, offset = earlier.definition.first_step, earlier.definition.offset
        fitted = earlier.definition.fitted_after(options_of(config))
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
    definition = Definition(options_of(config), inputs, steps, first_step, offset, fitted)

    if earlier:
        check_same(str(run.folder), earlier.definition, definition, newest, why_not_so_long(steps, earlier, optimizer))
        if earlier.is_finished and steps == earlier.definition.steps:
            return None
        start = earlier.start or newest_whole(run.folder, earlier.saved, ranks)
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


def _keeps_its_parents_plan(parent: Definition, inherited: PlanOptions, data: Stored | Streamed) -> bool:
    """Whether a fork, planned with its own defaults, must be planned again: on the same data, it keeps its order."""
    is_same_data = data.digest == parent.inputs["data"] and inherited.max_length == parent.options["--max-length"]
    return is_same_data and bool(parent.fitted) and inherited != data.options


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
