import gzip
import json
import os
from pathlib import Path

import pytest
import tokenizers
import transformers

from padless.data.preparing import build, groups
from padless.data.store.store import Store
from tests.support import CHATML, chat, documents, jsonl, read_jsonl, stock_tokenizer


def shown(cli):
    return [json.loads(line) for line in cli("show", "store", "--json").splitlines()]


def test_show_gives_every_example_in_input_order_across_files_and_shards(cli, prepare, monkeypatch):
    monkeypatch.setattr(groups, "SHARD_BYTES", 400)
    monkeypatch.setattr(build, "BATCH_BYTES", 200)
    records, stock = documents(range(1, 31)), stock_tokenizer()
    Path("b.jsonl.gz").write_bytes(gzip.compress(Path(jsonl("plain", records[:20])).read_bytes()))
    ledger = prepare("b.jsonl.gz", jsonl("a.jsonl", records[20:]), "--workers", 1)
    expected = [[*stock(record["text"]).input_ids, 0] for record in records]
    assert shown(cli) == [{"ids": ids, "trained": [0] + [1] * (len(ids) - 1)} for ids in expected]
    assert (ledger["records_kept"], ledger["tokens"]) == (30, sum(map(len, expected)))
    assert len(Store(Path("store")).manifest.shards) > 5
    assert Store(Path("store")).place(22).endswith("a.jsonl:3")


