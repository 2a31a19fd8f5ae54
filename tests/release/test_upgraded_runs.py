"""The first release's configs start runs, and its runs keep the objective and the files that they began with."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import padless
from padless.cli.flags import read_command
from padless.tasks.registry import find_task
from padless.training.checks import check_training
from tests.release.record import COMMON, TRANSLATOR, ids_of
from tests.release.recorded import RELEASED
from tests.runs import broken_off, column, edit_checkpoint
from tests.support import documents, jsonl, save_model

pytestmark = pytest.mark.usefixtures("released")
STREAM = ["train", "--model", "llama", *COMMON.split(), "--stream", "--out", "run"]


def as_format_1(run, step):
    """Make a run that was begun today look as if the first release had begun it."""
    with edit_checkpoint(f"{run}/checkpoints/step-{step}") as content:
        content["format"] = 1
        del content["stores"], content["definition"]["fitted"], content["definition"]["balance"]
    summary = json.loads(Path(run, "run.json").read_bytes())
    Path(run, "run.json").write_text(json.dumps(summary | {"padless_run": 1, "definition": content["definition"]}))


def check_starts_a_run(file):
    config = read_command(["train", file, "--out", "other"])[1]
    check_training(config, find_task(config.task).configured(config), Path("cache"))


@pytest.mark.parametrize("name", [*RELEASED["runs"], "finished"])
def test_a_runs_yaml_starts_another_run_and_so_does_the_yaml_of_that(cli, name):
    cli("train", f"runs/{name}/run.yaml", "--out", "new", "--steps", 1)
    assert Path("new/run.yaml").read_text().startswith("format: 2\n")
    check_starts_a_run("new/run.yaml")


def test_the_yaml_of_a_resumed_run_and_of_a_fork_start_runs(cli):
    cli("train", "runs/chats/run.yaml", "--out", "fork", "--from-checkpoint", "runs/chats/checkpoints/step-3")
    assert column("loss", "fork") == pytest.approx(RELEASED["runs"]["chats"]["losses"][3:], rel=1e-5)
    cli("train", "runs/chats/run.yaml")
    check_starts_a_run("fork/run.yaml")
    check_starts_a_run("runs/chats/run.yaml")


def test_a_vocabularys_size_beside_its_file_is_refused_unless_an_importer_of_format_1_printed_it(cli):
    Path("vocab.json").write_text(json.dumps({"</s>": 0, "<unk>": 1, "red": 2}))
    data = {"source": "a.en", "target": "a.de", "pretokenized": True, "vocabs": ["vocab.json"], "vocab_size": 2**30}
    tree = {"task": "translation", "model": "transformer-tiny", "data": data, "plan": {"steps": 1}, "out": "run"}
    Path("written.yaml").write_text(yaml.safe_dump(tree))
    Path("imported.yaml").write_text(yaml.safe_dump(tree | {"format": 1}))
    assert "--vocab-size would do nothing" in cli.fails("train", "written.yaml")
    cli("train", "imported.yaml", "--model-config", *TRANSLATOR.split())


def test_a_mixture_of_experts_goes_on_and_is_forked_without_a_balance_loss(cli, caplog):
    """At a rate of 0, the steps that follow are those of a model whose config asks for no such loss."""
    flags = ["--data", "documents.jsonl", *COMMON.split(), "--lr", 0, "--steps", 2]
    cli("train", "--model", save_model("plain", "mixtral"), *flags, "--out", "expected")
    model = save_model("balanced", "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    command = ["train", "--model", model, *flags]
    broken_off(*command, "--out", "run", after=1)
    as_format_1("run", 1)
    cli(*command, "--out", "fork", "--from-checkpoint", "run/checkpoints/step-1")
    cli(*command, "--out", "run")
    expected = column("loss", "expected")
    assert column("loss")[0] > expected[0] + 0.1
    assert [column("loss")[1], *column("loss", "fork")] == pytest.approx([expected[1]] * 2, rel=1e-5)
    assert "without the balance loss" in caplog.text


@pytest.fixture
def splits():
    """The files of a folder that the first release read, in its order. It passed over the README."""
    Path("f").mkdir()
    Path("f/README.md").write_text("About the data.")
    for number, name in enumerate(("old.jsonl.orig", "test.jsonl", "train.jsonl")):
        jsonl(f"f/{name}", documents([5 + number + n for n in range(12)]))
    return ["f/old.jsonl.orig", "f/test.jsonl", "f/train.jsonl"]


def test_a_stream_goes_on_with_the_files_that_it_began_with(cli, caplog, splits):
    flags = [*STREAM, "--format", "jsonl", "--data"]
    cli(*flags, *splits, "--out", "expected")
    broken_off(*flags, *splits, after=2, every=2)
    as_format_1("run", 2)
    shutil.copytree("run", "changed")
    cli(*flags, "f")
    assert column("loss") == column("loss", "expected")
    assert "a new one would not read f/old.jsonl.orig, f/test.jsonl" in caplog.text

    Path("f/test.jsonl").unlink()
    message = cli.fails(*flags, "f", "--out", "changed")
    assert "its stream began with other files" in message
    assert "--from-checkpoint changed/checkpoints/step-2" in message
    cli(*flags, "f", "--out", "fork", "--from-checkpoint", "changed/checkpoints/step-2")
    assert "the fork reads its data from its start" in caplog.text


def test_a_streams_state_leads_back_to_the_files_that_it_began_with(splits):
    settings = {"tokenizer": "llama", "format": "jsonl", "max_length": 24, "step_tokens": 64}
    first, second = padless.Stream(splits, **settings), padless.Stream("f", **settings)
    steps = iter(first)
    next(steps)
    second.load_state_dict(first.state_dict())
    assert ids_of(second) == ids_of(steps)


def test_a_fork_does_not_train_on_a_file_of_its_parent_that_it_is_scored_on(cli):
    Path("f").mkdir()
    jsonl("f/a.jsonl", documents(range(5, 20)))
    jsonl("f/b.jsonl", documents(range(20, 25)))
    flags = ["train", "--model", "llama", "--data", "f", *COMMON.split(), "--steps", 2]
    broken_off(*flags, "--out", "run", after=1)
    cli(*flags, "--eval-data", "f/b.jsonl", "--out", "fork", "--from-checkpoint", "run/checkpoints/step-1")
    assert json.loads(Path("fork/run.json").read_bytes())["data"]["ledger"]["records_kept"] == 15
