"""The `Trainer`, through which both Python and the command train."""

import copy
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from padless.batching.micro_batch import MicroBatch
from padless.batching.step import Step
from padless.distributed.ranks import joined
from padless.errors import UserError, as_user_errors, warn
from padless.files.folders import open_folder
from padless.files.paths import cache_folder
from padless.files.ranks import rank, world_size
from padless.models import devices
from padless.models.balance import EXPERT_LOAD, ROUTER_PROBABILITIES
from padless.models.packed import Sums, step_share
from padless.planning.draws import Purpose, draw
from padless.reports.run_files import MODEL, read_summary
from padless.reports.scores import describe_score
from padless.reports.screens import Screen, library_screen
from padless.tasks.task import ScoringFailed, Task
from padless.training.callbacks import Callback
from padless.training.current_model import CurrentModel
from padless.training.data_errors import DataFailed
from padless.training.folder import claimed
from padless.training.inference import expert_load, step_statistics
from padless.training.job import Job, job_from_python
from padless.training.memory import OutOfMemory, memory_advice
from padless.training.passes import Passes
from padless.training.profiling import ProfilerCallback
from padless.training.progress import ProgressCallback
from padless.training.resolve import resolve_run
from padless.training.resuming import earlier_run
from padless.training.run import Run
from padless.training.stopping import StopControl, Stopped
from padless.training.trackers import TrackerCallback, check_trackers
from padless.training.updates import Updates, Withheld


@dataclass(frozen=True, repr=False)
class Trained:
    """What `fit` and `train` return."""

    model: str | None
    """The folder of the saved model. None if the run was stopped, and the same call resumes it."""
    evaluations: list[dict[str, Any]]
    """The scores of the held-out data, as in run.json, the first from before training."""
    step: int
    """The last step that was run or, of a run that had finished already, the step that its model is from."""

    def __repr__(self) -> str:
        where = f"the model is in {self.model}" if self.model else "stopped, and the same call resumes it"
        lines = [f"Trained to step {self.step:,}; {where}"]
        for evaluation in self.evaluations[:1] + self.evaluations[1:][-1:]:
            lines.append(f"Held-out at step {evaluation['step']:,}: {describe_score(evaluation)}")
        return "\n".join(lines)


