"""Small runs, and what they leave in their folders."""

import hashlib
import io
import json
import shutil
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import pytest

from padless import Callback, Trainer
from padless.cli.flags import read_command
from padless.cli.main import main
from padless.training.job import Job
from tests.support import documents, jsonl, read_jsonl

FP32 = ("--device", "cpu", "--precision", "fp32")
# The options under which a run takes the steps of a plain loop over SGD with momentum.
PLAIN_SGD = {
    "out": "run",
    "device": "cpu",
    "precision": "fp32",
    "optimizer": "momentum",
    "schedule": "constant",
    "warmup_steps": 0,
    "clip_norm": 0,
}
RECORDS = documents([30, 2, 9, 17, 1, 12, 5, 21])  # Three steps of about 35 tokens.


def small_run(model):
    """The command for an epoch over `RECORDS`, which it writes into the working folder."""
    return ["train", "--model", model, "--data", jsonl("a.jsonl", RECORDS), "--out", "run", "--step-tokens", 40, *FP32]


def succeed(*arguments):
    """Return what the command prints. Unlike the fixture `cli`, this serves a fixture of any scope."""
    with redirect_stdout(io.StringIO()) as printed:
        assert main([*map(str, arguments)]) == 0
    return printed.getvalue()


@contextmanager
def shared_folder(tmp_path_factory):
    """Work in a new folder with a cache of its own, to make runs that several tests will `copy_here`."""
    folder = tmp_path_factory.mktemp("shared")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield folder


def copy_here(folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)


class Crash(BaseException):
    pass


class CrashAfter(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer, metrics):
        if metrics["step"] == self.step:
            raise Crash


class StopAfter(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer, metrics):
        if metrics["step"] == self.step:
            trainer.request_stop()


def trainer_of(*arguments, callbacks=()):
    """Return the trainer that this command line would run."""
    return Trainer.of_job(Job(read_command([*map(str, arguments)])[1]), callbacks)


def broken_off(*arguments, after, every=1):
    """Train as far as this step, saving `every` so many, and stop as a crash would."""
    with pytest.raises(Crash):
        trainer_of(*arguments, "--save-every", every, callbacks=[CrashAfter(after)]).fit()


def weights(folder="run/model"):
    return Path(folder, "model.safetensors").read_bytes()


def column(name, out="run"):
    return [line[name] for line in read_jsonl(f"{out}/metrics.jsonl")]


def saved(out="run"):
    return sorted(int(path.name[5:]) for path in Path(out, "checkpoints").glob("step-*"))


@contextmanager
def edit_checkpoint(folder):
    """Yield a checkpoint's manifest, and write it back with fresh checksums."""
    file = Path(folder, "checkpoint.json")
    content = json.loads(file.read_text())
    yield content
    for name in content["checksums"]:
        content["checksums"][name] = hashlib.sha256(Path(folder, name).read_bytes()).hexdigest()
    summed = {key: value for key, value in content.items() if key not in ("format", "checksum")}
    content["checksum"] = hashlib.sha256(json.dumps(summed, sort_keys=True).encode()).hexdigest()
    file.write_text(json.dumps(content))
