"""What a second command makes of a run: the same one, a longer one, a fork, or a refusal."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from padless import api
from padless.cli.flags import read_command
from padless.config import defaults
from padless.preparing import prepare
from padless.store.shards import Shard
from padless.training import checkpoints
from tests.support import documents, jsonl, load, read_jsonl, save_model, sentence

RECORDS = documents([30, 2, 9, 17, 1, 12, 5, 21])  # Three steps of about 35 tokens.


@pytest.fixture
def command(llama):
    flags = ("--step-tokens", 40, "--device", "cpu", "--precision", "fp32")
    return ["train", "--model", llama, "--data", jsonl("a.jsonl", RECORDS), "--out", "run", *flags]


def broken_off(*arguments, after):
    events = api.train(read_command([*map(str, arguments), "--save-every", "1"])[1]).events
    next(event for event in events if event.step == after)
    events.close()


def weights(folder="run/model"):
    return Path(folder, "model.safetensors").read_bytes()


def column(name, out="run"):
    return [line[name] for line in read_jsonl(f"{out}/metrics.jsonl")]


def saved():
    return sorted(int(path.name[5:]) for path in Path("run/checkpoints").iterdir())


def test_a_checkpoint_holds_only_safetensors_and_text_and_exports_to_the_model(cli, command):
    cli(*command)
    folder = Path("run/checkpoints/step-3")
    assert {file.suffix for file in folder.rglob("*") if file.is_file()} <= {".safetensors", ".json", ".jinja", ".md"}
    assert json.loads((folder / "checkpoint.json").read_text())["format"] == 2
    cli("export", folder, "--out", "exported")
    for file in Path("run/model").iterdir():
        assert Path("exported", file.name).read_bytes() == file.read_bytes()
    assert "already holds something" in cli.fails("export", folder, "--out", "exported")
    assert "Did you mean run/checkpoints/step-3?" in cli.fails("export", "run", "--out", "other")
    assert "padless export" in cli.fails("generate", "--model", folder)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_neox", "gemma2"])
def test_an_export_has_the_stock_names_in_the_precision_asked(cli, command, kind):
    cli(*command, "--model", save_model("start", kind), "--save-dtype", "bf16")
    cli("export", "run/checkpoints/step-3", "--out", "half")
    cli("export", "run/checkpoints/step-3", "--out", "full", "--save-dtype", "fp32")
    assert weights("half") == weights()
    assert json.loads(Path("full/config.json").read_text())["dtype"] == "float32"


def flip(file):
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "a flipped bit": lambda folder: flip(next(folder.glob("*.safetensors"))),
    "a missing first file": lambda folder: min(folder.glob("*.safetensors")).unlink(),
    "an empty last file": lambda folder: max(folder.glob("*.safetensors")).write_bytes(b""),
    "a stray file": lambda folder: (folder / "other.safetensors").touch(),
    "no manifest": lambda folder: (folder / "checkpoint.json").unlink(),
    "a cut manifest": lambda folder: (folder / "checkpoint.json").write_text("{"),
    "an edited manifest": lambda folder: (file := folder / "checkpoint.json").write_text(
        file.read_text().replace('"step": 4', '"step": 5')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(cli, command, caplog, monkeypatch, damage):
    monkeypatch.setattr(checkpoints, "FILE_BYTES", 100_000)
    cli(*command, "--epochs", 2, "--out", "whole")
    broken_off(*command, "--epochs", 2, after=4)
    DAMAGE[damage](Path("run/checkpoints/step-4"))
    assert "from the checkpoint of step 3" in cli(*command, "--epochs", 2)
    assert "run/checkpoints/step-4: is damaged" in caplog.text
    assert (weights(), column("loss")) == (weights("whole/model"), column("loss", "whole"))


def test_with_no_whole_checkpoint_or_a_newer_format_nothing_starts_over(cli, command):
    broken_off(*command, after=1)
    file = Path("run/checkpoints/step-1/checkpoint.json")
    file.write_text(file.read_text().replace('"format": 2', '"format": 3'))
    assert "has format 3, and this padless reads 2" in cli.fails(*command)
    file.unlink()
    assert "No earlier one is left" in cli.fails(*command)


def test_the_last_the_best_and_the_milestones_are_kept(cli, command):
    held_out = jsonl("held.jsonl", [{"text": sentence(30, 99)}])
    flags = ("--steps", 40, "--lr", 0.02, "--eval-data", held_out, "--eval-every", 1)
    broken_off(*command, *flags, "--keep-every", 16, after=35)
    cli(*command, *flags, "--save-every", 3)
    scores = json.loads(Path("run/run.json").read_text())["evaluations"]
    best = min(scores, key=lambda score: score["loss"])["step"]
    assert ([score["step"] for score in scores], best in (0, 16, 32, 39, 40)) == (list(range(41)), False)
    assert saved() == sorted([best, 16, 32, 39, 40])


def test_a_resume_reads_no_earlier_token(cli, command, monkeypatch):
    broken_off(*command, after=2)
    read, span = [], Shard.span
    monkeypatch.setattr(Shard, "span", lambda self, *at: read.append(at[2]) or span(self, *at))
    cli(*command)
    assert sum(read) == column("tokens")[2]


def test_new_defaults_and_new_rules_of_encoding_do_not_block_a_run(cli, command, monkeypatch):
    cli(*command, "--out", "whole")
    broken_off(*command, after=1)
    monkeypatch.setattr(defaults, "MAX_LENGTH", 8)
    monkeypatch.setattr(prepare, "ENCODING_RULES", 99)
    monkeypatch.setattr(prepare, "build_shards", None)
    cli(*command)
    assert weights() == weights("whole/model")


def test_what_is_left_unsaid_is_kept_and_what_is_said_is_compared(cli, command):
    flags = ("--seed", 3, "--lr", 0.01, "--dropout", 0.1, "--micro-tokens", 20)
    cli(*command, *flags, "--out", "whole")
    broken_off(*command, *flags, after=1)
    message = cli.fails(*command, "--seed", 0)
    assert ("--seed was 3 and is now 0" in message, "--from-checkpoint run/checkpoints/step-1" in message) == (
        True,
        True,
    )
    assert "micro-batches of 20 tokens" in cli(*command)
    assert weights() == weights("whole/model")


def test_changed_data_is_refused_and_moved_or_vanished_data_is_not(cli, command, caplog):
    broken_off(*command, "--epochs", 2, after=1)
    jsonl("a.jsonl", RECORDS[::-1])
    assert "its data has changed" in cli.fails(*command)
    command[command.index("a.jsonl")] = jsonl("moved.jsonl", RECORDS)
    broken_off(*command, after=3)
    Path("moved.jsonl").unlink()
    cli(*command)
    assert ("with the store that it began with" in caplog.text, column("step")) == (True, [1, 2, 3, 4, 5, 6])


def test_a_lost_cache_is_prepared_again(cli, command):
    broken_off(*command, after=1)
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    assert "from the checkpoint of step 1" in cli(*command)


@pytest.mark.parametrize("more", [("--steps", 9), ("--epochs", 3)])
def test_a_finished_run_at_a_level_rate_is_extended(cli, command, more):
    command += ["--schedule", "constant", "--lr", 0.01, "--warmup-steps", 2]
    cli(*command, *more, "--out", "whole")
    cli(*command, "--steps", 4)
    assert "it has reached step 4" in cli.fails(*command, "--steps", 3)
    cli(*command, *more)
    assert (weights(), column("step")) == (weights("whole/model"), list(range(1, 10)))
    assert "already finished" in cli(*command)


def test_a_run_is_extended_before_its_rate_decays_and_forked_after(cli, command):
    command += ["--schedule", "wsd", "--lr", 0.01, "--decay-steps", 3, "--keep-every", 4]
    cli(*command, "--steps", 12, "--out", "whole")
    broken_off(*command, "--steps", 6, after=3)
    cli(*command, "--steps", 8)
    assert column("lr") == pytest.approx([0.01] * 5 + [0.0075, 0.005, 0.0025])
    assert "its rate has begun to decay" in cli.fails(*command, "--steps", 12)
    fork = (*command, "--steps", 12, "--out", "fork", "--from-checkpoint", "run/checkpoints/step-4")
    broken_off(*fork, after=6)
    shutil.rmtree("run")
    cli(*fork)
    assert (weights("fork/model"), column("step", "fork")) == (weights("whole/model"), list(range(5, 13)))


def test_a_fork_may_skip_steps_change_the_rate_or_take_other_data(cli, command):
    cli(*command, "--epochs", 3, "--keep-every", 2)
    fork = ("--from-checkpoint", "run/checkpoints/step-2")
    cli(*command, *fork, "--out", "skipped", "--skip-steps", 2, "--lr", 0)
    assert column("tokens", "skipped") == column("tokens")[4:]
    cli("export", fork[1], "--out", "at-2")
    assert weights("skipped/model") == weights("at-2")
    assert "No step is left" in cli.fails(*command, *fork, "--out", "none", "--steps", 2)
    assert '--optimizer was "adamw"' in cli.fails(*command, *fork, "--out", "none", "--optimizer", "momentum")
    command[command.index("a.jsonl")] = jsonl("b.jsonl", documents([19] * 4))
    cli(*command, *fork, "--out", "other", "--epochs", 1)
    assert (column("step", "other"), column("tokens", "other")) == ([3, 4], [40, 40])


def test_weights_that_text_never_reaches_are_left_alone_across_a_resume(cli, command):
    start = save_model("start", "gpt2", add_cross_attention=True)
    broken_off(*command, "--model", start, "--weight-decay", 0.5, "--lr", 0.01, after=1)
    cli(*command, "--model", start)
    before, after = load(start).state_dict(), load("run/model").state_dict()
    assert all(torch.equal(before[name], after[name]) == ("cross" in name) for name in before)


def test_metrics_that_a_full_disk_refused_are_written_later(command, monkeypatch):
    events, opening = api.train(read_command([*map(str, command)])[1]).events, Path.open
    next(events)
    with monkeypatch.context() as full:
        full.setattr(
            Path, "open", lambda path, *a, **k: opening(Path("/dev/full") if "metrics" in path.name else path, *a, **k)
        )
        next(events)
    list(events)
    assert column("step") == [1, 2, 3]


def test_too_little_disk_is_refused_before_the_first_step(cli, command, monkeypatch, caplog):
    free, one = shutil.disk_usage("."), 12 * load(command[2]).num_parameters()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free._replace(free=one))
    assert ("--keep-last 0" in cli.fails(*command), Path("run").exists()) == (True, False)
    cli(*command, "--keep-last", 0, "--out", "bare")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free._replace(free=2 * one))
    cli(*command)
    assert ("saves may fail" in caplog.text, Path("bare/checkpoints").exists()) == (True, False)


def test_milestones_outlive_a_new_interval_and_a_damaged_checkpoint_displaces_none(cli, command):
    command += ["--schedule", "constant"]
    cli(*command, "--steps", 14, "--keep-every", 4, "--save-every", 13)
    flip(next(Path("run/checkpoints/step-14").glob("*.safetensors")))
    cli(*command, "--steps", 16, "--keep-every", 100)
    assert saved() == [4, 8, 12, 13, 16]


def test_a_fork_that_cools_down_begins_at_its_parents_rate(cli, command):
    command += ["--schedule", "wsd", "--lr", 0.01, "--warmup-steps", 0]
    broken_off(*command, "--steps", 1000, after=2)
    for slash in ("", "/"):
        cli(*command, "--steps", 5, "--out", "cooled", "--from-checkpoint", f"run/checkpoints/step-2{slash}")
    assert column("lr", "cooled") == pytest.approx([0.0075, 0.005, 0.0025])


def test_habits_are_remembered_and_an_extension_can_be_taken_back(cli, command):
    del command[-2:]
    habits = (
        "--precision",
        "fp16",
        "--loss-scale",
        128,
        "--fixed-loss-scale",
        "--eval-fraction",
        0.2,
        "--eval-every",
        2,
    )
    cli(*command, "--steps", 2, "--schedule", "constant", *habits)
    assert "Stopped by --time-limit" in cli(*command, "--steps", 9999, "--time-limit", "0s")
    assert "Held-out at step 4" in cli(*command, "--steps", 5, "--activation-checkpointing")
    assert (column("loss_scale"), "precision: fp16" in Path("run/run.yaml").read_text()) == ([128] * 5, True)


def test_a_copied_runs_config_does_not_train_the_original(cli, command):
    cli(*command)
    shutil.copytree("run", "copy")
    assert "already finished" in cli("train", "run/run.yaml")
    assert "Say which with --out" in cli.fails("train", "copy/run.yaml")
