"""What a job means, given what its --out already holds: a new run, a resumed one, or a fork."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from padless.config import defaults
from padless.config.commands import TrainConfig
from padless.config.options import ModelOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.held_out import training_use
from padless.distributed.ranks import Ranks
from padless.errors import UserError, inform, warn
from padless.files.folders import Folder, fetched
from padless.files.inputs import Use
from padless.files.paths import cache_folder
from padless.models.balance import balance_coefficient, may_balance
from padless.models.finding import find_source, with_head, with_tokenizer
from padless.models.layers import positions_of
from padless.models.loaded import LoadedModel
from padless.models.probing.context_parallel import check_can_split
from padless.models.second import common_positions, find_second, with_teacher
from padless.models.source import ModelSource, is_preset
from padless.models.weights import empty_model
from padless.optim.schedules import learning_rate
from padless.tasks.registry import find_task
from padless.tasks.task import Task
from padless.training import checkpoints
from padless.training.checks import check_metrics, check_training, with_model_defaults
from padless.training.data_sources import DataRequest, DataSource, open_data_source
from padless.training.forks import Parent, open_fork_data, parent_of, parents_vocabulary
from padless.training.identity import RunIdentity, check_same, fork_offset, inherit, left_to_fit, options_of
from padless.training.job import Job
from padless.training.resuming import Earlier, Start, newest_whole, why_not_so_long
from padless.training.stores import Stores, fork_advice, learns_vocabulary, pinned_tokenizer


@dataclass(frozen=True)
class ResolvedRun:
    """All that can be known of a run before any weight is loaded."""

    config: TrainConfig  # With every default filled in, but for the machine's.
    task: Task
    source: ModelSource
    tokenizer: Tokenizer
    data: DataSource
    stores: Stores
    identity: RunIdentity
    start: Start | None = None  # The checkpoint that it goes on from.
    is_finished: bool = False  # The folder holds this very run, with its model.
    reference: ModelSource | None = None  # What runs `Task.precompute`, if not the starting model.


@dataclass(frozen=True)
class _History:
    """What came before a run: nothing, or one of these two."""

    earlier: Earlier | None = None  # The same run, which is resumed.
    parent: Parent | None = None  # Another run, which is forked.


def resolve_run(job: Job, folder: Folder, earlier: Earlier | None, ranks: Ranks) -> ResolvedRun:
    """Fill in the job's defaults, and open its data. Refuse it if `earlier`, the run in its folder, is another one."""
    cache = cache_folder(job.config.machine.cache_dir)
    config, history = _inherit(job.config, earlier, cache, ranks)
    parent = history.parent
    task = (job.task or find_task(config.task)).configured(config)
    fitted = left_to_fit(config)
    if earlier:
        check_metrics(config.eval, task)
    else:
        check_training(config, task, cache, parent.identity if parent else None)

    use = training_use(config)
    model = _with_learnt_vocabulary(config, task, folder, history)
    source, tokenizer = find_model_to_train(replace(config, model=model), task, cache, use, job.loaded)
    if not earlier:
        config = with_model_defaults(config, task, source)
        task = task.configured(config)
    task = task.for_model(source)
    empty = empty_model(source)
    balance = _balance(config, empty)
    reference = find_reference(task, source, tokenizer, cache)

    request = DataRequest.of(config, common_positions(source))
    stores, data = _open_data(request, Stores(task.data, tokenizer, cache, use, folder), history)
    task = task.for_data(data.spec)
    check_metrics(config.eval, task)
    source = with_head(source, task.head(source, data.ledgers), tokenizer, task.name)
    inputs = _input_digests(task, source, tokenizer, data)
    if reference:
        check_reference_fits(reference, data.max_length)
        inputs["reference model"] = reference.digest()
    if earlier:
        _check_found_again(folder, earlier, stores, inputs)
    if any(theirs != inputs for theirs in ranks.all_gather_object(inputs)):
        raise UserError("The ranks read different data or models. Give every machine the same files, or URLs.")

    config = replace(
        config,
        model=replace(config.model, revision=source.revision, from_scratch=source.options.from_scratch),
        plan=data.options,
        save_dtype=config.save_dtype or source.precision,
        lora=defaults.lora(config.lora),
    )
    identity = RunIdentity(options_of(config), inputs, 0, 0, config.skip_steps, fitted, balance)
    identity = _placed_in_history(identity, history, data, config.from_checkpoint)
    config = _with_schedule(config, task, identity, parent, has_held_out=bool(data.held_out))
    identity = replace(identity, options=options_of(config))
    run = ResolvedRun(config, task, source, tokenizer, data, stores, identity, parent.start if parent else None)
    run = replace(run, reference=reference)
    if earlier:
        run = _resumed(run, folder, earlier, ranks)
    if not run.is_finished:
        _warn_of_settings(run, balance)
    return run


