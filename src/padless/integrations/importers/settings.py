"""Another tool's settings, and an account of what became of each: carried over, or listed with what differs."""

import math
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from padless.config.commands import TrainConfig
from padless.config.parsing import from_keywords
from padless.config.tree import leaves
from padless.config.yaml_text import load_documents
from padless.errors import UserError, naming
from padless.files.paths import read_text

Imported = tuple[dict[str, Any], list[str]]  # Our YAML's content, and notes on what differs.
Reasons = Mapping[str, str]  # From keys, or patterns of them, parted by spaces, to why they are not carried over.

NO_MATCH = "padless has nothing that matches"
LOGGED = "metrics.jsonl and run.json hold every figure"
EVERY_WEIGHT_DECAYS = ["(none)"]  # A --decay-filter that is in the name of no weight.
_ON = ("true", "1", "yes", "on")
_OFF = ("false", "0", "0.0", "no", "off", "none", "")


class _Loader(yaml.SafeLoader):
    """Sockeye writes its pairs of values as Python tuples."""


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", lambda loader, node: loader.construct_sequence(node))  # type: ignore[arg-type]


def yaml_documents(file: Path) -> list[dict[str, Any]]:
    """Return the file's documents, each a mapping, of which the first is not empty."""
    loaded = load_documents(read_text(file), file, _Loader)
    documents: list[Any] = [{} if document is None else document for document in loaded]
    if not documents or not documents[0] or not all(isinstance(document, dict) for document in documents):
        raise UserError(f"{file}: holds no lines such as `key: value`. Give the tool's YAML configuration.")
    return documents


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested blocks by keys such as `block.key`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


class Settings:
    """Reading a key counts as carrying it over. Its value is True for a bare flag, else one value or a list."""

    def __init__(self, place: str, values: Mapping[str, Any], notes: Collection[str] = ()) -> None:
        self.place = place
        self.values = values
        self.notes = list(notes)
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if key not in self.values:
            raise UserError(f"{self.place}: has no {key}. Add it.")
        return self.get(key)

    def get(self, key: str, default: object = None) -> Any:
        """Return a key's value, or the default where it is missing or null."""
        self._read.add(key)
        return default if self.values.get(key) is None else self.values[key]

    def many(self, key: str, default: object = ()) -> list[Any]:
        """Return a key's values as a list, even if there is only one."""
        value = self.get(key, default)
        return list(value) if isinstance(value, list | tuple) else [value]

    def text(self, key: str, default: str = "") -> str:
        """Return its one value, which is empty for a bare flag."""
        values = self.many(key, default) or [default]
        if len(values) > 1:
            raise self.bad(key, "one value")
        return "" if values[0] is True else str(values[0])

    def number(self, key: str, default: float = 0) -> Any:
        return self.as_number(key, self.text(key, str(default)))

    def as_number(self, key: str, word: object) -> Any:
        """Return a word of this key's value as a number: an int, if it is whole."""
        try:
            value = float(str(word))
        except ValueError:
            raise self.bad(key, "a number") from None
        if not math.isfinite(value):
            raise self.bad(key, "a number")
        if str(word).isdecimal():  # A seed may have more digits than a float holds.
            return int(str(word))
        return int(value) if value.is_integer() else value

    def whole(self, key: str, default: int | None = None, least: int = 1) -> int:
        """Return a key's whole number. Without a default, the key is required."""
        value = self.as_number(key, self[key]) if default is None else self.number(key, default)
        if not isinstance(value, int) or value < least:
            raise self.bad(key, f"a whole number of at least {least}")
        return value

    def is_on(self, key: str) -> bool:
        word = str(self.get(key, False)).lower()
        if word not in (*_ON, *_OFF):
            raise self.bad(key, "true or false")
        return word in _ON

    def choice(self, key: str, choices: Collection[object], default: str | None = None) -> Any:
        """Return its value, where the tool itself takes no other than these."""
        return self.among(key, self[key] if default is None else self.get(key, default), choices)

    def among(self, key: str, value: Any, choices: Collection[object]) -> Any:
        words = [str(choice) for choice in choices]
        if str(value) not in words:
            raise UserError(f"{self.place}: {key} is {value!r}. Give one of {', '.join(words)}.")
        return value

    def nearest(self, key: str, choices: Collection[str], default: str) -> str:
        """Return its value if that is among the `choices` that padless has. Else the first stands in, with a note."""
        return self.standing_in(key, self.text(key, default), choices)

    def standing_in(self, key: str, value: str, choices: Collection[str]) -> str:
        """Return the value if padless has it, or else the first of the `choices`, with a note."""
        if value in choices:
            return value
        first = next(iter(choices))
        default = "" if key in self.values else " (the default)"
        self.lose(f"{key} {value}{default}", f"padless lacks it, so {first} stands in")
        return first

    def bad(self, key: str, wanted: str) -> UserError:
        return UserError(f"{self.place}: {key} is {self.values.get(key)!r}. Give {wanted}.")

    def lose(self, what: str, why: str) -> None:
        """Note that something is not carried over."""
        self.notes.append(not_carried(what, why))

    def imported(self, keywords: Mapping[str, Any], reasons: Reasons, lacking: Reasons | None = None) -> Imported:
        """Return the YAML for these flags of `train`, and notes that list every key that was never read.

        `lacking` has the features that padless lacks. One that is turned off makes no difference, so is not listed.
        """
        given = {name: value for name, value in keywords.items() if value not in (None, "", [])}
        has_data = "source" in given or "sources" in given
        with naming(self.place):
            from_keywords(TrainConfig, {"model": "-", "out": "-", "data": None if has_data else "-"} | given)
        tree: dict[str, Any] = {}
        for leaf in leaves(TrainConfig):
            if leaf.keyword in given:
                section = tree.setdefault(leaf.path[0], {}) if leaf.path[1:] else tree
                section[leaf.path[-1]] = given[leaf.keyword]
        return tree, list(dict.fromkeys(self.notes)) + self._unread(reasons, lacking or {})

    def _unread(self, reasons: Reasons, lacking: Reasons) -> list[str]:
        keys_by_reason: dict[str, dict[str, None]] = {}
        for key, value in self.values.items():
            if key in self._read:
                continue
            missing = _reason(key, lacking)
            values = value if isinstance(value, list) else [value]
            if missing and all(str(item).lower() in _OFF for item in values):
                continue
            name, why = missing or _reason(key, reasons) or (key, NO_MATCH)
            keys_by_reason.setdefault(why, {})[name] = None
        return [not_carried(", ".join(keys), why) for why, keys in keys_by_reason.items()]


def not_carried(what: str, why: str) -> str:
    return f"not carried over: {what}: {why}."


def _reason(key: str, reasons: Reasons) -> tuple[str, str] | None:
    """Return the name under which the key is listed, its own or its block's, and the first reason that fits."""
    for patterns, why in reasons.items():
        for pattern in patterns.split():
            if fnmatchcase(key, pattern):
                return key, why
            if key.startswith(f"{pattern}."):
                return pattern, why
    return None
