"""A YAML file and flags to a config."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, asdict
from functools import cache
from pathlib import Path
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError

from padless.config.commands import TrainConfig
from padless.config.defaults import OWNERS
from padless.config.hints import hint_for
from padless.config.options import SourceOptions
from padless.config.run_yaml import read_document, read_values
from padless.config.tree import Config, Leaf, OptionPath, Section, as_keywords, leaves
from padless.errors import UserError, naming
from padless.files.urls import is_url

Values = dict[OptionPath, Any]  # As they were given, before their options' types read them.
Options = Mapping[OptionPath, Leaf]

_DATA = ("data", "paths")
_DEVICES = {("device_memory",), ("devices",)}  # With these, `inspect` has something to say without data.
_SOURCES = ("sources",)
_MODEL_CONFIG = ("model", "config")
_OUT = ("out",)
_TASK = ("task",)
_COUNT = re.compile(r"(?P<number>\d(?:_?\d){0,30}(?:\.\d+)?) ?(?P<multiple>[KMBGT])")
_MULTIPLES = {"K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
# The options and whole sections that a flag clears from the file, beside its own value.
_REPLACES: dict[OptionPath, list[OptionPath]] = {
    _DATA: [_SOURCES, ("data", "source"), ("data", "target")],
    ("data", "source"): [_SOURCES, _DATA],
    _SOURCES: [_DATA, ("data", "source"), ("data", "target")],
    ("model", "name"): [("model",)],
    ("machine", "activation_checkpointing"): [("machine", "activation_checkpointing_mode")],
    ("machine", "activation_checkpointing_mode"): [("machine", "activation_checkpointing")],
    ("plan", "step_tokens"): [("plan", "step_examples")],
    ("plan", "step_examples"): [("plan", "step_tokens")],
    ("eval", "paths"): [("eval", "fraction"), ("eval", "source"), ("eval", "target")],
    ("eval", "source"): [("eval", "fraction"), ("eval", "paths")],
    ("eval", "fraction"): [("eval", "paths"), ("eval", "source"), ("eval", "target")],
}


def parse(kind: type[Config], flags: Mapping[OptionPath, Any], file: Path | None = None) -> Config:
    """Return the config that a file's values and, over them, those of flags make."""
    options = {leaf.path: leaf for leaf in leaves(kind)}
    from_file: Values = {}
    file_keys: dict[OptionPath, str] = {}
    if file:
        from_file, file_keys = read_values(file, options)
    values = _override(from_file, flags, options)
    _rename_parallel_sources(values, options)
    if file and options[_OUT].default is MISSING and _OUT not in flags:
        _check_out_is_its_run(file, values)
    if values.get(_SOURCES):
        shared = {options[path].keyword: value for path, value in values.items() if path[0] == "data"}
        values[_SOURCES] = _read_sources(values[_SOURCES], shared)
    elif _DATA in options and values.get(_DATA) in (None, [], ()) and _DEVICES.isdisjoint(values):
        raise UserError(f"--data is missing. Give {options[_DATA].about.help}.")

    tree = _nest(values, options)
    if "given" in kind.__dataclass_fields__:
        tree["given"] = {options[path].flag for path in values}
    try:
        return _validator(cast(type, kind)).validate_python(tree)
    except ValidationError as errors:
        error = errors.errors()[0]
        leaf = next(leaf for path, leaf in options.items() if error["loc"][: len(path)] == path)
        if error["type"] == "missing":
            raise UserError(f"{leaf.flag} is missing. Give {leaf.about.help}.") from None
        place = leaf.flag if leaf.path in flags else f"{file}: {file_keys.get(leaf.path, leaf.key)}"
        raise UserError(f"{place} is {error['input']!r}. {error['msg']}.") from None


def from_keywords(kind: type[Config], keywords: Mapping[str, Any], file: Path | None = None) -> Config:
    """Return the config that keywords make, over a file's values. Each keyword is a flag, written with underscores."""
    check_keywords(kind, keywords)
    paths = {leaf.keyword: leaf.path for leaf in leaves(kind)}
    flags = {paths[name]: value for name, value in keywords.items() if value is not None}
    return parse(kind, flags, file)


def check_keywords(kind: type[Section], names: Iterable[str]) -> None:
    """Refuse the first name that is no option, with what to say instead."""
    options = {leaf.keyword: leaf for leaf in leaves(kind)}
    for name in names:
        if name not in options:
            raise UserError(f"{name} is not an option.{hint_for(str(name), options.values(), 'keyword')}")


def as_tree(config: TrainConfig) -> dict[str, Any]:
    """Return what a config's run.yaml holds, as JSON values in sections."""
    tree = asdict(config)
    del tree["given"]
    if config.sources:
        tree["sources"] = [as_keywords(source) for source in config.sources]
    return json.loads(json.dumps(tree))


