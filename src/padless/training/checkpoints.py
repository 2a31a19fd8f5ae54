"""A checkpoint: tensors in safetensors files, all else in JSON, and a checksum of every file."""

import hashlib
import re
import shlex
import shutil
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from padless.distributed.ranks import Team
from padless.errors import UserError, cause
from padless.files import hub
from padless.files.atomic import sync_folder
from padless.files.folders import Folder, open_folder
from padless.files.ranks import local_rank, local_world_size
from padless.models.export import Export
from padless.models.weights import local, stored_tensors
from padless.training.checkpoint_format import Checkpoint, decode_checkpoint, encode_checkpoint

CHECKPOINTS = "checkpoints"  # In a run's folder.
MANIFEST = "checkpoint.json"
ABOUT_MODEL = "about"  # In a checkpoint: the model's files, but for its weights.
WEIGHTS = "model/"  # The prefix of the weights' keys.
FILE_BYTES = 2**28  # The writer builds each file in memory.


@contextmanager
def quiet_when_alone() -> Iterator[None]:
    """torch warns of each checkpoint that one process saves or loads. Enter this outside any thread that does."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .* a single process")
        yield


class Damaged(UserError):
    """A checkpoint's files are not as they were written."""

    pass


def name_of(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step}"


def steps_in(folder: Folder) -> list[int]:
    """Return the steps of a run's checkpoints, in rising order."""
    matches = (re.fullmatch(r"step-([1-9]\d*)", name) for name in folder.names(CHECKPOINTS))
    steps = sorted(int(match[1]) for match in matches if match)
    if not folder.is_remote:
        return steps
    # In an object store a folder appears with its first file, so only those with a manifest count.
    return [step for step in steps if MANIFEST in folder.names(name_of(step))]


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> dict[str, Tensor]:
    """Return the live tensors of the model and the optimizer, under keys that do not depend on the ranks."""
    state = {}
    for name, tensor in stored_tensors(model).items():
        state[WEIGHTS + name] = tensor.detach()
        if optimizer:
            for key, value in optimizer.state.get(tensor, {}).items():
                state[f"optimizer/{name}/{key}"] = value
    return state


def write(
    folder: Folder,
    checkpoint: Checkpoint,
    export: Export,
    tensors: dict[str, Tensor],
    team: Team,
    check_lease: Callable[[], None],
) -> None:
    """Write a checkpoint, to which each rank gives some of the tensors. It appears once all have written theirs."""
    name = name_of(checkpoint.state.step)
    # For an upload each rank stages alone, since hosts may or may not share their cache.
    staging = folder.local / CHECKPOINTS / (f".partial-{team.rank}" if folder.is_remote else ".partial")
    owns_staging = folder.is_remote or team.rank == 0

    def begin() -> dict[str, int]:
        """Prepare the staging folder, and return the number of the file for each tensor."""
        if not all(local(tensor).isfinite().all() for tensor in tensors.values()):
            raise UserError("some weights are not finite")
        if owns_staging:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
        if team.rank == 0:
            folder.remove(name, first=MANIFEST)
            hub.write_files(staging / ABOUT_MODEL, export.files)
        ends = accumulate(local(tensor).nbytes for tensor in tensors.values())
        return {key: end // FILE_BYTES + 1 for key, end in zip(tensors, ends, strict=True)}

    def finish() -> dict[str, str]:
        """Upload this rank's files if the folder is remote, and return their checksums."""
        names = [file.name for file in staging.glob(f"shard-{team.rank + 1:05d}-*")]
        if team.rank == 0:
            names += [f"{ABOUT_MODEL}/{file}" for file in export.files]
        for file in names:
            folder.send(staging / file, f"{name}/{file}")
        return {file: _checksum(staging / file) for file in names}

    def commit(checksums: dict[str, str]) -> None:
        manifest = encode_checkpoint(replace(checkpoint, checksums=checksums))
        check_lease()
        if folder.is_remote:
            folder.write(f"{name}/{MANIFEST}", manifest)
        else:
            (staging / MANIFEST).write_bytes(manifest)
            sync_folder(staging)
            staging.rename(folder.local / name)

    try:
        file_numbers = dict(ChainMap(*team.run_on_all_ranks(begin)))
        _save(tensors, file_numbers, staging, team)
        checksums = dict(ChainMap(*team.run_on_all_ranks(finish)))
        team.run_on_rank_zero(lambda: commit(checksums))
    finally:
        if owns_staging:
            shutil.rmtree(staging, ignore_errors=True)


def _save(tensors: dict[str, Tensor], file_numbers: dict[str, int], staging: Path, team: Team) -> None:
    writer = dcp.HuggingFaceStorageWriter(str(staging), file_numbers, save_distributed=True)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=team.group, no_dist=team.size == 1)
    except dcp.CheckpointException as failure:  # Raised on every rank, and no `Exception`.
        error, _ = next(iter(failure.failures.values()))
        raise UserError(cause(error)) from None


