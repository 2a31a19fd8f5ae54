"""`prepare` on real files, with real tokenizers and templates."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tokenizers

import padless
from benchmarks import data
from padless.data.store.store import Store
from tests.chats import real as with_template
from tests.real.served import UNCASED, served
from tests.support import counting, examples, read_jsonl, stored

pytestmark = pytest.mark.slow

FILES = {
    "text/enwiki.jsonl.gz": ("text", 1321),
    "text/zhwiki.jsonl.gz": ("text", 1104),
    "text/wikitext2_test.txt.gz": ("text", 1),
    "chat/dolly.jsonl.gz": ("dolly", 15004),
    "chat/alpaca.json.gz": ("alpaca", 999),
    "chat/mtbench101.jsonl.gz": ("messages", 1388),
    "chat/glaive_sharegpt.json.gz": ("sharegpt", 300),
    "chat/openai_tools.jsonl": ("messages", 86),
    "chat/reasoning_tools.jsonl.gz": ("messages", 50),
}


def real(name):
    if not (data.FOLDER / name).is_file():
        pytest.skip(f"{data.FOLDER / name} is missing: set {data.VARIABLE}")
    return data.FOLDER / name


@pytest.mark.parametrize("name", FILES)
def test_every_file_prepares_with_no_flag_and_its_ledger_adds_up(prepare, name):
    ledger, (shape, records) = prepare(real(name), tokenizer=data.SMOL), FILES[name]
    assert (ledger["shapes"], ledger["records_read"]) == ({shape: records}, records)
    found = examples("store")
    assert (len(found), sum(len(ids) for ids, _ in found)) == (ledger["records_kept"], ledger["tokens"])
    assert len(found) + len(read_jsonl("store/dropped.jsonl")) == records


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("hh_harmless.jsonl", {"empty answer": 4}),
        ("ifbench.json", {}),
        ("openai_pairs.jsonl", {}),
        ("sharegpt_pairs.json", {}),
        ("ultrafeedback.eval.jsonl", {"equal sides": 1}),
    ],
)
def test_preference_data_is_read_by_its_own_task_alone(prepare, name, dropped):
    file = real(f"preference/{name}.gz")
    assert "makes this preference data" in prepare.fails(file)
    ledger = prepare(file, "--task", "preference")
    assert (ledger["records_dropped"], ledger["sequences"]) == (dropped, 2 * ledger["records_kept"])


def test_no_answer_that_is_labelled_bad_is_trained(prepare):
    file = real("preference/kto.json.gz")
    assert "marks a bad answer" in prepare.fails(file)
    assert prepare(file, "--on-error", "skip")["records_dropped"]["malformed"] == 150
    assert prepare(file, "--task", "preference", out="labelled")["records_kept"] == 300


@pytest.mark.parametrize("tokenizer", [data.SMOL, data.BERT, "google-t5/t5-small"])
def test_real_text_has_the_tokenizers_own_ids(prepare, tokenizer):
    if tokenizer == data.BERT:
        tokenizer = served(*UNCASED)
    names = ("enwiki.jsonl.gz", "zhwiki.jsonl.gz")
    records = [record for name in names for record in data.read(real(f"text/{name}"))[::6]]
    wikitext = real("text/wikitext2_test.txt.gz")
    texts = [
        *(record["text"] for record in records),
        gzip.decompress(wikitext.read_bytes()).decode().replace("\r\n", "\n"),
    ]
    prepare(data.write(Path("a.jsonl"), records), wikitext, "--parse-control-tokens", tokenizer=tokenizer)
    own_file = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(tokenizer, "tokenizer.json"))
    expected = [encoded.ids for encoded in own_file.encode_batch_fast(texts)]
    for (ids, _), own in zip(Store(Path("store")), expected, strict=True):
        assert ids.tolist() == own + [0] * (tokenizer == data.SMOL)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_real_tool_calls_have_the_templates_ids(template):
    stock, file = with_template(template), real("chat/openai_tools.jsonl")
    for record, (ids, _) in zip(read_jsonl(file), examples(stored(file, stock=stock)), strict=True):
        for call in (call for message in record["messages"] for call in message.get("tool_calls", [])):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        messages = [{"content": ""} | message for message in record["messages"]]
        assert ids == stock.apply_chat_template(messages, tools=record["tools"], return_dict=False)
    assert len(stored(real("chat/glaive_sharegpt.json.gz"), stock=stock)) == 300


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("tokenizer", "megabytes", "gigabytes"), [(data.SMOL, 50, 2), ("google-t5/t5-small", 15, 1.2)])
def test_one_huge_document_is_tokenized_in_bounded_memory(tokenizer, megabytes, gigabytes):
    """Given a text whole, a tokenizer needs over 100 bytes for each character."""
    text = "\n".join(record["text"] for record in data.read(real("text/enwiki.jsonl.gz")))
    data.write(Path("one.jsonl"), [{"text": (text * 3)[: megabytes * 10**6]}])
    script = "from padless.cli.main import main; main(); print(open('/proc/self/status').read().split('VmHWM:')[1])"
    command = [
        sys.executable,
        "-c",
        script,
        "prepare",
        "--data",
        "one.jsonl",
        "--tokenizer",
        tokenizer,
        "--out",
        "store",
    ]
    ledger, peak = subprocess.check_output([*command, "--json"], text=True).splitlines()[:2]
    assert (json.loads(ledger)["tokens"] > megabytes * 2 * 10**5, int(peak.split()[0]) * 1024 < gigabytes * 10**9) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    ("name", "capacity", "most"), [("wikipedia_512", 512, 8_138_483), ("squad_1_1_384", 384, 40_631)]
)
def test_the_published_histograms_pack_tightly(name, capacity, most):
    if not (data.FOLDER / "lengths").is_dir():
        pytest.skip("no real data")
    lengths = data.lengths(name)
    loads = np.bincount(padless.pack(lengths, capacity), lengths)
    assert (len(loads) <= most, loads.min() > 0, loads.max()) == (True, True, capacity)


def test_a_real_megatron_data_set(tmp_path):
    if not (prefix := data.FOLDER / "foreign/megatron_int32").with_suffix(".idx").exists():
        pytest.skip("no real data")
    store = padless.prepare(prefix, tokenizer=counting(2**18), out="store")
    assert (store.ledger.records_read, store.ledger.tokens) == (100, 5945)
    assert np.array_equal(np.concatenate([ids for ids, _ in store]), np.fromfile(prefix.with_suffix(".bin"), "<i4"))
