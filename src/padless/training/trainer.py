"""`train`: an outline, a network, the loop and the run's folder, put together."""

from collections.abc import Generator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from padless.config.commands import TrainConfig
from padless.config.options import TrainingMachineOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.distributed.ranks import joined
from padless.errors import warn
from padless.files.folders import Folder, open_folder
from padless.files.paths import cache_folder
from padless.files.ranks import local_rank, world_size
from padless.files.urls import is_url
from padless.models import devices
from padless.models.probing.probe import ProbeResult
from padless.optim.averaging import WeightSnapshots
from padless.optim.scale import loss_scale
from padless.optim.schedules import learning_rate
from padless.training import checkpoints
from padless.training import state as loop
from padless.training.checkpointer import Event, Saver, failing_together
from padless.training.data_sources import Stored, Streamed, held_out_accounts
from padless.training.evaluator import Scorer
from padless.training.folder import claimed
from padless.training.meter import Meter
from padless.training.profiling import profiled
from padless.training.resolve import Outline, outline
from padless.training.results import evaluation, result_of, save_models
from padless.training.setup import Ready, chosen, ready
from padless.training.stopping import Stopped, Watch
from padless.training.trackers import check_trackers, tracked
from padless.training.validation import Validation


@dataclass(frozen=True)
class Run:
    """A run that has passed every check. It trains as `events` is read, and saves its model at their end."""

    config: TrainConfig  # With every default filled in.
    tokenizer: Tokenizer
    data: Stored | Streamed
    also_in_training: dict[str, int | None]  # Of each held-out set's examples. A stream cannot tell.
    steps: int
    offset: int  # Step n trains on the plan's step n + offset.
    highest_rate: float | None  # Of a fork, whose schedule may be past its peak.
    progress: loop.TrainerState  # As it goes.
    ranks: int
    shards: int
    verdict: ProbeResult
    lora: dict[str, Any] | None  # What is trained, and how the rest is kept.
    watch: Watch
    events: Generator[Event] = field(default_factory=lambda: (event for event in list[Event]()))
    time: dict[str, Any] = field(default_factory=dict)  # Where it went, once the events have ended.


def train(config: TrainConfig) -> Run | None:
    """None if `config.out` already holds this very run, finished. Nothing stays there unless `events` is read."""
    events = _train(config)
    run = next(events, None)
    return run and replace(run, events=events)


