"""Marian's and Sockeye's commands. The first two are those of marian-nmt/marian issue 396."""

import json
import shlex
from pathlib import Path

import pytest
import transformers
import yaml

from benchmarks import data
from tests.support import read_jsonl
from tests.translators import TINY, files, sentences

SMALL = (*TINY, "d_model=8", "max_position_embeddings=130")  # The sinusoids are slow to build.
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
    assert "nothing that matches" not in caplog.text

    files(sentences([3] * 20)), files(sentences([3] * 4), "b")
    cli("train", "run.yaml", *SMALL)
    config, run = (json.loads(Path("M", name).read_text()) for name in ("model/config.json", "run.json"))
    assert (config["model_type"], config["activation_function"], config["input_dropout"]) == ("marian", "swish", 0.1)
    assert (run["evaluations"][-1]["command"], run["model"]) == (4, {"step": 1, "best_by": "loss", "smoothed": True})


def test_sockeyes_commands(imported, cli, caplog):
    tree = imported("sockeye", SOCKEYE)
    assert (tree["plan"], tree["label_smoothing"]) == ({"max_length": 129, "step_tokens": 432_000, "epochs": 1}, 0.1)
    assert "an estimate: about 432,000 target tokens per update" in caplog.text
    files(sentences([3] * 20)), files(sentences([3] * 4), "b")
    cli("train", "run.yaml", *SMALL)
    assert json.loads(Path("models/model/config.json").read_text())["model_type"] == "pegasus"
    assert read_jsonl("models/metrics.jsonl")[0]["lr"] == 2e-4
    caplog.clear()
    imported("sockeye", f"torchrun --nproc_per_node 4 {SOCKEYE}")
    assert "Note: 864,000 target tokens per update" in caplog.text


def test_yaml_and_flags_over_it(imported):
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


def test_files_named_for_the_tool_are_no_commands(imported):
    Path("marian.yml").write_text("enc-depth: 4\n")
    tree = imported("marian", "build/marian -c ./marian.yml -t marian.en marian.de -m marian-base.npz")
    assert tree["model"]["config"]["encoder_layers"] == 4
    assert (tree["data"]["source"], tree["data"]["target"], tree["out"]) == ("marian.en", "marian.de", "marian-base")
    preparing = "python -m sockeye.prepare_data -s sockeye.en -t sockeye.de -o shards"
    tree = imported("sockeye", f"{preparing} /prepared/bin/sockeye-train -o runs/sockeye-base")
    assert (tree["data"]["source"], tree["out"]) == ("sockeye.en", "runs/sockeye-base")


def value_at(tree, path):
    for key in path.split("."):
        tree = tree.get(key, {})
    return tree


