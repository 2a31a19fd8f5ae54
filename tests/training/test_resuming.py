"""What a second command makes of a run: the same one, a longer one, a fork, or a refusal."""

import json
import math
import os
import resource
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from padless import Callback
from padless.config import defaults
from padless.data.preparing import prepare
from padless.data.store.shards import Shard
from padless.distributed.ranks import Ranks
from padless.files.folders import open_folder
from padless.training import checkpoints
from padless.training.folder import RunFolder
from tests.runs import (
    FP32,
    RECORDS,
    StopAfter,
    broken_off,
    column,
    copy_here,
    saved,
    shared_folder,
    small_run,
    succeed,
    trainer_of,
    weights,
)
from tests.support import Recorder, documents, jsonl, load, save_model, sentence

LEVEL = ("--schedule", "constant", "--lr", 0.01, "--warmup-steps", 2)


@pytest.fixture
def command(llama):
    return small_run(llama)


@pytest.fixture(scope="module")
def made(llama, tmp_path_factory):
    with shared_folder(tmp_path_factory) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "FILE_BYTES", 100_000)
        command = small_run(llama)
        succeed(*command, *LEVEL, "--epochs", 2, "--out", "whole")
        broken_off(*command, *LEVEL, "--epochs", 2, after=4)
        succeed(*command, *LEVEL, "--steps", 2, "--out", "short")
    return folder


@pytest.fixture
def runs(made):
    """At a level rate: `whole` has finished its 6 steps, `run` has saved 3 and 4 of them, and `short` ended at 2."""
    copy_here(made)


def test_a_checkpoint_holds_only_safetensors_and_text_and_exports_to_the_model(cli, runs):
    folder = Path("whole/checkpoints/step-6")
    assert {file.suffix for file in folder.rglob("*") if file.is_file()} <= {".safetensors", ".json", ".jinja", ".md"}
    assert json.loads((folder / "checkpoint.json").read_text())["format"] == 2
    cli("export", folder, "--out", "exported")
    for file in Path("whole/model").iterdir():
        assert Path("exported", file.name).read_bytes() == file.read_bytes()
    assert "already holds something" in cli.fails("export", folder, "--out", "exported")
    assert "Did you mean run/checkpoints/step-4?" in cli.fails("export", "run", "--out", "other")
    assert "padless export" in cli.fails("generate", "--model", folder)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_neox", "gemma2"])
def test_an_export_has_the_stock_names_in_the_precision_asked(cli, command, kind):
    cli(*command, "--model", save_model("start", kind), "--save-dtype", "bf16", "--steps", 1)
    cli("export", "run/checkpoints/step-1", "--out", "half")
    cli("export", "run/checkpoints/step-1", "--out", "full", "--save-dtype", "fp32")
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
def test_damage_to_a_checkpoint_is_found(runs, damage):
    DAMAGE[damage](Path("run/checkpoints/step-4"))
    with pytest.raises(checkpoints.Damaged, match="run/checkpoints/step-4: is damaged"):
        checkpoints.read(open_folder("run", Path()), "checkpoints/step-4", Ranks())


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(cli, command, runs, caplog):
    DAMAGE["no manifest"](Path("run/checkpoints/step-4"))
    assert "from the checkpoint of step 3" in cli(*command)
    assert "run/checkpoints/step-4: is damaged" in caplog.text
    assert (weights(), column("loss")) == (weights("whole/model"), column("loss", "whole"))


def test_with_no_whole_checkpoint_or_a_newer_format_nothing_starts_over(cli, command, runs):
    shutil.rmtree("run/checkpoints/step-3")
    file = Path("run/checkpoints/step-4/checkpoint.json")
    file.write_text(file.read_text().replace('"format": 2', '"format": 3'))
    assert "has format 3, and this padless reads 2" in cli.fails(*command)
    file.unlink()
    assert "No earlier one is left" in cli.fails(*command)


def test_the_stored_fields_keep_their_names(runs):
    """As docs/reference/stored-formats.md has them. To rename one, raise the format and migrate the old one."""
    checkpoint = json.loads(Path("run/checkpoints/step-4/checkpoint.json").read_text())
    summary = json.loads(Path("run/run.json").read_text())
    assert (checkpoint["format"], summary["padless_run"], summary["earlier_model"]) == (2, 2, None)
    assert " ".join(checkpoint) == "format definition machine progress metrics_bytes checksums stores lora checksum"
    assert " ".join(checkpoint["definition"]) == "options inputs steps first_step offset fitted balance"
    assert checkpoint["stores"]["training"].keys() >= {"folder", "key", "sources"}
    assert (checkpoint["stores"], checkpoint["definition"]) == (summary["stores"], summary["definition"])


