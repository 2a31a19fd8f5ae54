"""The parts of a run that is under way, and how they are put together."""

import gc
import shlex
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from padless.batching.prefetcher import StepBatches
from padless.batching.states import EncodedOtherwise
from padless.config.commands import TrainConfig
from padless.config.options import TrainingMachineOptions
from padless.distributed.ranks import Ranks
from padless.errors import UserError, warn
from padless.files.folders import Folder
from padless.files.ranks import local_rank
from padless.files.urls import is_url
from padless.optim.averaging import SMOOTHED, WeightSnapshots
from padless.optim.scale import LossScaler, loss_scale
from padless.reports.timing import advice
from padless.tasks.task import Scores
from padless.training import checkpoints
from padless.training.checkpoint_format import Checkpoint
from padless.training.checkpointer import Checkpointer
from padless.training.data_errors import failing_together
from padless.training.evaluator import Evaluator
from padless.training.fitting import chooses_checkpointing
from padless.training.folder import RunFolder
from padless.training.memory import OutOfMemory, noticing_memory
from padless.training.meter import Meter
from padless.training.precomputed import encoded
from padless.training.precomputing import RUN_FILE, chunks_of_run, precomputer_of
from padless.training.resolve import ResolvedRun
from padless.training.results import result_of, save_models
from padless.training.setup import Setup, machine_choices, set_up
from padless.training.state import TrainerState
from padless.training.stopping import StopControl, Stopped
from padless.training.validation import Validation


