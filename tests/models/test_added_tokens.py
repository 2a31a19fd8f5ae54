"""Tokens that are added for a run, and the rows that the model gains for them."""

import json
from pathlib import Path

import pytest
import transformers

from tests.support import examples, jsonl, load, save_model, stock_tokenizer

SIZE = len(stock_tokenizer())
RECORDS = [{"text": "the <gene> cat <gene>"}, {"text": "red dog"}]


def train(cli, model, *flags, data=None, out="run"):
    return cli("train", "--model", model, "--data", data or jsonl("a.jsonl", RECORDS), "--out", out, *flags)


@pytest.mark.parametrize(("way", "tied"), [("flag", False), ("tokenizer", True), ("own", True)])
def test_the_embeddings_grow_and_keep_their_rows(cli, tied, way):
    extended = stock_tokenizer(added=["<gene>"])
    extended.save_pretrained("extended")
    model = save_model("model", tokenizer=extended if way == "own" else None, vocab_size=SIZE, tie_word_embeddings=tied)
    flags = {"flag": ("--add-tokens", "<gene>"), "tokenizer": ("--tokenizer", "extended"), "own": ()}[way]
    train(cli, model, *flags, "--steps", 1, "--lr", 0, out="still")
    train(cli, model, *flags, "--steps", 2, "--lr", 0.01)
    assert transformers.AutoTokenizer.from_pretrained("run/model")("a<gene>").input_ids[-1] == SIZE
    assert json.loads(Path("run/model/config.json").read_text())["vocab_size"] == SIZE + 1
    for table in ("model.embed_tokens.weight", "lm_head.weight"):
        before, still, after = (load(folder).state_dict()[table] for folder in (model, "still/model", "run/model"))
        assert still[:SIZE].equal(before) and not still[SIZE].equal(after[SIZE])
        assert 0 < (still[SIZE] - before.mean(0)).norm() < before.norm(dim=1).median() / 2


def test_spare_rows_serve_first(cli, llama):
    train(cli, llama, "--add-tokens", "<gene>", "--steps", 1)
    assert load("run/model").lm_head.weight.shape == load(llama).lm_head.weight.shape


def test_a_store_is_made_with_them_and_names_a_model_without_them(cli, prepare, llama):
    prepare(jsonl("a.jsonl", RECORDS), "--add-tokens", "<gene>")
    assert examples("store")[0][0].count(SIZE) == 2
    assert "vocabulary differs" in train(cli.fails, llama, data="store")
    train(cli, llama, "--add-tokens", "<gene>", "--steps", 1, data="store")


def test_another_tokenizer_does_not_make_a_trained_model_grow(cli):
    stock_tokenizer(special=("<a>", "<b>", "<c>", "<|im_start|>", "<|im_end|>")).save_pretrained("other")
    model = save_model("model", vocab_size=SIZE)
    assert f"has {SIZE} rows" in train(cli.fails, model, "--tokenizer", "other")
    train(cli, model, "--tokenizer", "other", "--from-scratch", "--steps", 1)
    assert len(load("run/model").lm_head.weight) == SIZE + 3


@pytest.mark.parametrize(("token", "message"), [("Zürich", "would write it as Z"), ("endfor", "chat template's code")])
def test_a_token_that_would_not_come_back_is_refused(cli, llama, token, message):
    assert message in train(cli.fails, llama, "--add-tokens", "中文", token)
