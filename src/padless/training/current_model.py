"""A trainer's model as it now is: before its run, during it, or after it."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedModel

from padless.config.commands import ExportConfig
from padless.config.options import HeldOutOptions, ModelOptions
from padless.config.parsing import from_keywords
from padless.distributed.ranks import Ranks, joined
from padless.errors import UserError, warn
from padless.files.folders import Folder
from padless.models import devices
from padless.models.decoding import GENERATION_CONFIG
from padless.models.finding import find_source
from padless.models.second import common_positions
from padless.models.source import ModelSource
from padless.models.weights import load_model
from padless.optim.averaging import SMOOTHED
from padless.planning.notes import lost_data
from padless.reports.run_files import ADAPTER, MODEL
from padless.tasks.task import HeldOutSet, Scores
from padless.training import checkpoints
from padless.training.evaluator import Evaluator, model_to_evaluate
from padless.training.exporting import export
from padless.training.held_out import open_sets, split_sets
from padless.training.job import Job, held_out_paths
from padless.training.model_setup import ReadyModel
from padless.training.precomputed import Precomputed
from padless.training.precomputing import chunks_of, precomputer_of
from padless.training.resolve import ResolvedRun, resolve_run
from padless.training.run import Run
from padless.training.unsharded import unsharded_model


class CurrentModel:
    """Between two calls of `fit`, no weight is held in memory but those of a model that was given loaded."""

    def __init__(self, job: Job, folder: Folder) -> None:
        self._job = job
        self._folder = folder
        self._resolved: ResolvedRun | None = None
        self._has_begun = False  # Whether `fit` has, so that the checkpoints in the folder are this trainer's run.
        self._is_finished = False
        self._model: PreTrainedModel | None = None  # Once `model` has been asked for.
        self._model_of: Run | None = None

    def note_begun(self, resolved: ResolvedRun) -> None:
        self._resolved = resolved
        self._has_begun = True
        self._is_finished = False
        self._model = None

    def note_finished(self, run: Run | None) -> None:
        """Make a loaded model the run's result. `run` is None if that had finished before this `fit`."""
        self._is_finished = True
        loaded = self._job.loaded
        if loaded is None:
            return
        holds_result = (
            run is not None
            and not self._adds_adapter
            and run.result["step"] == run.state.step
            and not run.result["smoothed"]
        )
        if not holds_result:
            loaded.load(self._folder.fetch(ADAPTER if loaded.is_peft else MODEL))
        loaded.set_generation_config(self._folder.read(f"{MODEL}/{GENERATION_CONFIG}"))

    @property
    def _adds_adapter(self) -> bool:
        """Whether the run trains an adapter that the loaded model does not have, and gets only as its merge."""
        loaded = self._job.loaded
        return bool(loaded and not loaded.is_peft and self._resolved and self._resolved.config.lora.rank)

    def _training(self, run: Run | None) -> Run | None:
        """Return the run if it has the current weights. Once it has finished, those are its result's."""
        return None if self._is_finished else run

    def _newest_checkpoint(self) -> str | None:
        steps = checkpoints.steps_in(self._folder) if self._has_begun else []
        return f"{self._folder}/{checkpoints.name_of(steps[-1])}" if steps else None

    def _check_loaded_is_current(self) -> None:
        checkpoint = self._newest_checkpoint()
        if self._adds_adapter and not self._is_finished and checkpoint:
            raise UserError(
                f"The adapter is only in {checkpoint} until the run has finished and merged it. Call `fit` again, or "
                "give the Trainer a PEFT model."
            )

    def model(self, run: Run | None) -> PreTrainedModel:
        run = self._training(run)
        loaded = self._job.loaded
        if loaded and run is None:
            self._check_loaded_is_current()
        if loaded and not (run and self._adds_adapter):
            return loaded.model
        if self._model is None or self._model_of is not run:
            self._model = _unpatched(run.model) if run else self._loaded_from_files()
            self._model_of = run
        return self._model

    def _loaded_from_files(self) -> PreTrainedModel:
        device = devices.choose_device(self._job.config.machine.device)
        resolved = self._resolved
        if resolved is None:
            with joined(device) as ranks:
                resolved = self._resolve(ranks)
        with self._source(resolved) as source:
            return load_model(source, device, seed=resolved.config.seed).eval()

    def evaluate(self, data: object, run: Run | None) -> Scores:
        run = self._training(run)
        if run:
            with run.ranks.clock.during("evaluation"), run.validation.using(SMOOTHED):
                sets = _sets(run.resolved, data)
                precomputed = self._precomputed(run.resolved, sets, run.model.device, run.ranks)
                return _scores(run.resolved, run.model, sets, precomputed)
        config = self._job.config
        device = devices.choose_device(config.machine.device)
        machine = config.machine.without_training()
        with devices.borrowed(device), joined(device, machine.context_parallel) as ranks:
            resolved = self._resolve(ranks)
            sets = _sets(resolved, data)
            precomputed = self._precomputed(resolved, sets, device, ranks)
            max_length = _max_length(sets)
            with self._source(resolved) as source:
                source = replace(source, teacher=resolved.source.teacher)
                model = model_to_evaluate(source, resolved.task, machine, device, ranks, max_length, config.seed)
            return _scores(resolved, model, sets, precomputed)

    def _precomputed(
        self, resolved: ResolvedRun, sets: Mapping[str, HeldOutSet], device: torch.device, ranks: Ranks
    ) -> Precomputed:
        if not resolved.task.precomputes:
            return Precomputed()
        precomputer = precomputer_of(resolved, device, ranks, self._folder if self._has_begun else None)
        is_lost = precomputer.source.loaded is not None and self._has_begun  # That model is the one that trains.
        precomputer = replace(precomputer, max_length=_max_length(sets), is_lost=is_lost)
        return precomputer(chunks_of(held_out.data for held_out in sets.values()))

    def _resolve(self, ranks: Ranks) -> ResolvedRun:
        """Before any `fit`, the run is taken as new, whatever its folder holds."""
        if self._resolved is None:
            self._resolved = resolve_run(self._job, self._folder, None, ranks)
        return self._resolved

    @contextmanager
    def _source(self, resolved: ResolvedRun) -> Iterator[ModelSource]:
        config = resolved.config
        kinds = resolved.task.model_kinds
        cache = resolved.stores.cache
        saved = ModelOptions(name=f"{self._folder}/{MODEL}", trust_remote_code=config.model.trust_remote_code)
        checkpoint = self._newest_checkpoint() or config.from_checkpoint
        if self._job.loaded:
            self._check_loaded_is_current()
            yield find_source(self._job.config.model, kinds, cache, self._job.loaded)
        elif self._is_finished:
            yield find_source(saved, kinds, cache)
        elif checkpoint:
            with tempfile.TemporaryDirectory() as scratch:
                out = str(Path(scratch, MODEL))
                exporting = ExportConfig(folders=(checkpoint,), out=out, save_dtype="fp32", cache_dir=str(cache))
                export(replace(exporting, trust_remote_code=saved.trust_remote_code))
                yield find_source(replace(saved, name=out), kinds, cache)
        else:
            yield resolved.source


