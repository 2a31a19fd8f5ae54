"""What a user has asked to train, from the command line or from Python."""

import hashlib
import inspect
import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase, TrainingArguments

from padless.config.commands import TrainConfig
from padless.config.options import TASKS
from padless.config.parsing import check_keywords, from_keywords
from padless.data.readers.in_memory import as_paths
from padless.errors import UserError
from padless.files import hub
from padless.files.atomic import locked, staged_folder
from padless.files.paths import cache_folder
from padless.models.loaded import LoadedModel
from padless.tasks.registry import find_data_spec, find_task
from padless.tasks.task import Task

TOKENIZERS = "tokenizers"  # In the cache.
# The options that say how a model is loaded, and what to do instead with one that is loaded already.
_OF_LOADING = {
    "revision": "Give it to `from_pretrained`",
    "from_scratch": "Make the model with `from_config`",
    "model_config": "Give those settings to `from_pretrained`",
    "weights": "Give the model by its name",
    "dropout": "Give the rates to `from_pretrained`",
    "shard": "It is whole on every rank, so give its name or folder",
    "shard_size": "It is whole on every rank, so give its name or folder",
}


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    task: Task | None = None  # The user's own. Else the config names a built-in one.
    loaded: LoadedModel | None = None  # Else the config names the model.


def job_from_python(keywords: Mapping[str, Any], file: Path | None = None) -> Job:
    """Read the keywords of `Trainer` or `train`, over a run's YAML.

    Records and a tokenizer that are in memory are written to the cache, under a digest of their content. From there on
    they are files like any other, which all ranks, a resumed run and the command can read.
    """
    check_keywords(TrainConfig, keywords)
    if isinstance(keywords.get("data"), TrainingArguments):  # Where transformers' Trainer takes them.
        check_keywords(TrainConfig, ["args"])
    options = dict(keywords)
    cache = cache_folder(options.get("cache_dir"))
    task = options.get("task")
    if isinstance(task, type):
        raise UserError(f"task is a class. Give an instance of it, as task={task.__name__}().")
    if isinstance(task, Task):
        _check_own_task(task)
        options["task"] = task.name
    loaded = None
    if isinstance(options.get("model"), nn.Module):
        loaded = LoadedModel(options["model"])
        options["model"] = loaded.name
        options["tokenizer"] = _tokenizer_of(loaded, options.get("tokenizer"))
    if isinstance(options.get("tokenizer"), PreTrainedTokenizerBase):
        options["tokenizer"] = _saved(options["tokenizer"], cache)
    if options.get("data") is not None:
        options["data"] = as_paths(options["data"], cache)
    if options.get("eval_data") is not None:
        options["eval_data"] = held_out_paths(options["eval_data"], cache)
    if isinstance(options.get("sources"), list | tuple):
        options["sources"] = [_source_with_paths(entry, cache) for entry in options["sources"]]
    config = from_keywords(TrainConfig, options, file)
    if loaded:
        _refuse_loading_options(config)
    return Job(config, task if isinstance(task, Task) else None, loaded)


def held_out_paths(data: object, cache: Path) -> list[str] | dict[str, list[str]]:
    """Return the paths of one held-out set, or of each of a mapping's by its name."""
    if isinstance(data, Mapping):
        return {name: as_paths(records, cache) for name, records in data.items()}
    return as_paths(data, cache)


def _source_with_paths(entry: object, cache: Path) -> object:
    if isinstance(entry, Mapping) and entry.get("data") is not None:
        return {**entry, "data": as_paths(entry["data"], cache)}
    return entry


def _check_own_task(task: Task) -> None:
    """Stores are cached, and runs resumed, by the names and the dataclass fields of a task and its data."""
    for ours, find in ((task, find_task), (task.data, find_data_spec)):
        name = getattr(ours, "name", None)
        if name is None or (name in TASKS and type(ours) is not type(find(name))):
            raise UserError(f"{type(ours).__name__} has no name of its own. Give the class one, as `name = ...`.")
        if inspect.get_annotations(type(ours)) and "__dataclass_fields__" not in vars(type(ours)):
            raise UserError(f"{type(ours).__name__} declares fields. Put `@dataclass(frozen=True)` above it.")


def _refuse_loading_options(config: TrainConfig) -> None:
    changed = config.changed()
    for keyword, remedy in _OF_LOADING.items():
        if "--" + keyword.replace("_", "-") in changed:
            raise UserError(f"{keyword} cannot act on a model that is loaded already. {remedy}.")


def _tokenizer_of(loaded: LoadedModel, given: object) -> object:
    if given is None and not loaded.base.name_or_path:
        raise UserError(
            f"This {loaded.name} was not loaded from a folder that could hold its tokenizer. Give tokenizer=."
        )
    return loaded.base.name_or_path if given is None else given


def _saved(tokenizer: PreTrainedTokenizerBase, cache: Path) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        files = hub.read_files(Path(scratch), ("**/*",))
    if "tokenizer.json" in files:  # It records the truncation and padding of the last call, which decide nothing here.
        backend = json.loads(files["tokenizer.json"]) | {"truncation": None, "padding": None}
        files["tokenizer.json"] = json.dumps(backend, ensure_ascii=False, indent=2).encode()
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()
    folder = cache / TOKENIZERS / digest[:24]
    with locked(folder.with_suffix(".lock"), wait=True):
        if not folder.exists():
            with staged_folder(folder) as staging:
                hub.write_files(staging, files)
    return os.fspath(folder)