def read_named(name: str, cache: Path, team: Team) -> tuple[Checkpoint, Path]:
    """Return the checkpoint at a path or URL that the user gave, and its path on this host."""
    folder = open_folder(name, cache)
    if MANIFEST not in folder.names():
        steps = steps_in(folder)
        remedy = "Give one such as run/checkpoints/step-100."
        if steps:
            remedy = f"Did you mean {shlex.quote(f'{folder}/{name_of(steps[-1])}')}?"
        raise UserError(f"{folder}: is no checkpoint, as it holds no {MANIFEST}. {remedy}")
    return read(folder, "", team)


def read(folder: Folder, name: str, team: Team) -> tuple[Checkpoint, Path]:
    """Return a checkpoint and its path on this host, or raise `Damaged`. The ranks share the checking of its files."""
    place = f"{folder}/{name}".rstrip("/")

    def check() -> tuple[Checkpoint | None, Path, list[str]]:
        path = folder.fetch(name)
        # Of a remote checkpoint, each host has fetched a copy of its own.
        share = slice(local_rank(), None, local_world_size()) if folder.is_remote else slice(team.rank, None, team.size)
        try:
            checkpoint = decode_checkpoint((path / MANIFEST).read_bytes(), place)
            files = {*checkpoint.checksums, *(file.name for file in path.glob("*.safetensors"))}
            return checkpoint, path, _changed(path, sorted(files)[share], checkpoint.checksums)
        except FileNotFoundError as error:
            return None, path, [f"{Path(error.filename).name} is missing"]
        except (ValueError, KeyError, TypeError, AttributeError):
            return None, path, [f"{MANIFEST} has changed"]

    results = team.run_on_all_ranks(check)
    for _, _, faults in results:
        if faults:
            raise Damaged(f"{place}: is damaged: {faults[0]}.")
    checkpoint, path, _ = results[team.rank]
    assert checkpoint
    return checkpoint, path


def _changed(path: Path, files: Iterable[str], checksums: dict[str, str]) -> list[str]:
    return [f"{file} has changed" for file in files if _checksum(path / file) != checksums.get(file)]


def load(path: Path, tensors: dict[str, Tensor]) -> None:
    """Load a checkpoint into these tensors. Each rank reads its own shards, however they were spread when saved."""
    try:
        with quiet_when_alone():
            dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(path)), no_dist=True)
    except dcp.CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        raise UserError(
            f"{path}: does not fit this model ({cause(error)}). Use the transformers that saved it."
        ) from None


def load_mean(paths: list[Path], weights: dict[str, Tensor], which: str) -> None:
    """Fill `weights` with the mean over these checkpoints of their copy of the weights that is named `which`."""
    for count, path in enumerate(paths, 1):
        stored_keys = _stored_keys(path, weights, which)
        if count == 1:
            load(path, {stored_keys[key]: mean for key, mean in weights.items()})
            continue
        loaded = {stored_keys[key]: torch.empty_like(mean) for key, mean in weights.items()}
        load(path, loaded)
        for key, mean in weights.items():
            if mean.is_floating_point():
                mean.lerp_(loaded[stored_keys[key]], 1 / count)


def _stored_keys(path: Path, keys: Iterable[str], which: str) -> dict[str, str]:
    """Return each weight's key in the copy named `which`. A tensor that the copy lacks keeps the model's key."""
    stored = dcp.HuggingFaceStorageReader(str(path)).read_metadata().state_dict_metadata
    copies = {key.partition("/")[0] for key in stored} - {"optimizer"}
    if which not in copies:
        raise UserError(f"{path}: has no weights named {which}. Give --which one of {', '.join(sorted(copies))}.")
    stored_keys = {}
    for key in keys:
        key_in_copy = key.replace(WEIGHTS, f"{which}/", 1)
        stored_keys[key] = key_in_copy if key_in_copy in stored else key
    return stored_keys


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