def find_model_to_train(
    config: TrainConfig, task: Task, cache: Path, use: Use, loaded: LoadedModel | None = None
) -> tuple[ModelSource, Tokenizer]:
    """Return the model, grown to fit its tokenizer, and that tokenizer. A preset's may be learnt from the data."""
    model = config.model
    if is_preset(model.name):
        given = model.tokenizer and fetched(model.tokenizer, cache)
        model = replace(model, tokenizer=task.data.find_tokenizer(given, config.sources or [config.data], cache, use))
    source = find_source(model, task.model_kinds, cache, loaded)
    source, tokenizer = with_tokenizer(source, task.data, config.data, may_grow=True)
    source = with_teacher(source, task.teacher, tokenizer, cache, config.plan.max_length)
    for each in filter(None, (source, source.teacher)):  # Before any data is prepared.
        check_can_split(each, config.machine.context_parallel, config.plan.max_length)
    return source, tokenizer


def find_reference(task: Task, source: ModelSource, tokenizer: Tokenizer, cache: Path) -> ModelSource | None:
    """Return the model that the task names to run its `precompute`, if it names one."""
    name = task.reference_model
    return find_second("--reference-model", name, source, tokenizer, cache) if name else None


def check_reference_fits(reference: ModelSource, max_length: int) -> None:
    positions = positions_of(empty_model(reference))
    if positions and positions < max_length:
        raise UserError(
            f"--reference-model {reference.options.name} has {positions} positions, and sequences may have "
            f"{max_length} tokens. Give --max-length {positions}."
        )


def _balance(config: TrainConfig, model: PreTrainedModel) -> float:
    """Return the coefficient of the balance loss that the flag asks for, or else the model's config."""
    if config.balance_loss is None:
        return balance_coefficient(model)
    if config.balance_loss and not may_balance(model):
        raise UserError(
            f"--balance-loss would do nothing: {config.model.name} is no mixture of experts that predicts the next "
            "token. Leave it out."
        )
    return config.balance_loss


def _inherit(config: TrainConfig, earlier: Earlier | None, cache: Path, ranks: Ranks) -> tuple[TrainConfig, _History]:
    """Return the config with the values of the resumed or forked run for all that it leaves unsaid."""
    config = replace(config, from_checkpoint=config.from_checkpoint and config.from_checkpoint.rstrip("/"))
    if earlier:
        return inherit(config, earlier.identity, fork=False), _History(earlier=earlier)
    if not config.from_checkpoint:
        return config, _History()
    checkpoint, path = checkpoints.read_named(config.from_checkpoint, cache, ranks)
    theirs = checkpoint.identity
    parent = parent_of(Start(checkpoint, path, is_own=False), inherit(config, theirs, fork=True), cache, ranks)
    return inherit(config, theirs, fork=True, but=theirs.fitted), _History(parent=parent)


def _with_learnt_vocabulary(config: TrainConfig, task: Task, folder: Folder, history: _History) -> ModelOptions:
    if not learns_vocabulary(task.data, config.model, config.data):
        return config.model
    if history.earlier:
        return replace(config.model, tokenizer=pinned_tokenizer(folder, history.earlier.stores))
    if history.parent:
        return replace(config.model, tokenizer=parents_vocabulary(history.parent))
    return config.model


def _open_data(request: DataRequest, stores: Stores, history: _History) -> tuple[Stores, DataSource]:
    if history.parent:
        return open_fork_data(request, history.parent, stores)
    earlier = history.earlier
    if earlier is None:
        return stores, open_data_source(request, stores)
    stores = replace(stores, pinned=earlier.stores, fingerprint=earlier.identity.stream_fingerprint)
    try:
        return stores, open_data_source(request, stores)
    except UserError as error:
        if not stores.lost:
            raise
        assert stores.folder
        raise UserError(f"{stores.explain_loss(earlier.newest_checkpoint(stores.folder))}\n{error}") from None


def _input_digests(task: Task, source: ModelSource, tokenizer: Tokenizer, data: DataSource) -> dict[str, Any]:
    digests = task.data.digests(tokenizer, data.eval_options.document_end)
    has_chats = any(ledger.chats for ledger in data.ledgers)
    inputs = {
        "starting model": source.digest(),
        "vocabulary": digests["vocabulary"],
        "chat template": digests["chat template"] if has_chats else None,
        "data": data.digest,
        "held-out data": {name: held_out.data.store.manifest.digest for name, held_out in data.held_out.items()},
    }
    if source.teacher:
        inputs["teacher"] = source.teacher.digest()
    if not source.kind.has_vocabulary_head:
        inputs["set of labels"] = source.head_settings.get("id2label")
    if task.identity() or task.data.identity():
        inputs["task"] = [task.identity(), task.data.identity()]
    return inputs