class Run:
    """Making one loads the model, restores any checkpoint and begins the run's folder. `cleanup` ends it."""

    def __init__(
        self,
        resolved: ResolvedRun,
        folder: RunFolder,
        ranks: Ranks,
        device: torch.device,
        stop: StopControl,
        cleanup: ExitStack,
    ) -> None:
        setup = _set_up_and_precompute(resolved, folder, ranks, device)
        config = replace(resolved.config, machine=setup.machine)
        self.resolved = resolved
        self.config: TrainConfig = config  # With every default filled in.
        self.task = resolved.task
        self.total_steps = resolved.identity.steps
        self.folder = folder
        self.ranks = ranks
        self.stop = stop
        self.model = setup.model
        self.updater = setup.updater
        self.lora = setup.lora
        self.state = _starting_state(resolved, setup)
        self.scaler = LossScaler(self.state.loss_scale, device)
        self.stopped: Stopped | None = None
        self.time: dict[str, Any] = {}  # Where it went, once the run has ended.
        self._expert_load: list[list[float]] | None = None  # So too.
        self._export = setup.export
        self._memory_note = setup.memory_note
        self._first_choices = machine_choices(setup.machine, setup.model)

        tensors, snapshots = _restore_tensors(resolved, setup, folder.folder)
        self._follow_loaded_model(cleanup)
        self._reading = cleanup.enter_context(ExitStack())
        self._steps = self._open_steps(self.state.stream)
        self._first_place = resolved.data.stream_state()
        self.overlaps = resolved.data.overlaps()
        self.validation = Validation(
            config.eval, config.optimizer, self.model.parallel, snapshots, self.state.evaluations
        )
        data = resolved.data
        self._evaluator = Evaluator(
            self.task, self.model, resolved.tokenizer, data.held_out, data.max_length, stop.check, data.precomputed
        )
        self.checkpointer = self._make_checkpointer(setup, tensors)

        cleanup.enter_context(stop.catching_signals())
        cleanup.enter_context(checkpoints.quiet_when_alone())
        cleanup.enter_context(closing(self.checkpointer))
        own_start = resolved.start if resolved.start and resolved.start.is_own else None
        metrics_bytes = own_start.checkpoint.metrics_bytes if own_start else 0
        ranks.run_on_rank_zero(lambda: folder.begin(config, self._summary, self.state, metrics_bytes))
        ranks.run_on_rank_zero(resolved.stores.upload)
        if data.precomputed.chunks:
            ranks.run_on_rank_zero(lambda: folder.folder.write(RUN_FILE, encoded(data.precomputed.chunks)))
        self.meter = Meter(self.model, setup.work, ranks)
        self.model.parallel.module.train()

    def remaining_steps(self) -> Iterator[StepBatches]:
        """Yield each step that is left, with this rank's micro-batches, until the last or until early stopping."""
        steps = self.ranks.clock.fetching(self._steps)
        while not self.validation.stops_early:
            self.meter.start_step()
            step = next(steps, None)
            if step is None:
                return
            yield step

    def rewind(self) -> None:
        """Forget all that was begun after the last finished step, which `remaining_steps` then yields again."""
        self._reading.close()
        gc.collect()  # An error's traceback holds the activations of the pass that it ended.
        self.model.parallel.abandon_step()
        self.scaler = LossScaler(self.state.loss_scale, self.model.device)
        self._steps = self._open_steps(self.state.stream or self._first_place)

    def economize(self, error: OutOfMemory) -> None:
        """Go on with less memory, and say so. Raise if nothing saves any, or if only the next start can try it."""
        leaner = self._leaner()
        if leaner is None:
            self.checkpointer.note_machine(self._first_choices)  # A resumed run has another remedy.
            raise error
        machine, flag = leaner
        assert machine.micro_tokens
        if self.ranks.are_parted:
            if self.ranks.rank == 0:
                self._memory_note.leave(machine.micro_tokens, machine.checkpointing)
            raise OutOfMemory(f"{error} Otherwise the next start takes {flag}.")
        if machine.checkpointing != self.model.checkpointing:
            self.model = self.model.fully_checkpointed()
        self.model = self.model.with_layout(micro_tokens=machine.micro_tokens)
        self.config = replace(self.config, machine=machine)
        self._evaluator = replace(self._evaluator, model=self.model)
        self.checkpointer.note_machine(machine_choices(machine, self.model))
        warn(f"memory ran out after step {self.state.step}. The run goes on with {flag}.")

    def _leaner(self) -> tuple[TrainingMachineOptions, str] | None:
        """Return the options to try next, and the flag of the change: half the micro-batch, or else recomputing."""
        machine = self.config.machine
        data = self.resolved.data
        share = data.step_tokens * self.ranks.context.size // self.ranks.size  # A rank's may be a sequence more.
        tokens = min(self.model.layout.micro_tokens, data.step_tokens, share + data.longest)
        if tokens > data.longest:
            return replace(machine, micro_tokens=tokens // 2), f"--micro-tokens {tokens // 2}"
        if machine.checkpointing != "full" and chooses_checkpointing(self.resolved.config.machine, self.model.hf_model):
            return machine.with_checkpointing("full"), "--activation-checkpointing"
        return None

    def is_evaluation_due(self, step: int) -> bool:
        return bool(self.resolved.data.held_out) and self.validation.is_due(step, self.total_steps)

    def evaluate(self) -> Scores:
        """Score the held-out data, add that to the run's evaluations, and return it."""
        step = self.state.step
        is_untrained = step == 0 and self.config.model.from_scratch  # Any text that it wrote would be noise.
        metrics = () if is_untrained else self.config.eval.metrics or ()
        with self.ranks.clock.during("evaluation"), self.validation.using(SMOOTHED):
            with noticing_memory(self.ranks, self.config):
                scores = self._evaluator.evaluate(metrics, partial(self.folder.write_generated_texts, step))
            evaluation = {"step": step, **scores}
            self.validation.record(evaluation)
        return evaluation

    def save_models(self) -> None:
        digest = self.resolved.identity.inputs["starting model"]
        with self.ranks.clock.during("saving"):
            save_models(self.model, self._export, self.validation, self.folder, self.state.step, digest)
        self.checkpointer.prune()

    def write_summary(self) -> None:
        """Write the last summary, with the account of the time. Every rank calls this."""
        self.time = self.meter.account()
        self._expert_load = self.meter.expert_load()
        if self.time:
            self.time["advice"] = advice(self.time, self.config, padded=self.model.layout.padded)
        self.folder.update_summary()

    @property
    def result(self) -> dict[str, Any]:
        """Which weights the run's model has, or would have if it ended now."""
        return result_of(self.config.eval, self.state, is_smoothed=bool(self.config.optimizer.smoothing))

    def _follow_loaded_model(self, cleanup: ExitStack) -> None:
        """An adapter that padless adds to a loaded model reaches that only as its merge, at the end."""
        loaded = self.resolved.source.loaded
        if loaded is None:
            return
        adds_adapter = self.model.lora is not None and not loaded.is_peft
        if loaded.has_changed and (adds_adapter or self.resolved.start is None):
            raise UserError(
                f"This trainer has changed the weights of {loaded.name}, and {self.folder.folder} has no checkpoint "
                "to go on from. Load the model again or, to start a new run from these weights, make a new Trainer."
            )
        if adds_adapter:
            return

        def note_changes() -> None:
            loaded.has_changed = loaded.has_changed or self.state.step > 0

        cleanup.enter_context(loaded.following(self.model.hf_model))
        cleanup.callback(note_changes)

    def _open_steps(self, stream_state: dict[str, Any] | None) -> Iterable[StepBatches]:
        data = self.resolved.data
        state = self.state
        if stream_state:
            try:
                data.resume(stream_state, self.ranks)
            except EncodedOtherwise as error:
                out = self.config.out
                checkpoint = shlex.quote(self.config.from_checkpoint or f"{out}/{checkpoints.name_of(state.step)}")
                raise UserError(
                    f"{out}: {error.cause} Finish the run with that padless, or fork it, which reads the data "
                    f"from its start: give another --out, another --seed and --from-checkpoint {checkpoint}"
                ) from None
        offset = self.resolved.identity.offset
        numbers = range(state.step + offset, self.total_steps + offset)
        steps = data.steps(numbers, self.model.layout, self.model.device, self.ranks)
        self._reading.enter_context(closing(steps))
        return failing_together(steps, self.ranks, is_stream=self.config.plan.stream)

    def _make_checkpointer(self, setup: Setup, tensors: dict[str, Tensor]) -> Checkpointer:
        resolved = self.resolved
        lora = None
        if self.model.lora:
            name = self.config.model.name
            base = name if is_url(name) else resolved.source.address
            lora = {"base": base, "rows": self.model.lora.rows, "settings": self.model.lora.settings}
        checkpoint = Checkpoint(resolved.identity, self._first_choices, self.state, 0, {}, resolved.stores.pins(), lora)
        own_start = resolved.start if resolved.start and resolved.start.is_own else None
        return Checkpointer(
            self.folder,
            self.config.checkpoints,
            checkpoint,
            setup.export,
            tensors,
            self.model.parallel,
            self.stop,
            saved_step=self.state.step if own_start else 0,
            damaged=own_start.damaged if own_start else (),
        )

    def _summary(self) -> dict[str, Any]:
        resolved = self.resolved
        return {
            "steps": self.total_steps,
            "ranks": self.ranks.size,
            "model": self.result,
            "probe": self.model.probe.to_json(),
            "lora": self.lora,
            "time": self.time,
            **({"expert_load": self._expert_load} if self._expert_load else {}),
            **resolved.data.account(),
            "held_out": resolved.data.held_out_accounts(self.overlaps),
            "definition": resolved.identity.to_json(),
            "stores": resolved.stores.pins(),
        }


def _set_up_and_precompute(resolved: ResolvedRun, folder: RunFolder, ranks: Ranks, device: torch.device) -> Setup:
    """Another reference has come and gone before the model is loaded. The model itself has yet to be restored."""
    if not resolved.task.precomputes:
        return set_up(resolved, folder, ranks, device)
    precomputer = precomputer_of(resolved, device, ranks, folder.folder)
    if resolved.reference:
        resolved.data.precomputed = precomputer(chunks_of_run(resolved))
        return set_up(resolved, folder, ranks, device)
    setup = set_up(resolved, folder, ranks, device)
    resolved.data.precomputed = replace(precomputer, model=setup.model)(chunks_of_run(resolved))
    return setup


def _starting_state(resolved: ResolvedRun, setup: Setup) -> TrainerState:
    start = resolved.start
    state = start.checkpoint.state if start else TrainerState()
    if start and not start.is_own:
        keeps_its_place = resolved.identity.offset == start.checkpoint.identity.offset
        state = TrainerState(state.step, state.loss_scale, stream=state.stream if keeps_its_place else None)
    assert setup.machine.precision
    return replace(state, loss_scale=loss_scale(resolved.config.loss_scale, setup.machine.precision, state.loss_scale))


def _restore_tensors(resolved: ResolvedRun, setup: Setup, folder: Folder) -> tuple[dict[str, Tensor], WeightSnapshots]:
    """Return all the tensors that a checkpoint holds, with the values of any that the run starts from."""
    model = setup.model.hf_model
    ranks = setup.model.parallel.ranks
    tensors = checkpoints.state_of(model, setup.updater.optimizer)
    best = [f"best-{metric}" for metric in resolved.config.eval.metrics or ()]
    snapshots = WeightSnapshots(model, best, resolved.config.optimizer.smoothing)
    start = resolved.start
    if start:
        saved = tensors | snapshots.state() if start.is_own else tensors
        ranks.run_on_all_ranks(lambda: checkpoints.load(start.path, saved))
        ranks.run_on_all_ranks(lambda: None if local_rank() else folder.forget(checkpoints.CHECKPOINTS))
        if not start.is_own:
            snapshots.begin_anew()
    return tensors | snapshots.state(), snapshots
