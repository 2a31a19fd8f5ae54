"""Writes that leave either the whole result or none of it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from padless.errors import UserError


def sync_folder(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` once the block ends well. The caller holds a lock."""
    staging, replaced = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "replaced"))
    for leftover in (staging, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        sync_folder(staging)
        if folder.exists():
            folder.rename(replaced)
        staging.rename(folder)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def staged_file(file: Path) -> Iterator[BinaryIO]:
    staging = file.with_name(f".{file.name}.partial")
    try:
        with staging.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        staging.replace(file)
    except OSError as error:
        error.filename = error.filename or str(file)
        raise
    finally:
        staging.unlink(missing_ok=True)


def write_text(file: Path, text: str) -> None:
    with staged_file(file) as stream:
        stream.write(text.encode())


def taken(folder: str) -> UserError:
    return UserError(f"{folder}: another padless is writing here. Wait, or choose another --out.")


@contextmanager
def locked(file: Path, *, wait: bool, shown: str = "") -> Iterator[None]:
    """Hold a lock that dies with its process."""
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(file, blocking=wait)
    try:
        lock.acquire()
    except Timeout:
        raise taken(shown or str(file.parent)) from None
    try:
        yield
    finally:
        lock.release()
