"""--task classification, against transformers' models on padded batches."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, pipeline

import padless
from tests import processes
from tests.labelled import (
    NAMES,
    PLAIN,
    SEQUENCES,
    TEXTS,
    assert_same_weights,
    f1,
    macro_f1,
    plain_training,
    save_classifier,
)
from tests.runs import StopAfter, column, weights
from tests.support import chat, examples, jsonl, save_model, sentence, stock_tokenizer

SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
CLASSES = [number * number % 7 % 3 for number in range(len(TEXTS))]
FLAGS = [[number % 2, number % 3 // 2, number // 6] for number in range(len(TEXTS))]
NUMBERS = [number % 4 / 3 for number in range(len(TEXTS))]
# As records write them, and as the stock model takes them.
LABELS = {
    SINGLE: ([NAMES[number] for number in CLASSES], torch.tensor(CLASSES)),
    MULTI: ([[name for name, on in zip(NAMES, row, strict=True) if on] for row in FLAGS], torch.tensor(FLAGS).float()),
    REGRESSION: (NUMBERS, torch.tensor(NUMBERS)),
}
RECORDS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS[SINGLE][0], strict=True)]
QUICK = {"task": "classification", "out": "run", "steps": 1, "device": "cpu", "precision": "fp32"}
LIMIT = 12


def case(kind, shape, problem_type):
    """Return a model's folder, its records, and the same as a stock batch. Some are cut to `LIMIT` tokens."""
    folder = save_classifier(
        "start", SEQUENCES, kind, ["LABEL_0"] if problem_type == REGRESSION else NAMES, problem_type
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    settings = {"padding": True, "truncation": True, "max_length": LIMIT, "return_tensors": "pt"}
    texts = [*TEXTS[:-1], sentence(30)]
    seconds = [sentence(1 + 5 * number % 11, 50 + number) for number in range(len(texts))]
    if shape == "text":
        records = [{"text": text} for text in texts]
        batch = tokenizer(texts, **settings)
    elif shape == "pair":
        records = [{"premise": first, "hypothesis": second} for first, second in zip(texts, seconds, strict=True)]
        batch = tokenizer(texts, seconds, **settings)
    else:
        records = list(map(chat, texts, seconds))
        tokenizer.truncation_side = "left"
        batch = tokenizer.apply_chat_template([record["messages"] for record in records], **settings)
    written, labels = LABELS[problem_type]
    records = [record | {"label": label} for record, label in zip(records, written, strict=True)]
    return folder, records, {**batch, "labels": labels}


def expected_scores(problem_type, logits):
    if problem_type == REGRESSION:
        sides = [np.array(NUMBERS), logits[:, 0].double().numpy()]
        ranks = [[(side < value).sum() + (side == value).sum() / 2 for value in side] for side in sides]
        return {"pearson": np.corrcoef(sides)[0, 1], "spearman": np.corrcoef(ranks)[0, 1]}
    if problem_type == SINGLE:
        true, predicted = [{name} for name in CLASSES], [{name} for name in logits.argmax(1).tolist()]
    else:
        true, predicted = ([set(np.flatnonzero(row)) for row in side] for side in (FLAGS, (logits > 0).numpy()))
    scores = {"accuracy": np.mean([ours == theirs for ours, theirs in zip(true, predicted, strict=True)])}
    if problem_type == MULTI:
        scores["micro_f1"] = f1(
            *({(n, name) for n, row in enumerate(side) for name in row} for side in (true, predicted))
        )
    return scores | {"macro_f1": macro_f1(true, predicted)}


def check_run(folder, batch, problem_type, scores):
    losses, model = plain_training(SEQUENCES, folder, batch)
    assert column("loss") == pytest.approx(losses, rel=1e-4)
    assert_same_weights(SEQUENCES, "run/model", model)
    with torch.no_grad():
        output = model(**batch)
    expected = expected_scores(problem_type, output.logits) | {"loss": output.loss.item(), "targets": len(TEXTS)}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    return output.logits


@pytest.mark.parametrize(
    ("kind", "shape", "problem_type"),
    [("bert", "pair", SINGLE), ("bert", "text", MULTI), ("llama", "chat", SINGLE), ("llama", "text", REGRESSION)],
)
def test_losses_weights_scores_and_predictions_are_the_stock_models(kind, shape, problem_type, cli):
    folder, records, batch = case(kind, shape, problem_type)
    trained = padless.train(folder, records, task="classification", eval_data=records, max_length=LIMIT, **PLAIN)
    logits = check_run(folder, batch, problem_type, trained.evaluations[-1])
    assert json.loads(Path("run/model/config.json").read_text())["problem_type"] == problem_type
    assert json.loads(Path("run/run.json").read_text())["data"]["tally"]["examples_cut"] > 0

    unlabelled = [{name: value for name, value in record.items() if name != "label"} for record in records]
    printed = cli("predict", "--model", "run/model", "--data", jsonl("new.jsonl", unlabelled), "--precision", "fp32")
    lines = list(map(json.loads, printed.splitlines()))
    assert lines[-1]["tokens_cut"] > 0
    if problem_type == REGRESSION:
        assert [line["score"] for line in lines] == pytest.approx(logits[:, 0].tolist(), abs=1e-4)
        return
    probabilities = logits.softmax(1) if problem_type == SINGLE else logits.sigmoid()
    for line, row in zip(lines, probabilities.tolist(), strict=True):
        assert line["scores"] == pytest.approx(dict(zip(NAMES, row, strict=True)), abs=1e-4)
        likely = [name for name, probability in zip(NAMES, row, strict=True) if probability > 0.5]
        assert line["label"] == (NAMES[np.argmax(row)] if problem_type == SINGLE else likely)


def test_a_new_head_under_lora_resumes_exactly_and_serves_in_a_pipeline(llama, cli):
    options = QUICK | {"steps": 4, "lora_rank": 2, "eval_data": RECORDS, "eval_every": 1, "lr": 0.01}
    whole = padless.train(llama, RECORDS, **options | {"out": "whole"})
    assert padless.train(llama, RECORDS, callbacks=[StopAfter(2)], **options).model is None
    padless.train(llama, RECORDS, **options)
    assert weights() == weights("whole/model")

    best = max(scores["macro_f1"] for scores in whole.evaluations[1:])
    predicted = [{result["label"]} for result in pipeline("text-classification", "run/model", device="cpu")(TEXTS)]
    assert macro_f1([{record["label"]} for record in RECORDS], predicted) == pytest.approx(best)
    command = ["eval", "--task", "classification", "--model", "run/adapter", "--precision", "fp32", "--data"]
    assert cli.json(*command, jsonl("a.jsonl", RECORDS))["macro_f1"] == pytest.approx(best)
    assert 'b.jsonl:1: the label "x" is not among those of the model' in cli.fails(
        *command, jsonl("b.jsonl", [{"text": "a", "label": "x"}])
    )

    renamed = [record | {"label": record["label"].upper()} for record in RECORDS]
    with pytest.raises(padless.UserError, match="its set of labels has changed"):
        padless.train(llama, renamed, eval_data=renamed, out="fork", from_checkpoint="run/checkpoints/step-4", steps=6)


@pytest.mark.parametrize(
    ("template", "options"),
    [(None, {}), ("{{ mood }}{% for m in messages %} {{ m.content }}{% endfor %}", {"template_args": ["mood=blue"]})],
    ids=["plain", "with arguments"],
)
def test_the_saved_template_writes_a_chat_as_it_was_trained(template, options):
    base = save_model("base", tokenizer=stock_tokenizer(template=template))
    records = [chat("red", "cat") | {"label": "a"}, chat("red", "dog") | {"label": "b"}]
    padless.train(base, records, **QUICK | options)
    store = json.loads(Path("run/run.json").read_text())["data"]["store"]
    saved = AutoTokenizer.from_pretrained("run/model").apply_chat_template(records[0]["messages"])
    assert saved["input_ids"] == list(examples(store)[0][0])


def test_sources_share_one_set_of_labels_in_any_order(bert):
    """Each has one class, which alone would be refused."""
    sources = [
        {"name": f"of-{number}", "data": [record for record in RECORDS if record["label"] == name]}
        for number, name in enumerate(NAMES)
    ]
    padless.train(model=bert, sources=sources[::-1], **QUICK | {"step_examples": 99})
    config = json.loads(Path("run/model/config.json").read_text())
    assert config["id2label"] == {"0": "bad", "1": "good", "2": "so so"}
    by_source = column("labels")[0]
    assert [by_source[source["name"]]["targets"] for source in sources] == [len(source["data"]) for source in sources]
    assert sum(each["loss"] * each["targets"] for each in by_source.values()) / 9 == pytest.approx(column("loss")[0])


def shown_labels(cli, bert, labels, *flags, file=None):
    data = file or jsonl("a.jsonl", [{"text": "red", "label": label} for label in labels])
    printed = cli("inspect", "--task", "classification", "--tokenizer", bert, "--data", data, *flags)
    return next(line for line in printed.splitlines() if line.startswith("Labels")).removeprefix("Labels").strip()


@pytest.mark.parametrize(
    ("labels", "flags", "shown"),
    [
        ([10, 9, "10", 9.0, "9.0"], [], 'one of 2 classes for each record: "9" 3, "10" 2'),
        ([True, "FALSE", " true"], [], 'one of 2 classes for each record: "false" 1, "true" 2'),
        (["caf\u00e9", "cafe\u0301", "tea"], [], 'one of 2 classes for each record: "caf\u00e9" 2, "tea" 1'),
        ([1, "2.5"], [], "a number for each record (--problem-type regression)"),
        ([1, 2], ["--problem-type", "regression"], "a number for each record (--problem-type regression)"),
        (["1.1", "1.10"], ["--problem-type", "single-label"], 'one of 2 classes for each record: "1.1" 1, "1.10" 1'),
        ([[0, 1, 0], "[1. 1. 0.]"], [], 'any of 3 classes for each record: "0" 1, "1" 2, "2" 0'),
        ([[0, 1], [7], []], [], 'any of 3 classes for each record: "0" 1, "1" 1, "7" 1'),
        (["['a' 'b']", '["a", "it\'s"]', "b"], [], 'any of 3 classes for each record: "a" 2, "b" 2, "it\'s" 1'),
        (["a, b", "b|c"], ["--problem-type", "multi-label"], 'any of 3 classes for each record: "a" 1, "b" 2, "c" 1'),
    ],
)
def test_labels_are_found_however_they_are_written(cli, bert, labels, flags, shown):
    assert shown_labels(cli, bert, labels, *flags) == shown


def test_a_table_names_its_label_field_and_show_prints_the_labels(cli, bert):
    Path("a.csv").write_text('id;Text;topic\n1;"red; cat";pets\n2;blue;colours\n')
    assert "--label-field" in cli.fails(
        "prepare", "--task", "classification", "--tokenizer", bert, "--data", "a.csv", "--out", "s"
    )
    printed = cli(
        "prepare",
        "--task",
        "classification",
        "--tokenizer",
        bert,
        "--data",
        "a.csv",
        "--out",
        "s",
        "--label-field",
        "topic",
    )
    assert '"colours" 1, "pets" 1' in printed
    assert 'a.csv:3: 3 tokens, label "colours"\n[CLS] blue [SEP]' in cli("show", "s")
    assert json.loads(cli("show", "s", "--json").splitlines()[0])["label"] == "pets"


def test_a_class_label_keeps_its_names_and_their_order(cli, bert):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["yes", "unused", "no"])
    )
    data = datasets.Dataset.from_dict({"text": TEXTS[:3], "label": [2, 0, 2]}, features)
    data.to_parquet("a.parquet")
    assert shown_labels(cli, bert, None, file="a.parquet").endswith('"yes" 1, "unused" 0, "no" 2')
    padless.train(bert, data, eval_data=[{"text": "red", "label": "no"}], **QUICK)
    assert json.loads(Path("run/model/config.json").read_text())["label2id"] == {"yes": 0, "unused": 1, "no": 2}


