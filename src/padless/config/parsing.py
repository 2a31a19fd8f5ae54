"""A YAML file and flags to a config."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import MISSING, asdict
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, cast

import yaml
from pydantic import TypeAdapter, ValidationError

from padless.config.commands import CONFIG_FORMAT, TrainConfig
from padless.config.defaults import OWNERS
from padless.config.options import SourceOptions
from padless.config.tree import Config, Leaf, as_keywords, leaves, nearest
from padless.config.upgrades import from_format_1
from padless.config.yaml_text import load_document
from padless.errors import UserError, naming
from padless.files.paths import read_text
from padless.files.urls import is_url

_SHORTHANDS = {"model": ("model", "name"), "data": ("data", "paths"), "optimizer": ("optimizer", "name")}
_DATA, _SOURCES, _CONFIG = ("data", "paths"), ("sources",), ("model", "config")
_MULTIPLES = {"K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
# What a flag clears from the file, beside its own value.
_REPLACES: dict[tuple[str, ...], list[tuple[str, ...]]] = {
    _DATA: [_SOURCES, ("data", "source"), ("data", "target")],
    ("data", "source"): [_SOURCES, _DATA],
    _SOURCES: [_DATA, ("data", "source"), ("data", "target")],
    ("model", "name"): [("model",)],
    ("plan", "step_tokens"): [("plan", "step_examples")],
    ("plan", "step_examples"): [("plan", "step_tokens")],
    ("eval", "paths"): [("eval", name) for name in ("fraction", "source", "target")],
    ("eval", "source"): [("eval", name) for name in ("fraction", "paths")],
    ("eval", "fraction"): [("eval", name) for name in ("paths", "source", "target")],
}


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the option's own type to read, so that `out: 007` or `out: no` stays as typed."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: set[str] = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse(kind: type[Config], flags: Mapping[tuple[str, ...], Any], file: Path | None = None) -> Config:
    """Build a config from a file's values and, over them, those of flags (keyed by their path in the tree)."""
    known = {leaf.path: leaf for leaf in leaves(kind)}
    saved = _read(file, known) if file else {}
    for flag, replaced in _REPLACES.items():
        if flag in flags:
            saved = {path: value for path, value in saved.items() if not {path, path[:1]} & {*replaced}}
    for choice in {("optimizer", "name"), ("optimizer", "schedule")} & flags.keys() & saved.keys():
        stale = [name for name, owners in OWNERS.items() if saved[choice] in owners and flags[choice] not in owners]
        saved = {path: value for path, value in saved.items() if path not in [("optimizer", name) for name in stale]}
    if str(flags.get(("checkpoints", "keep_last"))) == "0":
        saved = {path: value for path, value in saved.items() if path[0] != "checkpoints"}
    values = saved | dict(flags)
    if _CONFIG in saved and _CONFIG in flags:  # A flag changes the entries that it names, and leaves the others.
        values[_CONFIG] = [word for given in (saved, flags) for word in _prepared(known[_CONFIG], given[_CONFIG])]
    for path in [path for path in values if path[-1] == "source"]:  # Another name for the paths that have a target.
        paths, target = ((*path[:-1], name) for name in ("paths", "target"))
        if values.get(paths) or not values.get(target):
            raise UserError(
                f"{known[path].flag} needs {known[target].flag}, and no {known[paths].flag}. Give just those two."
            )
        values |= {("task",): values.get(("task",), "translation")} if ("task",) in known else {}
        values[paths] = values.pop(path)
    if file and known[("out",)].default is MISSING and ("out",) not in flags and file.with_name("run.json").exists():
        out = str(values.get(("out",), file.parent))
        if not is_url(out) and Path(out).expanduser().resolve() != file.parent.resolve():
            raise UserError(f"{file}: lies in a run's folder, and its `out` is another: {out}. Say which with --out.")
    if values.get(_SOURCES):
        shared = {known[path].keyword: value for path, value in values.items() if path[0] == "data"}
        values[_SOURCES] = _sources(values[_SOURCES], shared)
    elif _DATA in known and values.get(_DATA) in (None, [], ()):
        raise UserError(f"--data is missing. Give {known[_DATA].about.help}.")
    tree: dict[str, Any] = {path[0]: {} for path in known if len(path) > 1}
    for path, value in values.items():
        (tree[path[0]] if len(path) > 1 else tree)[path[-1]] = _prepared(known[path], value)
    if "given" in kind.__dataclass_fields__:
        tree["given"] = {known[path].flag for path in values}
    try:
        return _validator(cast(type, kind)).validate_python(tree)
    except ValidationError as errors:
        error = errors.errors()[0]
        leaf = next(leaf for path, leaf in known.items() if error["loc"][: len(path)] == path)
        if error["type"] == "missing":
            raise UserError(f"{leaf.flag} is missing. Give {leaf.about.help}.") from None
        place = leaf.flag if leaf.path in flags else f"{file}: {'.'.join(leaf.path)}"
        raise UserError(f"{place} is {error['input']!r}. {error['msg']}.") from None


