"""Scores, and what a run makes of them."""

import io
import json
import shlex
import sys
from pathlib import Path

import pytest
import sacrebleu

import padless
from padless.tasks.translation.scores import command_score
from tests.support import documents, flat, jsonl, load, read_jsonl, relative
from tests.training.test_translation import SGD, SIDES, command, weights
from tests.translators import files, save_translator, tiny_translator


def summary():
    return json.loads(Path("run/run.json").read_text())


def scripted(*scores):
    """A command that prints these in turn, after the one before training."""
    Path("my score.py").write_text(
        "import glob, sys\n"
        "assert open(sys.argv[2]).read().count('\\n') == 9 and sys.argv[1] == '$HOME;'\n"
        f"print('Scoring'); print({[0, *scores]}[len(glob.glob('run/translations/*')) - 1])"
    )
    return "--score-command", f"{sys.executable} -S 'my score.py' $HOME;"


@pytest.fixture
def scored():
    flags = (*SGD, "--steps", 9, "--step-tokens", 40, "--eval-every", 1, "--beam-size", 1, "--length-factor", 0)
    return command(save_translator("start"), *flags, *files(SIDES, flag="--eval-"), "--keep-every", 1)


def exported(cli, *steps, which="model"):
    out = f"{which}{steps}"
    cli("export", *(f"run/checkpoints/step-{step}" for step in steps), "--which", which, "--out", out)
    return weights(out)


def test_the_best_by_each_metric_early_stopping_and_plateaus(cli, scored):
    flags = ("--select", "command", "--early-stopping", 3, "--schedule", "plateau", "--plateau-patience", 1)
    printed = cli(*scored, *flags, *scripted(2, 1, 5, 4, 5, 3, 9))
    assert "Stopped early at step 6" in printed
    assert "weights of step 3, the best by command" in printed
    assert [line["lr"] for line in read_jsonl("run/metrics.jsonl")] == pytest.approx(
        [0.1, 0.1, 0.09, 0.09, 0.081, 0.0729]
    )
    best = min(summary()["evaluations"][1:], key=lambda score: score["loss"])["step"]
    assert (weights("run/model").equal(exported(cli, 3)), best != 3) == (True, True)
    assert weights("run/best-loss").equal(exported(cli, best))
    assert "already finished" in cli(*scored, *flags, *scripted())


def test_smoothed_weights_are_scored_and_saved_and_checkpoints_are_averaged(cli, scored):
    printed = cli(*scored, "--steps", 3, "--smoothing", 0.72, "--select", "last")
    average, steps = weights("start"), [exported(cli, step) for step in (1, 2, 3)]
    for share, now in zip((9 / 11, 9 / 12, 0.72), steps, strict=True):
        average = (1 - share) * average + share * now
    assert "smoothed weights of step 3, the last" in printed
    assert relative(weights("run/model"), average) < 1e-6 < relative(steps[2], average)
    assert exported(cli, 3, which="smoothed").equal(weights("run/model"))
    assert relative(exported(cli, 1, 2, 3), sum(steps) / 3) < 1e-6
    again = cli.json("eval", "--model", "run/model", *files(SIDES), "--precision", "fp32", "--length-factor", 0)
    assert again["loss"] == pytest.approx(summary()["evaluations"][-1]["loss"], rel=1e-6)


def test_bleu_and_chrf_are_sacrebleus_on_joined_text_with_every_line(cli, scored):
    sides = [[*SIDES[0], "", "cat " * 70], [*SIDES[1], "leer", "Katze unbekannt"]]
    files(sides, "b")
    cli(*scored, "--eval-source", "b.en", "--eval-target", "b.de", "--steps", 2, "--eval-every", 2)
    texts = Path("run/translations/step-2.txt").read_text().splitlines()
    references, score = [[line.replace("@@ ", "") for line in SIDES[1] + sides[1]]], summary()["evaluations"][-1]
    assert (len(texts), texts[-2], "@@" in "".join(texts)) == (20, "", False)
    expected = [metric(texts, references).score for metric in (sacrebleu.corpus_bleu, sacrebleu.corpus_chrf)]
    assert [score["bleu"], score["chrf"]] == pytest.approx(expected)
    assert score["signatures"]["bleu"].startswith("nrefs:1|case:mixed|eff:no|tok:13a")


