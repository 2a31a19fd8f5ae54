"""A step's update is queued on the device, and its outcome is read later."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from padless.batching.step import Step
from padless.distributed.clock import Moment, wait_for
from padless.models.packed import Sums
from padless.training.run import Run
from padless.training.step_totals import DeviceTotals


class Withheld(Exception):
    """Raised on every rank: the device has left a sound step's update to the host, which must run that step again."""


@dataclass(frozen=True)
class QueuedStep:
    number: int
    step: Step
    learning_rate: float
    totals: DeviceTotals
    was_read_first: bool
    span: tuple[Moment, Moment]
    is_save_due: bool


class Updates:
    """At most one step is queued and not finished, so a step that finishes still has its own weights.

    A weight whose gradient is all zeros, as that of an expert that no token chose, is left alone. Fused optimizers can
    skip only a whole step, so that takes the host, which then reads the totals first. It does so in a run's first step
    and after one that had such a weight. If one comes unforeseen, the step is withheld, and all later are read first.
    Either way gives the same weights.
    """

    def __init__(self, run: Run) -> None:
        self.queued: QueuedStep | None = None
        self._run = run
        self._always_reads_first = run.model.device.type != "cuda" or not run.updater.skips_on_device
        self._expects_idle_weights = True

    @property
    def next_number(self) -> int:
        """The number of the step that is to be queued next."""
        return (self.queued.number if self.queued else self._run.state.step) + 1

    @property
    def may_finish_late(self) -> bool:
        """Whether the next step may begin before the queued one is finished."""
        run = self._run
        queued = self.queued
        assert queued
        is_awaited = queued.is_save_due or run.is_evaluation_due(queued.number) or queued.number == run.total_steps
        return not is_awaited and not queued.was_read_first

    def queue(self, step: Step, results: Sequence[Sums]) -> None:
        """Update the weights by the gradients that they hold. `results` are the sums of each micro-batch."""
        run = self._run
        updater = run.updater
        number = self.next_number
        run.ranks.clock.enter("optimizer")
        totals = DeviceTotals(run.model.parallel, results, updater.weights, run.scaler)
        reads_first = self._always_reads_first or self._expects_idle_weights
        if reads_first:
            self._update_from_host(totals, number)
        else:
            updater.update(totals.squared_norms, totals.loss_scale, skip=totals.is_irregular)
            totals.start_copy()
        run.model.parallel.clear_gradients()
        run.ranks.clock.enter("other")
        is_save_due = run.checkpointer.is_due(number)
        span = run.meter.end_step()
        self.queued = QueuedStep(number, step, updater.learning_rate, totals, reads_first, span, is_save_due)

    def _update_from_host(self, on_device: DeviceTotals, number: int) -> None:
        updater = self._run.updater
        totals = on_device.read()
        for index in totals.idle_weights:
            updater.weights[index].grad = None
        if totals.is_finite:
            updater.update(on_device.squared_norms, on_device.loss_scale)
            self._run.validation.snapshots.update_average(number)

    def finish(self) -> dict[str, Any]:
        """Wait for the queued step alone, and enter it in the run's state. Return what is logged of it."""
        run = self._run
        queued = self.queued
        assert queued
        self.queued = None
        step = queued.step
        wait_for(queued.span[1])
        totals = queued.totals.read()
        if totals.is_finite:
            self._expects_idle_weights = bool(totals.idle_weights)
        if totals.is_finite and not queued.was_read_first:
            if totals.idle_weights:
                self._always_reads_first = True
                raise Withheld
            with run.ranks.clock.during("optimizer"):
                run.validation.snapshots.update_average(queued.number)

        metrics = {
            "step": queued.number,
            "loss": totals.loss,
            "tokens": step.tokens,
            "computed_tokens": step.computed_tokens,
            "targets": step.targets,
            "lr": queued.learning_rate,
            "grad_norm": totals.grad_norm,  # Before clipping.
            "loss_scale": run.state.loss_scale.value,
            "skipped": not totals.is_finite,
        }
        run.state.finish_step(totals.loss, totals.next_scale, was_skipped=not totals.is_finite)
        run.state.stream = step.stream_state
        metrics |= run.meter.finish_step(queued.span, step, totals.expert_load)
        return metrics | totals.task_metrics(run.task, step, taken=metrics)
