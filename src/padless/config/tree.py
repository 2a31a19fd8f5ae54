"""How an option is declared, and how a tree of them is walked."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass
from types import NoneType
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin

from padless.errors import UserError

OptionPath = tuple[str, ...]  # An option's place in the tree, such as ("optimizer", "lr").

_INT64_LIMIT = 2**63  # NumPy and torch take no larger integer.


@dataclass(frozen=True)
class About:
    help: str
    flag: str | None = None  # Where it is not the field's own name.
    free: bool = False  # A free option may change while the run stays the same run; any other defines the run.
    names_input: bool = False  # What the file or model holds defines the run, and not what it is called.
    counted: bool = False  # It may be written as 500K, 20M, 1.5B or 2T.
    choices: tuple[str, ...] = ()  # For help and completion, where the type does not list them.
    least: float | None = None
    below: float = math.inf


def option(help: str, default: Any = MISSING, **about: Any) -> Any:
    """Return a dataclass field that is an option. The keywords are those of `About`."""
    return dataclasses.field(default=default, metadata={"about": About(help, **about)})


@dataclass(frozen=True)
class Leaf:
    """One option of a tree."""

    path: OptionPath
    type: Any  # An annotation.
    default: object
    about: About

    @property
    def flag(self) -> str:
        return self.about.flag or "--" + self.path[-1].replace("_", "-")

    @property
    def keyword(self) -> str:
        """The flag with underscores: the option's name in Python, and at the top of a YAML file."""
        return self.flag.removeprefix("--").replace("-", "_")

    @property
    def key(self) -> str:
        """Its section and field, as run.yaml has them, with a dot between."""
        return ".".join(self.path)

    @property
    def kind(self) -> Any:
        """Its type, less None."""
        members = get_args(self.type)
        return members[0] if NoneType in members else self.type

    @property
    def takes_many(self) -> bool:
        """Whether its value is several words."""
        return get_origin(self.kind) is tuple and not dataclasses.is_dataclass(get_args(self.kind)[0])

    @property
    def choices(self) -> tuple[str, ...]:
        """The words that it takes, if those are few."""
        word_type = get_args(self.kind)[0] if self.takes_many else self.kind
        if get_origin(word_type) is Literal:
            return get_args(word_type)
        return self.about.choices

    def value(self, config: "Section") -> Any:
        """Return this option's value in a config."""
        node = config
        for name in self.path:
            node = getattr(node, name)
        return node


class Section:
    """The base of every frozen dataclass of options. It checks their ranges, however the section was built."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}

    def __post_init__(self) -> None:
        for leaf in leaves(type(self)):
            _check_not_empty(leaf, leaf.value(self))
            _check_range(leaf, leaf.value(self))

    def changed(self) -> list[str]:
        """Return the flags that are not at their defaults."""
        return [leaf.flag for leaf in leaves(type(self)) if leaf.value(self) != leaf.default]


Config = TypeVar("Config", bound=Section)


def _check_not_empty(leaf: Leaf, value: object) -> None:
    is_emptied = value in ("", ()) and value != leaf.default
    has_empty_word = isinstance(value, tuple) and "" in value
    if is_emptied or has_empty_word:
        raise UserError(f"{leaf.flag} is empty. Give it a value.")


def _check_range(leaf: Leaf, value: float | None) -> None:
    least = leaf.about.least
    below = leaf.about.below
    if value is None or least is None:
        return
    if isinstance(value, int) and value >= _INT64_LIMIT:
        below = min(below, _INT64_LIMIT)
    if not least <= value < below:
        limit = f" and below {below:,}" if below < math.inf else ""
        raise UserError(f"{leaf.flag} is {value}. Give a number of at least {least}{limit}.")


def leaves(section: type[Section], path: OptionPath = ()) -> Iterator[Leaf]:
    """Yield each option of a section and of the sections in it, in the order of their declaration."""
    for field in dataclasses.fields(section):
        if isinstance(field.type, type) and issubclass(field.type, Section):
            yield from leaves(field.type, (*path, field.name))
        elif "about" in field.metadata:
            yield Leaf((*path, field.name), field.type, field.default, field.metadata["about"])


def as_keywords(section: Section) -> dict[str, Any]:
    """Return each option's value by its keyword."""
    return {leaf.keyword: leaf.value(section) for leaf in leaves(type(section))}


def with_values(config: Config, values: Mapping[OptionPath, object]) -> Config:
    """Return a copy of a config with these values."""
    changes = {path[0]: value for path, value in values.items() if len(path) == 1}
    for name in {path[0] for path in values if len(path) > 1}:
        inner = {path[1:]: value for path, value in values.items() if path[0] == name}
        changes[name] = with_values(getattr(config, name), inner)
    return dataclasses.replace(config, **changes)
