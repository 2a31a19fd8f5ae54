"""A step's forward and backward passes, which the ranks leave together if one stops or runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from padless.batching.micro_batch import MicroBatch
from padless.models.weights import is_out_of_memory
from padless.training.memory import OutOfMemory, memory_advice, noticing_memory
from padless.training.run import Run


class Passes:
    """Ranks that each hold a copy use no collective from a step's first pass to its last backward pass.

    Their hosts meet there, while any GPUs work on what is queued, learn of each other's lack of memory, and can go on.
    From then on, and in any other layout, a rank that fails has left the others waiting, and its alarm parts them.
    """

    def __init__(self, run: Run, count: int) -> None:
        model = run.model
        are_copies = model.parallel.shards == 1 and not model.packed.context.spreads_tokens
        self._run = run
        self._left = count
        # A task's statistics of the step are all-reduced before its first micro-batch.
        self._must_meet = run.ranks.size > 1 and are_copies and not run.task.has_step_statistics

    def begin_next(self) -> None:
        """Raise `Stopped` if a rank wants to stop."""
        self._left -= 1
        self._run.stop.check()

    def before_backward(self) -> None:
        if self._must_meet and not self._left:
            self._must_meet = False
            self._run.ranks.all_gather_object(None)  # It raises another rank's `OutOfMemory`.

    @contextmanager
    def among_ranks(self) -> Iterator[None]:
        """Run a block that ends in a collective, at which the others would wait for a rank that has failed."""
        must_meet = self._must_meet
        self._must_meet = False
        yield
        self._must_meet = must_meet

    @contextmanager
    def noticing_memory(self, micro_batches: Iterator[MicroBatch]) -> Iterator[None]:
        """Raise any rank's lack of memory as `OutOfMemory`."""
        run = self._run
        with noticing_memory(run.ranks, run.config):
            try:
                yield
            except (RuntimeError, MemoryError) as error:
                if not self._must_meet or not is_out_of_memory(error):
                    raise
                # The others go on voting. And the ranks' reading threads meet, so each must read as far ahead.
                for _ in micro_batches:
                    self.begin_next()
                if self._left:  # It was that thread which failed.
                    raise
                run.ranks.run_on_all_ranks(partial(self._fail, error))  # In place of the meeting.

    def _fail(self, error: Exception) -> None:
        with memory_advice(self._run.config, OutOfMemory):
            raise error
