import gzip
import struct
import zlib
from pathlib import Path

import google_crc32c
import pytest

import padless
from padless.config.options import ReadOptions
from padless.data.readers import streams
from padless.data.readers.read import Reader
from padless.errors import UserError
from padless.files.inputs import expand
from tests.encoders import SPECIAL, sequences_of
from tests.support import stored, texts


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A vocabulary as large as BERT's."""
    file = tmp_path_factory.mktemp("words") / "vocab.txt"
    file.write_text("\n".join([*SPECIAL, *map(str, range(30517))]))
    return file


@pytest.fixture
def records(foreign):
    """Each as its bytes, framing included."""
    content, found = (foreign / "bert.tfrecord").read_bytes(), []
    while content:
        size = 16 + struct.unpack_from("<Q", content)[0]
        found, content = [*found, content[:size]], content[size:]
    return found


def integers(record, name):
    """A feature's packed varints, read by hand: its key, and then three tags, each with a length."""

    def varint():
        nonlocal at
        value = shift = 0
        while True:
            value, shift, at = value | (record[at] & 127) << shift, shift + 7, at + 1
            if record[at - 1] < 128:
                return value

    at, values = record.index(name.encode()) + len(name), []
    size = [varint() for _ in range(6)][-1]
    end = at + size
    while at < end:
        values.append(varint())
    return values


def framed(text):
    """A `tf.train.Example` with one feature, as TensorFlow's documentation lays a record out."""

    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    def checked(content):
        crc = google_crc32c.value(content)
        return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    example = field(1, field(1, field(1, b"text") + field(2, field(1, field(1, text.encode())))))
    return checked(struct.pack("<Q", len(example))) + checked(example)


def texts_in(name):
    return [record.content["text"] for record in Reader(ReadOptions(), ()).records(expand([name])[0])]


@pytest.mark.parametrize("name", ["a.tfrecord", "part-00001"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress, lambda content: zlib.compress(content, 3)])
def test_any_name_and_each_of_tensorflows_compressions(monkeypatch, name, pack):
    monkeypatch.setattr(streams, "CHUNK", 64)
    lines = [f"line {number}" for number in range(200)]
    packed = pack(b"".join(map(framed, lines)))
    Path(name).write_bytes(packed * 2)
    assert texts_in(name) == lines * 2
    Path(name).write_bytes(packed[:-3])
    with pytest.raises(UserError, match=r"cut off|not whole"):
        texts_in(name)


def test_records_train_as_they_are_in_every_epoch(records, words):
    Path("part-00001").write_bytes(b"".join(records))
    store = padless.prepare("part-00001", tokenizer=words, out="store", task="masked")
    loader = padless.Loader(store, next_sentence=True, shuffle=False)
    for _ in range(2):
        sequences = [sequence for step in loader for sequence in sequences_of(step)]
        for record, (ids, labels, types, pair) in zip(records, sequences, strict=True):
            size = sum(integers(record, "input_mask"))
            masks = dict(zip(integers(record, "masked_lm_positions"), integers(record, "masked_lm_ids"), strict=True))
            assert ids.tolist() == integers(record, "input_ids")[:size]
            assert labels.tolist() == [-100] + [masks.get(place, -100) for place in range(1, size)]
            assert (types.tolist(), [pair]) == (
                integers(record, "segment_ids")[:size],
                integers(record, "next_sentence_labels"),
            )


def test_damage_names_the_record():
    def damaged(place):
        second = bytearray(framed("cat"))
        second[place] ^= 1
        Path("a.tfrecord").write_bytes(framed("red") + second + framed("dog"))
        return "a.tfrecord"

    with pytest.raises(UserError, match=r"a.tfrecord:2: record 2 has a bad checksum"):
        stored(damaged(20))
    assert texts(stored(damaged(20), on_error="skip")) == ["red", "dog"]
    with pytest.raises(UserError, match="the size of record 2 has a bad checksum"):
        stored(damaged(0))
    Path("a.tfrecord").write_bytes(framed("red") + framed("cat")[:-1])
    with pytest.raises(UserError, match="cut off inside record 2"):
        stored("a.tfrecord")


def test_another_tokenizer_or_task_is_refused(records, prepare, bert, words):
    Path("c.tfrecord").write_bytes(records[0])
    assert "c.tfrecord:1: has the id" in prepare.fails("c.tfrecord", "--task", "masked", tokenizer=bert)
    assert "Add --task masked" in prepare.fails("c.tfrecord", tokenizer=words)
