"""What holds for any fsspec URL."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from padless.errors import UserError, cause, install_command
from padless.redaction import REDACTED, public_url

_VERSION_KEYS = ("ETag", "Last-Modified", "md5Hash", "generation", "blob_id", "mtime", "LastModified", "created")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}


def is_url(path: str) -> bool:
    return re.match(r"[a-z][a-z0-9]+(://|::)", path) is not None


def place_of(path: str) -> str:
    """Return the path made absolute, or the URL with no password or query."""
    if is_url(path):
        return public_url(path)
    return path if path == "-" else str(Path(path).expanduser().absolute())


def stamp_of(info: dict[str, Any]) -> str | None:
    """Return a string that changes whenever the file's content may have, or None if fsspec's `info` does not tell."""
    return " ".join(str(info[key]) for key in _VERSION_KEYS if info.get(key)) or None


@contextmanager
def reaching(url: str, verb: str) -> Iterator[None]:
    """Turn any driver's failure into a message: the URL "cannot be" `verb`."""
    shown = place_of(url)
    scheme = url.partition(":")[0]
    if url.endswith(REDACTED):
        raise UserError(f"{shown}: had a password or a query, which padless never saves. Give the whole URL again.")
    try:
        yield
    except ImportError as error:
        remedy = install_command(_EXTRAS[scheme]) if scheme in _EXTRAS else cause(error)
        raise UserError(f"{shown}: the driver for {scheme} is not installed. {remedy}") from None
    except Exception as error:  # Each driver has exceptions of its own.
        if isinstance(error, FileNotFoundError) and not error.__cause__:
            why = "no such file"
        else:
            why = cause(str(error.__cause__ or error).replace(url, shown) or type(error).__name__)
        raise UserError(f"{shown}: cannot be {verb} ({why}). Check the address and your credentials.") from None
