"""A file's bytes, decompressed, a chunk at a time."""

import bz2
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

from padless.errors import cause
from padless.readers.record import MB, Unreadable

CHUNK = 2**18
FREE_EXPANSION = 64 * MB  # However well it is compressed, this much is read: a short file may repeat itself.

Chunk = TypeVar("Chunk", str, bytes)


def _zstd(stream: Any) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Large corpora are often packed with `--long=31`, which a decoder refuses unless told.
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


_COMPRESSIONS: dict[str, tuple[re.Pattern[bytes], Callable[[Any], Any]]] = {
    "gzip": (re.compile(rb"\x1f\x8b"), gzip.open),
    "zstd": (re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), _zstd),
    "bz2": (re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), bz2.open),
    "xz": (re.compile(rb"\xfd7zXZ\x00"), lzma.open),
}


def gather(chunks: Iterator[Chunk], size: int) -> list[Chunk]:
    """The next chunks, until they hold `size` or there are no more."""
    taken = []
    for chunk in chunks:
        taken.append(chunk)
        if (size := size - len(chunk)) <= 0:
            break
    return taken


def unpacked(file: Any, max_expansion: int) -> tuple[bytes, Iterator[bytes], bool]:
    """The first bytes, all the chunks, and whether the file was compressed. Its content tells that, not its name."""
    head, chunks = _peeked(_chunks(file, "reading it failed ({}). Run again: finished shards are kept."))
    for name, (magic, opener) in _COMPRESSIONS.items():
        if magic.match(head):
            source = ChunkFile(chunks)
            grown = _chunks(opener(source), f"this is not whole {name} data ({{}}). Fetch or pack the file again.")
            return *_peeked(_bounded(grown, source, max_expansion)), True
    return head, chunks, False


def _peeked(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b"".join(gather(chunks, 512))
    return head[:512], chain([head], chunks)


def _chunks(file: Any, failure: str) -> Iterator[bytes]:
    try:
        while chunk := file.read(CHUNK):
            yield chunk
    except Unreadable:
        raise
    except Exception as error:  # Each decompressor and each remote driver has exceptions of its own.
        raise Unreadable(failure.format(cause(error))) from None


def too_expansive(max_expansion: int) -> Unreadable:
    return Unreadable(f"it expands to over {max_expansion} times its size. If it should, raise --max-expansion.")


def _bounded(chunks: Iterable[bytes], source: "ChunkFile", max_expansion: int) -> Iterator[bytes]:
    """Chunks are held back while the file is past the limit, so that a refusal waits for no tokenizer."""
    held: list[bytes] = []
    size = waiting = 0
    for chunk in chunks:
        held.append(chunk)
        size, waiting = size + len(chunk), waiting + len(chunk)
        if size <= max_expansion * source.taken:
            yield from held
            held, waiting = [], 0
        elif waiting > FREE_EXPANSION:
            raise too_expansive(max_expansion)
    yield from held


class ChunkFile(io.RawIOBase):
    """Chunks as a file, whose `read` gives less than is asked for only at the end."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest, self.taken = chunks, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = 0
        while size < len(buffer) and (rest := self._rest or memoryview(next(self._chunks, b""))):
            part, self._rest = rest[: len(buffer) - size], rest[len(buffer) - size :]
            buffer[size : size + len(part)] = part
            size += len(part)
        self.taken += size
        return size
