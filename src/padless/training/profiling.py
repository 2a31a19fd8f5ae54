"""The callback that writes a `torch.profiler` trace of a few steps."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from padless.errors import inform
from padless.training.callbacks import Callback

if TYPE_CHECKING:
    from padless.training.trainer import Trainer

PROFILED_STEPS = 3


class ProfilerCallback(Callback):
    """The first step warms up, and is left out unless it is the only one."""

    def __init__(self) -> None:
        self._profiler: torch.profiler.profile | None = None
        self._start_after = 0

    def on_train_begin(self, trainer: "Trainer") -> None:
        self._start_after = min(trainer.step + 1, trainer.total_steps - 1)
        self._start_if_due(trainer)

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        self._start_if_due(trainer)
        if trainer.step == min(self._start_after + PROFILED_STEPS, trainer.total_steps):
            self._write(trainer)

    def on_train_end(self, trainer: "Trainer") -> None:
        self._write(trainer)

    def on_exception(self, trainer: "Trainer", error: BaseException) -> None:
        if self._profiler:
            self._profiler.stop()

    def _start_if_due(self, trainer: "Trainer") -> None:
        if trainer.step == self._start_after:
            self._profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()

    def _write(self, trainer: "Trainer") -> None:
        profiler = self._profiler
        if profiler is None:
            return
        self._profiler = None
        profiler.stop()
        folder = trainer.run.folder.folder
        name = f"trace-rank-{trainer.rank}.json"
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "trace.json")
            profiler.export_chrome_trace(str(file))
            folder.write(name, file.read_bytes())
        inform(f"The trace is in {folder}/{name}. Perfetto and chrome://tracing open it.")
