"""Masked training on real models and text."""

import json
from pathlib import Path

import pytest
import transformers

from benchmarks import data
from tests.real.served import UNCASED, served
from tests.real.test_real_models import held_out_losses, real
from tests.support import read_jsonl

pytestmark = pytest.mark.slow

MASKED = ("train", "--task", "masked", "--out", "run", "--keep-last", 0)


def test_bert_continued_on_wikipedia_fills_masks(cli):
    file = data.write(
        Path("a.jsonl"), [{"text": r["text"][:1500]} for r in real(data.read, "text/enwiki.jsonl.gz")[:40]]
    )
    flags = ("--next-sentence", "--max-length", 128, "--step-tokens", 512, "--steps", 3, "--eval-fraction", 0.15)
    model = served(data.BERT, "google-bert/bert-base-cased")
    assert "packed" in cli(*MASKED, "--model", model, "--data", file, *flags, "--lr", 1e-5)
    first = json.loads(Path("run/run.json").read_text())["evaluations"][0]
    assert (first["accuracy"] > 0.5, first["next_sentence_accuracy"] > 0.85) == (True, True)
    best = transformers.pipeline("fill-mask", "run/model")("The capital of France is [MASK].")[0]
    assert best["token_str"] == ("paris" if model == data.BERT else "Paris")
    assert not transformers.BertForPreTraining.from_pretrained("run/model", output_loading_info=True)[1]["missing_keys"]


def test_roberta_is_packed(cli):
    assert cli.json("verify", "--task", "masked", "--model", served("FacebookAI/roberta-base"))["path"] == "packed"


def test_the_recipe_runs_three_steps_at_full_size_on_berts_records(cli, foreign):
    flags = ("--base_batch_size", 2, "--train_steps", 3, "--base_net_cfg.vocab_size", 30522, "--data_dir", foreign)
    Path("recipe.yaml").write_text(cli("import", "mindspore", foreign / "mindspore_pretrain_config.yaml", *flags))
    assert data.BERT in Path("recipe.yaml").read_text()
    cli("train", "recipe.yaml", "--out", "run", "--keep-last", 0, "--tokenizer", served(*UNCASED))
    # A new model's logits have a variance of 768 x 0.02^2, so its loss is ln 30,522 plus half of that.
    losses = [line["loss"] - line["next_sentence_loss"] for line in read_jsonl("run/metrics.jsonl")]
    assert losses == pytest.approx([10.33 + 0.15] * 3, abs=0.4)


def test_chinese_trains_in_whole_words_and_pairs(cli):
    file = data.write(Path("a.jsonl"), real(data.read, "text/zhwiki.jsonl.gz")[:200])
    sizes = ("--model-config", "num_hidden_layers=2", "hidden_size=64", "intermediate_size=128")
    flags = (
        "--whole-word",
        "--next-sentence",
        "--max-length",
        128,
        "--steps",
        30,
        "--lr",
        5e-3,
        "--eval-fraction",
        0.1,
    )
    cli(*MASKED, "--model", "nezha", "--tokenizer", "google-bert/bert-base-chinese", *sizes, "--data", file, *flags)
    before, after = held_out_losses()
    assert (before, after < 7.5) == (pytest.approx(9.96, abs=0.1), True)
    assert json.loads(Path("run/model/config.json").read_text())["vocab_size"] == 21128
