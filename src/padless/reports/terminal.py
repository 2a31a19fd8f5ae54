"""Text for a terminal. Nothing from a user's files is ever read as markup or as an escape code."""

import re

from rich.console import Console

from padless.errors import inform, warn
from padless.redaction import public_text

Rows = list[tuple[str, str]]  # Each a label, which may be empty, and its text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def harmless(text: str) -> str:
    """Return the text with its control characters, but for tab and line feed, written out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def labelled(rows: Rows) -> str:
    return harmless("\n".join(f"{label:<10}{public_text(text)}" for label, text in rows))


def log_rows(rows: Rows) -> None:
    """Say through `logging` what the command prints. Its notes are warnings."""
    for label, text in rows:
        if label == "Note":
            warn(harmless(text))
        else:
            inform(labelled([(label, text)]))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
