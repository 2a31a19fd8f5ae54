"""Runs, stores and models on an S3 server."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

from padless.files import folders
from padless.training import checkpoints
from tests import faults
from tests.processes import run, start
from tests.runs import small_run
from tests.support import documents, examples, jsonl

FLAGS = ("--lr", 0.01, "--steps", 4, "--step-tokens", 40, "--device", "cpu", "--precision", "fp32")


@pytest.fixture
def command(s3, llama, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # Or the driver's own retries would hide ours.
    s3.files.put(jsonl("a.jsonl", documents([30, 2, 9, 17, 1, 12, 5, 21])), f"{s3.url}/a.jsonl")
    s3.files.put(str(llama), f"{s3.url}/start", recursive=True)
    return ["train", "--model", f"{s3.url}/start", "--data", f"{s3.url}/a.jsonl", *FLAGS]


def outcome(read, out):
    lines = map(json.loads, read(f"{out}/metrics.jsonl").splitlines())
    return [(line["step"], line["loss"]) for line in lines], read(f"{out}/model/model.safetensors")


def unbroken(model, *flags, **layout):
    run("train", "--model", model, "--data", "a.jsonl", *FLAGS, *flags, "--out", "whole", **layout)
    return outcome(lambda name: Path(name).read_bytes(), "whole")


def saved(s3):
    return sorted(name.rpartition("/")[2] for name in s3.files.ls(f"{s3.url}/run/checkpoints"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "flags"), [({}, ()), pytest.param({"ranks": 2, "hosts": 2}, ("--shard",), marks=pytest.mark.slow)]
)
def test_killed_mid_upload_it_resumes_on_empty_disks_without_tokenizing(s3, llama, command, layout, flags):
    command += ["--eval-data", f"{s3.url}/a.jsonl", *flags]
    expected, uploading, killed = unbroken(llama, *flags, **layout), threading.Event(), threading.Event()

    def hold(method, path):
        if method == "PUT" and "/step-2/about/" in path and not killed.is_set():
            uploading.set()
            killed.wait(60)
            return 500

    s3.before = hold
    job = start(*command, "--out", f"{s3.url}/run", "--save-every", 1, **layout)
    job.until(uploading.is_set)
    job.kill()
    killed.set()
    assert saved(s3) == ["step-1", "step-2"]
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    os.environ["XDG_CACHE_HOME"] += "-elsewhere"
    printed = run(*command, "--out", f"{s3.url}/run", "--save-every", 3, before=faults.never_tokenizes, **layout)
    assert ("in use elsewhere" in printed, "from the checkpoint of step 1" in printed) == (True, True)
    assert (outcome(s3.files.cat, f"{s3.url}/run"), saved(s3)[-2:]) == (expected, ["step-3", "step-4"])


@pytest.mark.slow
def test_a_server_that_fails_is_retried_and_one_that_is_down_stops_no_step(
    s3, llama, command, cli, caplog, monkeypatch
):
    expected, failed = unbroken(llama), set()

    def fail(method, path):
        if method == "PUT" and ("/step-2/" in path or (path.endswith("safetensors") and path not in failed)):
            failed.add(path)
            return 507

    s3.before = fail
    monkeypatch.setattr(folders, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    cli(*command, "--out", f"{s3.url}/run", "--save-every", 2)
    assert (caplog.text.count("could not be saved"), "step 2 could not" in caplog.text) == (1, True)
    assert outcome(s3.files.cat, f"{s3.url}/run") == expected
    cli("export", f"{s3.url}/run/checkpoints/step-4", "--out", f"{s3.url}/exported")
    assert s3.files.cat(f"{s3.url}/exported/model.safetensors") == expected[1]
    s3.files.pipe(f"{s3.url}/run/model/model.safetensors", expected[1][:-5])
    cli(*command, "--out", f"{s3.url}/run")
    assert outcome(s3.files.cat, f"{s3.url}/run") == expected
    assert "already finished" in cli(*command, "--out", f"{s3.url}/run")


@pytest.mark.slow
def test_a_live_run_on_another_host_keeps_its_folder(s3, command, cli):
    job = start(*command, "--steps", 10**5, "--out", f"{s3.url}/run", before=faults.quick_leases)
    job.until(lambda: s3.files.exists(f"{s3.url}/run/run.yaml"))
    assert "another padless is writing here" in cli.fails(*command, "--out", f"{s3.url}/run", "--cache-dir", "other")
    s3.files.pipe(f"{s3.url}/run/.lease", b"{}")
    while job.processes[0].is_alive() and s3.files.pipe(f"{s3.url}/run/.lease", b'{"token": "another"}'):
        job.processes[0].join(0.1)
    assert "has taken this run over" in job.wait(2)


def test_a_store_at_a_url_is_fetched_once(s3, command, cli, prepare):
    prepare("a.jsonl")
    prepare(f"{s3.url}/a.jsonl", out=f"{s3.url}/store", tokenizer=f"{s3.url}/start")
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    shown = cli("show", f"{s3.url}/store", "--json").splitlines()
    assert [json.loads(line)["ids"] for line in shown] == [ids for ids, _ in examples("store")]
    asked = []
    s3.before = lambda method, path: asked.append(path)
    cli(*command[:3], "--data", f"{s3.url}/store", *FLAGS, "--out", "run")
    assert not any(path.endswith(".arrow") for path in asked)
    assert "not a store" in prepare.fails("a.jsonl", out=f"{s3.url}/start")


def test_bad_urls_are_named(s3, command, cli):
    assert "not a padless run" in cli.fails(*command, "--out", f"{s3.url}/start")
    assert f"{s3.url}-typo/run/.lease: cannot be written" in cli.fails(*command, "--out", f"{s3.url}-typo/run")
    assert "holds no files" in cli.fails(*command, "--model", f"{s3.url}/none", "--out", "run")


@pytest.mark.slow
def test_a_run_that_was_frozen_in_an_upload_leaves_its_successors_checkpoints_alone(s3, command):
    command += ["--save-every", 2, "--keep-last", 1, "--out", f"{s3.url}/run"]
    uploading, frozen = threading.Event(), threading.Event()

    def hold(method, path):
        if method == "PUT" and "/step-2/shard" in path and not frozen.is_set():
            uploading.set()
            frozen.wait(60)

    s3.before = hold
    job = start(*command)
    try:
        job.until(uploading.is_set)
        os.kill(job.processes[0].pid, signal.SIGSTOP)
        frozen.set()
        run(*command, "--cache-dir", "other", before=faults.quick_leases)
    finally:
        os.kill(job.processes[0].pid, signal.SIGCONT)
    assert "has taken this run over" in job.wait(2)
    assert checkpoints.steps_in(folders.open_folder(f"{s3.url}/run", Path("other"))) == [4]


def test_a_run_whose_name_looks_like_a_pattern_leaves_its_neighbour_alone(llama, cli, tmp_path):
    neighbour = [Path("run1/model/config.json"), Path("run1/checkpoints/step-1/checkpoint.json")]
    for file in neighbour:
        file.parent.mkdir(parents=True)
        file.touch()
    command = [*small_run(llama), "--out", f"local://{tmp_path}/run[1]", "--schedule", "constant", "--keep-last", 1]
    cli(*command, "--steps", 1)
    cli(*command, "--steps", 2, "--out", "run[1]")
    cli(*command, "--steps", 3)
    assert [file.exists() for file in neighbour] == [True, True]
    assert [folder.name for folder in Path("run[1]/checkpoints").iterdir()] == ["step-3"]


@pytest.mark.slow
def test_hosts_may_share_their_cache(s3, command):
    flags = ("--steps", 2, "--save-every", 1, "--out", f"{s3.url}/run", "--cache-dir", "shared")
    assert "could not" not in run(*command, *flags, ranks=2, hosts=2)
