"""The callback that tells how a run is going."""

from collections import deque
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from padless.reports.run_files import ADAPTER, MODEL
from padless.reports.scores import describe_score
from padless.reports.screens import Screen
from padless.reports.terminal import count, labelled
from padless.reports.timing import time_rows
from padless.training import narration
from padless.training.callbacks import Callback

if TYPE_CHECKING:
    from padless.training.trainer import Trainer


class ProgressCallback(Callback):
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)
        self._first_step = 1

    def on_train_begin(self, trainer: "Trainer") -> None:
        self._first_step = trainer.step + 1
        self._screen.show_rows(narration.opening_rows(trainer.run))
        self._screen.show_losses(narration.data_losses(trainer.run.resolved.data))

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        step = metrics["step"]
        if metrics["skipped"]:
            scale = f" at a loss scale of {metrics['loss_scale']:,.0f}" if metrics["loss_scale"] > 1 else ""
            self._screen.say(f"Step {step} made no update: its loss or gradient is not finite{scale}.")
        if step == self._first_step + 1:
            self._recent.clear()  # The first step warms up, and would skew the speed.
        self._recent.append(metrics)
        seconds = sum(recent["seconds"] for recent in self._recent)
        speed = sum(recent["tokens"] for recent in self._recent) / seconds
        left = timedelta(seconds=round((trainer.total_steps - step) * seconds / len(self._recent)))
        line = f"step {step}/{trainer.total_steps}  loss {metrics['loss']:.4f}  {speed:,.0f} tokens/s  {left} left"
        self._screen.show_progress(step, trainer.total_steps, line)

    def on_evaluate(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        self._screen.say(f"Held-out at step {metrics['step']}: {describe_score(metrics)}")
        for name, scores in metrics["sets"].items():
            self._screen.say(f"  {name}: {describe_score(scores)}")

    def on_train_end(self, trainer: "Trainer") -> None:
        run = trainer.run
        screen = self._screen
        screen.end_progress()
        stream_rows = narration.stream_rows(run.resolved.data)
        if stream_rows:
            screen.say(labelled(stream_rows))
        if run.state.skipped_steps:
            steps = count(run.state.skipped_steps, "step")
            screen.alert(f"{steps} made no update, for an overflow or a loss that was not finite.")
        if run.time:
            screen.say(labelled(time_rows(run.time)))
        if run.stopped:
            start = (
                f"the checkpoint of step {run.stopped.step}"
                if run.stopped.step
                else "the start, as no checkpoint was saved"
            )
            screen.alert(f"Stopped by {run.stopped.cause}. The same command goes on from {start}.")
            return
        folder = run.folder.folder
        adapter = f", and its adapter in {folder}/{ADAPTER}" if run.lora else ""
        screen.say("\n".join(narration.ending_lines(run)))
        screen.say(f"The model is in {folder}/{MODEL}{adapter}")

    def on_exception(self, trainer: "Trainer", error: BaseException) -> None:
        self._screen.end_progress()
