"""Local folders and small files."""

import os
from pathlib import Path

from padless.errors import UserError


def is_vacant(folder: Path, but: tuple[str, ...] = ()) -> bool:
    """Return whether the folder is missing, or holds nothing but the names in `but`."""
    return not folder.exists() or (folder.is_dir() and all(entry.name in but for entry in folder.iterdir()))


def cache_folder(chosen: str | None) -> Path:
    """Return the folder that the user chose, or else padless's own in the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "padless")
    return Path(chosen or default).expanduser()


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{file}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
