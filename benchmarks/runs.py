"""What a contender is given for one training run, and the clock that times it."""

import resource
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.workloads import Sequence, Workload, read_steps


@dataclass(frozen=True)
class Setting:
    precision: str = "fp32"
    compile: str | None = None  # "layers", as padless compiles, or for a peer "model": Trainer's own torch_compile.
    batch: int | None = (
        None  # Sequences in a forward pass, on average; for TRL, rows or pairs. None leaves it to padless.
    )
    attention: str | None = None  # A peer's, by transformers' name for it.

    def __str__(self) -> str:
        parts = [self.precision]
        if self.batch:
            parts.append(f"batch {self.batch}")
        if self.attention:
            parts.append(self.attention)
        if self.compile:
            parts.append(f"compiled {self.compile}")
        return ", ".join(parts)


class Clock:
    """Measures the timed steps, and then profiles any that follow them."""

    def __init__(self, workload: Workload, device: str) -> None:
        self._workload = workload
        self._device = device
        self.steps = 0
        self.tokens = 0
        self.computed_tokens = 0
        self.seconds = 0.0
        self.peak_bytes = 0
        self.busy_seconds = 0.0  # For how long the GPU worked in the profiled steps.

    def train_began(self) -> None:
        if not self._workload.warm_steps:
            self._start()

    @contextmanager
    def adding(self) -> Iterator[None]:
        """Count the block's time too. It is for a pass over the data before the first step."""
        started = self._now()
        yield
        self.seconds += self._now() - started

    def count(self, tokens: int) -> None:
        """Add tokens that are all computed to the step that is under way."""
        if self._workload.timed.start <= self.steps < self._workload.timed.stop:
            self.tokens += tokens
            self.computed_tokens += tokens

    def step_ended(self) -> None:
        self.steps += 1
        if self.steps == self._workload.timed.start:
            self._start()
        elif self.steps == self._workload.timed.stop:
            self.seconds += self._now() - self._started
            self.peak_bytes = peak_bytes(self._device)
            if self._workload.profiled_steps:
                self._start_profiler()
        elif self.steps == self._workload.steps:
            self._stop_profiler()

    def _now(self) -> float:
        import torch

        if self._device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _start(self) -> None:
        import torch

        if self._device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self._started = self._now()

    def _start_profiler(self) -> None:
        import torch

        self._profiler = torch.profiler.profile(acc_events=True)
        self._profiler.start()

    def _stop_profiler(self) -> None:
        import torch

        self._now()
        self._profiler.stop()
        on_gpu = [event for event in self._profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        kernels = [event.time_range for event in on_gpu if not event.is_user_annotation]
        self.busy_seconds = covered((kernel.start, kernel.end) for kernel in kernels) / 1e6


@dataclass(frozen=True)
class Run:
    workload: Workload
    setting: Setting
    device: str
    model: Any  # Trained in place.
    store: Path
    out: Path
    clock: Clock

    @property
    def tokenizer_folder(self) -> Path:
        return self.store.parent / "model"

    @property
    def teacher_folder(self) -> Path:
        return self.store.parent / "teacher"

    def steps(self) -> list[list[Sequence]]:
        return read_steps(self.store)


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """Return the length of the intervals' union."""
    length = 0.0
    reached = float("-inf")
    for start, end in sorted(intervals):
        length += max(0, end - max(start, reached))
        reached = max(reached, end)
    return length


def peak_bytes(device: str) -> int:
    """Return the most that was allocated on a GPU, or else the most that this process has held."""
    import torch

    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