@pytest.mark.parametrize(
    ("labels", "held_out", "message"),
    [
        (["cat", "dog"], ["cat", "dogs"], 'b.jsonl:2: the label "dogs" is not among those of the training data'),
        (["cat", "cat"], ["cat"], 'a.jsonl:1: this record and all others have only the label "cat"'),
        (["cat", "dog"], [["cat"]], 'b.jsonl:1: its label is ["cat"], and the model is to predict one class'),
        ([0.5, 1.5, "n/a"], [1], 'a.jsonl:3: its label is "n/a", and the model is to predict a number'),
        (["0,5", "1"], [1], 'a.jsonl:1: the label "0,5" may be a number or two classes'),
        (["n/a", "1.250,5", "0,5"], [1], 'a.jsonl:2: the label "1.250,5" may be a number or two classes'),
        ([[0, 0, 1], [1, 0, 0, 1]], [[1]], "a.jsonl:1: has 3 flags, and other records have more or fewer"),
        ([[0, 1], [1]], [[1]], "a.jsonl:2: lists its classes by number, so that [0, 1] could mean both"),
        (["cat", None], ["cat"], 'a.jsonl:2: its "label" is empty'),
        ([[0.2, 0.8]], ["cat"], 'a.jsonl:1: its "label" lists 0.2'),
    ],
)
def test_bad_labels_are_refused_by_file_and_line(cli, bert, labels, held_out, message):
    files = [
        jsonl(name, [{"text": "red", "label": label} for label in side])
        for name, side in (("a.jsonl", labels), ("b.jsonl", held_out))
    ]
    assert message in cli.fails(
        "inspect", "--task", "classification", "--model", bert, "--data", files[0], "--eval-data", files[1]
    )


