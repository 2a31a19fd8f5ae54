"""`train`: an outline, a network, the loop and the run's folder, put together."""

from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from padless.api.outlines import Outline, outline
from padless.api.readying import chosen, ready
from padless.api.results import evaluation, result_of, save_models
from padless.api.scoring import Scorer
from padless.api.supplies import Stored, Streamed
from padless.config.commands import TrainConfig
from padless.config.options import TrainingMachineOptions
from padless.encoding.tokenizer import Tokenizer
from padless.files.folders import open_folder
from padless.files.paths import cache_folder
from padless.files.ranks import local_rank
from padless.models import devices
from padless.optim.averaging import Copies
from padless.optim.scale import loss_scale
from padless.probing.probe import Verdict
from padless.training import checkpoints, loop
from padless.training.folder import claimed
from padless.training.profiling import profiled
from padless.training.ranks import joined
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
        built, updater, export, machine = ready(ours, run, ranks, device)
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
        about = checkpoints.Checkpoint(definition, chosen(machine, ranks, device), progress, 0, {})
        shape = (ranks.size, built.parallel.shards)
        yield Run(config, ours.tokenizer, data, seen, definition.steps, progress, *shape, built.verdict, iter(()))

        resumed = start.about if start and start.is_own else None
        with watch.listening():
            summary = partial(_summary, ours, built.verdict, seen, progress)
            ranks.first(lambda: run.begin(config, summary, progress, resumed.metrics_bytes if resumed else 0))
            ranks.first(ours.stores.upload)
            evaluate = evaluation(ours, run, Scorer(built, data.held_out, device, watch)) if data.held_out else None
            validation = Validation(
                config.eval, config.optimizer, built.parallel, copies, progress.evaluations, evaluate
            )
            events = loop.train(built.parallel, updater, progress, feed, seed=config.seed, validation=validation)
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
                save_models(validation, built, export, run)


def _progress(ours: Outline, machine: TrainingMachineOptions) -> loop.Progress:
    progress = ours.start.about.progress if ours.start else loop.Progress()
    if ours.start and not ours.start.is_own:
        goes_on = ours.definition.offset == ours.start.about.definition.offset
        progress = loop.Progress(progress.step, progress.scale, stream=progress.stream if goes_on else None)
    assert machine.precision
    return replace(progress, scale=loss_scale(ours.config.loss_scale, machine.precision, progress.scale))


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
