"""`eval` and `verify`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from padless.config import defaults
from padless.config.commands import EvalConfig, VerifyConfig
from padless.data.preparing import unused
from padless.data.preparing.opening import open_data
from padless.data.preparing.prepare import demonstrated_within
from padless.data.store.copies import store_folder
from padless.distributed.ranks import Ranks, joined
from padless.errors import UserError, warn
from padless.files.inputs import SCORING
from padless.files.paths import cache_folder
from padless.files.strict_json import to_json
from padless.models.devices import borrowed, choose_device
from padless.models.finding import find_source, require_head, with_tokenizer
from padless.models.second import common_positions, with_teacher
from padless.planning.account import select
from padless.reports import ledger
from padless.reports.scores import describe_score
from padless.reports.settings import probe_rows
from padless.reports.terminal import labelled
from padless.tasks.registry import check_task_flags, find_task, task_of
from padless.tasks.task import HeldOutSet, Task
from padless.training.checks import unused_model_flags
from padless.training.evaluator import Evaluator, model_to_evaluate
from padless.training.held_out import HELD_OUT
from padless.training.memory import memory_advice
from padless.training.precomputed import Precomputed
from padless.training.precomputing import Precomputer, chunks_of
from padless.training.resolve import check_reference_fits, find_reference


@memory_advice()
def run_eval(config: EvalConfig, *, as_json: bool = False) -> None:
    cache = cache_folder(config.machine.cache_dir)
    task = _task_to_score(config, cache)
    check_task_flags(config, task)
    unused.refuse(unused_model_flags(config.model, config.data, cache) | unused.of_reading(config.data, cache))
    device = choose_device(config.machine.device)
    with borrowed(device), joined(device, config.machine.context_parallel) as ranks:
        source, tokenizer = with_tokenizer(find_source(config.model, task.model_kinds, cache), task.data, config.data)
        require_head(source)
        if source.options.from_scratch:
            warn(f"{config.model.name} is scored with random weights.")
        task = task.configured(config)
        task = task.configured(replace(config, **task.options_from_model(source, config.given)))  # type: ignore[arg-type]
        task = task.for_model(source)
        reference = find_reference(task, source, tokenizer, cache)
        if task.precomputes and not reference:
            raise UserError(
                "This loss compares the model with a reference. Give --reference-model, the model that it was tuned "
                "from, or a --loss that has none."
            )
        spec = task.data
        given_length = config.max_length or spec.trained_max_length(tokenizer)
        source = with_teacher(source, task.teacher, tokenizer, cache, given_length)
        positions = common_positions(source)
        options = demonstrated_within(config.data, given_length or positions, cache)
        store = open_data(spec, options, tokenizer, cache, SCORING)
        max_length = spec.max_length_for([store], given_length, positions)
        data = select(store, spec.store_splitter(store, max_length))
        files = None if store_folder(config.data.paths[0], cache) else config.data
        precomputed = Precomputed()
        if reference:
            check_reference_fits(reference, max_length)
            precomputer = Precomputer(task, reference, config.machine, device, ranks, max_length, cache)
            precomputed = precomputer(chunks_of([data]))
        model = model_to_evaluate(source, task, config.machine, device, ranks, max_length)
        model.check_groups(data.selection.splitter)
        sets = {HELD_OUT: HeldOutSet(data, files)}
        evaluator = Evaluator(task, model, tokenizer, sets, max_length, precomputed=precomputed)
        scores = evaluator.evaluate(task.generation_metrics)
    if as_json:
        print(to_json({**scores, "path": model.probe.path, "data": data.account.to_json()}))
        return
    rows = [
        *ledger.store_rows(data.account.ledger, data.account.store),
        *ledger.sequence_rows(data.account, "Scored"),
        *probe_rows(config.model.name, model.probe.to_json()),
        ("Score", describe_score(scores)),
        *scores["signatures"].items(),
    ]
    print(labelled(rows))


def _task_to_score(config: VerifyConfig, cache: Path) -> Task:
    """Return the task that was given or, where none was, that of a classifier."""
    if "--task" not in (*config.given, *config.changed()):
        with suppress(UserError):  # Whatever is wrong with the model is said when it is opened for its task.
            source = find_source(config.model, (), cache)
            if source.head:
                return task_of(source)
    return find_task(config.task)


def run_verify(config: VerifyConfig, *, as_json: bool = False) -> None:
    cache = cache_folder(config.machine.cache_dir)
    task = _task_to_score(config, cache).configured(config)
    check_task_flags(config, task)
    source = find_source(config.model, task.model_kinds, cache)
    source = with_teacher(source, task.teacher, None, cache, config.max_length)
    device = choose_device(config.machine.device)
    max_length = defaults.max_length(config.max_length, common_positions(source), task.data.max_length)
    with borrowed(device):
        result = model_to_evaluate(source, task, config.machine, device, Ranks(), max_length).probe.to_json()
    print(to_json(result) if as_json else labelled(probe_rows(config.model.name, result)))