@pytest.mark.parametrize(
    ("tool", "flags", "expected"),
    [
        ("marian", "--no-shuffle", {"plan.shuffle": False}),
        ("marian", "--shuffle none", {"plan.shuffle": False}),
        ("marian", "--after 100Ku", {"plan.steps": 100_000}),
        ("marian", "-a 30e", {"plan.epochs": 30}),
        (
            "marian",
            "-a 30e,1.5Mt --after-batches 9000 -e 40 --mini-batch-words 500",
            {"plan.epochs": 30, "plan.steps": 3000},
        ),
        (
            "marian",
            "--lr-warmup 4ku --lr-decay-inv-sqrt 1Mt --mini-batch-words 500",
            {"optimizer.warmup_steps": 4000, "optimizer.decay_steps": 2000},
        ),
        (
            "marian",
            "--optimizer-params 0.8 0.9 1e-6 0.01",
            {"optimizer.betas": [0.8, 0.9], "optimizer.weight_decay": 0.01},
        ),
        ("marian", "--optimizer sgd", {"optimizer.name": "momentum", "optimizer.momentum": 0}),
        ("marian", "--devices all --num-devices 4 --sync-sgd --mini-batch 7", {"plan.step_examples": 7}),
        ("marian", "--tsv -t stdin", {"data.paths": "-", "data.format": "tsv"}),
        ("marian", "--max-length 2000", {"model.config.max_position_embeddings": 2000}),
        (
            "marian",
            "--transformer-decoder-dim-ffn 64",
            {"model.config.decoder_ffn_dim": 64, "model.config.encoder_ffn_dim": 2048},
        ),
        ("marian", "--save-freq 50", {"checkpoints.keep_every": 50}),
        ("marian", "--save-freq 50 --overwrite", {"checkpoints": {"save_every": 50}}),
        ("marian", "--task transformer-base-prenorm", {"model.config.normalize_before": True, "optimizer.lr": 3e-4}),
        ("sockeye", "--gradient-clipping-type norm --gradient-clipping-threshold -1", {"optimizer.clip_norm": 0}),
        ("sockeye", "--gradient-clipping-type norm --gradient-clipping-threshold 2", {"optimizer.clip_norm": 2}),
        ("sockeye", "--transformer-attention-heads 8:4", {"model.config.decoder_attention_heads": 4}),
        ("sockeye", "--max-checkpoints 3 --checkpoint-interval 50 --max-updates 200", {"plan.steps": 150}),
        (
            "sockeye",
            "--max-seconds 90 --keep-last-params 3",
            {"checkpoints.time_limit": "90s", "checkpoints.keep_last": 3},
        ),
        ("sockeye", "--optimizer sgd --momentum 0.5", {"optimizer.name": "momentum", "optimizer.momentum": 0.5}),
        ("sockeye", "--source-vocab v.json --num-words 9", {"data.vocabs": ["v.json"], "data.vocab_size": {}}),
        ("sockeye", "--deepspeed-bf16", {"machine.gpu_precision": "bf16"}),
    ],
)
def test_a_flag_is_carried(imported, caplog, tool, flags, expected):
    tree = imported(tool, flags)
    assert {path: value_at(tree, path) for path in expected} == expected
    assert "nothing that matches" not in caplog.text


@pytest.mark.parametrize(
    ("tool", "flags", "listed"),
    [
        ("marian", "--enc-depth 2", "type amun (the default)"),
        ("marian", "--type s2s", "type s2s"),
        ("marian", "--devices all", "devices all"),
        ("marian", "--tied-embeddings-src", "tied-embeddings-src"),
        ("marian", "--optimizer adagrad", "optimizer adagrad"),
        ("marian", "--mini-batch-fit -w -2000", "workspace -2000"),
        ("marian", "--guided-alignment a.align", "guided-alignment"),
        ("marian", "--transformer-postprocess dhn", "transformer-preprocess '', transformer-postprocess 'dhn'"),
        ("marian", "--valid-sets a b --valid-metrics bleu-segmented", "valid-metrics bleu-segmented"),
        ("marian", "--valid-sets a b --valid-freq 1e", "valid-freq 1e"),
        ("marian", "-l 0.1 --learn-rate 0.2", "learn-rate 0.1"),
        ("marian", "GPUS=1 marian --seed 1 > log", "GPUS=1"),
        ("marian", "--made-up 3", "made-up"),
        ("sockeye", "--transformer-model-size 512:256", "transformer-model-size 512:256"),
        ("sockeye", "--transformer-dropout-act 0.1:0.3", "transformer-dropout-act 0.1:0.3"),
        ("sockeye", "--transformer-activation-type relu:gelu", "transformer-activation-type relu:gelu"),
        ("sockeye", "--transformer-postprocess dr:r", "transformer-postprocess dr:r"),
        ("sockeye", "--embed-dropout 0:0.2", "embed-dropout 0:0.2"),
        ("sockeye", "--decoder ssru_transformer", "decoder ssru_transformer"),
        ("sockeye", "--gradient-clipping-type abs", "gradient-clipping-type abs"),
        ("sockeye", "-vs a -vt b --optimized-metric ter", "optimized-metric ter"),
        ("sockeye", "-sf a.case", "source-factors"),
        ("sockeye", "--weight-tying-type none --source-vocab v.json", "the vocabulary v.json"),
        ("sockeye", "torchrun --nproc_per_node gpu sockeye-train --dist", "nproc-per-node gpu"),
        ("sockeye", "sockeye-train -o a sockeye-translate -o b", "sockeye-translate -o b"),
    ],
)
def test_what_padless_lacks_is_listed(imported, caplog, tool, flags, listed):
    imported(tool, flags)
    assert f"not carried over: {listed}" in caplog.text


