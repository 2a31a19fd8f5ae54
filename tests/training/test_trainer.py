"""`padless.Trainer` and its callbacks, on a model that is given by its folder."""

import datetime
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import datasets
import pandas
import pytest
import torch
import transformers

import padless
from padless.reports import screens
from tests.runs import FP32, RECORDS, Crash, CrashAfter, StopAfter, column, saved, weights
from tests.support import Recorder, jsonl, load, read_jsonl

OPTIONS = {"out": "run", "device": "cpu", "precision": "fp32", "step_tokens": 40, "steps": 4, "lr": 0.01}
HELD_OUT = RECORDS[2:4]


def plain_loss(model, folder, records=HELD_OUT):
    """The mean over all targets, by transformers' own loss on one document at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [torch.tensor([[*tokenizer(record["text"]).input_ids, 0]]) for record in records]
    with torch.no_grad():
        total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    return total / sum(ids.numel() - 1 for ids in rows)


def test_every_form_of_data_gives_the_commands_model(llama, cli):
    file = jsonl("a.jsonl", RECORDS)
    cli(
        "train",
        "--model",
        llama,
        "--data",
        file,
        "--out",
        "run",
        "--step-tokens",
        40,
        "--steps",
        4,
        "--lr",
        0.01,
        *FP32,
    )
    forms = {
        "path": Path(file),
        "store": padless.prepare(file, tokenizer=llama, out="prepared"),
        "dicts": [record | {"seen": datetime.date(2020, 1, 1), "blob": b"\xff"} for record in RECORDS],
        "generator": iter(RECORDS),
        "dataset": datasets.Dataset.from_list(RECORDS),
        "frame": pandas.DataFrame(RECORDS),
    }
    for name, data in forms.items():
        result = padless.Trainer(llama, data, **OPTIONS | {"out": name}).fit()
        assert weights(result.model) == weights(), name
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    padless.train(model=llama, data=RECORDS, tokenizer=tokenizer, **OPTIONS | {"out": "keywords"})
    assert weights("keywords/model") == weights()


def test_callbacks_get_what_is_logged_in_order(llama):
    calls = []

    class Meddler(padless.Callback):
        def on_train_begin(self, trainer):
            calls.append(f"begin {trainer.step}/{trainer.total_steps}")

        def on_step_end(self, trainer, metrics):
            calls.append(f"step {trainer.step}")
            metrics.clear()

        def on_evaluate(self, trainer, metrics):
            calls.append(f"evaluate {metrics['step']}")
            metrics.clear()

        def on_train_end(self, trainer):
            calls.append(f"end {Path('run/model/config.json').exists()}")

    recorder = Recorder()
    options = OPTIONS | {"steps": 3, "eval_data": HELD_OUT, "eval_every": 2}
    result = padless.Trainer(llama, RECORDS, callbacks=[Meddler(), recorder], **options).fit()
    assert calls == ["begin 0/3", "evaluate 0", "step 1", "step 2", "evaluate 2", "step 3", "evaluate 3", "end True"]
    assert recorder.steps == read_jsonl("run/metrics.jsonl")
    assert recorder.evaluations == result.evaluations == json.loads(Path("run/run.json").read_text())["evaluations"]
    assert repr(result).startswith("Trained to step 3; the model is in run/model\nHeld-out at step 0: loss 5.")
    assert repr(result).count("\n") == 2


def test_a_stopped_run_and_a_crashed_one_resume_to_the_unbroken_result(llama, cli):
    padless.train(llama, RECORDS, **OPTIONS | {"out": "whole"})
    trainer = padless.Trainer(llama, iter(RECORDS), callbacks=[StopAfter(2)], **OPTIONS)
    stopped = trainer.fit()
    assert (stopped.model, stopped.step, saved(), column("step")) == (None, 2, [2], [1, 2])
    assert trainer.fit().step == trainer.fit().step == 4
    assert weights() == weights("whole/model")

    seen = []
    crash = CrashAfter(3)
    crash.on_exception = lambda _, error: seen.append(type(error))
    with pytest.raises(Crash):
        padless.train(llama, RECORDS, callbacks=[crash], **OPTIONS | {"out": "crashed", "save_every": 2})
    assert (seen, saved("crashed")) == ([Crash], [2])
    cli("train", "crashed/run.yaml")  # Its records are in the cache, so the command can go on with it.
    assert weights("crashed/model") == weights("whole/model")


def test_the_model_is_evaluated_as_it_is_before_during_and_after_its_run(llama):
    during = {}

    class Peek(StopAfter):
        def on_step_end(self, trainer, metrics):
            super().on_step_end(trainer, metrics)
            during[trainer.step] = (trainer.evaluate(HELD_OUT)["loss"], plain_loss(trainer.model, llama))

    trainer = padless.Trainer(llama, RECORDS, callbacks=[Peek(2)], **OPTIONS)
    assert trainer.evaluate(HELD_OUT)["loss"] == pytest.approx(plain_loss(load(llama), llama))
    with pytest.raises(padless.UserError, match="holds nothing out"):
        trainer.evaluate()
    assert not Path("run").exists()
    trainer.fit()
    assert during[2][0] == pytest.approx(during[2][1])
    assert trainer.evaluate(HELD_OUT)["loss"] == pytest.approx(during[2][1])
    trainer.fit()
    last = plain_loss(load("run/model"), llama)
    assert during[4] == pytest.approx((last, last))
    assert plain_loss(trainer.model, llama) == pytest.approx(last)
    scores = trainer.evaluate({"short": HELD_OUT, "long": RECORDS[:1]})
    assert scores["sets"]["short"]["loss"] == pytest.approx(last)
    assert scores["loss"] == pytest.approx(plain_loss(load("run/model"), llama, [*HELD_OUT, RECORDS[0]]))
    padless.train(llama, RECORDS, **OPTIONS | {"out": "unwatched"})
    assert weights() == weights("unwatched/model")


def test_a_notebook_shows_one_bar_and_the_runs_lines(llama, monkeypatch, capsys):
    shown = []

    def display(content, raw, display_id):
        shown.append(content)
        return SimpleNamespace(update=lambda content, raw: shown.__setitem__(-1, content))

    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    monkeypatch.setattr(screens, "Console", lambda: SimpleNamespace(is_jupyter=True))
    padless.train(llama, RECORDS, **OPTIONS)
    (bar,) = shown
    assert bar["text/html"].startswith('<progress value="4" max="4">')
    assert "The model is in run/model" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"callbacks": [transformers.TrainerCallback()]}, "instances of padless.Callback"),
        ({"callbacks": padless.Callback()}, "a list of instances"),
        ({"data": []}, "holds no record"),
        ({"data": {"train": RECORDS}}, "one split"),
        ({"data": [RECORDS[0], 7]}, r"data.jsonl:2: "),
        ({"data": [{"text": b"bytes"}]}, r"data.jsonl:1: "),
        ({"task": "casual"}, "Give one of causal, masked, translation"),
    ],
)
def test_bad_arguments_are_named(llama, arguments, message):
    with pytest.raises(padless.UserError, match=message):
        padless.Trainer(**{"model": llama, "data": RECORDS} | OPTIONS | arguments).fit()


def test_at_its_end_a_run_has_its_result_and_after_a_crash_its_newest_checkpoint(llama):
    at_the_end = []

    class Last(padless.Callback):
        def on_train_end(self, trainer):
            at_the_end.extend([trainer.evaluate()["loss"], plain_loss(trainer.model, llama)])

    result = padless.train(llama, RECORDS, callbacks=[Last()], eval_data=HELD_OUT, **OPTIONS | {"smoothing": 0.1})
    assert at_the_end == pytest.approx([plain_loss(load(result.model), llama)] * 2)

    trainer = padless.Trainer(
        llama, RECORDS, callbacks=[CrashAfter(3)], **OPTIONS | {"out": "crashed", "save_every": 1}
    )
    with pytest.raises(Crash):
        trainer.fit()
    stopped = padless.Trainer(llama, RECORDS, callbacks=[StopAfter(3)], **OPTIONS | {"out": "stopped"})
    stopped.fit()
    assert trainer.evaluate(HELD_OUT)["loss"] == pytest.approx(plain_loss(stopped.model, llama))
    assert trainer.evaluate(HELD_OUT)["loss"] < plain_loss(load(llama), llama) - 0.1
    with pytest.raises(padless.UserError, match="bleu is not a metric of --task causal"):
        padless.train(llama, RECORDS, **OPTIONS | {"out": "stopped", "metrics": "bleu"})


def test_a_callbacks_own_error_comes_out_as_it_is(llama):
    class Reader(padless.Callback):
        def on_step_end(self, trainer, metrics):
            Path("missing.txt").read_text()

    with pytest.raises(FileNotFoundError):
        padless.train(llama, RECORDS, callbacks=[Reader()], **OPTIONS)