def _check_found_again(folder: Folder, earlier: Earlier, stores: Stores, inputs: dict[str, Any]) -> None:
    """Refuse, by its cause, a change of data that a later padless may have made, and not the user."""
    before = earlier.identity
    newest = earlier.newest_checkpoint(folder)
    if stores.lost and any(before.inputs[part] != inputs[part] for part in ("data", "held-out data")):
        raise UserError(stores.explain_loss(newest))
    is_old_stream = before.stream_fingerprint and earlier.summary_format == 1
    is_stream = isinstance(inputs["data"][0], str)
    if is_old_stream and is_stream and before.stream_fingerprint != inputs["data"][0]:
        raise UserError(
            f"{folder}: its stream began with other files: they have changed, or the padless that began it also "
            f"read some that are now left out. Name each file that it read, in order, or {fork_advice(newest)}"
        )


def _placed_in_history(new: RunIdentity, history: _History, data: DataSource, checkpoint: str | None) -> RunIdentity:
    """Return the identity with the steps at which the run begins and ends, and its place in the order of the data."""
    identity = new
    if history.earlier:
        before = history.earlier.identity
        fitted = before.fitted_after(new.options)
        identity = replace(
            new, first_step=before.first_step, offset=before.offset, fitted=fitted, balance=before.balance
        )
    if history.parent:
        parent = history.parent.identity
        first_step = history.parent.start.checkpoint.state.step
        changes = parent.changes(new.options, new.inputs)
        offset = new.offset + fork_offset(parent, first_step, str(checkpoint), changes)
        balance = new.balance if "--balance-loss" in changes else parent.balance
        identity = replace(new, first_step=first_step, offset=offset, balance=balance)
    steps = data.last_step(identity.offset)
    if steps <= identity.first_step and not history.earlier:
        raise UserError(
            f"No step is left after step {identity.first_step}, where this run would begin. Raise --steps or --epochs."
        )
    return replace(identity, steps=steps)


def _with_schedule(
    config: TrainConfig, task: Task, identity: RunIdentity, parent: Parent | None, *, has_held_out: bool
) -> TrainConfig:
    """Return the config with the defaults that depend on the run's length: the optimizer's and the evaluation's."""
    steps = identity.steps
    optimizer = defaults.optimizer(
        config.optimizer,
        task.optimizer_defaults,
        from_scratch=config.model.from_scratch,
        steps=steps,
        lora=bool(config.lora.rank),
    )
    is_resized_fork = parent is not None and steps != parent.identity.steps
    if (
        is_resized_fork
        and optimizer.schedule == "wsd"
        and optimizer.decay_steps
        and "--decay-steps" not in config.given
    ):
        decay_steps = min(optimizer.decay_steps, steps - identity.first_step)  # Or the rate would drop at once.
        optimizer = replace(optimizer, decay_steps=decay_steps)
    held_out = defaults.held_out(config.eval, task.default_metrics, optimizer.schedule, steps, is_there=has_held_out)
    return replace(config, optimizer=optimizer, eval=held_out)


def _resumed(run: ResolvedRun, folder: Folder, earlier: Earlier, ranks: Ranks) -> ResolvedRun:
    obstacle = why_not_so_long(run.identity.steps, earlier, run.config.optimizer)
    check_same(str(folder), earlier.identity, run.identity, earlier.newest_checkpoint(folder), obstacle)
    if earlier.is_finished and run.identity.steps == earlier.identity.steps:
        return replace(run, is_finished=True)
    return replace(run, start=earlier.start or newest_whole(folder, earlier.saved, ranks))


def _warn_of_settings(run: ResolvedRun, configs_balance: float) -> None:
    optimizer = run.config.optimizer
    held_out = run.config.eval
    steps = run.identity.steps
    warmup = optimizer.warmup_steps or 0
    if run.identity.balance != configs_balance:
        warn("the run goes on as it began, without the balance loss that its config asks for. A new run has that loss.")
    if run.source.has_new_head and not run.start and not run.config.model.from_scratch:
        had = "a head for other labels" if run.source.head else "no head for this task"
        inform(f"{run.config.model.name} has {had}, so it gets a new one, drawn from the seed.")
    if run.source.four_bit and not run.start:
        inform(f"{run.config.model.name} is saved in 4 bits. The result's model is saved in {run.config.save_dtype}.")
    if warmup > steps:
        warn(
            f"warm-up outlasts the run: {warmup:,} steps of {steps:,}, so the learning rate only reaches "
            f"{steps / warmup:.2%} of --lr. Lower --warmup-steps."
        )
    if optimizer.schedule == "polynomial" and optimizer.lr and not learning_rate(steps, optimizer, steps):
        warn(f"the learning rate is 0 after step {optimizer.decay_steps} of {steps}. Raise --decay-steps or --end-lr.")
    if held_out.command and not shutil.which(held_out.words[0]):
        warn(f"--score-command: {held_out.words[0]} is no program here, so the first score will stop the run.")
