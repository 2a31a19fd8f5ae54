"""A task's `precompute`, run once over the data by the reference model, and cached a chunk at a time."""

import gc
import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from padless.batching.prefetcher import prefetch_batches
from padless.batching.step import Step, read_step
from padless.config.options import MachineOptions, TrainingMachineOptions
from padless.distributed.ranks import Ranks
from padless.errors import UserError, inform
from padless.files.folders import Folder
from padless.models import devices
from padless.models.second import frozen_type
from padless.models.source import ModelSource
from padless.planning.account import Data
from padless.planning.mixture import Mixture, Part
from padless.planning.plan import Plan
from padless.planning.sequences import Sequences
from padless.tasks.task import Task
from padless.training.data_sources import StoreSource
from padless.training.inference import inferring
from padless.training.model_setup import ReadyModel, set_up_frozen
from padless.training.precomputed import Precomputed, Rows, as_rows, decoded, encoded, keys_of
from padless.training.resolve import ResolvedRun

CHUNK_TOKENS = 2**18  # About the most that an interruption loses.
PRECOMPUTED = "precomputed"  # The folder in the cache.
RUN_FILE = "precomputed.npz"  # In a run's folder, so that it resumes with the very same values on any machine.
_SECONDS_BETWEEN_NEWS = 30


@dataclass(frozen=True)
class Chunk:
    """Lines of a plan. They do not depend on the ranks or the micro-batches."""

    mixture: Mixture
    sequences: Sequences

    @cached_property
    def name(self) -> str:
        """A digest that stands for its ids, and reads none."""
        lines = self.sequences
        stores = [part.data.store.manifest.digest for part in self.mixture.parts]
        digest = hashlib.sha256(json.dumps([stores, type(self.mixture.splitter).__name__]).encode())
        for column in (lines.examples, lines.starts, lines.sizes, *lines.columns.values()):
            digest.update(column.astype("<i8").data)
        return digest.hexdigest()[:32]


def chunks_of(every_data: Iterable[Data]) -> Iterator[Chunk]:
    for data in every_data:
        mixture = Mixture([Part(data)])
        plan = Plan(data.selection, max(CHUNK_TOKENS, data.selection.largest), seed=None)
        for number in range(plan.epoch_steps):
            yield Chunk(mixture, plan.step(number))


