"""The real clients, offline or on files."""

import json
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from padless.training import trackers
from tests.support import documents, jsonl, read_jsonl


@pytest.fixture
def train(cli, llama, tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    data = jsonl("a.jsonl", documents([30, 2, 9, 17, 1, 12]))

    def run(steps, *names, run=cli):
        flags = ("--steps", steps, "--schedule", "constant", "--eval-fraction", 0.2, "--trackers", *names)
        return run("train", "--model", llama, "--data", data, "--out", "run", *flags)

    return run


def losses():
    return {line["step"]: pytest.approx(line["loss"]) for line in read_jsonl("run/metrics.jsonl")}


def test_tensorboard_has_every_step_of_a_resumed_run(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(2, "tensorboard"), train(4, "tensorboard")
    events = EventAccumulator("run/tensorboard").Reload()
    assert {event.step: event.value for event in events.Scalars("train/loss")} == losses() and len(losses()) == 4
    assert [event.step for event in events.Scalars("eval/loss")] == [0, 2, 4]


@pytest.mark.parametrize("store", ["sqlite:///{}/mlflow.db", "file://{}/mlruns"])
def test_mlflow_has_a_resumed_run_as_one(train, store, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.format(tmp_path))
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    train(2, "mlflow"), train(4, "mlflow")
    (run,) = (client := MlflowClient()).search_runs([client.get_experiment_by_name("padless").experiment_id])
    assert {point.step: point.value for point in client.get_metric_history(run.info.run_id, "train/loss")} == losses()
    assert (run.info.status, run.data.params["optimizer.schedule"]) == ("FINISHED", "constant")
    assert "eval/accuracy" in run.data.metrics


def test_mlflow_tells_a_failed_run_and_a_stopped_one_from_a_finished_one(train, cli, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"file://{tmp_path}/mlruns")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    train(1, "mlflow", "--time-limit", "0s")
    train(1, "mlflow", "--lr", 1e6, "--save-dtype", "fp16", run=cli.fails)
    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("padless").experiment_id], order_by=["start_time"])
    assert [run.info.status for run in runs] == ["KILLED", "FAILED"]


def test_wandb_has_every_step_under_one_id_and_no_secret_of_the_command_line(train, monkeypatch):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setattr(sys, "argv", ["padless", "train", "--data", "https://me:hush9@example.org/a.jsonl"])
    try:
        train(2, "wandb"), train(4, "wandb")
    finally:
        wandb.teardown()
    files, found = sorted(Path("run/wandb").glob("offline-*/*.wandb")), {}
    for content in map(Path.read_bytes, files):
        at = 7  # LevelDB's log format, after a header. These files end within its first block.
        while at < len(content):
            size = int.from_bytes(content[at + 4 : at + 6], "little")
            history = Record.FromString(content[at + 7 : (at := at + 7 + size)]).history
            values = {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in history.item}
            found |= {history.step.num: values["train/loss"]} if "train/loss" in values else {}
    assert found == losses() and len({file.name for file in files}) == 1
    assert [file for file in Path("run").rglob("*") if file.is_file() and b"hush9" in file.read_bytes()] == []


def test_a_tracker_that_cannot_start_stops_no_run_and_no_other_tracker(train, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://")
    train(2, "mlflow", "tensorboard")
    assert "mlflow failed" in caplog.text and Path("run/model").is_dir() and any(Path("run/tensorboard").iterdir())


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_nor_does_one_that_fails_later(train, monkeypatch, caplog, fault):
    released = threading.Event()

    @contextmanager
    def faulty(_run):
        yield lambda _: released.wait() if fault == "hangs" else 1 / 0

    monkeypatch.setitem(trackers._TRACKERS, "wandb", faulty)
    monkeypatch.setattr(trackers, "PATIENCE", 0.2)
    train(3, "wandb")
    released.set()
    assert len(losses()) == 3 and Path("run/model").is_dir()
    assert caplog.text.count("wandb failed" if fault == "raises" else "wandb has not answered") == 1


def test_a_missing_extra_names_its_install_command(train, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert 'pip install "padless[wandb]"' in train(1, "wandb", run=cli.fails)