class Trainer:
    """Trains a model as `padless train` does. Bad input raises `padless.UserError`.

    Args:
        model: A name on the Hub or a folder; or a loaded transformers or PEFT model, which is trained in place.
        data: A store, paths, dicts, a `datasets.Dataset` or a data frame. It may be left out for `sources`.
        task: The name of a built-in task, by default "causal"; or a `Task` of your own.
        tokenizer: A name, a folder or a loaded tokenizer. By default, the model's.
        callbacks: Instances of `padless.Callback`.
        **options: The flags of `padless train`, with underscores, such as `out="run"` and `lr=1e-4`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | PreTrainedModel,
        data: object = None,
        *,
        task: str | Task | None = None,
        tokenizer: str | os.PathLike[str] | PreTrainedTokenizerBase | None = None,
        callbacks: Iterable[Callback] = (),
        **options: Any,
    ) -> None:
        with as_user_errors():
            job = job_from_python({"model": model, "data": data, "task": task, "tokenizer": tokenizer, **options})
        self._set_job(job, callbacks, library_screen(), signal.raise_signal)

    @classmethod
    def of_job(
        cls,
        job: Job,
        callbacks: Iterable[Callback] = (),
        screen: Screen | None = None,
        on_signal: Callable[[int], None] = signal.raise_signal,
    ) -> "Trainer":
        """Return the trainer of a job that is parsed already. `on_signal` is called once a caught signal has saved."""
        trainer = cls.__new__(cls)
        trainer._set_job(job, callbacks, screen or library_screen(), on_signal)
        return trainer

    def _set_job(
        self, job: Job, callbacks: Iterable[Callback], screen: Screen, on_signal: Callable[[int], None]
    ) -> None:
        self.callbacks = _checked(callbacks)
        self._job = job
        self._screen = screen
        self._on_signal = on_signal
        self._folder = open_folder(job.config.out, cache_folder(job.config.machine.cache_dir))
        self._current = CurrentModel(job, self._folder)
        self._run: Run | None = None
        self._last_step = 0
        self._active_callbacks: list[Callback] = []
        self._may_request_stop = False
        self._watches_steps = False
        self._callback_error: Exception | None = None

    def fit(self) -> Trained:
        """Train to the end and save the model, going on from the newest checkpoint in `out` if there is one.

        SIGINT, SIGTERM and SIGUSR1 save a checkpoint, and then have their usual effect.
        """
        with self._open_run() as run:
            if run is None:
                return self._finished_earlier()
            self._notify("on_train_begin")
            try:
                self._train(run)
            except Stopped as stopped:
                run.stopped = run.checkpointer.save_stopped(stopped)
            except (DataFailed, ScoringFailed, OutOfMemory) as error:
                raise run.checkpointer.save_failed(error) from None
            else:
                run.checkpointer.save_last()
                run.save_models()
                self._current.note_finished(run)
            run.write_summary()
            self._notify("on_train_end")
        model = None if run.stopped else f"{self._folder}/{MODEL}"
        return Trained(model, self._saved_summary()["evaluations"], run.state.step)

    def _train(self, run: Run) -> None:
        """Run the steps that are left. One that has changed no weight and can be done otherwise is run again."""
        updates = Updates(run)
        while True:
            try:
                self._train_steps(run, updates)
                return
            except Withheld:
                pass
            except OutOfMemory as error:
                run.economize(error)
            run.rewind()

    def _train_steps(self, run: Run, updates: Updates) -> None:
        """On a GPU, a step is finished once the next one's passes are queued, so the device never waits for that."""
        self._evaluate_if_due(run)
        try:
            for step, micro_batches in run.remaining_steps():
                passes = Passes(run, len(step))
                with passes.noticing_memory(micro_batches):
                    results = self._accumulate(run, updates.next_number, step, micro_batches, passes)
                self._finish_step(run, updates)
                updates.queue(step, results)
                if self._watches_steps or not updates.may_finish_late:
                    self._finish_step(run, updates)
        except (Stopped, DataFailed, OutOfMemory):
            with suppress(Withheld):  # It has changed nothing, so the run goes on from before it.
                self._finish_step(run, updates)
            raise

    def _accumulate(
        self, run: Run, number: int, step: Step, micro_batches: Iterator[MicroBatch], passes: Passes
    ) -> list[Sums]:
        """Accumulate the gradient over the step's micro-batches, and return the sums of each."""
        parallel = run.model.parallel
        clock = run.ranks.clock
        # Each rank has a share of the step's loss, and their gradients are averaged, not summed.
        loss_multiplier = run.scaler.value * run.ranks.size
        run.updater.start_step(number, run.validation.lr_multiplier)

        def seed_dropout(index: int) -> None:
            seed = draw(Purpose.DROPOUT, run.config.seed, number, run.ranks.rank, index)
            devices.seed_device(step.device, int(seed[0]))

        with passes.among_ranks():
            statistics = step_statistics(run.task, run.model, step)
            load = expert_load(run.model, step, seed_dropout)

        results = []
        for index, batch in enumerate(clock.fetching(micro_batches)):
            passes.begin_next()
            clock.enter("forward")
            seed_dropout(index)
            with parallel.accumulating(last=index == len(step) - 1):
                sums = parallel.module(replace(batch, statistics=statistics), run.task.checked_loss, loss_multiplier)
                passes.before_backward()
                if ROUTER_PROBABILITIES in sums:
                    if load is None:  # Each rank has just this micro-batch.
                        load = run.ranks.all_reduce(sums[EXPERT_LOAD].clone())
                    sums = run.model.packed.with_balance_loss(sums, load, step.targets)
                loss = step_share(sums, batch.counts)
                if not batch.opens:  # A trunk's backward pass comes after those of its branches.
                    parallel.backward(loss * loss_multiplier)
            results.append({name: value.detach() for name, value in (sums | {"loss": loss}).items()})
            run.meter.count(batch)
        return results

    def _finish_step(self, run: Run, updates: Updates) -> None:
        """Log, save and evaluate the step whose update was queued last, if that is still to do."""
        queued = updates.queued
        if queued is None:
            return
        metrics = updates.finish()
        run.folder.append_metrics(metrics)
        run.checkpointer.after_step(is_due=queued.is_save_due)
        self._notify("on_step_end", metrics)
        run.state.check_divergence(run.total_steps)
        self._evaluate_if_due(run)

    def _evaluate_if_due(self, run: Run) -> None:
        if run.is_evaluation_due(run.state.step):
            evaluation = run.evaluate()
            run.folder.record_evaluation()
            run.checkpointer.after_evaluation()
            self._notify("on_evaluate", evaluation)

    def evaluate(self, data: object = None) -> dict[str, Any]:
        """Return the scores of `model` on `data`, or on the run's held-out data. Nothing is logged or saved.

        `data` is what `eval_data` takes. With several ranks, all must call this, also from a callback.
        """
        with as_user_errors(), memory_advice():
            return self._current.evaluate(data, self._run)

    def request_stop(self) -> None:
        """Make `fit` save a checkpoint and return, on all ranks, before its next micro-batch. `fit()` then resumes."""
        if self._run:
            self._run.stop.request()

    @property
    def model(self) -> PreTrainedModel:
        """The model as it now is, to be called as any other: the one that was given, if it was given loaded.

        While a run trains it has that run's weights. Afterwards it has those of the result, or of the last checkpoint.
        """
        with as_user_errors():
            return self._current.model(self._run)

    @property
    def step(self) -> int:
        """The last step that has finished, or 0 before `fit`."""
        return self._run.state.step if self._run else self._last_step

    @property
    def total_steps(self) -> int:
        """The step at which the run will end. Only a callback can ask."""
        return self.run.total_steps

    @property
    def rank(self) -> int:
        """This process's rank, which is 0 without `torchrun`."""
        return rank()

    @property
    def run(self) -> Run:
        """The run that is under way. Its parts are for padless's own callbacks, and may change."""
        if self._run is None:
            raise UserError("No run is under way. Ask this in a callback, or look at what `fit` returns.")
        return self._run

    def __repr__(self) -> str:
        config = self._job.config
        return f"Trainer(model={config.model.name!r}, task={config.task!r}, out={str(self._folder)!r})"

    @contextmanager
    def _open_run(self) -> Iterator[Run | None]:
        """Hold the device, the ranks and the run's folder. Yield None if that holds this very run, finished."""
        if self._run:
            raise UserError("`fit` is running already. A callback cannot call it.")
        config = self._job.config
        check_trackers(config.trackers or ())
        if world_size() == 1 and config.machine.is_sharded:
            warn("--shard does nothing in one process. Start with torchrun to spread the model.")
        device = devices.choose_device(config.machine.device)
        stop = None
        self._callback_error = None
        try:
            with as_user_errors(), memory_advice(config), ExitStack() as cleanup:
                cleanup.enter_context(devices.borrowed(device))
                ranks = cleanup.enter_context(joined(device, config.machine.context_parallel))
                folder = cleanup.enter_context(claimed(self._folder, ranks))
                stop = StopControl(ranks, config.checkpoints.seconds)
                resolved = resolve_run(self._job, self._folder, earlier_run(folder, ranks), ranks)
                self._current.note_begun(resolved)
                if resolved.is_finished:
                    self._current.note_finished(None)
                    yield None
                    return
                run = Run(resolved, folder, ranks, device, stop, cleanup)
                with self._running(run):
                    yield run
        except UserError:
            if self._callback_error is None:
                raise
            raise self._callback_error from None  # As it was: padless has no advice on a missing file of the user's.
        finally:
            if stop and stop.signal:
                self._on_signal(stop.signal)

    @contextmanager
    def _running(self, run: Run) -> Iterator[None]:
        own: list[Callback] = [ProgressCallback(self._screen)]
        if run.config.trackers and run.ranks.rank == 0:
            own.append(TrackerCallback(run.config.trackers))
        if run.config.machine.profile:
            own.append(ProfilerCallback())
        self._run = run
        self._active_callbacks = [*own, *self.callbacks]
        self._may_request_stop = any(run.ranks.all_gather_object(bool(self.callbacks)))
        # Such a callback may change the model, so the next step must not have begun.
        watching = [type(callback).on_step_end is not Callback.on_step_end for callback in self.callbacks]
        self._watches_steps = any(run.ranks.all_gather_object(any(watching)))
        try:
            yield
        except BaseException as error:
            for callback in self._active_callbacks:
                callback.on_exception(self, error)
            raise
        finally:
            self._run = None
            self._last_step = run.state.step

    def _notify(self, hook: str, *arguments: dict[str, Any]) -> None:
        for callback in self._active_callbacks:
            try:
                getattr(callback, hook)(self, *copy.deepcopy(arguments))
            except (OSError, RuntimeError, MemoryError) as error:
                if callback in self.callbacks:
                    self._callback_error = error
                raise
        if self._job.loaded and self.callbacks:
            self._job.loaded.check_state()
        # Without a user's callback, no rank waits for another here.
        if self._may_request_stop and not self.run.ranks.are_parted:
            self.run.stop.agree_on_requests()

    def _finished_earlier(self) -> Trained:
        model = f"{self._folder}/{MODEL}"
        self._screen.say(f"This run has already finished. Its model is in {model}")
        summary = self._saved_summary()
        self._last_step = summary["model"]["step"]
        return Trained(model, summary["evaluations"], self._last_step)

    def _saved_summary(self) -> dict[str, Any]:
        summary = read_summary(self._folder)
        assert summary
        return summary


def _checked(callbacks: Iterable[Callback]) -> list[Callback]:
    listed: Sequence[object] = list(callbacks) if isinstance(callbacks, Iterable) else [None]
    checked = [callback for callback in listed if isinstance(callback, Callback)]
    if len(checked) < len(listed):
        raise UserError(
            "callbacks takes a list of instances of padless.Callback, such as [MyCallback()]. Those of transformers "
            "have other methods."
        )
    return checked
