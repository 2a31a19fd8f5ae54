"""When checkpoints are saved, in the background."""

import copy
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from padless.config.options import CheckpointOptions
from padless.distributed.parallelize import Parallel
from padless.distributed.ranks import Ranks
from padless.errors import UserError, cause, described, warn
from padless.models.export import Export
from padless.tasks.translation.scores import ScoringFailed
from padless.training import checkpoints
from padless.training.checkpoints import Checkpoint
from padless.training.folder import RunFolder
from padless.training.retention import prune
from padless.training.state import Evaluated, Stepped, TrainerState
from padless.training.stopping import Stopped, Watch

LONGEST_PAUSE = 600  # Seconds between the attempts at a save that keeps failing.

Event = Stepped | Evaluated | Stopped
Item = TypeVar("Item")


class DataFailed(UserError):
    """The data cannot be read on. It is raised on every rank, so that the run can still be saved."""


def failing_together(feed: Iterable[tuple[Any, Any]], ranks: Ranks, *, is_stream: bool) -> Iterable[tuple[Any, Any]]:
    """Return the same steps and micro-batches, with their errors as `DataFailed` wherever all ranks can learn of them.

    A stream's ranks meet before each step. Those of a store do not, and would be waiting for gradients.
    """

    def sharing_errors(items: Iterable[Item]) -> Iterator[Item]:
        try:
            yield from items
        except DataFailed:
            raise
        except (UserError, OSError) as error:
            failure = DataFailed(described(error))
            ranks.all_gather_object(failure)  # In place of this rank's part of the step. The others raise it too.
            raise failure from None

    if ranks.size > 1 and not is_stream:
        return feed
    return ((step, sharing_errors(batches)) for step, batches in sharing_errors(feed))


class Saver:
    """Every rank makes the same calls. Where a clock decides, it is rank 0's, through the watch."""

    def __init__(
        self,
        run: RunFolder,
        options: CheckpointOptions,
        about: Checkpoint,
        export: Export,
        tensors: dict[str, Tensor],
        parallel: Parallel,
        watch: Watch,
        saved: int,
        damaged: Iterable[int],
    ) -> None:
        """`about.progress` and `tensors` are the live ones. `saved` is the step of the newest whole checkpoint."""
        self._run, self._options, self._about, self._export = run, options, about, export
        self._ranks, self._watch, self._saved = parallel.ranks, watch, saved
        # The copies of the model share the writing, by size, so that each stages only a part on its host.
        names = sorted(tensors, key=lambda name: -tensors[name].numel())[parallel.copy :: parallel.copies]
        self._tensors = {name: tensors[name] for name in names}
        self._begun, self._failures, self._damaged = 0, 0, set(damaged)
        self._latest, self._due = saved, time.monotonic() + 60 * options.save_minutes
        self._pending: Future[str | None] | None = None

    def following(self, events: Iterable[Stepped | Evaluated]) -> Iterator[Event]:
        """Pass the loop's events on, and save after its last step, when it is stopped, or when its data fails."""
        progress = self._about.progress
        stopped: Stopped | UserError | None = None
        # A new thread would reach for the first GPU, whichever is this rank's.
        gpu = next((tensor.device for tensor in self._tensors.values() if tensor.is_cuda), None)
        with ThreadPoolExecutor(1, "padless-save", partial(torch.cuda.set_device, gpu) if gpu else None) as thread:
            try:
                for event in events:
                    if self._is_due(event):
                        with self._ranks.clock.during("saving"):
                            self._collect()
                            self._pending = thread.submit(self._write, *self._snapshot(copied=True))
                    elif not self._ranks.rank and time.monotonic() > self._due:
                        self._watch.saves_wanted = self._begun + 1
                    if self._pending and self._pending.done():
                        self._collect()
                    yield event
            except (Stopped, ScoringFailed, DataFailed) as stop:
                stopped = stop
            self._ranks.clock.enter("saving")
        self._collect()
        if self._saved != progress.step > self._about.definition.first_step and self._may_save():
            failure = self._write(*self._snapshot(copied=False))
            if failure and isinstance(stopped, Stopped):
                raise UserError(
                    f"Stopped by {stopped.cause}, but {failure} The same command goes on from step {self._saved}."
                )
            if failure:
                warn(failure if stopped else f"{failure} The run cannot be extended from its end.")
        else:
            self.tidy()
        if isinstance(stopped, DataFailed) and self._saved:
            raise UserError(f"{stopped} The same command then goes on from the checkpoint of step {self._saved}.")
        if isinstance(stopped, UserError):
            raise stopped
        if stopped:
            yield Stopped(stopped.cause, self._saved)

    def tidy(self) -> None:
        """Remove the checkpoints that are no longer needed."""
        if self._saved and self._options.keep_last and not self._ranks.rank:
            self._prune(self._about.progress)

    def _may_save(self) -> bool:
        """While steps fail, the weights may be at fault, and must not displace earlier ones."""
        return bool(self._options.keep_last) and not self._about.progress.failures

    def _is_due(self, event: Stepped | Evaluated) -> bool:
        step, definition = event.step, self._about.definition
        if not self._may_save() or step in (self._latest, definition.first_step, definition.steps):
            return False
        if isinstance(event, Evaluated):
            earlier = (score["loss"] for score in self._about.progress.evaluations[1:-1])
            return not any(loss <= event.score.loss for loss in earlier)
        intervals = (self._options.save_every, self._options.keep_every)
        return self._watch.saves_agreed > self._begun or any(every and step % every == 0 for every in intervals)

    def _snapshot(self, *, copied: bool) -> tuple[Checkpoint, dict[str, Tensor]]:
        progress = copy.deepcopy(self._about.progress)
        every, before = self._options.keep_every, self._saved or self._about.definition.first_step
        if every and progress.step // every > before // every:  # A later step stands in for one whose save failed.
            progress.milestones.append(progress.step)
        self._begun, self._latest, self._due = self._begun + 1, progress.step, float("inf")
        tensors = {name: tensor.to("cpu", copy=True) if copied else tensor for name, tensor in self._tensors.items()}
        return replace(self._about, progress=progress, metrics_bytes=self._run.metrics_bytes), tensors

    def _write(self, about: Checkpoint, tensors: dict[str, Tensor]) -> str | None:
        """What went wrong, which is the same on every rank."""
        step, team = about.progress.step, self._ranks.saving
        try:
            team.run_on_rank_zero(self._run.settle)
            checkpoints.write(self._run.folder, about, self._export, tensors, team, self._run.check_lease)
        except (UserError, OSError) as error:
            return f"the checkpoint of step {step} could not be saved ({cause(error)})."
        self._saved, self._about.progress.milestones = step, about.progress.milestones
        self._damaged.discard(step)
        if not team.rank:
            self._prune(about.progress)
        return None

    def _collect(self) -> None:
        """Wait for the save that is under way."""
        if self._pending:
            failure, self._pending = self._pending.result(), None
            self._failures = self._failures + 1 if failure else 0
            pause = (
                min(LONGEST_PAUSE, 2 ** min(self._failures - 1, 16) - 1) if failure else 60 * self._options.save_minutes
            )
            self._due = time.monotonic() + pause
            if failure:
                warn(f"{failure} Training goes on, and will try again.")

    def _prune(self, progress: TrainerState) -> None:
        try:
            self._run.check_lease()
            prune(self._run, self._options.keep_last, progress, self._damaged)
        except (UserError, OSError) as error:
            warn(f"older checkpoints could not be removed ({cause(error)}).")
