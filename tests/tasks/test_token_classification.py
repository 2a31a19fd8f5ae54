"""--task token-classification, against transformers' models on padded batches of split words."""

import json
import random
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, pipeline

import padless
from benchmarks.label_scores import spans
from padless.tasks.token_classification.entities import entities, filled_in
from tests import processes
from tests.labelled import PLAIN, TAGS, TOKENS, assert_same_weights, f1, macro_f1, plain_training, save_classifier
from tests.runs import FP32, StopAfter, column, weights
from tests.support import WORDS, jsonl

NO_TOKEN = "\u200d"  # For BERT.
TASK = ["--task", "token-classification"]


def tagged(length, seed, tags=TAGS):
    draws = random.Random(seed)
    words = [draws.choice(WORDS) + draws.choice(["", "", "s", "ingly"]) for _ in range(length)]
    return {"tokens": words, "ner_tags": draws.choices(tags, k=length)}


RECORDS = [tagged(1 + seed, seed) for seed in range(8)]
RECORDS.append({"tokens": ["#", NO_TOKEN, "red", "5"], "ner_tags": ["B-loc", "I-loc", "I-loc", "O"]})


def stock_batch(folder, records, names=TAGS):
    """With the tokenizer that a run has saved, given the words apart."""
    words = [record["tokens"] for record in records]
    batch = AutoTokenizer.from_pretrained(folder)(words, is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full_like(batch.input_ids, -100)
    for row, record in enumerate(records):
        word_ids = batch.word_ids(row)
        for word in set(word_ids) - {None}:
            labels[row, word_ids.index(word)] = names.index(record["ner_tags"][word])
    return {**batch, "labels": labels}


def check_run(folder, records, scores, names=TAGS):
    batch = stock_batch("run/model", records, names)
    losses, model = plain_training(TOKENS, folder, batch)
    assert column("loss") == pytest.approx(losses, rel=1e-4)
    assert_same_weights(TOKENS, "run/model", model)
    is_word = batch["labels"] >= 0
    true, predicted = (
        [[names[tag] for tag in row[mask]] for row, mask in zip(side, is_word, strict=True)]
        for side in (batch["labels"], model(**batch).logits.argmax(2))
    )
    every_true, every_predicted = ([{tag} for tags in side for tag in tags] for side in (true, predicted))
    assert scores["accuracy"] == pytest.approx(np.mean(np.equal(every_true, every_predicted)))
    if names is TAGS:
        assert scores["entity_f1"] == pytest.approx(f1(spans(true), spans(predicted)))
        assert scores["entity_recall"] == pytest.approx(len(spans(true) & spans(predicted)) / len(spans(true)))
        assert scores["entity_f1"] > 0
    else:
        assert scores["macro_f1"] == pytest.approx(macro_f1(every_true, every_predicted))
    return predicted


def predictions(cli, data, *flags):
    printed = cli("predict", "--model", "run/model", "--data", data, "--precision", "fp32", *flags)
    return [json.loads(line)["tags"] for line in printed.splitlines()]


def test_losses_weights_scores_and_predictions_are_the_stock_models(cli):
    folder = save_classifier("start", TOKENS, "bert", TAGS)
    trained = padless.train(folder, RECORDS, task="token-classification", eval_data=RECORDS, **PLAIN)
    expected = check_run(folder, RECORDS, trained.evaluations[-1])
    Path("words.txt").write_text("\n\n".join("\n".join(record["tokens"]) for record in RECORDS), encoding="utf-8")
    predicted = predictions(cli, "words.txt")
    assert predicted[-1].pop(1) in TAGS  # That of the word with no token.
    assert predicted == expected


def test_a_byte_level_tokenizer_is_saved_with_the_space_that_split_words_need():
    names = ["NOUN", "VERB", "X"]
    records = [tagged(3 + seed, seed, names) for seed in range(4)]
    folder = save_classifier("start", TOKENS, "llama", names)
    trained = padless.train(folder, records, task="token-classification", eval_data=records, **PLAIN)
    check_run(folder, records, trained.evaluations[-1], names)
    tokenizer = AutoTokenizer.from_pretrained("run/model")
    assert tokenizer.decode(tokenizer(["red", "cat"], is_split_into_words=True).input_ids) == " red cat"


def test_under_lora_a_mixture_resumes_exactly_and_serves_in_a_pipeline(bert, cli):
    sources = [{"name": "a", "data": RECORDS[:4]}, {"name": "b", "data": RECORDS[4:]}]
    changes = {"task": "token-classification", "model": bert, "sources": sources, "lora_rank": 2, "step_examples": 4}
    padless.train(**PLAIN | changes | {"out": "whole"})
    assert padless.train(**PLAIN | changes, callbacks=[StopAfter(1)]).model is None
    padless.train(**PLAIN | changes)
    assert weights() == weights("whole/model")
    assert cli.json("verify", "--model", "run/model")["path"] == "packed"

    words = RECORDS[7]["tokens"]
    results = pipeline("token-classification", "run/model", device="cpu", ignore_labels=[])(" ".join(words))
    at_first_tokens = [result["entity"] for result in results if not result["word"].startswith("##")]
    printed = cli("predict", "--model", "run/adapter", "--data", jsonl("a.jsonl", [{"tokens": words}]), *FP32)
    assert json.loads(printed)["tags"] == at_first_tokens


LONG = [
    tagged(40, 1, ["B-loc", *["I-loc"] * 3, "O"]),
    *RECORDS[:-1],
    {"tokens": ["cat" + "s" * 20, "red"], "ner_tags": ["O", "O"]},
]
LONG_OPTIONS = PLAIN | {"task": "token-classification", "eval_data": LONG, "max_length": 9}


def check_split_sentences(cli, scores):
    """Entities are scored whole, as `predict` prints them, though each sentence is run in several parts."""
    words = sum(len(record["tokens"]) for record in LONG)
    tally = json.loads(Path("run/run.json").read_text())["data"]["tally"]
    assert tally["targets"] == scores["targets"] == words
    assert tally["tokens_stored"] + tally["tokens_added"] == tally["tokens_planned"] + tally["tokens_cut"]
    assert (tally["tokens_cut"], tally["examples_cut"]) == (21 - 7, 1)
    true = [record["ner_tags"] for record in LONG]
    predicted = predictions(cli, jsonl("long.jsonl", LONG))
    assert scores["accuracy"] == pytest.approx(np.mean(np.concatenate(true) == np.concatenate(predicted)))
    assert scores["entity_f1"] == pytest.approx(f1(spans(true), spans(predicted)))
    assert scores["entity_f1"] > 0


def test_an_overlong_sentence_loses_no_word_and_the_report_charts_its_score(cli):
    folder = save_classifier("start", TOKENS, "bert", TAGS)
    check_split_sentences(cli, padless.train(folder, LONG, **LONG_OPTIONS).evaluations[-1])
    cli("report", "run")
    assert "Entity F1" in Path("report.html").read_text(encoding="utf-8")


def on_a_rank(folder, rank):
    padless.train(folder, LONG, **LONG_OPTIONS | {"micro_tokens": 12, "shard": True})
    sys.exit(0)


@pytest.mark.slow
def test_two_sharded_ranks_give_the_same_weights_and_join_a_sentences_parts(cli):
    folder = save_classifier("start", TOKENS, "bert", TAGS)
    processes.run(ranks=2, before=partial(on_a_rank, folder))
    check_split_sentences(cli, json.loads(Path("run/run.json").read_text())["evaluations"][-1])
    padless.train(folder, LONG, **LONG_OPTIONS | {"out": "alone", "micro_tokens": 999})
    assert_same_weights(TOKENS, "run/model", TOKENS.from_pretrained("alone/model"))


@pytest.mark.parametrize(
    ("tags", "expected"),
    [  # As seqeval's get_entities gives them.
        ("B-a I-a O I-a I-b B-b B-b", [(0, 1), (3, 3), (4, 4), (5, 5), (6, 6)]),
        ("S-a B-a I-a E-a E-a O B-b", [(0, 0), (1, 3), (4, 4), (6, 6)]),
        ("B I O B B-a-b I-a-b", [(0, 1), (3, 3), (4, 5)]),
    ],
)
def test_entities_are_read_as_seqeval_reads_them(tags, expected):
    names, numbers = np.unique(tags.split(), return_inverse=True)
    assert sorted(entity[:2] for entity in entities(numbers, numbers < 0, names.tolist())) == expected


def test_a_word_with_no_token_neither_breaks_an_entity_nor_makes_one():
    assert filled_in([None, "B-loc", None, None, "I-loc", None, "B-per", None], TAGS) == [
        "O",
        "B-loc",
        "I-loc",
        "I-loc",
        "I-loc",
        "O",
        "B-per",
        "O",
    ]


def test_tags_are_shown_and_bad_ones_refused_by_file_and_line(cli, bert):
    Path("a.conll").write_text("cats\tB-pet\nsleeps\tO\n")
    assert '"O" 1, "B-pet" 1' in cli("prepare", *TASK, "--tokenizer", bert, "--data", "a.conll", "--out", "store")
    assert "[CLS] ⟦B-pet⟧cats ⟦O⟧sleeps [SEP]" in cli("show", "store")
    inspect = ["inspect", *TASK, "--model", bert, "--data"]
    Path("b.conll").write_text("red\tO\n\ndog\tB-Pet\n")
    assert 'b.conll:3: the tag "B-Pet" is not among' in cli.fails(*inspect, "a.conll", "--eval-data", "b.conll")
    too_many = [RECORDS[0], {"tokens": ["red"], "tags": ["O", "O"]}]
    assert "c.jsonl:2: its tags number 2, and its words 1" in cli.fails(*inspect, jsonl("c.jsonl", too_many))
    assert 'only the tag "O"' in cli.fails(*inspect, jsonl("d.jsonl", [{"tokens": ["red"], "tags": ["O"]}]))
    Path("rows.csv").write_text("sentence_id,words,labels\n0,red,O\n0,cat,B-pet\n")
    assert "rows.csv:2: this record and all others have one word" in cli.fails(*inspect, "rows.csv")
    assert "--task preference" in cli.fails(*inspect, jsonl("f.jsonl", [{"chosen": "a", "rejected": "b"}]))
    assert "--task classification" in cli.fails(*inspect, jsonl("e.jsonl", [{"text": "red", "label": "a"}]))
    assert "--task token-classification" in cli.fails(
        "inspect", "--task", "masked", "--model", bert, "--data", "a.conll"
    )
