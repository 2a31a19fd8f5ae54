"""TFRecord files of `tf.train.Example`s, without TensorFlow."""

import struct
from collections.abc import Iterator
from functools import cache
from io import RawIOBase
from itertools import count
from typing import Any

from padless.config.options import ReadOptions
from padless.data.readers.record import Record, Unreadable, check_size
from padless.errors import RecordError

_HEADER = struct.Struct("<QI")  # A record's size, and the checksum of that. Its own checksum follows the record.


def _checksum(data: bytes) -> int:
    import google_crc32c

    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_tfrecord(head: bytes) -> bool:
    """Return whether these bytes begin with a size below 4 GB and that size's checksum."""
    return len(head) >= _HEADER.size and head[4:8] == bytes(4) and _HEADER.unpack_from(head)[1] == _checksum(head[:8])


def read_tfrecord(stream: RawIOBase, options: ReadOptions) -> Iterator[Record]:
    """Yield the records, numbered from 1."""
    for number in count(1):
        header = stream.read(_HEADER.size)
        if not header:
            return
        if len(header) == _HEADER.size and not is_tfrecord(header):
            raise Unreadable(
                f"the size of record {number} has a bad checksum, so no record after it can be found. "
                "Fetch or make the file again.",
                number,
            )
        size = int.from_bytes(header[:8], "little")
        check_size(size, number, options)
        body = stream.read(size + 4)
        if len(body) < size + 4:
            raise Unreadable(f"the file is cut off inside record {number}. Fetch or make it again.", number)
        if int.from_bytes(body[size:], "little") == _checksum(body[:size]):
            yield Record(number, size, _features(body[:size]))
        else:
            yield Record(number, size, RecordError(f"record {number} has a bad checksum. Fetch or make the file again"))


def _features(data: bytes) -> dict[str, Any] | RecordError:
    from google.protobuf.message import DecodeError

    try:
        features = _example_class().FromString(data).features.feature
    except DecodeError:
        return RecordError("this record is not a tf.train.Example. Give a file of those")
    fields: dict[str, Any] = {}
    for entry in features:
        texts = entry.value.texts.value
        if not texts:
            fields[entry.key] = [*entry.value.integers.value, *entry.value.floats.value]
            continue
        try:
            fields[entry.key] = "\n".join(text.decode() for text in texts)
        except UnicodeDecodeError:  # An image, say. If it is the field to train on, it is refused as no text.
            fields[entry.key] = {"bytes": sum(map(len, texts))}
    return fields


@cache
def _example_class() -> Any:
    from padless.files.messages import message_class

    return message_class(
        Example={"features": "Features"},
        Features={"feature": "*Entry"},
        Entry={"key": "string", "value": "Feature"},
        Feature={"texts": "Texts", "floats": "Floats", "integers": "Integers"},
        Texts={"value": "*bytes"},
        Floats={"value": "*float"},
        Integers={"value": "*int64"},
    )
