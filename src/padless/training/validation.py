"""When a run is scored, and what follows from its scores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from padless.config.options import HeldOutOptions, OptimizerOptions
from padless.distributed.parallelize import Parallel
from padless.optim.averaging import SMOOTHED, WeightSnapshots
from padless.reports.best import improvements, stalls
from padless.training.scores import Score


@dataclass(frozen=True)
class Validation:
    """All that it decides follows from the run's `evaluations`, so a resumed run decides the same."""

    options: HeldOutOptions
    schedule: OptimizerOptions
    parallel: Parallel
    copies: WeightSnapshots
    evaluations: list[dict[str, Any]]
    evaluate: Callable[[int], Score] | None = None

    def after(self, step: int, steps: int) -> Score | None:
        """The first step and the last are always scored."""
        done, every = self.evaluations, self.options.every
        is_due = not done or step == steps or (every and step % every == 0)
        if not self.evaluate or not is_due or (done and done[-1]["step"] == step):
            return None
        with self.parallel.ranks.clock.during("evaluation"), self.using(SMOOTHED):
            done.append({"step": step, **asdict(score := self.evaluate(step))})
            for metric in self.options.metrics or ():
                if improvements(done, metric)[-1:] == [True]:
                    self.copies.keep(f"best-{metric}")
        return score

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        with self.copies.using(name):
            try:
                yield
            finally:
                self.parallel.reshard()

    @property
    def is_over(self) -> bool:
        return bool(patience := self.options.patience) and self._stalls[-1] >= (patience or 0)

    @property
    def slowdown(self) -> float:
        """Of the plateau schedule's rate."""
        factor, patience = self.schedule.plateau_factor, self.schedule.plateau_patience
        return factor ** sum(run // patience for run in self._stalls) if factor and patience else 1.0

    @property
    def _stalls(self) -> list[int]:
        return stalls(self.evaluations, self.options.watched)
