"""Code that a `Trainer` calls as a run goes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from padless.training.trainer import Trainer


class Callback:
    """Override the methods that you need. They run on every rank, so check `trainer.rank` before writing anything.

    An exception in one ends `fit` as a crash would: the run goes on from its last checkpoint. To stop cleanly, call
    `trainer.request_stop()`.
    """

    def on_train_begin(self, trainer: "Trainer") -> None:
        """Called in each `fit` that has steps to run, once the model is ready and any checkpoint is loaded."""

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        """Called after each optimizer step. `metrics` is that step's line of metrics.jsonl."""

    def on_evaluate(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        """Called after each evaluation of the run's held-out data. `metrics` is its entry in run.json."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called once the run has saved its model, or has saved a checkpoint and stopped."""

    def on_exception(self, trainer: "Trainer", error: BaseException) -> None:
        """Called in place of `on_train_end` if `fit` is about to raise."""