def test_a_bom_nulls_and_blank_lines_lose_nothing_uncounted(cli, prepare):
    Path("a.jsonl").write_bytes(b'\xef\xbb\xbf{"text":"red","m":null}\r\n\r\n{"text":"cat","m":"x"}\r\n{"text":null}')
    ledger = prepare("a.jsonl")
    assert (ledger["records_read"], ledger["records_kept"], ledger["records_dropped"]) == (3, 2, {"empty": 1})
    assert [stock_tokenizer().decode(example["ids"][:-1]) for example in shown(cli)] == ["red", "cat"]
    assert read_jsonl("store/dropped.jsonl") == [{"file": "a.jsonl", "line": 4, "reason": "empty"}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut of', "not JSON"),
        (b'{"text": "x\\ud83dy"}', "lone surrogate"),
        (b'{"text": "a"}\r{"text": "b"}', "lone CR"),
        (b'["red"]', "not a JSON object"),
        (b'{"text": "a", "text": "b"}', "occurs twice"),
        (b"[" * 100_000, "--max-depth"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_line_stops_with_its_place_or_is_skipped_and_counted(cli, prepare, line, cause):
    Path("a.jsonl").write_bytes(b'{"text": "\\ud83d\\ude00"}\n' + line + b'\n{"text": "red"}\n')
    message = prepare("a.jsonl", run=cli.fails)
    assert ("a.jsonl:2: " in message, cause in message, "--on-error skip" in message) == (True, True, True)
    assert [path.name for path in Path().iterdir() if path.is_dir()] == []
    assert prepare("a.jsonl", "--on-error", "skip")["records_dropped"] == {"malformed": 1}


def test_gzip_that_is_cut_off_stops_even_when_errors_are_skipped(cli, prepare):
    Path("a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "red"}\n' * 99)[:-9])
    assert "not whole gzip data" in prepare("a.jsonl.gz", "--on-error", "skip", run=cli.fails)


def test_folders_globs_and_brackets(prepare):
    Path("notes [v1]").mkdir()
    for name in ("a.jsonl", "b.jsonl", ".hidden"):
        jsonl(Path("notes [v1]", name), documents([3]))
    for path, count in (("notes [v1]/a.jsonl", 1), ("notes [v1]", 2), ("notes*/*.jsonl", 2)):
        assert prepare(path)["records_read"] == count
        Path("store").rename(f"store{count}{len(path)}")


def test_a_linked_folder_is_read_and_a_broken_link_is_named(cli, prepare):
    for folder in ("data", "elsewhere"):
        Path(folder).mkdir()
        jsonl(Path(folder, "a.jsonl"), documents([3]))
    Path("data/more").symlink_to("../elsewhere")
    assert prepare("data")["records_read"] == 2
    Path("data/b.jsonl").symlink_to("gone")
    assert "data/b.jsonl: is a pipe, a device or a broken link" in prepare("data", run=cli.fails)


def test_ids_beyond_sixteen_bits_survive_gaps_in_the_vocabulary(cli, prepare):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "?": 1, "far": 70_000}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained("wide")
    prepare(jsonl("a.jsonl", [{"text": "far"}]), tokenizer="wide")
    assert shown(cli) == [{"ids": [70_000, 0], "trained": [0, 1]}]


def swap_two_ids(folder):
    state = json.loads(Path(folder, "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = state["model"]["vocab"]
    vocabulary["ping"], vocabulary["pong"] = vocabulary["pong"], vocabulary["ping"]
    Path(folder, "tokenizer.json").write_text(json.dumps(state))


def edit_quietly(file, old, new):
    status = Path(file).stat()
    Path(file).write_bytes(Path(file).read_bytes().replace(old, new))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "vocabulary": lambda: swap_two_ids("own"),
    "chat template": lambda: Path("own/chat_template.jinja").write_text(CHATML.replace("\n", " ")),
    "data": lambda: jsonl("a.jsonl", [{"prompt": "pong", "completion": "ping"}]),
    "data with its size and time kept": lambda: edit_quietly("a.jsonl", b"pong", b"ping"),
    "options": lambda: ["--plain-prompts"],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_store_is_reused_until_something_that_made_it_changes(cli, prepare, change):
    stock_tokenizer().save_pretrained("own")
    prepare(jsonl("a.jsonl", [{"prompt": "ping", "completion": "pong"}]), tokenizer="own")
    before, written = shown(cli), Path("store/store.json").stat().st_mtime_ns
    prepare("a.jsonl", tokenizer="own")
    assert Path("store/store.json").stat().st_mtime_ns == written
    flags = CHANGES[change]()
    prepare("a.jsonl", *(flags if change == "options" else []), tokenizer="own")
    assert shown(cli) != before


@pytest.mark.parametrize("change", ["vocabulary", "chat template"])
def test_a_store_of_another_tokenizer_is_refused_naming_the_change(cli, prepare, llama, change):
    stock_tokenizer().save_pretrained("own")
    CHANGES[change]()
    prepare(jsonl("a.jsonl", [chat("ping", "pong")]), tokenizer="own")
    assert change in cli.fails("train", "--model", llama, "--data", "store", "--out", "run")


def test_a_failed_rebuild_leaves_the_old_store_whole(cli, prepare):
    prepare(jsonl("a.jsonl", documents([3, 4])))
    before = shown(cli)
    prepare(jsonl("a.jsonl", [*documents([5]), {"text": 1}]), run=cli.fails)
    assert shown(cli) == before


def test_an_out_that_holds_something_else_is_left_alone(cli, prepare):
    prepare(jsonl("a.jsonl", documents([3])))
    assert "a store of other files" in prepare(jsonl("b.jsonl", documents([4])), run=cli.fails)
    Path("mine/tokenizer").mkdir(parents=True)
    assert "not a store" in prepare.fails("a.jsonl", out="mine")
    assert list(Path("mine").rglob("*")) == [Path("mine/tokenizer")]


def test_a_damaged_or_newer_store_says_so(cli, prepare):
    prepare(jsonl("a.jsonl", documents([30])))
    shard, manifest = next(Path("store/shards").glob("*.arrow")), Path("store/store.json")
    shard.write_bytes(shard.read_bytes()[:-50])
    assert f"{shard}: is missing or damaged" in cli.fails("show", "store", "--json")
    prepare("a.jsonl")
    assert len(shown(cli)) == 1
    manifest.write_text(manifest.read_text().replace('"format": 2', '"format": 3'))
    assert "Upgrade padless" in cli.fails("show", "store")


def test_show_marks_the_trained_parts_and_keeps_text_as_text(cli, prepare):
    prepare(jsonl("a.jsonl", [chat("[bold]ping\x1b[2J", "pong é :cat:")]))
    assert "[bold]ping\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦pong é :cat:<|im_end|>⟧" in cli("show", "store")
