"""Another tool's settings, and an account of what became of each."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from padless.config.commands import TrainConfig
from padless.config.parsing import from_keywords
from padless.config.tree import leaves
from padless.config.yaml_text import load_documents
from padless.errors import UserError, naming
from padless.files.paths import read_text


def yaml_documents(file: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> list[dict[str, Any]]:
    documents: list[Any] = [{} if one is None else one for one in load_documents(read_text(file), file, loader)]
    if not documents or not documents[0] or not all(isinstance(document, dict) for document in documents):
        raise UserError(f"{file}: holds no lines such as `key: value`. Give the tool's YAML configuration.")
    return documents


class Settings:
    """Reading a key counts as carrying it over."""

    _REFUSAL = "{key} is {value!r}. Give one of {choices}."

    def __init__(self, place: str, values: Mapping[str, Any]) -> None:
        self.place, self.values = place, values
        self.notes: list[str] = []
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if key not in self.values:
            raise UserError(f"{self.place}: has no {key}. Add it.")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return default if self.values.get(key) is None else self.values[key]

    def choice(self, key: str, choices: Collection[Any], default: str | None = None) -> Any:
        return self.among(key, self[key] if default is None else self.get(key, default), choices)

    def among(self, key: str, value: Any, choices: Collection[Any]) -> Any:
        if str(value) not in (words := list(map(str, choices))):
            raise UserError(f"{self.place}: " + self._REFUSAL.format(key=key, value=value, choices=", ".join(words)))
        return value

    def whole(self, key: str, default: int | None = None, least: int = 1) -> int:
        if type(value := self[key] if default is None else self.get(key, default)) is not int or value < least:
            raise UserError(f"{self.place}: {key} is {value!r}. Give a whole number of at least {least}.")
        return value

    def left_out(self, reasons: Mapping[str, str]) -> list[str]:
        """A note for the keys that were never read. `reasons` is keyed by their names, several to an entry."""
        known = {key: why for keys, why in reasons.items() for key in keys.split()}
        found: dict[str, dict[str, None]] = {}
        for key in (key for key in self.values if key not in self._read):
            name = block if (block := key.partition(".")[0]) in known else key
            found.setdefault(known.get(name, "padless knows no such setting"), {})[name] = None
        return [f"not carried over: {', '.join(keys)}: {why}." for why, keys in found.items()]

    def tree(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Our YAML's content for these flags of `train`, once they have passed its checks."""
        given = {name: value for name, value in keywords.items() if value not in (None, "", [])}
        with naming(self.place):
            from_keywords(TrainConfig, {"out": "-"} | ({} if "source" in given else {"data": "-"}) | given)
        tree: dict[str, Any] = {}
        for leaf in (leaf for leaf in leaves(TrainConfig) if leaf.keyword in given):
            (tree.setdefault(leaf.path[0], {}) if leaf.path[1:] else tree)[leaf.path[-1]] = given[leaf.keyword]
        return tree