def test_a_feature_that_is_off_is_not_listed(imported, caplog):
    Path("m.yml").write_text("type: transformer\nguided-alignment: none\nright-left: false\ndropout-src: 0\n")
    imported("marian", "m.yml")
    assert "not carried over" not in caplog.text


@pytest.mark.parametrize(
    ("tool", "flags", "message"),
    [
        ("marian", "--enc-depth 6 7", "enc-depth is ['6', '7']. Give one value."),
        ("marian", "--fp16 a.en", "fp16 is 'a.en'. Give true or false."),
        ("marian", "--after soon", "such as 100Ku"),
        ("marian", "--task transformer-huge", "Give one of transformer-base, "),
        ("marian", "--type lm-transformer", "does not translate"),
        ("sockeye", "--num-layers 1:2:3", "two such as 6:3"),
        ("sockeye", "--batch-size inf", "batch-size is 'inf'. Give a number."),
    ],
)
def test_a_bad_value_is_named(cli, tool, flags, message):
    assert message in cli.fails("import", tool, *flags.split())


def test_an_alias_yields_to_the_settings_beside_it(imported):
    Path("conf").mkdir()
    Path("conf/m.yml").write_text("task: transformer-big\nenc-depth: 9\nrelative-paths: true\ntrain-sets: [a, b]\n")
    tree = imported("marian", "conf/m.yml --dec-depth 2")
    names = ("d_model", "num_attention_heads", "encoder_ffn_dim", "encoder_layers", "decoder_layers")
    assert [tree["model"]["config"][name] for name in names] == [1024, 16, 4096, 9, 2]
    assert [tree["optimizer"][name] for name in ("lr", "warmup_steps", "betas")] == [2e-4, 8000, [0.9, 0.998]]
    assert tree["data"]["source"] == "conf/a"
    assert imported("marian", "conf/m.yml --task transformer-base")["model"]["config"]["encoder_layers"] == 6


@pytest.mark.parametrize(("flag", "is_output_tied"), [("--tied-embeddings-src", False), ("--tied-embeddings", True)])
def test_marians_vocabulary_ties_and_epochs_are_as_asked(imported, cli, flag, is_output_tied):
    files(sentences([3] * 10)), files(sentences([3] * 2), "b")
    training = f"--type transformer -t a.en a.de -v v.yml v.yml --valid-sets b.en b.de -m run.npz {flag} --mini-batch 4"
    imported("marian", f"marian-vocab --max-size 8 marian {training} -a 2e --valid-freq 1e")
    cli("train", "run.yaml", *SMALL)
    run = json.loads(Path("run/run.json").read_text())
    assert [scores["step"] for scores in run["evaluations"]] == [0, 3, 6]
    assert len(transformers.AutoTokenizer.from_pretrained("run/model").get_vocab().keys() - {"<pad>"}) == 8
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("run/model")
    assert model.lm_head.weight.equal(model.get_decoder().embed_tokens.weight) == is_output_tied
    assert not model.lm_head.weight.equal(model.get_encoder().embed_tokens.weight)


def test_prepared_data_brings_the_flags_that_it_was_made_with(imported):
    Path("shards").mkdir()
    Path("shards/args.yaml").write_text("source: a.en\ntarget: a.de\nmax_seq_len: [60, 60]\nseed: 13\noutput: shards\n")
    Path("args.yaml").write_text(
        "config: null\nsource: null\nprepared_data: shards\nmax_seq_len: [95, 95]\noutput: m\n"
    )
    tree = imported("sockeye", "args.yaml")
    assert (tree["data"]["source"], tree["plan"]["max_length"], tree["seed"], tree["out"]) == ("a.en", 61, 1, "m")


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
