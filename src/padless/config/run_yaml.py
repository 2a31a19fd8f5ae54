"""The values in a run's YAML, where an option stands under its own name or under its section and field."""

from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from padless.config.commands import CONFIG_FORMAT
from padless.config.hints import hint_for
from padless.config.tree import Leaf, OptionPath
from padless.config.upgrades import from_format_1
from padless.config.yaml_text import load_document
from padless.errors import UserError, suggestion
from padless.files.paths import read_text


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the option's own type to read, so that `out: 007` or `out: no` stays as typed."""

    yaml_implicit_resolvers: ClassVar[dict[str, list[object]]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen: set[str] = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_document(file: Path) -> Any:
    """Return a YAML file's one document, with its scalars as text."""
    return load_document(read_text(file), file, _TextLoader)


def read_values(file: Path, options: Mapping[OptionPath, Leaf]) -> tuple[dict[OptionPath, Any], dict[OptionPath, str]]:
    """Return the values that a run's YAML sets, and the key under which it sets each."""
    document = read_document(file)
    if not isinstance(document, dict):
        raise UserError(f"{file}: this is not a run's YAML, with lines such as `out: run`. Data goes after --data.")
    version = _pop_version(document, file)

    values: dict[OptionPath, Any] = {}
    keys: dict[OptionPath, str] = {}
    for key, leaf, value in _entries(document, options, file):
        if value is None:
            continue
        if leaf.path in values:
            raise UserError(f"{file}: {keys[leaf.path]} and {key} are the same option. Keep one of them.")
        values[leaf.path] = value
        keys[leaf.path] = key
    if version == "1":
        values = from_format_1(values)
    return values, keys


def _pop_version(document: dict[str, Any], file: Path) -> str:
    """Remove and return the file's version. A word under `format` stays: it is the option, the format of the data."""
    version = document.get("format")
    if not isinstance(version, str) or not version[:1].isdigit():
        return str(CONFIG_FORMAT)
    del document["format"]
    if version not in ("1", str(CONFIG_FORMAT)):
        raise UserError(f"{file}: has format {version}, and this padless reads {CONFIG_FORMAT}. Upgrade padless.")
    return version


def _entries(
    document: dict[str, Any], options: Mapping[OptionPath, Leaf], file: Path
) -> Iterator[tuple[str, Leaf, Any]]:
    """Yield each key as it is written, its option, and its value."""
    by_keyword = {leaf.keyword: leaf for leaf in options.values()}
    sections = {path[0] for path in options if len(path) > 1}
    for key, value in document.items():
        # `model`, `data`, `optimizer` and `loss_scale` name both a section and an option.
        if key in sections and (value is None or isinstance(value, dict)):
            for field, field_value in (value or {}).items():
                if (key, field) not in options:
                    hint = hint_for(str(field), options.values(), "key", section=key)
                    raise UserError(
                        f"{file}: {key}.{field} is not an option.{hint} (a.b is written as b, indented under a)"
                    )
                yield f"{key}.{field}", options[key, field], field_value
        elif key in by_keyword:
            yield key, by_keyword[key], value
        else:
            hint = _hint_for_top_level(str(key), value, options)
            raise UserError(f"{file}: {key} is not an option.{hint}")


def _hint_for_top_level(key: str, value: object, options: Mapping[OptionPath, Leaf]) -> str:
    hint = hint_for(key, options.values(), "key")
    if hint or not isinstance(value, dict):
        return hint
    return suggestion(key, {path[0] for path in options if len(path) > 1})  # Perhaps a mistyped section.
