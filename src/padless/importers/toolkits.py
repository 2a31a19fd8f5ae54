"""What the importers of translation toolkits share: their command lines, and their YAML."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from padless.errors import UserError
from padless.importers.settings import Settings, yaml_documents

WORDS_IN_A_SENTENCE = 25  # For an estimate, where a batch is counted in sentences.
_NO_END = "no last epoch or update is given, and padless needs one: 10 epochs, unless you give --epochs."
# By their whole names, since users name their files for the tool too: marian.yml, sockeye-base.
_PROGRAM = re.compile(r"(\S*/)?((marian|sockeye)-(train|prepare-data|translate|decoder|vocab)|torchrun|python3?)")
_MODULE = re.compile(r"sockeye\.(train|prepare_data|translate)")


class Flags(Settings):
    """A key is a flag without its dashes. Its value is True for a bare one, else a value or a list of them."""

    _REFUSAL = "--{key} is {value}, which padless lacks. It has {choices}."

    def many(self, key: str, default: Any = ()) -> list[Any]:
        return list(value) if isinstance(value := self.get(key, default), list | tuple) else [value]

    def words(self, key: str, default: Any) -> list[str]:
        """Its values, which Sockeye parts by a colon."""
        return [word for value in self.many(key, default) for word in str(value).split(":")] or [str(default)]

    def number(self, key: str, default: float, place: int = 0) -> Any:
        """One of its values. Marian's `u` after a number means updates."""
        words = self.words(key, default)
        try:
            value = float(words[min(place, len(words) - 1)].removesuffix("u"))
            return int(value) if value.is_integer() else value
        except ValueError:
            raise UserError(f"{self.place}: --{key} is {' '.join(words)}. Give a plain number.") from None

    def larger(self, key: str, default: int) -> int:
        """Of a value for each side, where padless has one for both."""
        if len(both := {self.number(key, default, side) for side in (0, 1)}) > 1:
            self.notes.append(f"--{key} differs between the sides. The larger serves for both.")
        return max(both)

    def check_end(self, flags: Mapping[str, Any]) -> None:
        if not (flags["epochs"] or flags["steps"]):
            self.notes.append(_NO_END)

    def is_on(self, key: str) -> bool:
        return str(self.get(key, False)).lower() not in ("false", "0")

    def say_step(self, tokens: int, reckoning: str, *, is_estimate: bool) -> None:
        self.notes.insert(0, f"{'an estimate: about ' * is_estimate}{tokens:,} target tokens per update = {reckoning}.")


def read_flags(tool: str, words: Sequence[str], short: Mapping[str, str]) -> Flags:
    """A YAML file may be named first or by --config. Programs' names are passed over."""
    if not (words := [word for word in words if word != "--"]) or words[0] in ("-h", "--help"):
        raise UserError(
            f"Give `padless import {tool} -- FLAGS` the flags of {tool}'s training command, or its YAML file."
        )
    given: dict[str, list[str]] = {"config": [word for word in words[:1] if word.endswith((".yml", ".yaml"))]}
    values: list[str] = []
    is_preparing = False
    for before, word, following in zip(["", *words], words, [*words[1:], ""], strict=False):
        if word == "-m" and _MODULE.fullmatch(following):  # Python's own flag.
            continue
        if is_preparing and word in ("-o", "--output"):  # Of the shards, not of the model.
            values = []
        elif re.match(r"--?[a-zA-Z]", word):
            name, is_joined, value = word.lstrip("-").partition("=")
            given[short.get(name, name).replace("_", "-")] = values = [value] * bool(is_joined)
        elif _PROGRAM.fullmatch(word) or (before == "-m" and _MODULE.fullmatch(word)):  # Another command begins.
            values, is_preparing = [], "prepare" in Path(word).name
        else:
            values.append(word)
    found: dict[str, Any] = {}
    for file in given.pop("config"):
        saved = yaml_documents(Path(file).expanduser(), _Loader)[0]
        found |= {str(key).replace("_", "-"): value for key, value in saved.items()}
    found |= {key: (value[0] if len(value) == 1 else value) if value else True for key, value in given.items()}
    return Flags(tool, {key: value for key, value in found.items() if value not in (None, [])})


class _Loader(yaml.SafeLoader):
    """Sockeye writes its pairs of values as Python tuples."""


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", lambda loader, node: loader.construct_sequence(node))  # type: ignore[arg-type]