@cache
def _validator(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _override(from_file: Values, flags: Mapping[OptionPath, Any], options: Options) -> Values:
    """Return the flags' values, and those of the file that the flags neither replace nor make meaningless."""
    cleared: set[OptionPath] = set()
    for path in flags:
        cleared.update(_REPLACES.get(path, ()))
    for choice in (("optimizer", "name"), ("optimizer", "schedule")):
        if choice not in flags or choice not in from_file:
            continue
        for name, owners in OWNERS.items():
            if from_file[choice] in owners and flags[choice] not in owners:
                cleared.add(("optimizer", name))
    if str(flags.get(("checkpoints", "keep_last"))) == "0":
        cleared.add(("checkpoints",))

    kept = {path: value for path, value in from_file.items() if path not in cleared and path[:1] not in cleared}
    values = kept | dict(flags)
    if _MODEL_CONFIG in kept and _MODEL_CONFIG in flags:  # The flag changes the entries that it names, and no others.
        leaf = options[_MODEL_CONFIG]
        values[_MODEL_CONFIG] = _normalize(leaf, kept[_MODEL_CONFIG]) + _normalize(leaf, flags[_MODEL_CONFIG])
    return values


def _rename_parallel_sources(values: Values, options: Options) -> None:
    """Move --source to --data, and --eval-source to --eval-data. Each is a name for the paths that have a target."""
    for source in [path for path in values if path[-1] == "source"]:
        paths = (*source[:-1], "paths")
        target = (*source[:-1], "target")
        if values.get(paths) or not values.get(target):
            raise UserError(
                f"{options[source].flag} needs {options[target].flag}, and no {options[paths].flag}. "
                "Give just those two."
            )
        if _TASK in options:
            values.setdefault(_TASK, "translation")
        values[paths] = values.pop(source)


def _check_out_is_its_run(file: Path, values: Values) -> None:
    """Refuse the YAML of a run that was moved or copied, since its `out` still names the old folder."""
    if not file.with_name("run.json").exists():
        return
    out = str(values.get(_OUT, file.parent))
    if not is_url(out) and Path(out).expanduser().resolve() != file.parent.resolve():
        raise UserError(f"{file}: lies in a run's folder, and its `out` is another: {out}. Say which with --out.")


def _nest(values: Values, options: Options) -> dict[str, Any]:
    """Return the values in their sections, with an empty mapping for each section that has none."""
    tree: dict[str, Any] = {path[0]: {} for path in options if len(path) > 1}
    for path, value in values.items():
        section = tree[path[0]] if len(path) > 1 else tree
        section[path[-1]] = _normalize(options[path], value)
    return tree


def _read_sources(entries: object, shared: dict[str, Any]) -> tuple[SourceOptions, ...]:
    """Return a mixture's sources. An entry is a source's keywords, over `shared`, or a YAML file that lists some."""
    sources: list[SourceOptions] = []
    for entry in _as_list(entries):
        number = len(sources) + 1
        if isinstance(entry, str | os.PathLike):
            sources += _read_sources(_sources_in_file(Path(entry).expanduser()), shared)
        elif isinstance(entry, Mapping):
            with naming(f"Source {entry.get('name') or number}"):
                sources.append(from_keywords(SourceOptions, {**shared, "data": None, "target": None, **entry}))
        else:
            raise UserError(f"Source {number} is {entry!r}. Give its name, its data and so on.")
    return tuple(sources)


def _sources_in_file(file: Path) -> list[dict[str, Any]]:
    entries = read_document(file)
    if isinstance(entries, dict):
        entries = entries.get("sources")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"{file}: holds no list of sources, with lines such as `- name: web`. Add one.")
    return entries


def _normalize(leaf: Leaf, value: object) -> Any:
    """Return a value in the form that its option's type reads.

    An option that takes several words also takes one alone, a mapping for NAME=VALUE, or mappings for JSON.
    """
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    count = _COUNT.fullmatch(str(value).upper()) if leaf.about.counted else None
    if count:
        return round(float(count["number"]) * _MULTIPLES[count["multiple"]])
    if not leaf.takes_many:
        return value
    if isinstance(value, Mapping) and leaf.keyword != "templates":
        return _assignments(value, repeats_names=leaf.keyword == "eval_data")
    return [_as_word(item) for item in _as_list(value)]


def _assignments(mapping: Mapping[str, object], *, repeats_names: bool) -> list[str]:
    """Return NAME=VALUE for each entry or, with `repeats_names`, for each item of an entry that is a list."""
    words = []
    for name, value in mapping.items():
        items = value if repeats_names and isinstance(value, list) else [value]
        for item in items:
            text = os.fspath(item) if isinstance(item, str | os.PathLike) else json.dumps(item)
            words.append(f"{name}={text}")
    return words


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_word(item: object) -> object:
    if isinstance(item, Mapping):
        return json.dumps(item, ensure_ascii=False)
    return os.fspath(item) if isinstance(item, os.PathLike) else item
