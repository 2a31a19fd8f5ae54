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
from typing import Any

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

CHECKPOINTS, MANIFEST, ABOUT_MODEL, WEIGHTS = "checkpoints", "checkpoint.json", "about", "model/"
FILE_BYTES = 2**28  # The writer builds each file in memory.


@contextmanager
def quiet_when_alone() -> Iterator[None]:
    """torch warns of each checkpoint that one process saves or loads. Enter this outside any thread that does."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .* a single process")
        yield


class Damaged(UserError):
    pass


def name_of(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step}"


def steps_in(folder: Folder) -> list[int]:
    """Rising. In an object store a folder appears with its first file, so there only those with a manifest count."""
    found = (re.fullmatch(r"step-([1-9]\d*)", name) for name in folder.names(CHECKPOINTS))
    steps = sorted(int(match[1]) for match in found if match)
    return [step for step in steps if not folder.is_remote or MANIFEST in folder.names(name_of(step))]


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> dict[str, Tensor]:
    """The live tensors, under names that do not depend on the ranks."""
    state = {}
    for name, tensor in stored_tensors(model).items():
        state[WEIGHTS + name] = tensor.detach()
        for key, kept in (optimizer.state.get(tensor, {}) if optimizer else {}).items():
            state[f"optimizer/{name}/{key}"] = kept
    return state


def write(
    folder: Folder,
    about: Checkpoint,
    export: Export,
    tensors: dict[str, Tensor],
    team: Team,
    check_lease: Callable[[], None],
) -> None:
    """Each rank gives some of the tensors. The checkpoint appears once all have written theirs."""
    name = name_of(about.state.step)
    # For an upload each rank stages alone, since hosts may or may not share their cache.
    staging = folder.local / CHECKPOINTS / (f".partial-{team.rank}" if folder.is_remote else ".partial")
    keeps_staging = folder.is_remote or not team.rank

    def begin() -> dict[str, int]:
        if not all(local(tensor).isfinite().all() for tensor in tensors.values()):
            raise UserError("some weights are not finite")
        if keeps_staging:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
        if not team.rank:
            folder.remove(name, first=MANIFEST)
            hub.write_files(staging / ABOUT_MODEL, export.files)
        ends = accumulate(local(tensor).nbytes for tensor in tensors.values())
        return {key: end // FILE_BYTES + 1 for key, end in zip(tensors, ends, strict=True)}

    def finish() -> dict[str, str]:
        names = [file.name for file in staging.glob(f"shard-{team.rank + 1:05d}-*")]
        names += [f"{ABOUT_MODEL}/{file}" for file in export.files if not team.rank]
        for file in names:
            folder.send(staging / file, f"{name}/{file}")
        return {file: _checksum(staging / file) for file in names}

    def commit(checksums: dict[str, str]) -> None:
        manifest = encode_checkpoint(replace(about, checksums=checksums))
        check_lease()
        if folder.is_remote:
            folder.write(f"{name}/{MANIFEST}", manifest)
        else:
            (staging / MANIFEST).write_bytes(manifest)
            sync_folder(staging)
            staging.rename(folder.local / name)

    try:
        _save(tensors, dict(ChainMap(*team.run_on_all_ranks(begin))), staging, team)
        checksums = dict(ChainMap(*team.run_on_all_ranks(finish)))
        team.run_on_rank_zero(lambda: commit(checksums))
    finally:
        if keeps_staging:
            shutil.rmtree(staging, ignore_errors=True)


def _save(tensors: dict[str, Tensor], files: dict[str, int], staging: Path, team: Team) -> None:
    writer = dcp.HuggingFaceStorageWriter(str(staging), files, save_distributed=True)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=team.group, no_dist=team.size == 1)
    except dcp.CheckpointException as failure:  # Raised on every rank, and no `Exception`.
        error, _ = next(iter(failure.failures.values()))
        raise UserError(cause(error)) from None


def read_named(name: str, cache: Path, team: Team) -> tuple[Checkpoint, Path]:
    """One that the user has named."""
    if MANIFEST not in (folder := open_folder(name, cache)).names():
        steps = steps_in(folder)
        remedy = "Give one such as run/checkpoints/step-100."
        if steps:
            remedy = f"Did you mean {shlex.quote(f'{folder}/{name_of(steps[-1])}')}?"
        raise UserError(f"{folder}: is no checkpoint, as it holds no {MANIFEST}. {remedy}")
    return read(folder, "", team)


def read(folder: Folder, name: str, team: Team) -> tuple[Checkpoint, Path]:
    """A checkpoint whose every file is as it was written, and its path on this host. The ranks share the reading."""
    shown = f"{folder}/{name}".rstrip("/")

    def check() -> Any:
        path = folder.fetch(name)
        share = slice(local_rank(), None, local_world_size()) if folder.is_remote else slice(team.rank, None, team.size)
        try:
            about = decode_checkpoint((path / MANIFEST).read_bytes(), shown)
            files = {*about.checksums, *(file.name for file in path.glob("*.safetensors"))}
            return about, path, _changed(path, sorted(files)[share], about.checksums)
        except FileNotFoundError as error:
            return None, path, [f"{Path(error.filename).name} is missing"]
        except (ValueError, KeyError, TypeError, AttributeError):
            return None, path, [f"{MANIFEST} has changed"]

    found = team.run_on_all_ranks(check)
    if faults := [fault for _, _, faults in found for fault in faults]:
        raise Damaged(f"{shown}: is damaged: {faults[0]}.")
    return found[team.rank][:2]


def _changed(path: Path, files: Iterable[str], checksums: dict[str, str]) -> list[str]:
    return [f"{file} has changed" for file in files if _checksum(path / file) != checksums.get(file)]


def load(path: Path, tensors: dict[str, Tensor]) -> None:
    """Into the live tensors. Each rank reads its own parts, however they were spread when saved."""
    try:
        with quiet_when_alone():
            dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(path)), no_dist=True)
    except dcp.CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        raise UserError(
            f"{path}: does not fit this model ({cause(error)}). Use the transformers that saved it."
        ) from None


def load_mean(paths: list[Path], weights: dict[str, Tensor], which: str) -> None:
    """Of several checkpoints' weights, or of the copy of them that is named `which`."""
    for number, path in enumerate(paths, 1):
        saved = dcp.HuggingFaceStorageReader(str(path)).read_metadata().state_dict_metadata
        if which not in (known := {key.partition("/")[0] for key in saved} - {"optimizer"}):
            raise UserError(f"{path}: has no weights named {which}. Give --which one of {', '.join(sorted(known))}.")
        names = {key: name if (name := key.replace(WEIGHTS, f"{which}/", 1)) in saved else key for key in weights}
        load(path, theirs := {names[key]: w if number == 1 else torch.empty_like(w) for key, w in weights.items()})
        for key, mean in weights.items():
            if number > 1 and mean.is_floating_point():
                mean.lerp_(theirs[names[key]], 1 / number)


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
