"""The errors that a user can mend."""

import difflib
import errno
import importlib.util
import logging
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from padless.redaction import public_text


class UserError(Exception):
    """Bad input. The message gives the cause, the place and a remedy; the command prints it and exits with 2."""

    def __init__(self, message: str = "") -> None:
        super().__init__(public_text(message))


class RecordError(UserError):
    """A malformed record. padless adds its file and line to the message, and `on_error="skip"` drops it."""


class BadValue(UserError, ValueError):
    """A bad argument to a function that needs no files."""


@contextmanager
def naming(entry: str) -> Iterator[None]:
    """Say which entry of a list any error in the block concerns."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{entry}: {error}") from None


@contextmanager
def as_user_errors() -> Iterator[None]:
    """Raise a missing file or a full disk as the `UserError` that the command would print."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.errno is None:
            raise
        raise UserError(described(error)) from None


def install_command(extra: str) -> str:
    return f'Run: pip install "padless[{extra}]"'


def need_extra(extra: str, module: str, asker: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{asker} needs {module}, which is not installed. {install_command(extra)}")


def warn(message: str) -> None:
    """For what is allowed, but is more often a mistake. Unless logging is set up, it goes to standard error."""
    logging.getLogger("padless").warning("Note: %s", public_text(message))


def inform(message: str) -> None:
    """How a long job is getting on. The command shows it; in Python, set the logger `padless` to INFO."""
    logging.getLogger("padless").info(public_text(message))


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def described(error: UserError | OSError) -> str:
    if not isinstance(error, OSError):
        return str(error)
    remedy = "Check the path, its permissions and the free space."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        remedy = "Make room, and run the same command again."
    return public_text(f"{error.filename or 'A file'}: {error.strerror or error}. {remedy}")


def cause(error: BaseException | str) -> str:
    """A library's message, cut to fit inside one of ours."""
    return textwrap.shorten(str(error).strip() or type(error).__name__, 300).rstrip(".")
