"""A store whose bytes have changed is refused, and `prepare` mends it."""

import random
import zlib
from pathlib import Path

import pytest

import padless
from padless.data.store.store import Store
from tests.support import chat, counting, documents, examples, jsonl, sentence

RECORDS = [{"input_ids": [(7 * n + place) % 9000 for place in range(1000)]} for n in range(200)]
EXPECTED = [record["input_ids"] for record in RECORDS]


def prepared():
    if not Path("a.jsonl").exists():
        jsonl("a.jsonl", RECORDS + RECORDS[:3])
    return padless.prepare("a.jsonl", tokenizer=counting(), out="store", deduplicate=True)


def overwrite(file, start, data):
    with file.open("r+b") as stream:
        stream.seek(start)
        stream.write(data)


def only_shard(folder="store"):
    (file,) = Path(folder).rglob("*.arrow")
    return file


def test_overwritten_ids_are_refused_and_prepared_again(cli, llama):
    prepared()
    overwrite(only_shard(), 100_000, bytes(2**16))
    assert f"{only_shard()}: is missing or damaged" in cli.fails(
        "train", "--model", llama, "--data", "store", "--out", "r"
    )
    with pytest.raises(padless.UserError, match="fails its checksum"):
        padless.Loader("store")
    assert [ids for ids, _ in examples(prepared())] == EXPECTED


def test_a_large_store_opens_unread_and_yields_no_damaged_token(monkeypatch):
    monkeypatch.setattr("padless.data.store.store.CHECKED_AT_ONCE", 0)
    prepared()
    overwrite(only_shard(), 100_000, bytes(2**16))
    checked, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda data: checked.append(len(data)) or crc32(data))
    loader = padless.Loader("store", step_tokens=1000, shuffle=False)
    assert sum(checked) < only_shard().stat().st_size / 20
    read = []
    with pytest.raises(padless.UserError, match="its column `ids` fails its checksum"):
        read.extend(batch.input_ids.tolist() for step in loader for batch in step)
    assert read == EXPECTED[: len(read)] != []
    assert [ids for ids, _ in examples(prepared())] == EXPECTED


def test_a_changed_byte_anywhere_in_a_shard_is_refused_or_changes_nothing(llama):
    records = [chat(sentence(3, n), sentence(3, -n)) for n in range(9)]
    store = padless.prepare(records, tokenizer=llama, out="store")
    expected, whole, draws, refused = examples(store), only_shard().read_bytes(), random.Random(0), 0
    for place in range(0, len(whole), 23):
        damaged = bytearray(whole)
        damaged[place] ^= draws.randrange(1, 256)
        only_shard().write_bytes(damaged)
        try:
            assert examples(Store(Path("store"))) == expected
        except padless.UserError:
            refused += 1
    assert refused > 30


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: overwrite(file, 200, bytes(3))])
def test_damaged_marks_on_duplicates_are_refused_and_made_again(damage):
    prepared()
    damage(Path("store/duplicates.bin"))
    with pytest.raises(padless.UserError, match=r"duplicates\.bin: is missing or damaged"):
        padless.Loader("store")
    assert [ids for ids, _ in examples(prepared())] == EXPECTED


def test_a_damaged_shard_in_the_cache_is_made_again(cli, caplog):
    command = ("inspect", jsonl("a.jsonl", RECORDS), "--tokenizer", counting(), "--limit", 200)
    cli(*command[:-2])
    overwrite(only_shard("cache"), 100_000, bytes(2**16))
    assert [example["ids"] for example in cli.json(*command)["examples"]] == EXPECTED


def test_a_run_goes_on_once_its_damaged_shard_is_deleted(cli, llama):
    data = jsonl("a.jsonl", documents([200] * 20))
    command = ("train", "--model", llama, "--data", data, "--schedule", "constant", "--out", "run", "--steps")
    cli(*command, 1)
    overwrite(only_shard("cache"), 4000, bytes(100))
    assert "Delete this file" in cli.fails(*command, 2)
    only_shard("cache").unlink()
    cli(*command, 2)


def test_a_shard_that_was_deleted_from_an_object_store_is_sent_again(s3, prepare):
    prepare(jsonl("a.jsonl", documents([5])), out=f"{s3.url}/store")
    (shard,) = s3.files.find(f"{s3.url}/store/shards")
    s3.files.rm_file(shard)
    prepare("a.jsonl", out=f"{s3.url}/store")
    assert s3.files.exists(shard)
