"""Writes that leave either the whole result or none of it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from padless.errors import UserError


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` once the block ends well. The caller holds a lock."""
    staging, replaced = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "replaced"))
    for leftover in (staging, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        for file in staging.rglob("*"):
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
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


@contextmanager
def locked(file: Path, *, wait: bool) -> Iterator[None]:
    """Hold a lock that dies with its process."""
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(file, blocking=wait)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"{file.parent}: another padless is writing here. Wait, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()
