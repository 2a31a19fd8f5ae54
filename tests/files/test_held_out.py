"""No run trains on what it is scored on, nor on what it has written."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest
import yaml

from padless.errors import UserError
from padless.files.inputs import SCORING, Use, expand, identities_in
from tests.support import jsonl, read_jsonl

TOKENS = {"a": 5, "b": 7, "scored": 100}  # Each file is one example of so many ids.
FLAGS = ("--device", "cpu", "--step-tokens", 256, "--steps", 1)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def names(*paths, **keywords):
    return [file.name for file in expand(paths, **keywords)]


@pytest.fixture
def folder():
    Path("set").mkdir()
    for name, tokens in TOKENS.items():
        jsonl(f"set/{name}.jsonl", [{"input_ids": [9] * tokens}])


def stored_tokens(account):
    return account["ledger"]["tokens"]


@pytest.mark.parametrize("data", [["set"], ["set/*.jsonl"], ["set/a.jsonl", "./set/b.jsonl", "link/scored.jsonl"]])
def test_the_files_that_a_run_is_scored_on_are_not_trained(cli, llama, folder, caplog, data):
    Path("link").symlink_to("set")
    found = cli.json("inspect", "--model", llama, "--data", *data, "--eval-data", "set/scored.jsonl")
    assert stored_tokens(found["data"]) == TOKENS["a"] + TOKENS["b"]
    assert "left out of training" in caplog.text


def test_no_source_of_a_mixture_trains_on_another_sources_held_out_files(cli, llama, folder):
    sources = [{"name": "one", "data": ["set/a.jsonl"]}, {"name": "all", "data": ["set"]}]
    Path("mix.yaml").write_text(yaml.safe_dump({"sources": sources}))
    found = cli.json("inspect", "mix.yaml", "--model", llama, "--eval-data", "one=set/scored.jsonl")
    assert stored_tokens(found["sources"]["all"]) == TOKENS["a"] + TOKENS["b"]


def test_a_stream_reads_neither_its_held_out_files_nor_its_own_folder(cli, llama, folder, caplog):
    command = ("train", "--model", llama, "--data", "set", "--eval-data", "set/scored.jsonl", "--out", "set/run")
    for steps in (1, 2):
        cli(*command, *FLAGS, "--stream", "--schedule", "constant", "--steps", steps)
    assert [line["tokens"] for line in read_jsonl("set/run/metrics.jsonl")] == [TOKENS["a"] + TOKENS["b"]] * 2
    assert caplog.text.count("left out of training") == 2  # Once a command.


def test_a_store_stands_for_its_files(cli, prepare, llama, folder):
    prepare("set/scored.jsonl", out="scored")
    found = cli.json("inspect", "--model", llama, "--data", "set", "--eval-data", "scored")
    assert stored_tokens(found["data"]) == TOKENS["a"] + TOKENS["b"]
    prepare("set", out="all")
    message = cli.fails("inspect", "--model", llama, "--data", "all", "--eval-data", "set/scored.jsonl")
    assert "scored.jsonl too, on which the run is scored" in message


def test_a_new_vocabulary_is_not_learnt_from_held_out_pairs(cli):
    Path("set").mkdir()
    Path("set/a.tsv").write_text("red\trot\n")
    Path("set/b.tsv").write_text("secret\tgeheim\n")
    flags = ("--task", "translation", "--model", "transformer-tiny", "--pretokenized")
    cli("inspect", *flags, "--data", "set", "--eval-data", "set/b.tsv")
    (words,) = Path("cache/padless/vocabularies").glob("*/tokenizer.json")
    assert ('"rot"' in words.read_text(), "geheim" in words.read_text()) == (True, False)


def test_aligned_files_are_left_out_together():
    touch("a.en", "a.de", "b.en", "b.de", "c.en", "c.de", "other.de")
    use = Use(held_out=frozenset(identities_in(["b.en", "other.de"])))
    pairs = expand(["?.en"], targets=["?.de"], use=use)
    assert [(file.name, file.target.name) for file in pairs] == [("a.en", "a.de"), ("c.en", "c.de")]


def test_a_run_may_be_scored_on_all_that_it_trains_on(caplog):
    touch("a.jsonl")
    assert names("a.jsonl", use=Use(held_out=frozenset(identities_in(["a.jsonl"])))) == ["a.jsonl"]
    assert "scored on the very files that it trains on" in caplog.text


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        (["data/train-00000-of-00001.parquet"], ["data/test-00000-of-00001.parquet", "data/validation-0.parquet"]),
        (["extra.jsonl", "latest.jsonl", "train.jsonl.gz", "train_val.jsonl"], ["dev.csv"]),
        (["training_data/train.jsonl"], ["training_data/test.jsonl"]),
        (["train_test_split/train.jsonl"], ["train_test_split/test.jsonl"]),
        (["eval/train.jsonl"], ["eval/test.jsonl"]),
        (["training_set_train.csv"], ["training_set_test.csv"]),
        (["train-00000-of-00002-0a1b2c3d4e5f6a7b.parquet"], ["test-00000-of-00001-ffeeddccbbaa9988.parquet"]),
        (["train/00.jsonl.zst"], ["val.jsonl.zst"]),
        (["train/1.txt"], ["test/night train.txt", "test/test drive.txt"]),
        (["wiki.train.raw"], ["wiki.test.raw", "wiki.valid.raw"]),
        (["train/1.txt"], ["test/2.txt"]),
        (["Train.txt", "Turing test.txt"], []),
        (["a.jsonl", "test.jsonl"], []),
    ],
)
def test_a_folders_held_out_splits_are_read_only_when_named(caplog, training, held_out):
    training, held_out = ([f"test/{name}" for name in split] for split in (training, held_out))
    touch(*training, *held_out)
    assert names("test") == names("test/**/*.*") == training
    assert all(name in caplog.text for name in held_out)
    assert names(*training, *held_out) == training + held_out
    if held_out:
        with pytest.raises(UserError, match="test: holds training files beside held-out ones"):
            names("test", use=SCORING)


def test_a_file_that_only_mentions_a_split_is_read_with_a_note(caplog):
    files = ["set/blood-test-faq.jsonl", "set/dev-docs.jsonl", "set/train-travel.jsonl"]
    touch(*files)
    assert names("set") == names("set", use=SCORING) == files
    assert "to keep them apart, name each: set/blood-test-faq.jsonl, set/dev-docs.jsonl\n" in caplog.text


def test_a_new_vocabulary_adds_no_second_note(cli, caplog):
    touch("set/test.tsv")
    Path("set/train.tsv").write_text("red\trot\n")
    cli("prepare", "--task", "translation", "--pretokenized", "--data", "set", "--out", "store")
    assert caplog.text.count("set/test.tsv") == 1


def test_a_resumed_run_keeps_the_vocabulary_that_it_learnt_from_a_split_that_is_now_left_out(cli, monkeypatch):
    Path("set").mkdir()
    Path("set/train.tsv").write_text("red\trot\n")
    Path("set/test.tsv").write_text("a cat\teine Katze\n")
    model = ("--task", "translation", "--model", "transformer-tiny", "--pretokenized")
    model += ("--model-config", "d_model=16", "num_hidden_layers=1", "intermediate_size=16", "--precision", "fp32")
    command = ("train", *model, "--data", "set", "--out", "run", *FLAGS, "--schedule", "constant")
    with monkeypatch.context() as earlier:
        earlier.setattr("padless.files.inputs.without_held_out", lambda files, _: files)
        cli(*command)
    shutil.rmtree("cache/padless/vocabularies")
    cli(*command, "--steps", 2)
    first, second = read_jsonl("run/metrics.jsonl")
    assert second["tokens"] == first["tokens"]
    assert '"Katze"' in Path("run/model/tokenizer.json").read_text()


def test_a_resumed_run_keeps_the_files_that_it_began_with():
    touch("set/desktop.ini", "set/test.txt", "set/train.txt")
    use = Use(begun_with=frozenset(str(file.absolute()) for file in Path("set").iterdir()))
    assert names("set", use=use) == ["set/desktop.ini", "set/test.txt", "set/train.txt"]


def test_a_run_inside_its_data_in_an_object_store_goes_on(cli, llama, tmp_path):
    system, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    system.pipe(f"{root}/a.jsonl", json.dumps({"input_ids": [9] * 5}).encode())
    for steps in (1, 2):
        flags = ("--schedule", "constant", "--steps", steps)
        cli("train", "--model", llama, "--data", root, "--out", f"{root}/run", *FLAGS, *flags)
        shutil.rmtree("cache")
    assert [json.loads(line)["tokens"] for line in system.cat(f"{root}/run/metrics.jsonl").splitlines()] == [5, 5]


@pytest.mark.parametrize("scheme", ["", "memory://"])
@pytest.mark.parametrize("pattern", ["", "/*", "/**/*.jsonl"])
def test_runs_and_stores_among_the_data_are_not_data(tmp_path, scheme, pattern):
    root = f"{scheme}{tmp_path}/set"
    ours = (
        "run/run.json",
        "run/run.yaml",
        "run/x/metrics.jsonl",
        "store/.padless",
        "store/dropped.jsonl",
        "out/a.jsonl",
    )
    for name in ("a.jsonl", ".a.jsonl", "outer/b.jsonl", *ours):
        with fsspec.open(f"{root}/{name}", "wb", auto_mkdir=True):
            pass
    use = Use(own=(f"{root}/out/",))
    assert [name.partition("/set/")[2] for name in names(root + pattern, use=use)] == ["a.jsonl", "outer/b.jsonl"]
    with pytest.raises(UserError, match="lies in a folder that padless writes"):
        names(f"{root}/out/a.jsonl", use=use)