def chunks_of_run(run: ResolvedRun) -> Iterator[Chunk]:
    """Yield chunks of the held-out data, and of the training data or, if that is less, of the run's own steps."""
    data = run.data
    assert isinstance(data, StoreSource)
    yield from chunks_of(held_out.data for held_out in data.held_out.values())
    parts = [part.data for part in data.mixture.parts]
    identity = run.identity
    numbers = range(identity.first_step + identity.offset, identity.steps + identity.offset)
    if len(numbers) * data.step_tokens >= sum(part.selection.tally.tokens_planned for part in parts):
        yield from chunks_of(parts)
        return
    steps_at_once = max(1, CHUNK_TOKENS // data.step_tokens)
    for first in range(0, len(numbers), steps_at_once):
        steps = [data.plan.step(number) for number in numbers[first : first + steps_at_once]]
        yield Chunk(data.mixture, Sequences.join(steps))


@dataclass(frozen=True)
class Precomputer:
    """Every rank makes the same calls, and gets the same values. Rank 0 alone reads and writes files."""

    task: Task
    source: ModelSource  # The reference.
    machine: MachineOptions
    device: torch.device
    ranks: Ranks
    max_length: int
    cache: Path
    seed: int = 0  # Of any weights that the source lacks.
    model: ReadyModel | None = None  # The reference, if it is in memory. If not, it is loaded only if it is needed.
    is_lost: bool = False  # It was given loaded, and has been trained since.
    known: Mapping[str, Rows] = field(default_factory=dict)  # Chunks that a run has kept.

    def __call__(self, chunks: Iterable[Chunk]) -> Precomputed:
        wanted = list(chunks)
        found = self.ranks.run_on_rank_zero(lambda: self._cached(wanted))
        missing = [chunk for chunk in wanted if chunk.name not in self.known and chunk.name not in found]
        if missing:
            found |= self._computed(missing)
            gc.collect()  # The patches tie a model into cycles, and its memory is needed now.
        every_chunk = {**self.known, **found}
        return Precomputed({**self.known, **{chunk.name: every_chunk[chunk.name] for chunk in wanted}})

    def _cached(self, chunks: Sequence[Chunk]) -> dict[str, Rows]:
        found: dict[str, Rows] = {}
        for chunk in chunks:
            if chunk.name not in self.known:
                found |= decoded(self._folder.read(f"{chunk.name}.npz"))
        return found

    def _computed(self, chunks: Sequence[Chunk]) -> dict[str, Rows]:
        name = self.source.options.name
        model = self._reference()
        sizes = [int(chunk.sequences.sizes.sum()) for chunk in chunks]
        inform(f"Running the reference, {name}, over {sum(sizes):,} tokens. Its results are cached.")
        computed = {}
        told = time.monotonic()
        with inferring(model):
            for number, chunk in enumerate(chunks, start=1):
                computed[chunk.name] = self._rows_of(model, chunk)
                self.ranks.run_on_rank_zero(partial(self._save, chunk.name, computed[chunk.name]))
                if time.monotonic() - told > _SECONDS_BETWEEN_NEWS and number < len(chunks):
                    inform(f"The reference is through {sum(sizes[:number]) / sum(sizes):.0%} of them.")
                    told = time.monotonic()
        return computed

    def _reference(self) -> ReadyModel:
        if self.is_lost:
            raise UserError(
                f"The reference is {self.source.options.name} as it was before it was trained in place, and this data "
                "is new to it. Give the Trainer reference_model, or give this data as eval_data from the start."
            )
        if self.model:
            return self.model
        machine = self.machine
        shards = 1
        if isinstance(machine, TrainingMachineOptions) and machine.is_sharded:
            shards = self.ranks.size
        return set_up_frozen(self.source, machine, self.device, self.ranks, self.max_length, shards, seed=self.seed)

    def _rows_of(self, model: ReadyModel, chunk: Chunk) -> Rows:
        place = self.ranks.data_parallel(self.ranks.context.size)
        step = read_step(chunk.mixture, chunk.sequences, model.layout, model.device, *place)
        own = [self._own_rows(model, each) for each in (step, step.counterparts) if each]
        rows = np.concatenate(place.all_gather(np.concatenate(own)))
        for name in (rows.dtype.names or ())[1:]:
            if not np.isfinite(rows[name]).all():
                raise UserError(
                    f'{self.source.options.name}: gives a "{name}" that is not finite, as the reference. Try '
                    "--precision fp32 or bf16, and check its weights."
                )
        return rows

    def _own_rows(self, model: ReadyModel, step: Step) -> Rows:
        results = [model.parallel.module(batch, self.task.precompute) for batch in prefetch_batches(step)]
        keys = np.concatenate([keys_of(batch) for batch in step.batches])
        values = {name: torch.cat([result[name] for result in results]).float().cpu().numpy() for name in results[0]}
        return as_rows(keys, values)

    def _save(self, name: str, rows: Rows) -> None:
        with suppress(OSError):  # Another run may be writing the same file. Nothing depends on the cache.
            self._folder.local.mkdir(parents=True, exist_ok=True)
            self._folder.write(f"{name}.npz", encoded({name: rows}))

    @cached_property
    def _folder(self) -> Folder:
        """The cache's folder for all that decides the values beside the ids."""
        source = self.source
        machine = self.machine
        precision = devices.choose_precision(machine.precision, self.device, machine.gpu_precision)
        key: list[object] = [self.task.name, self.task.identity(), source.digest(), _file_stamps(source), precision]
        lora = self.model.lora if self.model else None
        if lora and lora.options.frozen not in ("fp32", frozen_type(precision)):
            key.append(lora.options.frozen)
        if lora and lora.rows:
            key.append(list(lora.rows))
        if source.options.from_scratch or source.added_ids or (lora and lora.rows):
            key += [self.seed, list(source.added_ids)]
        path = self.cache / PRECOMPUTED / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
        return Folder(path, str(path))


def _file_stamps(source: ModelSource) -> list[tuple[str, int, int]]:
    """Return each file's name, size and time. A model's digest only samples large files, and may miss a change."""
    if source.loaded:
        return []
    files = sorted(filter(Path.is_file, {*source.folder.iterdir(), *source.origin.folder.iterdir()}))
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def precomputer_of(run: ResolvedRun, device: torch.device, ranks: Ranks, kept_in: Folder | None) -> Precomputer:
    """Return the run's precomputer. `kept_in` is its folder, if it has begun."""
    source = run.reference or run.source
    return Precomputer(
        task=run.task,
        source=source,
        machine=run.config.machine,
        device=device,
        ranks=ranks,
        max_length=run.data.max_length,
        cache=run.stores.cache,
        seed=run.config.seed,
        is_lost=bool(source.loaded and source.loaded.has_changed),
        known=ranks.run_on_rank_zero(lambda: decoded(kept_in.read(RUN_FILE) if kept_in else None)),
    )
