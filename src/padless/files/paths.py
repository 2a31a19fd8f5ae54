"""Local folders and small files."""

import os
from pathlib import Path

from padless.errors import UserError


def is_vacant(folder: Path, but: tuple[str, ...] = ()) -> bool:
    return not folder.exists() or (folder.is_dir() and all(entry.name in but for entry in folder.iterdir()))


def cache_folder(chosen: str | None) -> Path:
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "padless")).expanduser()


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{file}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
