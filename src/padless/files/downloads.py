"""Remote files whose reading survives a dropped connection or a busy server."""

import io
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from padless.errors import UserError, cause, inform
from padless.files import folders
from padless.files.urls import reaching, stamp_of

_SKIP_BYTES = 2**18
# Those that a listing and a look at one file give alike.
_VERSION_KEYS = ("size", "ETag", "Last-Modified", "md5Hash", "generation", "blob_id", "mtime")
_BUSY = (408, 429)  # The statuses below 500 that pass.

Result = TypeVar("Result")


def retried(name: str, attempt: Callable[[], Result], *, was_reached: bool) -> Result:
    """What `attempt` returns. It is tried again after any failure that may pass."""
    for pause in (*folders.RETRY_SECONDS, None):
        try:
            return attempt()
        except UserError:
            raise
        except Exception as error:  # Each driver has exceptions of its own.
            # fsspec reports any failure of an HTTP request as a missing file, with the real one as its cause.
            failure = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
            if not _may_pass(failure, was_reached=was_reached):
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


def _may_pass(failure: BaseException, *, was_reached: bool) -> bool:
    import aiohttp

    if isinstance(failure, aiohttp.ClientResponseError):
        return failure.status >= 500 or failure.status in _BUSY
    if isinstance(failure, aiohttp.ClientConnectorError | aiohttp.InvalidURL):
        return was_reached  # Otherwise the address is more likely wrong.
    return not isinstance(failure, FileNotFoundError | PermissionError)


class Download(io.RawIOBase):
    """A file of an fsspec file system. After a failure it is opened again, where the reading stopped."""

    def __init__(self, system: Any, path: str, name: str, info: dict[str, Any]) -> None:
        self._system, self._path, self._name = system, path, name
        self._size: int | None = info.get("size")
        self._info = info
        self._stream: Any = None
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
        """Less than `size` only at the end."""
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
                self._connect()
            return self._read(size)
        except Exception:
            self._has_failed = True
            self.close()
            raise

    def _connect(self) -> None:
        self._stream = self._system.open(self._path)

    def _read(self, size: int) -> bytes:
        self._stream.seek(self._position)
        return self._stream.read(size)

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

    def _connect(self) -> None:
        headers = {}
        # Without a stamp, only reading the beginning again shows that the rest fits it.
        if self._position and self._size and stamp_of(self._info):
            headers = {"Range": f"bytes={self._position}-", "Accept-Encoding": "identity"}
        self._stream = self._system.open(self._path, block_size=0, size=self._size, headers=headers)
        if self._stream.r.status != 206:
            self._skip_what_was_read()

    def _skip_what_was_read(self) -> None:
        left, checksum = self._position, 0
        while left:
            part = self._stream.read(min(left, _SKIP_BYTES))
            if not part:
                raise EOFError("the connection was closed early")
            left -= len(part)
            checksum = zlib.crc32(part, checksum)
        if checksum != self._checksum:
            raise self._changed()

    def _read(self, size: int) -> bytes:
        part = self._stream.read(size)
        if not part and self._position < (self._size or 0):
            raise EOFError("the connection was closed early")
        self._checksum = zlib.crc32(part, self._checksum)
        return part
