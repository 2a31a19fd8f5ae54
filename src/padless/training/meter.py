"""A run's account of its time and its arithmetic."""

from contextlib import suppress
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from padless.batching.micro_batch import MicroBatch
from padless.batching.step import Step
from padless.distributed.clock import PARTS, Moment, seconds_between, wait_for
from padless.distributed.ranks import Ranks
from padless.models.balance import relative_load
from padless.models.devices import DTYPES
from padless.models.flops import Work, matrix_rate
from padless.training.model_setup import ReadyModel


class Meter:
    """Counts the work of the steps that this call runs. Making one starts the ranks' clock."""

    def __init__(self, model: ReadyModel, work: Work, ranks: Ranks) -> None:
        self._device = model.device
        self._dtype = DTYPES[model.packed.precision]
        self._work = work
        self._ranks = ranks
        self._flops = 0.0
        self._steps = 0
        self._tokens = 0
        self._computed_tokens = 0
        self._seconds = 0.0
        self._reader_waited = 0.0
        self._expert_load: NDArray[np.float64] | None = None
        ranks.clock.start(model.device)
        self._step_began = ranks.clock.lap()

    def start_step(self) -> None:
        self._step_began = self._ranks.clock.lap()

    def count(self, batch: MicroBatch) -> None:
        self._flops += self._work(batch) / self._ranks.context.size

    def end_step(self) -> tuple[Moment, Moment]:
        """Return when the step began and when it ends, which a GPU may not have reached yet."""
        return self._step_began, self._ranks.clock.lap()

    def finish_step(
        self, span: tuple[Moment, Moment], step: Step, expert_load: NDArray[np.float64] | None
    ) -> dict[str, float]:
        """Return the step's seconds, and where all time has gone since the step before, evaluation and saving too."""
        began, ended = span
        reader_waited = self._ranks.reading.clock.host_seconds["ranks"]
        parts = self._ranks.clock.take(ended, reader_waited - self._reader_waited)
        self._reader_waited = reader_waited
        seconds = seconds_between(began, ended)
        self._steps += 1
        self._tokens += step.tokens
        self._computed_tokens += step.computed_tokens
        self._seconds += seconds
        if expert_load is not None:
            self._expert_load = expert_load if self._expert_load is None else self._expert_load + expert_load
        return {"seconds": seconds} | {f"{part}_seconds": round(spent, 6) for part, spent in parts.items()}

    def expert_load(self) -> list[list[float]] | None:
        """Return, for each layer, each expert's tokens over the layer's mean. None if it is not counted."""
        return None if self._expert_load is None else relative_load(self._expert_load).round(4).tolist()

    def account(self) -> dict[str, Any]:
        """Return means over the ranks, all of which must call this. It is empty if no step has run."""
        if not self._steps:
            return {}
        clock = self._ranks.clock
        clock.enter("other")
        end = clock.lap()
        wait_for(end)
        clock.take(end)
        rate = 0.0
        with suppress(torch.OutOfMemoryError):
            rate = matrix_rate(self._device, self._dtype, seconds=min(1, 0.05 + self._seconds / 50))
        totals, flops, rates = zip(*self._ranks.all_gather_object((clock.totals, self._flops, rate)), strict=True)
        return {
            "steps": self._steps,
            "tokens": self._tokens,
            "computed_tokens": self._computed_tokens,
            "step_seconds": self._seconds,
            "seconds": {part: fmean(theirs[part] for theirs in totals) for part in PARTS},
            "of_ranks": {part: [theirs[part] for theirs in totals] for part in ("data", "ranks")},
            "flop_rate": fmean(flops) / self._seconds,
            "matrix_rate": fmean(rates),
        }
