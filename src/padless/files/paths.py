"""What the paths on a command line stand for."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from padless.errors import UserError, suggestion


def expand(paths: Sequence[str]) -> list[Path]:
    """The files that the paths name: in the order given, and sorted inside each folder or glob."""
    files = [file for path in paths for file in _files(path)]
    seen = set()
    for file in files:
        if file.resolve() in seen:
            raise UserError(f"{file}: this file is named twice, which would train it twice. Name it once.")
        seen.add(file.resolve())
    return files


def _files(name: str) -> list[Path]:
    path = Path(name).expanduser()
    # A real name may hold brackets, so it is tried before globbing.
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if files := list(dict.fromkeys(file for match in matches for file in _below(match))):
        return files
    if matches:
        raise UserError(f"{name}: holds no file. Name a JSONL file, or a folder of them.")
    siblings = (str(other) for other in path.parent.glob("*"))
    raise UserError(f"{name}: no such file or folder. Check the path.{suggestion(str(path), siblings)}")


def _below(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith("."):
                yield from _below(entry)
    elif path.is_file():
        yield path
    else:
        raise UserError(f"{path}: is a pipe, a device or a broken link. Put a regular file in its place.")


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
