"""Metrics for TensorBoard, Weights & Biases and MLflow. Each has a thread, so none can stop or stall a run."""

import math
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePosixPath
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal

from padless.errors import UserError, cause, need_extra, warn
from padless.files.folders import Folder
from padless.redaction import redacted
from padless.reports.runs import flattened, settings_of
from padless.training.callbacks import Callback

if TYPE_CHECKING:
    from padless.training.trainer import Trainer

Status = Literal["FINISHED", "KILLED", "FAILED"]  # How a run ended, in MLflow's words.
PATIENCE = 30  # Seconds that a run's end waits for its trackers.
RUN_ID = "tracker-id"  # A file, by which a resumed run goes on as the same run in its trackers.
Points = list[tuple[int, dict[str, float]]]
Log = Callable[[Points], None]


@dataclass
class _Run:
    folder: Folder
    id: str
    settings: dict[str, Any]
    step: int  # After which it goes on.
    status: Status = "FINISHED"

    @property
    def name(self) -> str:
        return PurePosixPath(str(self.folder)).name or self.folder.local.resolve().name


@contextmanager
def _tensorboard(run: _Run) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(points: Points) -> None:
        for step, values in points:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

    local = run.folder.local / "tensorboard"
    with SummaryWriter(str(local), purge_step=run.step and run.step + 1, flush_secs=10) as writer:
        yield log
    for file in local.iterdir():
        run.folder.send(file, f"{local.name}/{file.name}")


@contextmanager
def _wandb(run: _Run) -> Iterator[Log]:
    import wandb

    def log(points: Points) -> None:
        for step, values in points:
            wandb_run.log(values, step=step)

    # It neither takes over the terminal, nor waits there for a key.
    settings = wandb.Settings(console="off", quiet=True, login_timeout=1, finish_timeout=PATIENCE)
    if redacted(sys.argv) != sys.argv:
        settings.x_disable_meta = True  # Its metadata has the command line.
    defaults = {"project": "padless", "name": run.name, "dir": run.folder.local}
    unset: dict[str, Any] = {key: value for key, value in defaults.items() if f"WANDB_{key.upper()}" not in os.environ}
    wandb_run = wandb.init(
        id=run.id, resume="allow", reinit="create_new", config=run.settings, settings=settings, **unset
    )
    yield log
    wandb_run.finish(exit_code=0 if run.status == "FINISHED" else 1)


@contextmanager
def _mlflow(run: _Run) -> Iterator[Log]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    def log(points: Points) -> None:
        now = int(time.time() * 1000)
        metrics = []
        for step, values in points:
            for name, value in values.items():
                metrics.append(Metric(re.sub(r"[^\w/\- ]", "_", name), value, now, step))
        client.log_batch(run_id, metrics)

    client = MlflowClient()
    experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "padless")
    experiment = client.get_experiment_by_name(experiment_name)
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(experiment_name)
    earlier = client.search_runs([experiment_id], f"tags.padless = '{run.id}'")
    if earlier:
        run_id = earlier[0].info.run_id
        client.update_run(run_id, "RUNNING")
    else:
        run_id = client.create_run(experiment_id, tags={"padless": run.id}, run_name=run.name).info.run_id
        client.log_batch(run_id, params=[Param(key, str(value)[:6000]) for key, value in run.settings.items()])
    yield log
    client.set_terminated(run_id, run.status)


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}


def check_trackers(names: Iterable[str]) -> None:
    for name in names:
        need_extra(name, name, f"--trackers {name}")


class TrackerCallback(Callback):
    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(dict.fromkeys(names))
        self._run: _Run | None = None
        self._queues: dict[threading.Thread, SimpleQueue[Any]] = {}

    def on_train_begin(self, trainer: "Trainer") -> None:
        folder = trainer.run.folder.folder
        step = trainer.run.checkpointer.saved_step
        self._run = _Run(folder, _run_id(folder, step), settings_of(trainer.run.config), step)
        for name in self._names:
            queue = SimpleQueue[Any]()
            thread = threading.Thread(target=_serve, name=name, args=(name, self._run, queue), daemon=True)
            self._queues[thread] = queue
            thread.start()

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        step = metrics.pop("step")
        self._send(step, {"train": metrics | {"tokens_per_second": metrics["tokens"] / metrics["seconds"]}})

    def on_evaluate(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        step = metrics.pop("step")
        self._send(step, {"eval": metrics})

    def on_train_end(self, trainer: "Trainer") -> None:
        self._close("KILLED" if trainer.run.stopped else "FINISHED")

    def on_exception(self, trainer: "Trainer", error: BaseException) -> None:
        self._close("FAILED" if isinstance(error, Exception) else "KILLED")

    def _send(self, step: int, tree: dict[str, Any]) -> None:
        values = {}
        for name, value in flattened(tree, "/").items():
            if isinstance(value, int | float) and math.isfinite(value):
                values[name] = float(value)
        for thread, queue in self._queues.items():
            if thread.is_alive():
                queue.put((step, values))

    def _close(self, status: Status) -> None:
        if self._run is None:
            return
        self._run.status = status
        self._run = None
        deadline = time.monotonic() + PATIENCE
        for queue in self._queues.values():
            queue.put(None)
        for thread in self._queues:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                warn(f"{thread.name} has not answered for {PATIENCE} seconds, and may lack some of the metrics.")


def _run_id(folder: Folder, step: int) -> str:
    """Return the id that a resumed run has had, or else a new one."""
    new = secrets.token_hex(8)
    with suppress(UserError, OSError):
        earlier = folder.read(RUN_ID) if step else None
        if earlier:
            return earlier.decode(errors="replace")
        folder.write(RUN_ID, new.encode())
    return new


def _serve(name: str, run: _Run, queue: SimpleQueue[Any]) -> None:
    """All that has queued up goes in one call, so a slow tracker does not fall ever further behind."""
    has_failed = False

    def note(error: Exception) -> None:
        nonlocal has_failed
        if not has_failed:
            warn(f"{name} failed ({cause(error)}). The run goes on, and metrics.jsonl has every step.")
        has_failed = True

    try:
        with _TRACKERS[name](run) as log:
            items: list[Any] = []
            while None not in items:
                items = [queue.get(), *(queue.get() for _ in range(queue.qsize()))]
                try:
                    log(list(takewhile(bool, items)))
                except Exception as error:
                    note(error)
    except Exception as error:  # Each has exceptions of its own.
        note(error)
