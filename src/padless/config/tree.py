"""How an option is declared, and how a tree of them is walked."""

import dataclasses
import difflib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass
from types import NoneType
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin

from padless.errors import UserError


@dataclass(frozen=True)
class About:
    help: str
    flag: str | None = None  # Where it is not the field's own name.
    free: bool = False  # A free option may change while the run stays the same run; any other defines the run.
    names_input: bool = False  # What the file or model holds defines the run, and not what it is called.
    counted: bool = False  # It may be written as 500K, 20M, 1.5B or 2T.
    also: tuple[str, ...] = ()  # What other trainers call it. Suggested from, never accepted.
    choices: tuple[str, ...] = ()  # For help and completion, where the type does not list them.
    least: float | None = None
    below: float = math.inf


def option(help: str, default: Any = MISSING, **about: Any) -> Any:
    return dataclasses.field(default=default, metadata={"about": About(help, **about)})


@dataclass(frozen=True)
class Leaf:
    path: tuple[str, ...]
    type: Any
    default: Any
    about: About

    @property
    def flag(self) -> str:
        return self.about.flag or "--" + self.path[-1].replace("_", "-")

    @property
    def takes_many(self) -> bool:
        kind = self.kind
        return get_origin(kind) is tuple and not dataclasses.is_dataclass(get_args(kind)[0])

    @property
    def kind(self) -> Any:
        """Its type, less None."""
        return get_args(self.type)[0] if NoneType in get_args(self.type) else self.type

    @property
    def choices(self) -> tuple[str, ...]:
        """The words that it takes, if those are few."""
        word = get_args(self.kind)[0] if self.takes_many else self.kind
        return get_args(word) if get_origin(word) is Literal else self.about.choices

    @property
    def keyword(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")

    def value(self, config: "Section") -> Any:
        found: Any = config
        for name in self.path:
            found = getattr(found, name)
        return found


class Section:
    """The base of every frozen dataclass of options. It checks their ranges, however the section was built."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid"}

    def __post_init__(self) -> None:
        for leaf in leaves(type(self)):
            value, least, below = leaf.value(self), leaf.about.least, leaf.about.below
            if (value in ("", ()) and value != leaf.default) or (isinstance(value, tuple) and "" in value):
                raise UserError(f"{leaf.flag} is empty. Give it a value.")
            if isinstance(value, int):
                below = min(below, 2**63 if value >= 2**63 else math.inf)  # NumPy's and torch's largest.
            if value is not None and least is not None and not least <= value < below:
                limit = f" and below {below:,}" if below < math.inf else ""
                raise UserError(f"{leaf.flag} is {value}. Give a number of at least {least}{limit}.")

    def changed(self) -> list[str]:
        """The flags that are not at their defaults."""
        return [leaf.flag for leaf in leaves(type(self)) if leaf.value(self) != leaf.default]


Config = TypeVar("Config", bound=Section)


def nearest(word: str, known: Iterable[Leaf]) -> Leaf | None:
    """The option that a mistyped flag or key, or another trainer's name for it, most likely means."""
    names = {
        name.strip("-").replace("_", "-"): leaf
        for leaf in known
        for name in (leaf.path[-1], leaf.flag, *leaf.about.also)
    }
    # Only a slip of a letter or two: `max-steps` is near enough to `save-steps` for difflib's usual cutoff.
    found = difflib.get_close_matches(word.lower().strip("-").replace("_", "-"), names, n=1, cutoff=0.8)
    return names[found[0]] if found else None


def leaves(section: type[Section], path: tuple[str, ...] = ()) -> Iterator[Leaf]:
    for field in dataclasses.fields(section):
        if isinstance(field.type, type) and issubclass(field.type, Section):
            yield from leaves(field.type, (*path, field.name))
        elif "about" in field.metadata:
            yield Leaf((*path, field.name), field.type, field.default, field.metadata["about"])


def as_keywords(section: Section) -> dict[str, Any]:
    return {leaf.keyword: leaf.value(section) for leaf in leaves(type(section))}


def with_values(config: Config, values: Mapping[tuple[str, ...], Any]) -> Config:
    """A copy with these values, which are keyed by their path in the tree."""
    changes = {path[0]: value for path, value in values.items() if len(path) == 1}
    for name in {path[0] for path in values if len(path) > 1}:
        inner = {path[1:]: value for path, value in values.items() if path[0] == name}
        changes[name] = with_values(getattr(config, name), inner)
    return dataclasses.replace(config, **changes)