@pytest.mark.parametrize("content", [None, "", '{"padless_run": 2}'])
def test_a_run_that_has_lost_its_summary_goes_on_from_its_own_store(cli, command, made, runs, monkeypatch, content):
    Path("run/run.json").unlink() if content is None else Path("run/run.json").write_text(content)
    monkeypatch.setattr(prepare, "build_shards", None)  # This test's cache is empty, so only the pin finds the store.
    command[command.index("a.jsonl")] = made / "a.jsonl"
    cli(*command)
    assert (weights(), column("loss")) == (weights("whole/model"), column("loss", "whole"))


def cut(file):
    file.write_bytes(file.read_bytes()[:-5])


def add_and_edit_files(model):
    (model / "my.gguf").write_text("mine")
    (model / "results.json").write_text('{"a": 1}\n{"a": 2}\n')
    (model / "README.md").write_text("---\n")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": 7}))
    (model / "generation_config.json").write_text((model / "generation_config.json").read_text().rstrip())


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model/model.safetensors", cut),
        ("model/config.json", cut),
        ("model/config.json", Path.unlink),
        ("model/chat_template.jinja", cut),
        ("model/tokenizer.json", Path.unlink),
        ("run.json", cut),
    ],
)
def test_a_finished_runs_damaged_file_is_written_again(cli, command, runs, caplog, name, damage):
    add_and_edit_files(Path("short/model"))
    model = {file: file.read_bytes() for file in Path("short/model").iterdir()}
    damage(Path("short", name))
    cli(*command, "--out", "short")
    assert f"short/{name}: is missing or damaged" in caplog.text
    assert {file: file.read_bytes() for file in model} == model
    assert json.loads(Path("short/run.json").read_text())["earlier_model"] is None


def test_a_users_files_and_edits_are_no_damage_and_outlive_the_repair_of_an_adapter(cli, command, caplog):
    command += ["--steps", 1, "--lora-rank", 2, "--model-config", "rms_norm_eps=1e-5"]
    cli(*command)
    add_and_edit_files(Path("run/model"))
    add_and_edit_files(Path("run/adapter"))
    flip(Path("run/model/model.safetensors"))
    before = {file: file.read_bytes() for name in ("model", "adapter") for file in Path("run", name).iterdir()}
    assert "already finished" in cli(*command)
    Path("run/adapter/adapter_model.safetensors").unlink()
    cut(Path("run/adapter/adapter_config.json"))
    cli(*command)
    assert "run/adapter/adapter_config.json: is missing or damaged" in caplog.text
    assert {file: file.read_bytes() for file in before} == before
    assert "already finished" in cli(*command)

    shutil.rmtree("run/model")
    shutil.rmtree("run/checkpoints")
    assert "move run/adapter away" in cli.fails(*command)


def test_an_extension_keeps_a_users_files_and_none_of_the_earlier_weights(cli, command, runs, caplog):
    model = load("short/model")
    Path("short/model/model.safetensors").unlink()
    model.save_pretrained("short/model", max_shard_size="20KB")
    add_and_edit_files(Path("short/model"))
    assert "already finished" in cli(*command, "--out", "short")
    cli(*command, "--out", "short", "--steps", 6)
    extended, whole = ({file.name for file in Path(run, "model").iterdir()} for run in ("short", "whole"))
    assert extended == whole | {"my.gguf", "results.json"}
    assert weights("short/model") == weights("whole/model")
    assert "weights of step 6" in Path("short/model/README.md").read_text()
    assert "still holds your my.gguf, results.json" in caplog.text


@pytest.mark.parametrize("name", ["model/model.safetensors", "model/config.json", "run.json"])
def test_without_a_checkpoint_it_is_named_and_nothing_is_overwritten(cli, command, runs, name):
    shutil.rmtree("short/checkpoints")
    Path("short", name).unlink() if name == "model/config.json" else cut(Path("short", name))
    before = weights("short/model")
    assert f"short/{name}: is missing or damaged, and the run has no checkpoint" in cli.fails(
        *command, "--out", "short"
    )
    assert weights("short/model") == before


