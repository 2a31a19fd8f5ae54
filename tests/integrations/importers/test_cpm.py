import json
from pathlib import Path

import pytest
import yaml

from tests.support import examples, jsonl, read_jsonl, sentence, stock_tokenizer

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


def test_a_mixture_trains_with_every_source_joined_plainly(cli, llama, caplog):
    templated = {"path": "b.jsonl", "task_name": "t", "transforms": [{"input": "{Say}", "output": "$x.y"}], "nlines": 3}
    file = mixture({"weight": 2}, templated, {"path": "c.jsonl", "incontext_weight": [0, 1]})
    jsonl("in/c.jsonl", [{"input": "cat", "output": " dog"}, {"input": "ping", "output": " pong"}])
    Path("run.yaml").write_text(cli("import", "cpm", file))
    cli("train", "run.yaml", "--model", llama, "--out", "run", "--epochs", 1, "--step-tokens", 999)
    assert (stored_texts("qa.d0"), stored_texts("t.d1")) == ({"cat dog<|endoftext|>"}, {"{Say}pong<|endoftext|>"})
    assert read_jsonl("run/metrics.jsonl")[0]["labels"].keys() == {"qa", "t"}
    assert "not carried over: t.d1: nlines" in caplog.text
    joined = {"cat dog\n\nping pong<|endoftext|>", "ping pong\n\ncat dog<|endoftext|>"}
    assert stored_texts("qa.d2") == joined


def test_a_record_with_no_input_is_a_document_and_loses_no_token(cli, llama):
    file = mixture({"path": "long.jsonl"})
    text = sentence(60)
    jsonl("in/long.jsonl", [{"input": "", "output": text}])
    Path("run.yaml").write_text(cli("import", "cpm", file, "--max-length", 16, "--batch-size", 99, "--save", "run"))
    cli("train", "run.yaml", "--model", llama)
    # The end token is a target, and the first token is none.
    assert sum(line["targets"] for line in read_jsonl("run/metrics.jsonl")) == len(stock_tokenizer().encode(text))


def test_shares_and_the_training_scripts_flags_are_carried(cli, caplog):
    file = mixture(
        {"abs_weight": 0.7, "task_name": "a/b"}, {"abs_weight": 0}, {"abs_weight": 0.3, "allow_repeat": False}
    )
    script = f"torchrun --nnodes=2 --nproc_per_node=4 --rdzv_id=1 apps/pretrain_cpm9g.py --dataset {file} --offload"
    flags = "--batch-size 3 --max-length 100 --train-iters 50 --lr 0.01 --warmup-iters 25 --lr-decay-style noam"
    tree = yaml.safe_load(cli("import", "cpm", *script.split(), *flags.split()))
    assert {source["name"]: source["share"] for source in tree["sources"]} == {"a_b.d0": 0.7, "qa.d2": 0.3}
    assert tree["plan"] == {"max_length": 100, "step_tokens": 2 * 4 * 3 * 100, "steps": 50}
    assert tree["optimizer"] == {"lr": 0.01 / 5, "schedule": "inverse-sqrt", "warmup_steps": 25}
    for listed in ("qa.d1: its weight is 0", "qa.d2: allow_repeat", "rdzv-id", "offload"):
        assert f"not carried over: {listed}" in caplog.text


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
        ({"weight": -1}, "Source qa.d0: repeats is -1"),
        ({"weight": 0}, "every weight is 0"),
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