def test_the_wrong_task_metric_or_stream_is_refused_with_the_right_one(cli, bert, prepare):
    assert "--task classification" in prepare.fails(
        jsonl("a.jsonl", [{"sentence1": "a", "sentence2": "b", "label": 1}])
    )
    assert "--task classification" in prepare.fails(jsonl("a.jsonl", [chat("a", "b") | {"label": 0}]))
    assert "--task classification" in prepare(jsonl("a.jsonl", RECORDS), run=cli)
    tagged = jsonl("b.jsonl", [{"tokens": ["a"], "ner_tags": ["O"]}])
    assert "--task token-classification" in prepare.fails(tagged, out="other")
    assert "--task token-classification" in prepare.fails(tagged, "--task", "classification", out="other")
    with pytest.raises(padless.UserError, match=r"pearson is not a metric .* Give one of loss, accuracy, macro_f1\."):
        padless.train(bert, RECORDS, eval_data=RECORDS, select="pearson", **QUICK)
    with pytest.raises(padless.UserError, match="cannot stream"):
        padless.train(bert, RECORDS, stream=True, **QUICK)


def on_a_rank(folder, records, rank):
    options = {"eval_data": records, "max_length": LIMIT, "shard": True}
    trained = padless.train(folder, records, task="classification", **PLAIN | options)
    Path(f"scores-{rank}.json").write_text(json.dumps(trained.evaluations[-1]))
    sys.exit(0)


@pytest.mark.slow
def test_two_sharded_ranks_train_and_score_as_one_padded_batch_does():
    folder, records, batch = case("bert", "pair", MULTI)
    processes.run(ranks=2, before=partial(on_a_rank, folder, records))
    first, second = (json.loads(Path(f"scores-{rank}.json").read_text()) for rank in range(2))
    assert first == second
    check_run(folder, batch, MULTI, first)
