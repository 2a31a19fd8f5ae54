"""`compare`, `report` and the model card."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from padless import Callback
from padless.reports.comparison import mean_loss
from padless.reports.runs import SavedRun
from tests.runs import RECORDS, copy_here, shared_folder, succeed, trainer_of
from tests.support import jsonl, read_jsonl

HOSTILE = "<img src=x onerror=alert(1)>$\\frac$ `|\x1b[31m 中文"


def command(model, out, *flags):
    return ["train", "--model", model, "--data", jsonl("a.jsonl", RECORDS), "--out", out, "--epochs", 2, *flags]


@pytest.fixture(scope="module")
def made(llama, tmp_path_factory):
    with shared_folder(tmp_path_factory) as folder:
        succeed(*command(llama, "one", "--step-tokens", 64, "--eval-fraction", 0.2))
        odd = jsonl("<b>`a|.jsonl", [record | {HOSTILE: 1} for record in RECORDS])
        sources = [{"name": "a", "data": "a.jsonl"}, {"name": "<i>b", "label": "_" + HOSTILE, "data": odd}]
        Path("mix.yaml").write_text(json.dumps(sources))
        succeed(
            "train", "--model", llama, "--sources", "mix.yaml", "--out", "<u>two", "--step-tokens", 128, "--lr", 0.01
        )
    return folder


@pytest.fixture
def runs(made):
    """The second is a mixture with a hostile name, field, label and file."""
    copy_here(made)
    return "one", "<u>two"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data + "\n"


def test_loss_at_equal_tokens_weighs_steps_by_their_targets_inside():
    steps = [{"tokens": 10, "targets": 1, "loss": 4.0}, {"tokens": 20, "targets": 18, "loss": 1.0}]
    run = SavedRun("", {}, {}, [*steps, {"tokens": 10, "targets": 5, "loss": None}], True)
    assert (mean_loss(run, 0, 20), mean_loss(run, 20, 40), mean_loss(run, 30, 40)) == (pytest.approx(1.3), 1.0, None)


def test_compare_lists_what_differs_and_nothing_else(cli, llama):
    cli(*command(llama, "one", "--step-tokens", 64))
    jsonl("a.jsonl", RECORDS)
    cli(*command(llama, "two", "--step-tokens", 128, "--seed", 1))
    found, steps = cli.json("compare", "one", "two"), read_jsonl("two/metrics.jsonl")
    assert found["settings"] == {"seed": [0, 1], "plan.step_tokens": [64, 128]}
    assert found["tokens_per_update"][1] == sum(step["tokens"] for step in steps) / len(steps)
    assert found["tokens_per_second"][1] == pytest.approx(
        sum(s["tokens"] for s in steps[1:]) / sum(s["seconds"] for s in steps[1:])
    )
    assert found["loss"][-1]["to"] == found["tokens"][0] == found["tokens"][1]
    jsonl("a.jsonl", RECORDS[1:])
    cli("train", "one", "--out", "three")
    assert cli.json("compare", "one", "three")["settings"] == {"data (content)": ["A", "B"]}
    assert "holds no run" in cli.fails("compare", "one", "absent") and "second" in cli.fails("compare", "one")


def test_the_page_has_every_part_loads_nothing_and_keeps_text_as_text(cli, runs):
    assert "\x1b" not in (printed := cli("compare", *runs)) and "<img src=x" in printed
    cli("report", *runs, "--out", "pages/r.html")
    page = Page(Path("pages/r.html").read_text())
    titles = ("Loss by source", "Learning rate", "Gradient norm", "Tokens a second", "Where the time went", "Lengths")
    assert all(
        title in page.text for title in (*titles, "8 read = 8 kept", "packed: equal", "optimizer.lr", "held out")
    )
    assert page.tags.count("svg") == 10 and not {"script", "img", "link", "b", "i", "u"} & {*page.tags}
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert "_" + HOSTILE.replace("\x1b", "\\x1b") in page.text and "\x1b" not in page.text
    assert "ends in .html" in cli.fails("report", "one", "--out", "one/run.json")


def test_a_run_in_progress_is_reported_and_left_undisturbed(cli, llama):
    pages = []

    def report(done):
        shutil.copytree("run", f"copy{done}")
        with Path(f"copy{done}/metrics.jsonl").open("a") as metrics:
            metrics.write('{"step": 9, "lo')
        cli("report", "run", f"copy{done}")
        pages.append(Path("report.html").read_text())

    class Report(Callback):
        def on_evaluate(self, trainer, metrics):
            if metrics["step"] == 0:
                report(0)

        def on_step_end(self, trainer, metrics):
            if metrics["step"] == 1:
                report(1)

    trainer_of(*command(llama, "run", "--step-tokens", 64, "--eval-fraction", 0.2), callbacks=[Report()]).fit()
    steps = json.loads(Path("run/run.json").read_text())["steps"]
    assert len(pages) == 2
    for done, text in enumerate(pages):
        assert Page(text).text.count(f"unfinished at step {done} of {steps}") == 4
        assert ("Where the time went" in text) == bool(done)
    assert len(read_jsonl("run/metrics.jsonl")) == steps


def test_no_password_of_a_url_is_shown(cli, runs):
    Path("one").rename("run")
    secret = Path("run/run.yaml").read_text().replace("a.jsonl", "https://me:hush@example.org/a.jsonl?token=hush")
    Path("run/run.yaml").write_text(secret.replace("paths: null", "paths: ['x=s3://me:hush@bucket/b']"))
    cli("report", "run")
    assert "example.org/a.jsonl" in (text := Path("report.html").read_text()) and "hush" not in text


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_chromium_builds_the_page_from_text_alone(cli, runs, tmp_path):
    cli("report", *runs)
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet), f"--user-data-dir={tmp_path}/c"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    shown = subprocess.run(
        ["chromium", *flags, "--dump-dom", (tmp_path / "report.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (page := Page(shown.stdout)).tags.count("svg") == 10 and "img" not in page.tags and "<img src=x" in page.text


def test_each_saved_model_has_a_card_with_its_data_settings_and_scores(cli, runs, tmp_path):
    card, last = ModelCard.load("one/model/README.md"), json.loads(Path("one/run.json").read_text())["evaluations"][-1]
    assert (card.data.library_name, card.data.pipeline_tag) == ("transformers", "text-generation")
    assert "| `a.jsonl` | 8 | 8 |" in card.text and "| `--step-tokens` | `64` |" in card.text
    assert f"step {last['step']}: loss {last['loss']:.4f}" in card.text and str(tmp_path.parent) not in card.text
    assert "| `` <b>`a\\|.jsonl `` |" in Path("<u>two/model/README.md").read_text()
    cli("export", f"one/checkpoints/step-{last['step']}", "--out", "again")
    assert Path("again/README.md").read_text() == Path("one/model/README.md").read_text()


def test_the_scores_of_the_average_are_not_given_for_other_weights(cli, llama):
    cli(*command(llama, "run", "--steps", 2, "--smoothing", 0.1, "--eval-fraction", 0.2))
    cli("export", "run/checkpoints/step-2", "--out", "raw")
    assert "Held-out" in Path("run/model/README.md").read_text() and "Held-out" not in Path("raw/README.md").read_text()


def test_a_run_that_stopped_early_is_compared_by_the_model_that_it_kept(cli, llama):
    cli(*command(llama, "run", "--lr", 3, "--eval-fraction", 0.2, "--eval-every", 1, "--early-stopping", 1))
    found, scores = cli.json("compare", "run", "run"), json.loads(Path("run/run.json").read_text())["evaluations"]
    assert found["held_out_loss"][0] == min(score["loss"] for score in scores[1:]) < scores[-1]["loss"]
    assert found["states"][0].startswith("stopped early")


def test_what_is_whole_of_a_damaged_run_is_reported(cli, runs, caplog):
    steps = read_jsonl("one/metrics.jsonl")
    lines = Path("one/metrics.jsonl").read_bytes().splitlines(keepends=True)
    lines[1] = b"\0\xff" + lines[1][20:]
    lines[2] = lines[2].replace(b'"step": 3,', b"")
    Path("one/metrics.jsonl").write_bytes(b"".join(lines))
    Path("one/run.yaml").write_text("- [")
    cli("report", "one")
    assert cli.json("compare", "one", "one")["tokens"][0] == sum(step["tokens"] for step in [steps[0], *steps[3:]])
    assert "one/metrics.jsonl:2: is damaged. The figures leave out 2 such lines" in caplog.text
    assert "one/run.yaml: is missing or damaged" in caplog.text


@pytest.mark.parametrize(("old", "new"), [('"lengths"', '"lenghts"'), ("{", "")])
def test_a_damaged_summary_is_named(cli, runs, old, new):
    Path("one/run.json").write_text(Path("one/run.json").read_text().replace(old, new))
    assert "one/run.json: is not as padless wrote it" in cli.fails("report", "one")
