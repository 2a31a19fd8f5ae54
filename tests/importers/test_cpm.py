import json
from pathlib import Path

import pytest
import yaml

from tests.support import examples, jsonl, read_jsonl, stock_tokenizer

TRANSFORM = """
open("ran", "w").close()
def transform(data, num_sample, rng):
    return {"input": data["w"] + ":", "output": rng.choice(["red"])}
"""


def mixture(*entries):
    Path("in").mkdir(exist_ok=True)
    jsonl("in/a.jsonl", [{"input": "cat", "output": " dog"}] * 4)
    jsonl("in/b.jsonl", [{"w": "ping", "x": {"y": "pong"}}] * 3)
    Path("in/t.py").write_text(TRANSFORM)
    usual = {"path": "a.jsonl", "task_name": "qa"}
    Path("in/mix.json").write_text(json.dumps([usual | {"dataset_name": f"d{n}"} | e for n, e in enumerate(entries)]))
    return "in/mix.json"


def stored_texts(name):
    folder = json.loads(Path("run/run.json").read_text())["sources"][name]["store"]
    return {stock_tokenizer().decode(ids) for ids, _ in examples(folder)}


def test_a_mixture_converts_and_trains(cli, llama, caplog):
    templated = {"path": "b.jsonl", "task_name": "t", "transforms": [{"input": "{Say}", "output": "$x.y"}], "nlines": 3}
    Path("run.yaml").write_text(cli("import", "cpm", mixture({"weight": 2}, templated, {"incontext_weight": [0, 1]})))
    cli("train", "run.yaml", "--model", llama, "--out", "run", "--epochs", 1, "--step-tokens", 999)
    assert (stored_texts("qa.d0"), stored_texts("t.d1")) == ({"cat dog<|endoftext|>"}, {"{Say}pong<|endoftext|>"})
    assert (read_jsonl("run/metrics.jsonl")[0]["labels"].keys(), '"nlines" is not a key' in caplog.text) == (
        {"qa", "t"},
        True,
    )


def test_a_python_transform_runs_only_when_asked_for(cli, llama, caplog):
    file = mixture({"path": "b.jsonl", "transforms": "t.py"})
    assert "transform" not in yaml.safe_load(cli("import", "cpm", file))["sources"][0]
    Path("run.yaml").write_text(cli("import", "cpm", file, "--run-transforms"))
    assert ("--run-transforms" in caplog.text, Path("ran").exists()) == (True, False)
    cli("train", "run.yaml", "--model", llama, "--out", "run", "--steps", 1)
    assert stored_texts("qa.d0") == {"ping:red<|endoftext|>"}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"weight": 0}, "Source qa.d0: repeats is 0"),
        ({"task_name": None}, 'entry 1: has no "task_name"'),
        ({"transforms": [{"input": "$a", "<ans>": "$b"}]}, "entry 1: the transform"),
        ({"path": "bin"}, "Give the JSONL it came from"),
    ],
)
def test_a_bad_entry_is_named(cli, prepare, entry, message):
    Path("in/bin").mkdir(parents=True)
    Path("in/bin/meta.bin").touch()
    assert message in cli.fails("import", "cpm", mixture(entry))
    assert "Give the JSONL it came from" in prepare.fails("in/bin")
