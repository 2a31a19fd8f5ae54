"""`train`: an outline, a network, the loop and the run's folder, put together."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from padless.api.networks import Built, build, whole_model
from padless.api.outlines import Outline, outline
from padless.api.scoring import Scorer, TextScorer
from padless.api.supplies import Stored, Streamed, used_tokenizer
from padless.config.options import METRICS, OF_TRANSLATIONS, TrainConfig, TrainingMachineOptions
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError
from padless.evaluation.choosing import best_of
from padless.evaluation.scores import Score
from padless.files.folders import open_folder
from padless.files.paths import cache_folder
from padless.files.ranks import local_rank
from padless.models import devices
from padless.models.export import Export, plan_export
from padless.models.layers import weight_count
from padless.models.weights import empty_model
from padless.optim.averaging import SMOOTHED, Copies
from padless.optim.scale import loss_scale
from padless.optim.thor import Thor
from padless.optim.updater import STATES, Updater
from padless.probing.probe import Verdict
from padless.training import checkpoints, loop, memory
from padless.training.folder import MODEL, RunFolder, claimed
from padless.training.parallel import shard_count
from padless.training.profiling import profiled
from padless.training.ranks import Ranks, joined
from padless.training.retention import check_space
from padless.training.saving import Event, Saver
from padless.training.validation import Validation
from padless.training.watch import Stopped, Watch


@dataclass(frozen=True)
class Run:
    """A run that has passed every check. It trains as `events` is read, and saves its model at their end."""

    config: TrainConfig  # With every default filled in.
    tokenizer: Tokenizer
    data: Stored | Streamed
    also_in_training: dict[str, int | None]  # Of each held-out set's examples. A stream cannot tell.
    steps: int
    progress: loop.Progress  # As it goes.
    ranks: int
    shards: int
    verdict: Verdict
    events: Iterator[Event]


def train(config: TrainConfig) -> Run | None:
    """None if `config.out` already holds this very run, finished. Nothing stays there unless `events` is read."""
    events = _train(config)
    run = next(events, None)
    return run and replace(run, events=events)


def _train(config: TrainConfig) -> Generator[Any]:
    """Yields the run, and then its events, so that the ranks and the folder are held from first to last."""
    device = devices.choose_device(config.machine.device)
    folder = open_folder(config.out, cache_folder(config.machine.cache_dir))
    with joined(device) as ranks, claimed(folder, ranks) as run:
        watch = Watch(ranks, config.checkpoints.seconds)
        if (ours := outline(config, run, ranks)) is None:
            return
        config, data, definition, start = ours.config, ours.data, ours.definition, ours.start
        built, updater, export, machine = _ready(ours, run, ranks, device)
        tensors, progress = checkpoints.state_of(built.model, updater.optimizer), _progress(ours, machine)
        if start and not start.is_own:
            ranks.each(lambda: checkpoints.load(start.path, tensors))
        copies = Copies(
            built.model, (f"best-{metric}" for metric in config.eval.metrics or ()), config.optimizer.smoothing
        )
        tensors |= copies.state()  # A fork begins these anew.
        if start and start.is_own:
            ranks.each(lambda: checkpoints.load(start.path, tensors))
        if start:
            ranks.each(lambda: None if local_rank() else folder.forget(checkpoints.CHECKPOINTS))
        numbers = range(progress.step + definition.offset, definition.steps + definition.offset)
        feed = data.feed(numbers, progress, built.layout, device, ranks, watch)
        config, seen = (
            replace(config, machine=machine),
            {n: data.also_trained(held) for n, held in data.held_out.items()},
        )
        about = checkpoints.Checkpoint(definition, _chosen(machine, ranks, device), progress, 0, {})
        shape = (ranks.size, built.parallel.shards)
        yield Run(config, ours.tokenizer, data, seen, definition.steps, progress, *shape, built.verdict, iter(()))

        resumed = start.about if start and start.is_own else None
        with watch.listening():
            summary = partial(_summary, ours, built.verdict, seen, progress)
            ranks.first(lambda: run.begin(config, summary, progress, resumed.metrics_bytes if resumed else 0))
            ranks.first(ours.stores.upload)
            evaluate = _evaluation(ours, run, Scorer(built, data.held_out, device, watch)) if data.held_out else None
            validation = Validation(
                config.eval, config.optimizer, built.parallel, copies, progress.evaluations, evaluate
            )
            events = loop.train(
                built.parallel,
                updater,
                progress,
                feed,
                seed=config.seed,
                validation=validation,
            )
            if machine.profile:
                events = profiled(events, len(numbers), folder, ranks.rank)
            saved, event = progress.step if resumed else 0, None
            saver = Saver(
                run,
                config.checkpoints,
                about,
                export,
                tensors,
                built.parallel,
                watch,
                saved,
                start.damaged if start else (),
            )
            for event in saver.following(run.recording(events)):
                yield event
            if not isinstance(event, Stopped):
                _save_models(validation, built, export, run)


def _ready(
    ours: Outline, run: RunFolder, ranks: Ranks, device: torch.device
) -> tuple[Built, Updater, Export, TrainingMachineOptions]:
    """All that needs memory, and the choices made for this machine. What cannot fit is refused before it is loaded."""
    config, source, data = ours.config, ours.source, ours.data
    empty, states = empty_model(source), STATES[config.optimizer.name] + bool(config.optimizer.smoothing)
    machine, shards = _machine(ours, empty, ranks, device), shard_count(config.machine, ranks.size)
    assert config.save_dtype and config.plan.max_length
    export = plan_export(source, empty, used_tokenizer(data, ours.tokenizer), data.stop_ids, config.save_dtype)
    ranks.each(lambda: memory.check_fit(config.model.name, empty, device, states, shards, ranks.size))
    ranks.first(
        lambda: check_space(
            run, config.checkpoints, weight_count(empty), states + len(config.eval.metrics or ()), export
        )
    )

    built = build(
        source,
        machine,
        device,
        ranks,
        config.plan.max_length,
        shards=shards,
        seed=config.seed,
        dropout=config.dropout,
        z_loss=config.z_loss,
        smoothing=config.label_smoothing,
        pairs=config.masking.next_sentence,
    )
    if is_thor := config.optimizer.name == "thor":  # Every row of a layer counts towards its factors.
        if built.layout.padded:
            raise UserError(
                f"{config.model.name}: is padded, as {built.verdict.reason}, and THOR would count the padding. "
                "Give another --optimizer."
            )
        built = replace(built, layout=replace(built.layout, few_sizes=False))
    updater = (Thor if is_thor else Updater)(built.model, config.optimizer, ours.definition.steps, built.parallel)
    tokens = machine.micro_tokens or memory.fit_micro_tokens(
        built.parallel, built.network, built.layout, device, data.longest
    )
    built = replace(built, layout=replace(built.layout, micro_tokens=tokens))
    return built, updater, export, replace(machine, micro_tokens=tokens, compile=built.compiled)


def _machine(ours: Outline, empty: Any, ranks: Ranks, device: torch.device) -> TrainingMachineOptions:
    """On the layout of its checkpoint, a run keeps what was chosen there, and so goes on bit for bit."""
    given = replace(ours.config.machine, device=device.type)  # type: ignore[arg-type]
    earlier, now = ours.start.about.machine if ours.start and ours.start.is_own else {}, _chosen(given, ranks, device)
    if earlier.get("layout") == now["layout"] and given.precision in (None, earlier["precision"]):
        given = replace(given, **{name: earlier[name] for name in now if now[name] is None})
    tokens = ours.data.step_tokens * (ours.definition.steps - ours.definition.first_step) // ranks.size
    compile = devices.compiling_pays(empty, device, tokens) if given.compile is None else given.compile
    return replace(
        given,
        precision=ranks.first(lambda: devices.choose_precision(given.precision, device, given.gpu_precision)),
        compile=compile,
    )


def _chosen(machine: TrainingMachineOptions, ranks: Ranks, device: torch.device) -> dict[str, Any]:
    kind = ranks.first(lambda: torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)
    layout = [kind, ranks.size, shard_count(machine, ranks.size), machine.activation_checkpointing]
    return {"layout": layout, **{name: getattr(machine, name) for name in ("precision", "micro_tokens", "compile")}}


def _progress(ours: Outline, machine: TrainingMachineOptions) -> loop.Progress:
    progress = ours.start.about.progress if ours.start else loop.Progress()
    if ours.start and not ours.start.is_own:
        goes_on = ours.definition.offset == ours.start.about.definition.offset
        progress = loop.Progress(progress.step, progress.scale, stream=progress.stream if goes_on else None)
    assert machine.precision
    return replace(progress, scale=loss_scale(ours.config.loss_scale, machine.precision, progress.scale))


def _evaluation(ours: Outline, run: RunFolder, scorer: Scorer) -> Callable[[int], Score]:
    config, metrics = ours.config, ours.config.eval.metrics or ()
    assert config.plan.max_length
    texts = TextScorer(
        scorer, ours.tokenizer, config.search, config.plan.max_length, ours.data.files, config.data.target_lang
    )

    def evaluate(step: int) -> Score:
        if {*metrics}.isdisjoint(OF_TRANSLATIONS) or (not step and config.model.from_scratch):  # That would be noise.
            return scorer.losses()
        return texts(metrics, config.eval.command, partial(run.write_translations, step))

    return evaluate


def _summary(ours: Outline, verdict: Verdict, seen: dict[str, int | None], progress: loop.Progress) -> dict[str, Any]:
    held_out = {
        name: {**asdict(data.account), "also_in_training": seen[name]} for name, data in ours.data.held_out.items()
    }
    return {
        "steps": ours.definition.steps,
        "model": result_of(ours.config, progress),
        "probe": asdict(verdict),
        **ours.data.account(),
        "held_out": held_out,
        "definition": asdict(ours.definition),
        "stores": ours.stores.pins(),
    }


def _save_models(validation: Validation, built: Built, export: Export, run: RunFolder) -> None:
    """The best by each metric, and then the result."""
    options = validation.options
    copies = {f"best-{metric}": f"best-{metric}" for metric in options.metrics or ()}
    for name, copy in (copies | {MODEL: f"best-{options.select}" if options.select in METRICS else SMOOTHED}).items():
        with validation.using(copy):
            built.parallel.ranks.first(partial(run.write_model, name, partial(export.save, whole_model(built))))


def result_of(config: TrainConfig, progress: loop.Progress) -> dict[str, Any]:
    """Which weights the run's model has, or would have if it ended now."""
    is_chosen = config.eval.select in METRICS and len(progress.evaluations) > 1
    step = best_of(progress.evaluations, config.eval.watched)["step"] if is_chosen else progress.step
    return {
        "step": step,
        "best_by": config.eval.select if is_chosen else None,
        "smoothed": bool(config.optimizer.smoothing),
    }
