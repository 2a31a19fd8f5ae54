"""Files that MindSpore 2.10 wrote, by mindrecord/write.py, against the values that went into them."""

import gzip
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import padless
from padless.config.options import ReadOptions
from padless.data.readers.read import Reader
from padless.errors import UserError
from padless.files.inputs import expand
from tests.encoders import SPECIAL, sequences_of


@pytest.fixture
def written():
    with tarfile.open(Path(__file__).with_name("mindrecord") / "files.tar.xz") as archive:
        archive.extractall(filter="data")
    return json.loads(Path("values.json").read_bytes())


def read(paths, known):
    reader = Reader(ReadOptions(), known)
    records = [record.content for file in expand(paths) for record in reader.records(file)]
    return [{name: np.asarray(value).tolist() for name, value in record.items()} for record in records]


def by_shard(records):
    """MindSpore deals each six records that it is given to its three shards, two at a time."""
    return [record for shard in range(3) for place, record in enumerate(records) if place % 6 // 2 == shard]


@pytest.mark.parametrize("has_indexes", [True, False])
@pytest.mark.parametrize("form", ["folder", "glob", "shell"])
def test_all_shards_are_read_once_however_they_are_named(written, caplog, form, has_indexes):
    for index in () if has_indexes else list(Path("shards").glob("*.db")):
        index.unlink()
    paths = {"folder": ["shards"], "glob": ["shards/bert*"], "shell": sorted(map(str, Path("shards").iterdir()))}[form]
    assert read(paths, written["shards"][0]) == by_shard(written["shards"])
    assert not caplog.text


def test_shards_that_are_not_named_are_pointed_out(written, caplog):
    assert read(["shards/bert.mindrecord0"], written["shards"][0]) == by_shard(written["shards"])[:4]
    assert "is one of 3 shards, of which 2 are not read" in caplog.text


def test_several_pages_one_array_and_negative_numbers(written):
    Path("pages.gz").write_bytes(gzip.compress(Path("pages/wiki_00").read_bytes()))
    assert read(["pages"], written["pages"][0]) == read(["pages.gz"], written["pages"][0]) == written["pages"]
    assert read(["ids"], ["input_ids"]) == written["ids"]
    assert read(["labels"], ["input_ids", "labels"]) == [written["labels"][0] | {"id": None}]


def test_records_train_with_their_own_masks_and_labels(written):
    Path("vocab.txt").write_text("\n".join([*SPECIAL, *map(str, range(40000))]))
    store = padless.prepare("shards", tokenizer="vocab.txt", out="store", task="masked")
    sequences = [
        sequence for step in padless.Loader(store, next_sentence=True, shuffle=False) for sequence in sequences_of(step)
    ]
    for record, (ids, labels, types, pair) in zip(by_shard(written["shards"]), sequences, strict=True):
        size = sum(record["input_mask"])
        masks = dict(zip(record["masked_lm_positions"], record["masked_lm_ids"], strict=True))
        assert ids.tolist() == record["input_ids"][:size]
        assert labels.tolist() == [-100] + [masks.get(place, -100) for place in range(1, size)]
        assert (types.tolist(), [pair]) == (record["segment_ids"][:size], record["next_sentence_labels"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:16500], "is cut off after 16,500 bytes"),
        (lambda content: content[:16384] + bytes(len(content) - 16384), "is damaged"),
        (lambda content: content[:16399] + b"\xff" + content[16400:], "is damaged"),
        (lambda content: content.replace(b'"3.0"', b'"2.0"'), "version 2.0"),
        (lambda content: bytes(16384) + content[16384:], "has no MindRecord header"),
    ],
)
def test_a_damaged_file_is_refused(written, change, message):
    Path("a.mindrecord1").write_bytes(change(Path("shards/bert.mindrecord1").read_bytes()))
    with pytest.raises(UserError, match=f"a.mindrecord1: .*{message}"):
        read(["a.mindrecord1"], written["shards"][0])


def test_a_field_that_is_no_array_and_an_index_alone_are_refused(written):
    with pytest.raises(UserError, match='"next_sentence_labels" is no array of numbers'):
        read(["scalar"], written["scalar"][0])
    with pytest.raises(UserError, match="name the file beside this index"):
        read(["ids/a.mindrecord.db"], ())
