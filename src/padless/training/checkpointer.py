"""When checkpoints are saved. A thread writes them while training goes on."""

import copy
import gc
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from padless.config.options import CheckpointOptions
from padless.distributed.parallelize import Parallel
from padless.errors import UserError, cause, warn
from padless.models.export import Export
from padless.training import checkpoints
from padless.training.checkpoint_format import Checkpoint
from padless.training.data_errors import DataFailed
from padless.training.folder import RunFolder
from padless.training.memory import OutOfMemory
from padless.training.retention import prune
from padless.training.state import TrainerState
from padless.training.stopping import StopControl, Stopped

LONGEST_PAUSE = 600  # Seconds between the attempts at a save that keeps failing.


class Checkpointer:
    """Every rank makes the same calls. Where a clock decides, it is rank 0's, and the ranks vote through `stop`."""

    def __init__(
        self,
        folder: RunFolder,
        options: CheckpointOptions,
        checkpoint: Checkpoint,
        export: Export,
        tensors: dict[str, Tensor],
        parallel: Parallel,
        stop: StopControl,
        saved_step: int,
        damaged: Iterable[int],
    ) -> None:
        """`checkpoint.state` and `tensors` are the live ones. `saved_step` is that of the newest whole checkpoint."""
        self.saved_step = saved_step
        self._folder = folder
        self._options = options
        self._checkpoint = checkpoint
        self._state = checkpoint.state
        self._export = export
        self._ranks = parallel.ranks
        self._stop = stop
        # The copies of the model share the writing, by size, so that each stages only a part on its host.
        names = sorted(tensors, key=lambda name: -tensors[name].numel())[parallel.copy :: parallel.copies]
        self._tensors = {name: tensors[name] for name in names}
        self._damaged = set(damaged)
        self._saves_begun = 0
        self._failures = 0  # In a row.
        self._begun_step = saved_step
        self._due_at = time.monotonic() + 60 * options.save_minutes
        self._pending: Future[str | None] | None = None
        # A new thread would reach for the first GPU, whichever is this rank's.
        gpu = next((tensor.device for tensor in self._tensors.values() if tensor.is_cuda), None)
        self._thread = ThreadPoolExecutor(1, "padless-save", partial(torch.cuda.set_device, gpu) if gpu else None)

    def close(self) -> None:
        """Wait for any save that is under way."""
        self._thread.shutdown()

    def is_due(self, step: int) -> bool:
        """Return whether an interval of steps or minutes ends with this step."""
        intervals = (self._options.save_every, self._options.keep_every)
        is_on_interval = any(every and step % every == 0 for every in intervals)
        return is_on_interval or self._stop.saves_agreed > self._saves_begun

    def after_step(self, *, is_due: bool) -> None:
        """Begin a save if one was due as the step ended."""
        self._save_if(is_due)

    def after_evaluation(self) -> None:
        """Begin a save if the held-out loss is the lowest since training began."""
        *earlier, newest = self._state.evaluations
        self._save_if(not any(evaluation["loss"] <= newest["loss"] for evaluation in earlier[1:]))

    def save_last(self) -> None:
        """Save the last step, so that the run can be extended from there."""
        failure = self._save_now()
        if failure:
            warn(f"{failure} The run cannot be extended from its end.")

    def save_stopped(self, stopped: Stopped) -> Stopped:
        """Save a run that was told to stop. Return the same cause, with the step from which the run will go on."""
        failure = self._save_now()
        if failure:
            raise UserError(
                f"Stopped by {stopped.cause}, but {failure} The same command goes on from step {self.saved_step}."
            )
        return Stopped(stopped.cause, self.saved_step)

    def save_failed(self, error: UserError) -> UserError:
        """Save a run whose weights are sound, though its data, scoring or memory failed. Return the error to raise."""
        error.__context__ = None  # Its tracebacks hold the activations of the pass that failed.
        error.__traceback__ = None
        gc.collect()
        failure = self._save_now()
        if failure:
            warn(failure)
        if isinstance(error, DataFailed | OutOfMemory) and self.saved_step:
            return UserError(f"{error} The same command then goes on from the checkpoint of step {self.saved_step}.")
        return error

    def note_machine(self, choices: dict[str, Any]) -> None:
        """Let later checkpoints record these choices for the machine, with which a resumed run then goes on."""
        self._checkpoint = replace(self._checkpoint, machine=choices)

    def prune(self) -> None:
        """Remove the checkpoints that are no longer needed."""
        if self.saved_step and self._options.keep_last and not self._ranks.rank:
            self._prune(self._state)

    def _may_save(self) -> bool:
        """While steps fail, the weights may be at fault, and must not displace earlier ones."""
        return bool(self._options.keep_last) and not self._state.failures

    def _save_if(self, is_wanted: bool) -> None:
        identity = self._checkpoint.identity
        is_new = self._state.step not in (self._begun_step, identity.first_step, identity.steps)
        if is_wanted and is_new and self._may_save():
            with self._ranks.clock.during("saving"):
                self._collect()
                self._pending = self._thread.submit(self._write, *self._snapshot(copied=True))
        elif not self._ranks.rank and time.monotonic() > self._due_at:
            self._stop.saves_wanted = self._saves_begun + 1
        if self._pending and self._pending.done():
            self._collect()

    def _save_now(self) -> str | None:
        """Save the current step in this thread, unless that is needless. Return what went wrong."""
        self._ranks.clock.enter("saving")
        self._collect()
        step = self._state.step
        if step != self.saved_step and step > self._checkpoint.identity.first_step and self._may_save():
            return self._write(*self._snapshot(copied=False))
        self.prune()
        return None

    def _snapshot(self, *, copied: bool) -> tuple[Checkpoint, dict[str, Tensor]]:
        state = copy.deepcopy(self._state)
        every = self._options.keep_every
        before = self.saved_step or self._checkpoint.identity.first_step
        if every and state.step // every > before // every:  # A later step stands in for one whose save failed.
            state.milestones.append(state.step)
        self._saves_begun += 1
        self._begun_step = state.step
        self._due_at = float("inf")
        tensors = self._tensors
        if copied:
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        return replace(self._checkpoint, state=state, metrics_bytes=self._folder.metrics_bytes), tensors

    def _write(self, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> str | None:
        """Return what went wrong, which is the same on every rank."""
        step = checkpoint.state.step
        team = self._ranks.saving
        try:
            team.run_on_rank_zero(self._folder.settle)
            checkpoints.write(self._folder.folder, checkpoint, self._export, tensors, team, self._folder.check_lease)
        except (UserError, OSError) as error:
            return f"the checkpoint of step {step} could not be saved ({cause(error)})."
        self.saved_step = step
        self._state.milestones = checkpoint.state.milestones
        self._damaged.discard(step)
        if not team.rank:
            self._prune(checkpoint.state)
        return None

    def _collect(self) -> None:
        """Wait for the save that is under way, and set the time of the next."""
        if not self._pending:
            return
        failure = self._pending.result()
        self._pending = None
        if failure:
            warn(f"{failure} Training goes on, and will try again.")
            pause = min(LONGEST_PAUSE, 2 ** min(self._failures, 16) - 1)
            self._failures += 1
        else:
            pause = 60 * self._options.save_minutes
            self._failures = 0
        self._due_at = time.monotonic() + pause

    def _prune(self, state: TrainerState) -> None:
        try:
            self._folder.check_lease()
            prune(self._folder, self._options.keep_last, state, self._damaged)
        except (UserError, OSError) as error:
            warn(f"older checkpoints could not be removed ({cause(error)}).")
