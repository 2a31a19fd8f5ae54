"""The models that a run has saved: which of padless's files in them are damaged, and how new ones take their place.

No weight is read, so a folder at a URL is quickly checked. A file that padless did not write is never read or removed.
"""

import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from padless.config.options import METRICS
from padless.errors import warn
from padless.files import hub
from padless.files.folders import Folder
from padless.models.export import CARD
from padless.reports.run_files import ADAPTER, ADAPTER_MARK, MODEL, MODEL_MARK
from padless.training import checkpoints

_LENGTH_BYTES = 8  # A safetensors file begins with the length of its header.
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_INDEX = "model.safetensors.index.json"


def models_in(folder: Folder) -> list[str]:
    """Return the names of the run's folders that hold a model or an adapter, or some of one."""
    known = [MODEL, ADAPTER, *(f"best-{metric}" for metric in METRICS)]
    present = folder.names()
    return [model for model in known if model in present and folder.names(model)]


def mark_of(model: str) -> str:
    """Return the name of the config in one of those folders."""
    return ADAPTER_MARK if model == ADAPTER else MODEL_MARK


def damaged_files(folder: Folder, model: str) -> list[str]:
    """Return the names of the files in one of those folders that are missing or cut. An edit is no damage."""
    mark = mark_of(model)
    # The config may have changed as the model was saved, so the checkpoint has no true copy of it.
    config = folder.read(f"{model}/{mark}") or b"{"
    damaged = [mark] if config.count(b"{") > config.count(b"}") else []
    for name, written in _checkpoints_copies(folder, model).items():
        content = folder.read(f"{model}/{name}")
        if content is None or _is_cut(content, written):
            damaged.append(name)
    return damaged + _damaged_weights(folder, model)


def replace_files(folder: Folder, model: str, new: Path, *, keep_edits: bool, keep_weights: bool) -> None:
    """Move the files of `new` into a saved model's folder. What is to be kept is replaced only if it is damaged."""
    names = {file.relative_to(new).as_posix() for file in new.rglob("*") if file.is_file()}
    weights = set(filter(_WEIGHTS.fullmatch, names))
    present = folder.names(model)
    if keep_edits:
        damaged = damaged_files(folder, model)
        names -= {name for name in names - weights if name not in damaged and folder.read(f"{model}/{name}")}
        if keep_weights and not any(map(_WEIGHTS.fullmatch, damaged)):
            names -= weights
    else:
        _warn_of_others(f"{folder}/{model}", present, [file.name for file in new.iterdir()])
    old_weights = set(filter(_WEIGHTS.fullmatch, present))
    # A single file is replaced at once. The shards of two models must never load as one.
    if weights <= names and len(weights | old_weights) > 1:
        for name in sorted(old_weights, reverse=True):
            folder.remove(f"{model}/{name}")
    for name in sorted(names, key=lambda name: (name == mark_of(model), name)):
        if folder.is_remote:
            folder.send(new / name, f"{model}/{name}")
        else:
            (folder.local / model / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(new / name, folder.local / model / name)


def _warn_of_others(shown: str, present: Collection[str], written: Collection[str]) -> None:
    others = sorted(name for name in present if name not in written and not _WEIGHTS.fullmatch(name))
    if others:
        warn(f"{shown}: has new weights, and still holds your {', '.join(others)}. Renew what came from the old ones.")


def _checkpoints_copies(folder: Folder, model: str) -> dict[str, bytes]:
    """Return the small files that were saved with a model, but for its config and its card. None may be known."""
    saved = checkpoints.steps_in(folder)
    if not saved:
        return {}
    about = f"{checkpoints.name_of(saved[-1])}/{checkpoints.ABOUT_MODEL}"
    if not folder.names(about):
        return {}
    files = hub.read_files(folder.fetch(about), ("**/*",))
    folder.forget(about)
    left_out = (CARD, MODEL_MARK) if model == ADAPTER else (CARD, MODEL_MARK, hub.ADAPTER_BASE)
    return {name: files[name] for name in sorted(files) if name not in left_out}


def _is_cut(content: bytes, written: bytes) -> bool:
    """Return whether `content` is only the start of what was `written`. An editor may drop the last line's end."""
    return written.startswith(content) and len(content) < len(written.rstrip())


def _damaged_weights(folder: Folder, model: str) -> list[str]:
    present = folder.names(model)
    files = [hub.ADAPTER_WEIGHTS[0] if model == ADAPTER else "model.safetensors"]
    if _INDEX in present and files[0] not in present:
        try:
            files = sorted(set(json.loads(folder.read(f"{model}/{_INDEX}") or "")["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError):
            return [_INDEX]
    return [name for name in files if name not in present or not _has_all_tensors(folder, f"{model}/{name}")]


def _has_all_tensors(folder: Folder, file: str) -> bool:
    """Return whether a safetensors file is as long as its header says."""
    size = folder.size(file)
    if size < _LENGTH_BYTES:
        return False
    start = _LENGTH_BYTES + int.from_bytes(folder.head(file, _LENGTH_BYTES), "little")
    if start > size:
        return False
    try:
        header = json.loads(folder.head(file, start)[_LENGTH_BYTES:])
        header.pop("__metadata__", None)
        return start + max(tensor["data_offsets"][1] for tensor in header.values()) == size
    except (ValueError, KeyError, TypeError, AttributeError):
        return False
