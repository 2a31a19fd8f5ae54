"""The two commands of marian-nmt/marian issue 396."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

from benchmarks import data
from tests.support import read_jsonl
from tests.translators import TINY, files, sentences

SOCKEYE = """sockeye-prepare-data --source a.en --target a.de --output . --max-seq-len 128
--shared-vocab --num-words 25000
sockeye-train --prepared-data . --output models --validation-source b.en --validation-target b.de --max-num-epochs 1
--shared-vocab --dist --amp --update-interval 12 --batch-size 18000 --max-seq-len 128"""
MARIAN = """--devices 0 1 --type transformer --model M.npz --train-sets a.en a.de --vocabs V.yml V.yml --max-length 128
--max-length-factor 1.5 --mini-batch-fit --workspace 18000 --maxi-batch 2000 --early-stopping 10
--valid-freq 1000000 --save-freq 2000000 --disp-freq 100 --keep-best --overwrite
--valid-metrics cross-entropy translation --valid-sets b.en b.de --valid-script-path validate.sh --log train.log
--valid-log valid.log --seed 347155 --exponential-smoothing --normalize 0.6 --beam-size 6 --quiet-translation
--valid-translation-output valid.txt --valid-mini-batch 16 --enc-depth 6 --dec-depth 6 --transformer-heads 8
--transformer-preprocess d --transformer-postprocess-emb d --transformer-postprocess dan --optimizer-delay 12
--learn-rate 0.0005 --lr-warmup 16000 --lr-decay-inv-sqrt 16000 --lr-report --clip-norm 5 --tied-embeddings-all
--sync-sgd --transformer-dropout 0.1 --transformer-dropout-attention 0.1 --transformer-dropout-ffn 0.1
--optimizer adam --optimizer-params 0.9 0.98 1e-09 --sqlite corpus.db -e 1 --fp16"""


@pytest.fixture
def imported(cli):
    def run(tool, flags):
        Path("run.yaml").write_text(text := cli("import", tool, "--", *shlex.split(flags)))
        return yaml.safe_load(text)

    return run


def test_marians_command(imported, cli, caplog):
    Path("validate.sh").write_text('#!/bin/sh\nwc -l < "$1"\n')
    Path("validate.sh").chmod(0o755)
    tree = imported("marian", MARIAN)
    expected = {"lr": 5e-4, "schedule": "inverse-sqrt", "warmup_steps": 16000, "decay_steps": 16000, "smoothing": 1e-4}
    assert tree["optimizer"] == expected | {"betas": [0.9, 0.98], "eps": 1e-9, "weight_decay": 0, "clip_norm": 5}
    assert tree["search"] == {"beam_size": 6, "length_penalty": 0.6, "length_factor": 1.5, "batch_lines": 16}
    for words in ("an estimate", "is megabytes", "2 (devices) x 12", "summed loss", "not carried over: sqlite"):
        assert words in caplog.text
    assert "no such setting" not in caplog.text

    files(sentences([3] * 20)), files(sentences([3] * 4), "b")
    cli("train", "run.yaml", *TINY)
    config, run = (json.loads(Path("M", name).read_text()) for name in ("model/config.json", "run.json"))
    assert (config["model_type"], config["activation_function"], config["input_dropout"]) == ("marian", "swish", 0.1)
    assert (run["evaluations"][-1]["command"], run["model"]) == (4, {"step": 1, "best_by": "loss", "smoothed": True})


def test_sockeyes_commands(imported, cli, caplog):
    tree = imported("sockeye", SOCKEYE)
    assert (tree["plan"], tree["label_smoothing"]) == ({"max_length": 129, "step_tokens": 432_000, "epochs": 1}, 0.1)
    assert "an estimate: about 432,000 target tokens per update" in caplog.text
    files(sentences([3] * 20)), files(sentences([3] * 4), "b")
    cli("train", "run.yaml", *TINY)
    assert json.loads(Path("models/model/config.json").read_text())["model_type"] == "pegasus"
    assert read_jsonl("models/metrics.jsonl")[0]["lr"] == 2e-4
    caplog.clear()
    imported("sockeye", f"torchrun --nproc_per_node 4 {SOCKEYE}")
    assert "Note: 864,000 target tokens per update" in caplog.text


def test_yaml_and_flags_over_it(imported, cli):
    Path("m.yml").write_text(
        "type: transformer\nenc-depth: 2\ntrain-sets: [a, b]\nmini-batch-words: 900\nsync-sgd: false"
    )
    tree = imported("marian", "-c m.yml --enc-depth 3")
    assert (tree["model"]["config"]["encoder_layers"], tree["plan"]["step_tokens"]) == (3, 900)
    tree = imported("marian", "-c m.yml --sync-sgd -d 0 1 --optimizer-delay 4 --after 30e --save-freq 9kt")
    assert (tree["plan"]["step_tokens"], tree["plan"]["epochs"], tree["checkpoints"]["save_every"]) == (900, 30, 10)
    Path("args.yaml").write_text("num_layers: !!python/tuple [4, 2]\nlearning_rate_scheduler_type: inv-sqrt-decay\n")
    tree = imported("sockeye", "args.yaml --learning-rate-warmup 400 --initial-learning-rate 0.04")
    assert (tree["model"]["config"]["decoder_layers"], tree["optimizer"]["lr"]) == (2, 0.002)
    assert "--type is s2s" in cli.fails("import", "marian", "--", "--type", "s2s")


def test_files_named_for_the_tool_are_no_commands(imported):
    Path("marian.yml").write_text("enc-depth: 4\n")
    tree = imported("marian", "build/marian -c ./marian.yml -t marian.en marian.de -m marian-base.npz")
    assert tree["model"]["config"]["encoder_layers"] == 4
    assert (tree["data"]["source"], tree["data"]["target"], tree["out"]) == ("marian.en", "marian.de", "marian-base")
    preparing = "python -m sockeye.prepare_data -s sockeye.en -t sockeye.de -o shards"
    tree = imported("sockeye", f"{preparing} /prepared/bin/sockeye-train -o runs/sockeye-base")
    assert (tree["data"]["source"], tree["out"]) == ("sockeye.en", "runs/sockeye-base")


@pytest.mark.slow
@pytest.mark.parametrize(("tool", "flags"), [("marian", MARIAN), ("sockeye", SOCKEYE)], ids=["marian", "sockeye"])
def test_english_to_latvian_trains_from_them(imported, cli, tool, flags):
    if not (folder := data.FOLDER / "parallel").is_dir():
        pytest.skip(f"{data.VARIABLE} names no folder with real data")
    imported(tool, flags)
    sides = ("--source", folder / "ntrex.en.gz", "--target", folder / "ntrex.lv.gz", "--eval-fraction", 0.005)
    small = (*TINY, "--step-tokens", 1000, "--vocab-size", 2000, "--warmup-steps", 5, "--lr", 0.003)
    cli("train", "run.yaml", *sides, *small, "--out", "run")
    run = json.loads(Path("run/run.json").read_text())
    assert run["data"]["ledger"]["records_kept"] == 1997
    assert run["evaluations"][-1]["loss"] < run["evaluations"][0]["loss"] - 2
