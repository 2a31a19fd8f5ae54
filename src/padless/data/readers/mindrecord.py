"""MindSpore's MindRecord files, without MindSpore. Each shard lists its own pages, so its .db index is not needed.

A header of JSON is followed by pages of one size. Those of blobs hold each record's arrays, and are what is read here.
"""

import json
import re
from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.config.options import ReadOptions
from padless.data.readers.record import Record, Unreadable, check_size, tidy
from padless.data.readers.streams import CHUNK, ChunkFile

_HEADER = re.compile(rb'(?s).{4}\0{4}\{"header_size":')
_VERSION = "3.0"  # The first in which integers are compressed.
_FLOATS = {"float32": "<f4", "float64": "<f8"}
_INTEGERS = ("int32", "int64")
_REMEDY = "Fetch or make the file again."


def is_mindrecord(head: bytes) -> bool:
    return bool(_HEADER.match(head))


def read_mindrecord(stream: ChunkFile, options: ReadOptions, known: Collection[str]) -> Iterator[Record]:
    """Yield the records, numbered from 1. Only the `known` fields are decoded; the others appear by name alone."""
    numbers = count(1)
    try:
        header = json.loads(_sized(stream, options))
        (schema,) = header["schema"]
        wanted = [name for name in schema["schema"] if tidy(name) in known]
        _check_readable(header["version"], schema["schema"], wanted)
        blank = dict.fromkeys(schema["schema"])
        for page in header["page"] or ():
            if page["page_type"] == "BLOB_DATA":
                for blob in _blobs(stream, header, page, options):
                    arrays = _arrays(blob, schema["blob_fields"])
                    fields = {name: _values(arrays[name], schema["schema"][name]["type"]) for name in wanted}
                    yield Record(next(numbers), len(blob), blank | fields)
    except (ValueError, LookupError, TypeError):
        raise Unreadable(f"this MindRecord file is damaged. {_REMEDY}") from None


def _check_readable(version: str, schema: dict[str, Any], wanted: list[str]) -> None:
    if version != _VERSION:
        raise Unreadable(f"is of MindRecord's version {version}, and only {_VERSION} is read. Save it as Parquet.")
    for name in wanted:
        if "shape" not in schema[name] or schema[name]["type"] not in (*_INTEGERS, *_FLOATS):
            raise Unreadable(
                f'its field "{name}" is no array of numbers, and only those are read from MindRecord. '
                'Write it with "shape": [-1], or save the records as Parquet or JSONL.'
            )


def _blobs(stream: ChunkFile, header: dict[str, Any], page: dict[str, Any], options: ReadOptions) -> Iterator[bytes]:
    start = header["header_size"] + page["page_id"] * header["page_size"]
    while stream.taken < start:
        _exactly(stream, min(CHUNK, start - stream.taken))
    for _ in range(page["start_row_id"], page["end_row_id"]):
        yield _sized(stream, options)
    if stream.taken != start + page["page_size"]:
        raise ValueError("The records do not fill their page.")


def _sized(stream: ChunkFile, options: ReadOptions) -> bytes:
    """Read a count of bytes, and return that many."""
    size = int.from_bytes(_exactly(stream, 8), "little")
    if size >> 32:
        raise ValueError("No page is so large.")
    check_size(size, None, options)
    return _exactly(stream, size)


def _exactly(stream: ChunkFile, size: int) -> bytes:
    content = stream.read(size)
    if len(content) < size:
        raise Unreadable(f"this MindRecord file is cut off after {stream.taken:,} bytes. {_REMEDY}")
    return content


def _arrays(blob: bytes, names: list[str]) -> dict[str, bytes]:
    """Return a record's arrays by name. Each follows its big-endian size, unless it is the only one."""
    if len(names) == 1:
        return {names[0]: blob}
    arrays = {}
    end = 0
    for name in names:
        start = end + 8
        end = start + int.from_bytes(blob[end:start], "big")
        arrays[name] = blob[start:end]
    if end != len(blob):
        raise ValueError("The arrays do not fill their record.")
    return arrays


def _values(content: bytes, kind: str) -> NDArray[np.int64] | list[float]:
    return _integers(content) if kind in _INTEGERS else np.frombuffer(content, _FLOATS[kind]).tolist()


def _integers(content: bytes) -> NDArray[np.int64]:
    """Return the integers of a compressed array.

    It holds a big-endian count; two bits for each integer, which say whether it takes 1, 2, 4 or 8 bytes; the integers.
    """
    length = int.from_bytes(content[:4], "big")
    map_bytes = -(-length // 4)
    bits = np.unpackbits(np.frombuffer(content, np.uint8, map_bytes, offset=4)).reshape(-1, 2)[:length]
    widths = np.int64(1) << (2 * bits[:, 0] + bits[:, 1]).astype(np.int64)
    packed = content[4 + map_bytes :]
    if widths.sum() != len(packed):
        raise ValueError("The integers do not fill their array.")
    # Eight bytes are read at each integer's start. Shifting up and down drops its neighbours', and keeps its sign.
    at_each_byte = np.ndarray(len(packed), "<i8", packed + bytes(8), strides=(1,))
    spare_bits = 64 - 8 * widths
    return at_each_byte[widths.cumsum() - widths] << spare_bits >> spare_bits