def _train(config: TrainConfig) -> Generator[Any]:
    """Yields the run, and then its events, so that the ranks and the folder are held from first to last."""
    check_trackers(config)
    if world_size() == 1 and config.machine.shard:
        warn("--shard does nothing in one process. Start with torchrun to spread the model.")
    device = devices.choose_device(config.machine.device)
    folder = open_folder(config.out, cache_folder(config.machine.cache_dir))
    with devices.borrowed(device), joined(device) as ranks, claimed(folder, ranks) as out:
        watch = Watch(ranks, config.checkpoints.seconds)
        if (ours := outline(config, out, ranks)) is None:
            return
        made, data, definition = ready(ours, out, ranks, device), ours.data, ours.definition
        built, config, progress = made.built, replace(ours.config, machine=made.machine), _progress(ours, made.machine)
        tensors, copies = _state(ours, made, folder)
        numbers = range(progress.step + definition.offset, definition.steps + definition.offset)
        feed = data.feed(numbers, progress, built.layout, device, ranks, watch)
        batches = failing_together(feed, ranks, is_stream=config.plan.stream)
        seen = {name: data.also_trained(held) for name, held in data.held_out.items()}
        base = config.model.name if is_url(config.model.name) else ours.source.address
        adapter = built.adapter
        lora = {"base": base, "rows": adapter.rows, "settings": adapter.settings} if adapter else None
        machine = chosen(made.machine, ranks, device)
        about = checkpoints.Checkpoint(definition, machine, progress, 0, {}, ours.stores.pins(), lora)
        run = Run(
            config=config,
            tokenizer=ours.tokenizer,
            data=data,
            also_in_training=seen,
            steps=definition.steps,
            offset=definition.offset,
            highest_rate=_highest_rate(ours),
            progress=progress,
            ranks=ranks.size,
            shards=built.parallel.shards,
            verdict=built.verdict,
            lora=made.lora,
            watch=watch,
        )
        yield run
        resumed = ours.start if ours.start and ours.start.is_own else None
        with watch.listening(), checkpoints.quiet_when_alone():
            kept = resumed.about.metrics_bytes if resumed else 0
            ranks.run_on_rank_zero(lambda: out.begin(config, partial(_summary, ours, run), progress, kept))
            ranks.run_on_rank_zero(ours.stores.upload)
            evaluate = evaluation(ours, out, Scorer(built, data.held_out, device, watch)) if data.held_out else None
            validation = Validation(
                config.eval, config.optimizer, built.parallel, copies, progress.evaluations, evaluate
            )
            meter = Meter(built, made.work, device)
            steps = loop.train(built.parallel, made.updater, progress, batches, seed=config.seed, validation=validation)
            steps = profiled(steps, len(numbers), folder, ranks.rank) if config.machine.profile else steps
            saved, damaged = (progress.step, resumed.damaged) if resumed else (0, ())
            saver = Saver(out, config.checkpoints, about, made.export, tensors, built.parallel, watch, saved, damaged)
            with tracked(config, folder, saved, is_on=not ranks.rank) as tracking:
                event = None
                for event in saver.following(out.recording(tracking(meter.counting(steps)))):
                    yield event
                if not isinstance(event, Stopped):
                    with ranks.clock.during("saving"):
                        save_models(ours, validation, built, made.export, out, progress.step)
                    saver.tidy()
                run.time.update(meter.account(config))
                out.update_summary()


def _highest_rate(ours: Outline) -> float | None:
    """Return the highest learning rate that a fork has ahead of it, or None for any other run."""
    options, definition = ours.config.optimizer, ours.definition
    if not definition.first_step:
        return None
    end_of_warmup = min(options.warmup_steps or 0, definition.steps)
    return learning_rate(max(definition.first_step + 1, end_of_warmup), options, definition.steps)


def _state(ours: Outline, made: Ready, folder: Folder) -> tuple[dict[str, Tensor], WeightSnapshots]:
    """All the tensors that a checkpoint holds, with the values of any that the run starts from."""
    config, start, ranks = ours.config, ours.start, made.built.parallel.ranks
    tensors = checkpoints.state_of(made.built.model, made.updater.optimizer)
    copies = WeightSnapshots(
        made.built.model, (f"best-{metric}" for metric in config.eval.metrics or ()), config.optimizer.smoothing
    )
    if start:
        ranks.run_on_all_ranks(lambda: checkpoints.load(start.path, tensors | (copies.state() if start.is_own else {})))
        ranks.run_on_all_ranks(lambda: None if local_rank() else folder.forget(checkpoints.CHECKPOINTS))
    if start and not start.is_own:
        copies.begin_anew()
    return tensors | copies.state(), copies


def _progress(ours: Outline, machine: TrainingMachineOptions) -> loop.TrainerState:
    progress = ours.start.about.progress if ours.start else loop.TrainerState()
    if ours.start and not ours.start.is_own:
        goes_on = ours.definition.offset == ours.start.about.definition.offset
        progress = loop.TrainerState(progress.step, progress.scale, stream=progress.stream if goes_on else None)
    assert machine.precision
    return replace(progress, scale=loss_scale(ours.config.loss_scale, machine.precision, progress.scale))


def _summary(ours: Outline, run: Run) -> dict[str, Any]:
    return {
        "steps": run.steps,
        "ranks": run.ranks,
        "model": result_of(run.config, run.progress),
        "probe": asdict(run.verdict),
        "lora": run.lora,
        "time": run.time,
        **run.data.account(),
        "held_out": held_out_accounts(run.data, run.also_in_training),
        "definition": asdict(ours.definition),
        "stores": ours.stores.pins(),
    }