def _unpatched(model: ReadyModel) -> PreTrainedModel:
    """Return a model that can be called as usual, and whose weights are the very tensors that train."""
    if model.parallel.shards > 1:
        raise UserError("No rank holds the whole of a sharded model. Use `trainer.evaluate`, or the saved model.")
    return unsharded_model(model, model.hf_model.state_dict()).to(model.device).eval()


def _sets(resolved: ResolvedRun, data: object) -> Mapping[str, HeldOutSet]:
    """Return `data` as held-out sets, encoded as the run's own are; or, without any, the run's own."""
    if data is None:
        if not resolved.data.held_out:
            raise UserError("The run holds nothing out. Give `evaluate` some data, or the Trainer eval_data.")
        return resolved.data.held_out
    config = resolved.config
    stores = replace(resolved.stores, pinned={}, opened={}, lost={})
    options = from_keywords(HeldOutOptions, {"eval_data": held_out_paths(data, stores.cache)})
    positions = common_positions(resolved.source)
    limit = config.plan.max_length or positions
    opened = open_sets(options, config.sources or (), resolved.data.eval_options, stores, limit)
    max_length = stores.spec.max_length_for([each.store for each in opened.values()], config.plan.max_length, positions)
    sets = split_sets(opened, resolved.data.spec, max_length)
    for held_out in sets.values():
        for sentence in lost_data(held_out.data.account).values():
            warn(f"in the held-out data, {sentence}")
    return sets


def _max_length(sets: Mapping[str, HeldOutSet]) -> int:
    return max(held_out.data.selection.splitter.settings.max_length for held_out in sets.values())


def _scores(
    resolved: ResolvedRun, model: ReadyModel, sets: Mapping[str, HeldOutSet], precomputed: Precomputed
) -> Scores:
    model.check_groups(resolved.data.splitter)
    evaluator = Evaluator(
        resolved.task, model, resolved.tokenizer, sets, resolved.data.max_length, precomputed=precomputed
    )
    return evaluator.evaluate(resolved.task.generation_metrics)
