"""When a run is evaluated, and what follows from its scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from padless.config.options import HeldOutOptions, OptimizerOptions
from padless.distributed.parallelize import Parallel
from padless.optim.averaging import WeightSnapshots
from padless.reports.best import improvements, stalls
from padless.tasks.task import Scores


@dataclass(frozen=True)
class Validation:
    """All that it decides follows from the run's `evaluations`, so a resumed run decides the same."""

    options: HeldOutOptions
    schedule: OptimizerOptions
    parallel: Parallel
    snapshots: WeightSnapshots
    evaluations: list[Scores]

    def is_due(self, step: int, total_steps: int) -> bool:
        """A run is always evaluated before its first step and after its last."""
        if not self.evaluations:
            return True
        if self.evaluations[-1]["step"] == step:
            return False
        every = self.options.every
        return step == total_steps or (every is not None and step % every == 0)

    def record(self, evaluation: Scores) -> None:
        """Add the scores of the weights that the model now holds, and keep those for each metric that they lead."""
        self.evaluations.append(evaluation)
        for metric in self.options.metrics or ():
            if improvements(self.evaluations, metric)[-1:] == [True]:
                self.snapshots.keep(f"best-{metric}")

    @contextmanager
    def using(self, snapshot: str) -> Iterator[None]:
        """Let the model hold this snapshot of its weights inside the block, if there is one."""
        with self.snapshots.using(snapshot):
            try:
                yield
            finally:
                self.parallel.reshard()

    @property
    def stops_early(self) -> bool:
        patience = self.options.patience
        return patience is not None and stalls(self.evaluations, self.options.watched)[-1] >= patience

    @property
    def lr_multiplier(self) -> float:
        """What the plateau schedule multiplies the learning rate by."""
        factor = self.schedule.plateau_factor
        patience = self.schedule.plateau_patience
        if not factor or not patience:
            return 1.0
        return factor ** sum(length // patience for length in stalls(self.evaluations, self.options.watched))