@contextmanager
def files_of_at_most(size):
    """The kernel refuses the rest of a write, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_fills_in_the_last_export_loses_neither_model(cli, command, runs, monkeypatch):
    command += ["--out", "short", "--epochs", 2]
    before = weights("short/model")
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_model", files_of_at_most(50_000)(RunFolder.write_model))
        message = cli.fails(*command)
    assert "short/model: File too large" in message
    assert "from the checkpoint of step 6" in message
    assert weights("short/model") == before
    cli(*command)
    assert weights("short/model") == weights("whole/model")


def test_a_disk_that_fills_with_a_new_tokenizer_is_named(cli, runs):
    with files_of_at_most(2000):
        message = cli.fails("tokenizer", "train", "--data", "a.jsonl", "--out", "new", "--vocab-size", 300)
    assert ("new: File too large" in message, Path("new").exists()) == (True, False)


def test_the_last_the_best_and_the_milestones_are_kept(cli, command):
    held_out = jsonl("held.jsonl", [{"text": sentence(30, 99)}])
    flags = ("--steps", 40, "--lr", 0.02, "--eval-data", held_out, "--eval-every", 1)
    broken_off(*command, *flags, "--keep-every", 16, after=35, every=35)
    cli(*command, *flags, "--save-every", 3)
    scores = json.loads(Path("run/run.json").read_text())["evaluations"]
    best = min(scores, key=lambda score: score["loss"])["step"]
    assert ([score["step"] for score in scores], best in (0, 16, 32, 39, 40)) == (list(range(41)), False)
    assert saved() == sorted([best, 16, 32, 39, 40])


def test_a_resume_reads_no_earlier_token(cli, command, runs, monkeypatch):
    read, span = [], Shard.span
    monkeypatch.setattr(Shard, "span", lambda self, *at: read.append(at[2]) or span(self, *at))
    cli(*command)
    assert sum(read) == sum(column("tokens")[4:])


def test_new_defaults_and_new_rules_of_encoding_do_not_block_a_run(cli, command, made, monkeypatch):
    broken_off(*command, *LEVEL, "--epochs", 2, after=1)
    monkeypatch.setattr(defaults, "MAX_LENGTH", 8)
    monkeypatch.setattr(prepare, "ENCODING_RULES", 99)
    monkeypatch.setattr(prepare, "build_shards", None)
    cli(*command)
    assert weights() == weights(made / "whole/model")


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


def test_changed_data_is_refused_and_moved_or_vanished_data_is_not(cli, command, runs, caplog):
    jsonl("a.jsonl", RECORDS[::-1])
    assert "its data has changed" in cli.fails(*command)
    command[command.index("a.jsonl")] = jsonl("moved.jsonl", RECORDS)
    broken_off(*command, after=5)
    Path("moved.jsonl").unlink()
    cli(*command)
    assert ("with the store that it began with" in caplog.text, column("step")) == (True, [1, 2, 3, 4, 5, 6])


def test_a_lost_cache_is_prepared_again(cli, command):
    broken_off(*command, after=1)
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    assert "from the checkpoint of step 1" in cli(*command)


def test_a_finished_run_is_extended_and_keeps_its_model_and_checkpoint_until_the_new_end(cli, command, runs):
    command += ["--out", "short"]
    before = weights("short/model")
    assert "it has reached step 2" in cli.fails(*command, "--steps", 1)
    broken_off(*command, "--steps", 6, "--keep-last", 1, after=4)
    assert (weights("short/model"), saved("short")) == (before, [2, 4])
    assert cli.json("compare", "short", "whole")["states"][0] == "unfinished at step 4 of 6"
    cli(*command)
    assert (weights("short/model"), saved("short")) == (weights("whole/model"), [6])
    assert column("step", "short") == [1, 2, 3, 4, 5, 6]
    assert "already finished" in cli(*command)


def test_a_run_is_extended_before_its_rate_decays_and_forked_after(cli, command):
    command += ["--schedule", "wsd", "--lr", 0.01, "--decay-steps", 3, "--keep-every", 4]
    cli(*command, "--steps", 12, "--out", "whole")
    broken_off(*command, "--steps", 6, after=3)
    cli(*command, "--steps", 8)
    assert column("lr") == pytest.approx([0.01] * 5 + [0.0075, 0.005, 0.0025])
    assert "rate has begun to decay" in cli.fails(*command, "--steps", 12)
    fork = (*command, "--steps", 12, "--out", "fork", "--from-checkpoint", "run/checkpoints/step-4")
    broken_off(*fork, after=6)
    shutil.rmtree("run")
    cli(*fork)
    assert (weights("fork/model"), column("step", "fork")) == (weights("whole/model"), list(range(5, 13)))


def test_a_fork_may_skip_steps_change_the_rate_or_take_other_data(cli, command, runs):
    fork = ("--from-checkpoint", "run/checkpoints/step-3")
    cli(*command, *fork, "--out", "skipped", "--skip-steps", 1, "--lr", 0)
    assert column("tokens", "skipped") == column("tokens", "whole")[4:]
    cli("export", fork[1], "--out", "at-3")
    assert weights("skipped/model") == weights("at-3")
    assert "No step is left" in cli.fails(*command, *fork, "--out", "none", "--steps", 2)
    assert '--optimizer was "adamw"' in cli.fails(*command, *fork, "--out", "none", "--optimizer", "momentum")
    jsonl("a.jsonl", documents([19] * 4))
    command.remove("--step-tokens"), command.remove(40)  # It was given to the parent, so it holds.
    cli(*command, *fork, "--out", "other", "--epochs", 1)
    assert (column("step", "other"), column("tokens", "other")) == ([4, 5], [40, 40])


def test_a_fork_fits_its_defaults_to_new_data_and_says_its_true_rate(cli, llama):
    command = ["train", "--model", llama, *FP32]
    parent = ("--data", jsonl("short.jsonl", documents([9] * 6)))
    cli(*command, *parent, "--lr", 0.01, "--keep-every", 4, "--out", "run")
    fork = ("--from-checkpoint", "run/checkpoints/step-4")
    printed = cli(*command, *fork, "--data", jsonl("long.jsonl", documents([49] * 2)), "--out", "fork")
    assert (column("step", "fork"), column("tokens", "fork")) == ([5, 6], [50, 50])
    rate = 0.01 * (0.1 + 0.9 * (1 + math.cos(math.pi * 4 / 5)) / 2)  # Step 5, on a cosine from step 1 to step 6.
    assert (f"rate {rate:.3g} " in printed, column("lr", "fork")[0]) == (True, pytest.approx(rate))
    longer = Recorder()
    trainer_of(*command, *fork, *parent, "--epochs", 999, "--out", "longer", callbacks=[longer, StopAfter(5)]).fit()
    assert longer.run.config.plan.step_tokens == 10
    assert longer.run.resolved.identity.offset == 0  # On the same data it keeps its order.


def test_the_advice_to_fork_can_be_pasted_into_a_shell(cli, command, runs):
    Path("run").rename("my $(id) run")
    message = cli.fails(*command, "--out", "my $(id) run", "--seed", 1)
    assert shlex.split(message.partition("--from-checkpoint")[2]) == ["my $(id) run/checkpoints/step-4"]
    assert "'my $(id) run/" in message


def test_weights_that_text_never_reaches_are_left_alone_across_a_resume(cli, command):
    start = save_model("start", "gpt2", add_cross_attention=True)
    broken_off(*command, "--model", start, "--weight-decay", 0.5, "--lr", 0.01, after=1)
    cli(*command, "--model", start)
    before, after = load(start).state_dict(), load("run/model").state_dict()
    assert all(torch.equal(before[name], after[name]) == ("cross" in name) for name in before)


def test_metrics_that_a_full_disk_refused_are_written_later(command, monkeypatch):
    opening = Path.open

    def open_full(path, *arguments, **keywords):
        return opening(Path("/dev/full") if "metrics" in path.name else path, *arguments, **keywords)

    class FullInStep2(Callback):
        def on_step_end(self, trainer, metrics):
            monkeypatch.setattr(Path, "open", open_full if trainer.step == 1 else opening)
            if trainer.step == 2:
                assert column("step") == [1]

    trainer_of(*command, callbacks=[FullInStep2()]).fit()
    assert column("step") == [1, 2, 3]


def test_too_little_disk_is_refused_before_the_first_step(cli, command, monkeypatch, caplog):
    free, one = shutil.disk_usage("."), 12 * load(command[2]).num_parameters()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free._replace(free=one))
    assert ("--keep-last 0" in cli.fails(*command), Path("run").exists()) == (True, False)
    cli(*command, "--keep-last", 0, "--out", "bare")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free._replace(free=one // 6))
    for keep_last in (0, 2):
        message = cli.fails(*command, "--keep-last", keep_last)
        assert ("--keep-last" in message, "Free " in message) == (False, True)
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


def test_a_copied_runs_config_does_not_train_the_original(cli, runs):
    shutil.copytree("whole", "copy")
    assert "already finished" in cli("train", "whole/run.yaml")
    assert "Say which with --out" in cli.fails("train", "copy/run.yaml")
