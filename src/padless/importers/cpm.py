"""A mixture file of CPM-9G or CPM-Bee."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from padless.config.arguments import Parser
from padless.config.commands import TrainConfig
from padless.config.parsing import from_keywords
from padless.errors import UserError, cause, naming
from padless.files.conventions import refuse_pickles
from padless.files.paths import read_text

_KEYS = {"path", "task_name", "dataset_name", "weight", "incontext_weight", "transforms"}


def convert(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Our YAML's content, and what could not be carried over."""
    parser = Parser("padless import cpm", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--run-transforms", action="store_true", help="carry over its Python files, for `train` to run")
    given = parser.parse_args(words)
    file = given.file.expanduser()
    try:
        entries = json.loads(read_text(file))
    except ValueError as error:
        raise UserError(f"{file}: is not JSON ({cause(error)}). Give CPM's mixture file.") from None
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f'{file}: is not a list of objects with "path", "task_name" and "dataset_name". Give one.')
    sources = []
    notes = ["A record longer than --max-length is cut or dropped, and counted; CPM skips it in silence."]
    for number, entry in enumerate(entries, 1):
        with naming(f"{file}: entry {number}"):
            sources.append(_source(entry, file.parent, notes, run_transforms=given.run_transforms))
    with naming(str(file)):
        from_keywords(TrainConfig, {"model": "-", "out": "-", "sources": sources})
    return {"sources": sources}, notes


def _source(entry: dict[str, Any], folder: Path, notes: list[str], *, run_transforms: bool) -> dict[str, Any]:
    if missing := [key for key in ("path", "task_name", "dataset_name") if not isinstance(entry.get(key), str)]:
        raise UserError(f'has no "{missing[0]}". Add it.')
    name, path = f"{entry['task_name']}.{entry['dataset_name']}", folder / entry["path"]
    refuse_pickles([str(inner) for inner in (path, path / "meta.bin") if inner.exists()])
    # CPM draws a data set in proportion to its weight times its records, so a weight is a number of passes.
    source = {"name": name, "label": entry["task_name"], "data": str(path), "repeats": entry.get("weight", 1)}
    source["plain_prompts"] = True
    notes += [
        f'{name}: "{key}" is not a key that padless knows, and is left out.' for key in sorted(entry.keys() - _KEYS)
    ]
    if not isinstance(weights := entry.get("incontext_weight") or [], list) or any(weights[1:]):
        source |= {"demonstrations": weights, "plain_prompts": False}
        notes.append(f"{name}: demonstrations come before the query, as turns of the chat template; CPM's follow it.")
    transforms = entry.get("transforms") or []
    if isinstance(transforms, str) and run_transforms:
        source["transform"] = str(folder / transforms)
    elif isinstance(transforms, str):
        notes.append(f"{name}: {transforms} is Python code, and is left out. If you trust it, pass --run-transforms.")
    elif transforms:
        source["templates"] = [
            _template(each) for each in (transforms if isinstance(transforms, list) else [transforms])
        ]
    return source


def _template(transform: Any) -> dict[str, str]:
    """`$a.b` copies a field, and any other string is a constant."""
    if (
        not isinstance(transform, dict)
        or not {"output"} <= transform.keys() <= {"input", "output"}
        or not all(isinstance(text, str) and not (text[:1] == "$" and "*" in text) for text in transform.values())
    ):
        raise UserError(
            f"the transform {json.dumps(transform, ensure_ascii=False)[:200]} is not one input and one output. "
            "Rewrite it with those two keys and no *, or as a Python transform."
        )
    prompt, answer = (
        f"{{{text[1:]}}}" if text[:1] == "$" else text.replace("{", "{{").replace("}", "}}")
        for text in (transform.get("input", ""), transform["output"])
    )
    return {"prompt": prompt, "answer": answer}
