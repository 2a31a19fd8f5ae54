"""A file's bytes, decompressed, a chunk at a time."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Protocol, TypeVar

from padless.data.readers.record import MB, Unreadable
from padless.data.readers.tfrecord import is_tfrecord
from padless.errors import UserError, cause

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CHUNK = 2**18
FREE_EXPANSION = 64 * MB  # However well it is compressed, this much is read: a short file may repeat itself.

Chunk = TypeVar("Chunk", str, bytes)
Item = TypeVar("Item")


class Readable(Protocol):
    def read(self, size: int, /) -> bytes | None: ...


def _zstd(stream: "ChunkFile") -> Readable:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Large corpora are often packed with `--long=31`, which a decoder refuses unless told.
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


def _is_zlib(head: bytes) -> bool:
    """Return whether these bytes begin a TFRecord file in zlib. Nothing else counts, since text may begin with `x^`."""
    try:
        return is_tfrecord(zlib.decompressobj().decompress(head, 16))
    except zlib.error:
        return False


def _inflated(stream: "ChunkFile") -> Iterator[bytes]:
    """Yield the content of zlib streams, which `cat` may have joined. The standard library has no file for them."""
    packed = stream.read(CHUNK)
    while packed:
        inflater = zlib.decompressobj()
        while not inflater.eof:
            chunk = inflater.decompress(packed, CHUNK)
            if chunk:
                yield chunk
            elif not (packed or inflater.eof):
                raise EOFError("it ends too early")
            packed = inflater.unused_data or inflater.unconsumed_tail or stream.read(CHUNK)


# Whether a file's first bytes are of each kind, and what opens it.
_COMPRESSIONS: dict[str, tuple[Callable[[bytes], object], Callable[..., Readable]]] = {
    "gzip": (re.compile(rb"\x1f\x8b\x08").match, gzip.open),
    "zstd": (re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18").match, _zstd),
    "bz2": (re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)").match, bz2.open),
    "xz": (re.compile(rb"\xfd7zXZ\x00").match, lzma.open),
    "zlib": (_is_zlib, lambda stream: ChunkFile(_inflated(stream))),
}


def gather(chunks: Iterator[Chunk], size: int) -> list[Chunk]:
    """Return the next chunks, until they hold `size` or there are no more."""
    taken = []
    for chunk in chunks:
        taken.append(chunk)
        size -= len(chunk)
        if size <= 0:
            break
    return taken


def unpacked(file: Readable, max_expansion: int) -> tuple[bytes, Iterator[bytes], bool]:
    """Return the content's first bytes, all its chunks, and whether it was compressed, whatever the file's name."""
    head, chunks = _peeked(_chunks(file, "reading it failed ({}). Run again: finished shards are kept."))
    for name, (matches, opener) in _COMPRESSIONS.items():
        if matches(head):
            source = ChunkFile(chunks)
            expanded = _chunks(opener(source), f"this is not whole {name} data ({{}}). Fetch or pack the file again.")
            sized = ((chunk, len(chunk), source.taken) for chunk in expanded)
            head, chunks = _peeked(bounded(sized, max_expansion))
            return head, chunks, True
    return head, chunks, False


def _peeked(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b"".join(gather(chunks, 512))
    return head[:512], chain([head], chunks)


def _chunks(file: Readable, failure: str) -> Iterator[bytes]:
    try:
        while chunk := file.read(CHUNK):
            yield chunk
    except (Unreadable, UserError):
        raise
    except Exception as error:  # Each decompressor and each remote driver has exceptions of its own.
        raise Unreadable(failure.format(cause(error))) from None


def too_expansive(max_expansion: int) -> Unreadable:
    return Unreadable(f"it expands to over {max_expansion} times its size. If it should, raise --max-expansion.")


def bounded(parts: Iterable[tuple[Item, int, int]], max_expansion: int) -> Iterator[Item]:
    """Yield the parts of a file, given each with its expanded size and the bytes of the file that are taken so far.

    They are held back while the file is past the limit, so that a refusal waits for no tokenizer.
    """
    held: list[Item] = []
    expanded = 0
    waiting = 0  # The size of the parts that are held back.
    for part, size, taken in parts:
        held.append(part)
        expanded += size
        waiting += size
        if expanded <= max_expansion * taken:
            yield from held
            held = []
            waiting = 0
        elif waiting > FREE_EXPANSION:
            raise too_expansive(max_expansion)
    yield from held


class ChunkFile(io.RawIOBase):
    """Chunks as a file, whose `read` gives less than is asked for only at the end."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.taken = 0  # Bytes read so far.
        self._chunks = chunks
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer)
        size = 0
        while size < len(target):
            if not self._unread:
                self._unread = memoryview(next(self._chunks, b""))
            if not self._unread:
                break
            part = self._unread[: len(target) - size]
            self._unread = self._unread[len(part) :]
            target[size : size + len(part)] = part
            size += len(part)
        self.taken += size
        return size
