"""Remote files whose reading survives a dropped connection or a busy server."""

import io
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, TypeVar

from padless.errors import UserError, cause, inform
from padless.files import folders
from padless.files.urls import reaching, stamp_of

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem
    from fsspec.spec import AbstractBufferedFile

_SKIP_BYTES = 2**18
# Those that a listing and a look at one file give alike.
_VERSION_KEYS = ("size", "ETag", "Last-Modified", "md5Hash", "generation", "blob_id", "mtime")
_BUSY = (408, 429)  # The HTTP statuses below 500 that are transient.

Result = TypeVar("Result")


def retried(name: str, attempt: Callable[[], Result], *, was_reached: bool) -> Result:
    """Return the result of `attempt`, which is tried again after any failure that may be transient."""
    for pause in (*folders.RETRY_SECONDS, None):
        try:
            return attempt()
        except UserError:
            raise
        except Exception as error:  # Each driver has exceptions of its own.
            # fsspec reports any failure of an HTTP request as a missing file, with the real one as its cause.
            failure = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
            if not _is_transient(failure, was_reached=was_reached):
                with reaching(name, "fetched"):
                    raise
            if pause is None:
                raise UserError(
                    f"{name}: reading it failed {len(folders.RETRY_SECONDS) + 1} times ({cause(failure)}). "
                    "Run the same command again when the server answers: finished work is kept."
                ) from None
            inform(f"{name}: reading it failed ({cause(failure)}). Trying again in {pause} s.")
            time.sleep(pause)
    raise AssertionError


def _is_transient(failure: BaseException, *, was_reached: bool) -> bool:
    import aiohttp

    if isinstance(failure, aiohttp.ClientResponseError):
        return failure.status >= 500 or failure.status in _BUSY
    if isinstance(failure, aiohttp.ClientConnectorError | aiohttp.InvalidURL):
        return was_reached  # Otherwise the address is more likely wrong.
    return not isinstance(failure, FileNotFoundError | PermissionError)


class Download(io.RawIOBase):
    """A file of an fsspec file system. After a failure it is opened again, where the reading stopped."""

    def __init__(self, system: "AbstractFileSystem", path: str, name: str, info: dict[str, Any]) -> None:
        self._system = system
        self._path = path
        self._name = name
        self._size: int | None = info.get("size")
        self._info = info
        self._stream: AbstractBufferedFile | None = None
        self._position = 0
        self._has_failed = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size or 0}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        """Return the next `size` bytes, and fewer only at the end."""
        if size < 0:
            return self.readall()
        parts = []
        while size:
            part = retried(self._name, partial(self._attempt, size), was_reached=True)
            if not part:
                break
            parts.append(part)
            size -= len(part)
            self._position += len(part)
        return b"".join(parts)

    def close(self) -> None:
        if self._stream is not None:
            with suppress(Exception):  # It may be broken.
                self._stream.close()
        self._stream = None

    def _attempt(self, size: int) -> bytes:
        try:
            if self._stream is None:
                if self._has_failed:
                    self._check_unchanged()
                self._stream = self._connect()
            return self._read(self._stream, size)
        except Exception:
            self._has_failed = True
            self.close()
            raise

    def _connect(self) -> "AbstractBufferedFile":
        return self._system.open(self._path)

    def _read(self, stream: "AbstractBufferedFile", size: int) -> bytes:
        stream.seek(self._position)
        return stream.read(size)

    def _check_unchanged(self) -> None:
        self._system.invalidate_cache()
        info = self._system.info(self._path)
        if any(info[key] != self._info[key] for key in _VERSION_KEYS if key in info and key in self._info):
            raise self._changed()

    def _changed(self) -> UserError:
        return UserError(f"{self._name}: changed while it was read. Run the command again when it is whole.")


class HttpDownload(Download):
    """One request for the whole file, as not every server gives ranges."""

    _checksum = 0  # Of all that has been read.

    def seekable(self) -> bool:
        return False

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        raise io.UnsupportedOperation

    def _connect(self) -> "AbstractBufferedFile":
        headers = {}
        # Without a stamp, only reading the beginning again shows that the rest fits it.
        if self._position and self._size and stamp_of(self._info):
            headers = {"Range": f"bytes={self._position}-", "Accept-Encoding": "identity"}
        # Kept at once, so that it is closed if skipping fails.
        self._stream = self._system.open(self._path, block_size=0, size=self._size, headers=headers)
        if self._stream.r.status != HTTPStatus.PARTIAL_CONTENT:
            self._skip_what_was_read(self._stream)
        return self._stream

    def _skip_what_was_read(self, stream: "AbstractBufferedFile") -> None:
        left = self._position
        checksum = 0
        while left:
            part = stream.read(min(left, _SKIP_BYTES))
            if not part:
                raise EOFError("the connection was closed early")
            left -= len(part)
            checksum = zlib.crc32(part, checksum)
        if checksum != self._checksum:
            raise self._changed()

    def _read(self, stream: "AbstractBufferedFile", size: int) -> bytes:
        part = stream.read(size)
        if not part and self._position < (self._size or 0):
            raise EOFError("the connection was closed early")
        self._checksum = zlib.crc32(part, self._checksum)
        return part
