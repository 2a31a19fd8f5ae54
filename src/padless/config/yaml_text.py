"""YAML from a user, read in bounded time and memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from padless.errors import UserError, cause

MOST_DEPTH = 50
MOST_FROM_ALIASES = 10**6  # Characters, and one for each value.


def load_documents(text: str, place: Path | str, loader: Any = yaml.SafeLoader) -> list[Any]:
    """Return each document of the text, which an error says lies at `place`."""
    with _located(place):
        _check_bounded(text)
        return list(yaml.load_all(text, loader))


def load_document(text: str, place: Path | str, loader: Any = yaml.SafeLoader) -> Any:
    """Return the text's one document, or None if it has none."""
    with _located(place):
        _check_bounded(text)
        return yaml.load(text, loader)


@contextmanager
def _located(place: Path | str) -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, ValueError) as error:  # A date such as 2026-13-45 raises the second.
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or cause(error)
        raise UserError(f"{place}:{mark.line + 1 if mark else 1}: {problem}. Fix the YAML.") from None


def _check_bounded(text: str) -> None:
    """Refuse deep nesting and multiplying aliases, from the parser's events, which build and recurse into nothing."""
    size = 0
    from_aliases = 0
    sizes: dict[str | None, int] = {}  # Of what each anchor stands for.
    unclosed: list[tuple[str | None, int]] = []  # Each list's or mapping's anchor, and the size before it.
    for event in yaml.parse(text, yaml.BaseLoader):  # Unlike the C parser, it names a stray character, such as a tab.
        size += 1
        if isinstance(event, yaml.ScalarEvent):
            size += len(event.value)
            sizes[event.anchor] = len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, size))
            sizes[event.anchor] = MOST_FROM_ALIASES + 1  # Until it closes: what holds itself has no end.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = size - before
        elif isinstance(event, yaml.AliasEvent):
            size += sizes.get(event.anchor, 0)
            from_aliases += sizes.get(event.anchor, 0)
        mark: Any = event.start_mark
        if len(unclosed) > MOST_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"it nests over {MOST_DEPTH} levels deep", problem_mark=mark)
        if from_aliases > MOST_FROM_ALIASES:
            raise yaml.MarkedYAMLError(problem="its aliases multiply past any config", problem_mark=mark)