def test_held_out_files_are_translated_as_the_templates_write_them(cli):
    flags = ("--task", "translation", "--model", save_translator("start"), "--precision", "fp32", "--length-factor", 0)
    backwards = jsonl("a.jsonl", [{"source": target, "target": source} for source, target in zip(*SIDES, strict=True)])
    turned = ("--data", backwards, "--templates", json.dumps({"prompt": "{target}", "answer": "{source}"}))
    plain, rewritten = (cli.json("eval", *flags, *data)["chrf"] for data in (files(SIDES), turned))
    assert rewritten == plain != cli.json("eval", *flags, "--data", backwards)["chrf"]


@pytest.mark.parametrize(("bad", "message"), [("1 / 0", "ended with status 1"), ("'BLEU = high'", "printed no number")])
def test_a_scoring_command_that_fails_says_how(bad, message):
    with pytest.raises(padless.UserError, match=message):
        command_score(shlex.join([sys.executable, "-S", "-c", f"print({bad})"]), b"")


def test_a_scoring_command_that_fails_keeps_the_checkpoint(cli, scored):
    flags = (*scored[:-2], "--steps", 4, "--eval-every", 2, *scripted(1, 2))
    script = Path("my score.py").read_text()
    Path("my score.py").write_text(f"{script}\nif glob.glob('run/translations/step-2*'): print(1 / 0)")
    assert "ended with status 1" in cli.fails(*flags)
    Path("my score.py").write_text(script)
    assert "checkpoint of step 2" in cli(*flags)
    assert [score["command"] for score in summary()["evaluations"]] == [0, 1, 2]


def test_a_causal_run_selects_too(cli, llama):
    data = ("--data", jsonl("a.jsonl", documents([3])), "--eval-data", jsonl("b.jsonl", documents([1, 30])))
    flags = ("--lr", 0.05, "--steps", 9, "--eval-every", 1, "--keep-every", 1, "--out", "run")
    cli("train", "--model", llama, *data, *flags, "--select", "loss")
    best = min(summary()["evaluations"][1:], key=lambda score: score["loss"])["step"]
    cli("export", f"run/checkpoints/step-{best}", "--out", "best")
    assert best == summary()["model"]["step"] < 9
    assert flat(load("run/model").parameters()).equal(flat(load("best").parameters()))
    message = cli.fails("train", "--model", llama, *data, *flags, "--metrics", "bleu", "--out", "other")
    assert "bleu is not a metric of --task causal" in message


def test_translate_knows_the_length_of_training_and_shows_unknown_tokens(cli, caplog):
    (model := tiny_translator()).final_logits_bias[0, 1] = 99
    model.save_pretrained(save_translator("start"))
    cli(*command("start", "--steps", 1, "--max-length", 9))
    assert cli("translate", "--model", "run/model", "a.en", "--beam-size", 1).split()[:2] == ["<unk>"] * 2
    assert "a.en:1: has 12 tokens" in caplog.text


def test_translate_gives_a_line_for_each_line(cli, monkeypatch, caplog):
    def translated(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return cli("translate", "--model", "start", "--max-length", 5, "--batch-lines", 1).split("\n")[:-1]

    save_translator("start")
    found = translated("red cat dog\r\n\n  \nblue runs under\nred cat dog blue runs under")
    assert found == [*translated("red cat dog"), "", "", *translated("blue runs under"), f"{found[0]} {found[3]}"]
    assert "standard input:5: has 6 tokens" in caplog.text
