"""A mixture file of CPM-9G or CPM-Bee, and the flags of the script that trains on it."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from padless.errors import UserError, cause, naming
from padless.files.conventions import refuse_pickles
from padless.files.paths import read_text
from padless.integrations.importers.command import LAUNCHER, processes, read_command
from padless.integrations.importers.settings import LOGGED, NO_MATCH, Imported, Settings

_USAGE = (
    "Give CPM's mixture file, and any flags of its training script. With --run-transforms, its Python files are "
    "carried over, for `train` to run."
)
_KEYS = {"path", "task_name", "dataset_name", "weight", "abs_weight", "incontext_weight", "transforms"}
_COUNTS = {"nlines", "ave_tokens_per_line", "ave_tokens", "avg_tokens", "total_tokens"}
_NUMBERS = {
    "max-length": "max_length",
    "train-iters": "steps",
    "epoch": "epochs",
    "seed": "seed",
    "lr": "lr",
    "warmup-iters": "warmup_steps",
    "weight-decay": "weight_decay",
    "clip-grad": "clip_norm",
    "save-iters": "keep_every",
    "loss-scale": "loss_scale",
    "loss-scale-steps": "loss_scale_window",
}
_SCHEDULES = {"cosine": "cosine", "noam": "inverse-sqrt"}
_REASONS = LAUNCHER | {
    "model-config vocab tokenizer-path load": "CPM's own formats are not read. Give `padless train` --model, in "
    "transformers' format",
    "inspect-iters log-dir tensorboard": LOGGED,
    "save-name save-model": "the run's folder holds the checkpoints and the model",
    "start-step load-grad": "the same command resumes a run",
    "offload flash": "padless chooses its kernels, and keeps the optimizer on the device. See --shard",
    "max-loss-scale min-loss-scale": "the loss scale has no such limits",
    "batch-size gradient-accumulation-steps": "a step's size needs --batch-size and --max-length",
}


def convert(words: Sequence[str]) -> Imported:
    """Return our YAML's content, and what could not be carried over."""
    is_trusted = "--run-transforms" in words
    command = read_command("cpm", _USAGE, [word for word in words if word != "--run-transforms"], {"dataset": "config"})
    if len(command.files) != 1:
        raise UserError(f"cpm: {len(command.files)} mixtures are named. {_USAGE}")
    file = command.files[0]
    given = Settings(str(file), command.flags, command.notes)
    given.notes.append("A longer document is split at --max-length, and any other record cut or dropped, and counted.")
    sources = []
    for number, entry in enumerate(_entries(file), 1):
        with naming(f"{file}: entry {number}"):
            sources.append(_source(entry, file.parent, given, run_transforms=is_trusted))
    drawn = [source for source in sources if source.get("share", source.get("repeats")) != 0]
    for source in sources:
        if source not in drawn:
            given.lose(source["name"], "its weight is 0, so it is never drawn")
    if not drawn:
        raise UserError(f"{file}: every weight is 0. Give one above 0.")
    flags = {"sources": drawn} | _training(given)
    if all("share" in source for source in drawn) and "steps" not in flags:
        given.notes.append("shares alone make no epochs. Give `padless train` --steps or --tokens.")
    return given.imported(flags, _REASONS)


def _entries(file: Path) -> list[dict[str, Any]]:
    refuse_pickles([str(file / "meta.bin")] if (file / "meta.bin").exists() else [])
    try:
        entries = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file}: is not JSON ({cause(error)}). Give CPM's mixture file.") from None
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f'{file}: is not a list of objects with "path", "task_name" and "dataset_name". Give one.')
    return entries


