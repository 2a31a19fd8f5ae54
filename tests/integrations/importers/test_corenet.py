import json
import math
from pathlib import Path

import pytest
import yaml

from tests.support import jsonl, read_jsonl, sentence

CONFIG = """
_anchor_length: &length 15
common: {run_label: first, grad_clip: 0.5, accum_freq: 2, log_freq: 10, save_interval_freq: 2}
dataset:
  category: language_modeling
  name: general_lm
  train_batch_size0: 1
  language_modeling:
    sequence_length: *length
    min_characters_per_text: 5
    general_lm:
      train_data_info:
        - {file_name: "part-{file_id:03d}.jsonl", text_key: body, file_id_range: [9, 11]}
      val_data_info:
        - {file_name: "held-{file_id}.jsonl", text_key: body, file_id_range: [0, 1]}
loss: {language_modeling: {cross_entropy: {use_z_loss: true}}}
optim: {name: adamw, no_decay_bn_filter_bias: true}
scheduler:
  name: cosine
  is_iteration_based: true
  max_iterations: 3
  warmup_iterations: 1
  cosine: {max_lr: 0.01, min_lr: 0.001}
model: {language_modeling: {name: general_gpt, general_gpt: {model_name: gpt-test, vocab_size: 99}}}
"""


@pytest.fixture
def imported(cli):
    def run(*flags, config=CONFIG):
        Path("corenet.yaml").write_text(config)
        Path("run.yaml").write_text(cli("import", "corenet", "corenet.yaml", *flags))
        return yaml.safe_load(Path("run.yaml").read_text())

    return run


def test_a_configuration_trains_on_its_range_of_files(imported, cli, llama, caplog):
    for name in ("part-008", "part-009", "part-010", "part-011", "held-0"):
        jsonl(f"{name}.jsonl", [{"body": sentence(5, seed)} for seed in range(6)] + [{"body": "a, b."}])
    tree = imported("--ddp.world-size", 2)
    assert tree["plan"] == {"max_length": 16, "step_examples": 1 * 2 * 2, "steps": 3, "shuffle": False}
    defaults = {"betas": [0.9, 0.98], "weight_decay": 4e-5, "eps": 1e-8}
    assert tree["optimizer"] == {"lr": 0.01, "schedule": "cosine", "warmup_steps": 1, "clip_norm": 0.5} | defaults
    assert (tree["z_loss"], tree["machine"]) == (1e-4, {"gpu_precision": "fp32"})
    assert "not carried over: gpt-test" in caplog.text
    assert "not carried over: common.log-freq" in caplog.text
    assert "nothing that matches" not in caplog.text

    cli("train", "run.yaml", "--model", llama, "--from-scratch")
    run = json.loads(Path("results/first/run.json").read_text())
    assert (run["data"]["ledger"]["records_read"], run["data"]["ledger"]["records_kept"]) == (14, 12)
    rates = [0.001 + 0.009 * (1 + math.cos(math.pi * step / 2)) / 2 for step in range(3)]
    assert [line["lr"] for line in read_jsonl("results/first/metrics.jsonl") if "lr" in line] == pytest.approx(rates)
    assert run["evaluations"]


def test_the_file_comes_before_flags_and_overrides_before_it(imported, caplog):
    overrides = ("--common.override-kwargs", "scheduler.max_iterations=7", "scheduler.cosine.min_lr=0")
    tree = imported("--common.grad-clip", 9, "--common.mixed-precision", *overrides)
    assert (tree["optimizer"]["clip_norm"], tree["plan"]["steps"]) == (0.5, 7)
    assert tree["machine"]["gpu_precision"] == "fp16"
    for listed in ("--common.grad-clip", "scheduler.cosine.min-lr 0", "the number of GPUs"):
        assert f"not carried over: {listed}" in caplog.text


def test_files_with_other_text_keys_become_sources(imported):
    other = "        - {file_name: code.jsonl, text_key: code, file_id_range: [0, 1]}\n      val_data_info:"
    tree = imported(config=CONFIG.replace("      val_data_info:", other))
    fields = {source["text_field"]: source["data"] for source in tree["sources"]}
    assert fields == {"body": ["part-{009..010}.jsonl"], "code": ["code.jsonl"]}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("category: language_modeling", "category: classification", "dataset.category is 'classification'"),
        ("[9, 11]", "[9]", "entry 1: file_id_range is [9]"),
        ("{file_id:03d}", "{shard}", "a name with one {file_id}"),
        ("max_iterations: 3", "max_epochs: 3", "has no scheduler.max-iterations"),
    ],
)
def test_a_bad_configuration_is_named(cli, old, new, message):
    Path("corenet.yaml").write_text(CONFIG.replace(old, new))
    assert message in cli.fails("import", "corenet", "--common.config-file", "corenet.yaml")