@cache
def _validator(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def from_keywords(kind: type[Config], keywords: Mapping[str, Any], file: Path | None = None) -> Config:
    """Each keyword is a flag, written with underscores."""
    known = {leaf.keyword: leaf for leaf in leaves(kind)}
    if (name := next((name for name in keywords if name not in known), None)) is not None:
        near = nearest(str(name), known.values())
        raise UserError(f"{name} is not an option." + (f" Did you mean {near.keyword}?" if near else ""))
    return parse(kind, {known[name].path: value for name, value in keywords.items() if value is not None}, file)


def as_tree(config: TrainConfig) -> dict[str, Any]:
    """What its YAML holds."""
    tree = {key: value for key, value in asdict(config).items() if key != "given"}
    return json.loads(json.dumps(tree | {"sources": config.sources and list(map(as_keywords, config.sources))}))


def _sources(entries: Any, shared: dict[str, Any]) -> tuple[SourceOptions, ...]:
    """Each entry is a source's keywords, over those of the section `data`, or a YAML file that lists some."""
    found: list[SourceOptions] = []
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        if isinstance(entry, str | os.PathLike):
            listed = _document(file := Path(entry).expanduser())
            listed = listed.get("sources") if isinstance(listed, dict) else listed
            if not isinstance(listed, list) or not all(isinstance(inner, dict) for inner in listed):
                raise UserError(f"{file}: holds no list of sources, with lines such as `- name: web`. Add one.")
            found += _sources(listed, shared)
            continue
        if not isinstance(entry, Mapping):
            raise UserError(f"Source {len(found) + 1} is {entry!r}. Give its name, its data and so on.")
        with naming(f"Source {entry.get('name') or len(found) + 1}"):
            found.append(from_keywords(SourceOptions, {**shared, "data": None, "target": None, **entry}))
    return tuple(found)


def _document(file: Path) -> Any:
    return load_document(read_text(file), file, _TextLoader)


def _read(file: Path, known: Mapping[tuple[str, ...], Leaf]) -> dict[tuple[str, ...], Any]:
    document = _document(file)
    if not isinstance(document, dict):
        raise UserError(f"{file}: this is not a run's YAML, with lines such as `out: run`. Data goes after --data.")
    version = document.pop("format", str(CONFIG_FORMAT))
    if version not in ("1", str(CONFIG_FORMAT)):
        raise UserError(f"{file}: has format {version}, and this padless reads {CONFIG_FORMAT}. Upgrade padless.")

    values: dict[tuple[str, ...], Any] = {}
    for key, value in document.items():
        if isinstance(value, dict) and (key,) not in known:
            values |= {(str(key), str(name)): inner for name, inner in value.items()}
        elif value is not None or not any(path[0] == key for path in known):  # An empty section says nothing.
            values[_SHORTHANDS.get(key, (str(key),))] = value
    for path in values:
        if path not in known:
            near = nearest(path[-1], known.values())
            hint = f" Did you mean {'.'.join(near.path)}?" if near else ""
            raise UserError(f"{file}: {'.'.join(path)} is not an option.{hint} (a.b is written as b, indented under a)")
    values = {path: value for path, value in values.items() if value is not None}
    return from_format_1(values) if version == "1" else values


def _prepared(leaf: Leaf, value: Any) -> Any:
    """An option that takes several words also takes one alone, a mapping for NAME=VALUE, or mappings for JSON."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if leaf.about.counted and (found := re.fullmatch(r"(\d(?:_?\d){0,30}(?:\.\d+)?) ?([KMBGT])", str(value).upper())):
        return round(float(found[1]) * _MULTIPLES[found[2]])
    if not leaf.takes_many:
        return value
    if isinstance(value, Mapping) and leaf.keyword != "templates":
        several = leaf.keyword == "eval_data"
        pairs = (
            (name, one)
            for name, item in value.items()
            for one in (item if several and isinstance(item, list) else [item])
        )
        return [
            f"{name}={os.fspath(item) if isinstance(item, str | os.PathLike) else json.dumps(item)}"
            for name, item in pairs
        ]
    return [_word(item) for item in (value if isinstance(value, list | tuple) else [value])]


def _word(item: Any) -> Any:
    if isinstance(item, Mapping):
        return json.dumps(item, ensure_ascii=False)
    return os.fspath(item) if isinstance(item, os.PathLike) else item
