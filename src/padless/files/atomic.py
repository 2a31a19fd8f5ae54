"""Writes that leave either the whole result or none of it."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from padless.errors import UserError, inform, warn

QUIET_SECONDS = 5.0  # For which a lock is awaited without a word.


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Raise any failure of the disk in the block as an `OSError` that names `path`."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    except UserError:
        raise
    except Exception as error:  # safetensors and tokenizers give only Rust's words for it.
        number = re.search(r"\(os error (\d+)\)", str(error))
        if not number:
            raise
        raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from None


def sync_folder(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` once the block ends well. The caller holds a lock."""
    staging = folder.with_name(f".{folder.name}.partial")
    replaced = folder.with_name(f".{folder.name}.replaced")
    for leftover in (staging, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        with writing_to(folder):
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
    """Yield a stream whose content takes the place of `file` once the block ends well."""
    staging = file.with_name(f".{file.name}.partial")
    try:
        with writing_to(file), staging.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        staging.replace(file)
    finally:
        staging.unlink(missing_ok=True)


def write_text(file: Path, text: str) -> None:
    with staged_file(file) as stream:
        stream.write(text.encode())


def taken(folder: str) -> UserError:
    """Return the error for a folder that another process has locked."""
    return UserError(f"{folder}: another padless is writing here. Wait, or choose another --out.")


def has_flock(folder: Path) -> bool:
    """Return whether locks in this folder die with their process. On some network and FUSE mounts they do not."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder, prefix=".lock-") as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


def new_lock(file: Path) -> BaseFileLock:
    """Return a lock that raises `Timeout` if it is taken. Without `flock`, the file's being there is the lock."""
    kind = FileLock if has_flock(file.parent) else SoftFileLock
    return kind(file, timeout=0)


@contextmanager
def locked(file: Path, *, wait: bool, shown: str = "") -> Iterator[None]:
    """Hold a lock. Unless told to `wait`, refuse one that is taken."""
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = new_lock(file)
    try:
        lock.acquire(timeout=QUIET_SECONDS if wait else 0)
    except Timeout:
        if not wait:
            raise taken(shown or str(file.parent)) from None
        if isinstance(lock, SoftFileLock):
            warn(
                f"waiting for {file}. Here a lock outlives a killed process: if no other padless is running, delete it."
            )
        else:
            inform(f"Waiting for another padless, which holds {file}.")
        lock.acquire(timeout=-1)
    try:
        yield
    finally:
        lock.release()