def _training(given: Settings) -> dict[str, Any]:
    """Return our flags for those of the training script. Its versions differ in their defaults, so ours stay."""
    flags = {flag: given.number(key) for key, flag in _NUMBERS.items() if key in given.values}
    flags["out"] = given.text("save")
    if "lr-decay-style" in given.values:
        flags["schedule"] = _SCHEDULES[given.nearest("lr-decay-style", _SCHEDULES, "cosine")]
    if flags.get("schedule") == "inverse-sqrt" and "lr" in flags:
        # Noam divides by the root of the step from the start.
        flags["lr"] /= math.sqrt(max(1, flags.get("warmup_steps", 1)))
    if "batch-size" in given.values and "max_length" in flags:
        rows = given.whole("batch-size")
        accumulation = given.whole("gradient-accumulation-steps", 1)
        devices = processes(given) or 1
        flags["step_tokens"] = rows * flags["max_length"] * devices * accumulation
        given.notes.append(
            f"a step has {rows} (batch) x {flags['max_length']} (length) x {devices} (torchrun's --nproc_per_node x "
            f"--nnodes) x {accumulation} (accumulation) tokens, none of them padding."
        )
    given.notes.append("settings that the command does not state have padless's defaults.")
    return flags


def _source(entry: dict[str, Any], folder: Path, given: Settings, *, run_transforms: bool) -> dict[str, Any]:
    for key in ("path", "task_name", "dataset_name"):
        if not isinstance(entry.get(key), str):
            raise UserError(f'has no "{key}". Add it.')
    name = re.sub(r"[/\\*?\[=]", "_", f"{entry['task_name']}.{entry['dataset_name']}")  # It also names a folder.
    path = folder / entry["path"]
    refuse_pickles([str(inner) for inner in (path, path / "meta.bin") if inner.exists()])
    source = {"name": name, "label": entry["task_name"], "data": str(path), "plain_prompts": True}
    if "abs_weight" in entry:
        source["share"] = entry["abs_weight"]
    else:  # CPM draws a data set in proportion to its weight times its records, so a weight is a number of epochs.
        source["repeats"] = entry.get("weight", 1)
    _list_others(entry, name, given)
    weights = entry.get("incontext_weight") or []
    if not isinstance(weights, list) or any(weights[1:]):
        source["demonstrations"] = weights
        given.notes.append(f"{name}: demonstrations come before the query, and are not trained; CPM's follow it.")
    transforms = entry.get("transforms") or []
    if isinstance(transforms, str) and run_transforms:
        source["transform"] = str(folder / transforms)
    elif isinstance(transforms, str):
        given.lose(f"{name}: {transforms}", "it is Python code. If you trust it, pass --run-transforms")
    elif transforms:
        listed = transforms if isinstance(transforms, list) else [transforms]
        source["templates"] = [_template(transform) for transform in listed]
    return source


def _list_others(entry: dict[str, Any], name: str, given: Settings) -> None:
    if "abs_weight" in entry and "weight" in entry:
        given.lose(f"{name}: weight", "abs_weight gives its share")
    if not entry.get("allow_repeat", True):
        given.lose(f"{name}: allow_repeat", "a source that runs out begins another epoch")
    counts = entry.keys() & _COUNTS
    if counts:
        given.lose(f"{name}: {', '.join(sorted(counts))}", "padless counts the data itself")
    unknown = entry.keys() - _KEYS - _COUNTS - {"allow_repeat"}
    if unknown:
        given.lose(f"{name}: {', '.join(sorted(unknown))}", NO_MATCH)


def _template(transform: object) -> dict[str, str]:
    """Return one of CPM's transforms as an entry of --templates."""
    if (
        not isinstance(transform, dict)
        or not {"output"} <= transform.keys() <= {"input", "output"}
        or not all(isinstance(text, str) and not (text[:1] == "$" and "*" in text) for text in transform.values())
    ):
        raise UserError(
            f"the transform {json.dumps(transform, ensure_ascii=False)[:200]} is not one input and one output. "
            "Rewrite it with those two keys and no *, or as a Python transform."
        )
    return {"prompt": _format_string(transform.get("input", "")), "answer": _format_string(transform["output"])}


def _format_string(text: str) -> str:
    """Return a placeholder for `$a.b`, which copies a field. Any other string is a constant."""
    if text.startswith("$"):
        return "{" + text[1:] + "}"
    return text.replace("{", "{{").replace("}", "}}")
