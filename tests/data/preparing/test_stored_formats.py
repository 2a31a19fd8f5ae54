"""What a store writes of itself. Its keys are a promise, whatever the Python names are."""

import json
import os
import sys
from pathlib import Path

import pytest

import padless
from padless.data.store.store import Store
from tests.support import counting, jsonl, numbered_records

RECORDS = [*numbered_records([1000, 500])[0], {"text": ""}]
LEDGER_KEYS = (
    "records_read records_kept records_dropped documents chats tokens targets unknown_tokens unknown_share formats "
    "shapes unused_fields notes pairs sequences repeats"
)


def prepared(file="a.jsonl", **options):
    if not Path(file).exists():
        jsonl(file, RECORDS)
    return padless.prepare(file, tokenizer=counting(), out="store", **options)


def read(file):
    return json.loads(Path(file).read_text())


def test_a_store_prints_its_folder_its_task_and_its_counts():
    folder = Path("store").resolve()
    assert repr(prepared()) == (
        f"Store('{folder}', task=causal, examples=2, tokens=1,500, targets=1,498, dropped={{'empty': 1}})"
    )


def test_the_stored_keys_never_change():
    prepared(deduplicate=True, ignore_fields=["x"], min_tokens=2, workers=1)
    manifest = read("store/store.json")
    assert " ".join(manifest) == "format task key digest sources start_id end_id stop_ids ledger shards files masks"
    assert " ".join(manifest["ledger"]) == LEDGER_KEYS
    assert " ".join(manifest["shards"][0]) == "file size rows examples first_input repeats"
    assert manifest["key"]["options"] == {"ignore_fields": ["x"], "min_tokens": 2, "deduplicate": True}
    (summary,) = Path("store/shards").glob("*.json")
    assert " ".join(read(summary)) == "rows size last counts"
    assert [["records", "read"], 3] in read(summary)["counts"]


def test_a_manifest_is_written_back_as_it_was_read():
    assert prepared().manifest.encoded() == Path("store/store.json").read_bytes()


@pytest.mark.parametrize("damage", [{"shards": [{}]}, {"end_id": "last"}, {"ledger": None}, {"format": "2"}])
def test_a_manifest_with_a_wrong_type_is_called_damaged(damage):
    prepared()
    Path("store/store.json").write_text(json.dumps(read("store/store.json") | damage))
    with pytest.raises(padless.UserError, match=r"store\.json: is damaged"):
        Store(Path("store"))


def test_a_shard_whose_summary_has_a_wrong_type_is_made_again():
    prepared()
    (summary,) = Path("store/shards").glob("*.json")
    written = read(summary)
    summary.write_text(json.dumps(written | {"rows": "two"}))
    prepared()
    assert read(summary) == written


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes")
def test_a_file_whose_name_is_not_utf_8_is_remembered():
    name = os.fsdecode(b"caf\xe9.jsonl")
    assert prepared(name).place(0).endswith(f"{name}:1")
