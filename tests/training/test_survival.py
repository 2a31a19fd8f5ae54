"""Standing test 3: killed at any moment, or with a full disk at any write, a run ends as the unbroken one."""

import random
import shutil
import signal
import time
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from tests import faults
from tests.processes import run, start
from tests.support import documents, jsonl, read_jsonl

RECORDS = documents([30, 2, 9, 17, 1, 12, 5, 21])


@pytest.fixture
def command(llama):
    flags = ("--lr", 0.01, "--step-tokens", 40, "--dropout", 0.1, "--device", "cpu", "--precision", "fp32")
    return ["train", "--model", llama, "--data", jsonl("a.jsonl", RECORDS), "--keep-last", 1, *flags]


def outcome(out):
    lines = [(line["step"], line["loss"]) for line in read_jsonl(f"{out}/metrics.jsonl")]
    return lines, Path(out, "model/model.safetensors").read_bytes()


def saved(out="run"):
    return sorted(int(path.name[5:]) for path in Path(out, "checkpoints").glob("step-*"))


@pytest.mark.slow
@pytest.mark.parametrize("kill", [False, True])
def test_a_fault_at_each_write_of_a_save(command, kill):
    command += ["--steps", 7, "--save-every", 2]
    run(*command, "--out", "whole")
    for number in count():
        shutil.rmtree("run", ignore_errors=True)
        printed = run(*command, "--out", "run", before=partial(faults.before_write, number, kill), status=None)
        if "Planted" not in printed:
            break
        if kill:
            assert saved() in ([2], [2, 4], [4]), printed
            assert f"from the checkpoint of step {saved()[-1]}" in run(*command, "--out", "run")
        else:
            assert "No space left on device" in printed or "os.mkdir" in printed  # Of a folder that exists.
        assert (outcome("run"), saved()) == (outcome("whole"), [7]), printed
    assert number > 15


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "flags"), [(1, ()), (2, ("--shard",))])
def test_killed_at_many_moments(command, ranks, flags):
    command += ["--steps", 60, "--save-every", 1, "--eval-fraction", 0.2, "--eval-every", 7, *flags]
    run(*command, "--out", "whole", ranks=ranks)
    draws, kills = random.Random(0), 0
    while not Path("run/model").exists():
        job, reached = start(*command, "--out", "run", ranks=ranks), max(saved(), default=0)
        if draws.random() < 0.8:  # Otherwise while it starts.
            job.until(lambda reached=reached: max(saved(), default=0) > reached)
        time.sleep(draws.random() * 0.1)
        job.kill()
        kills += 1
        if max(saved(), default=0) > 50:
            run(*command, "--out", "run", ranks=ranks)
    assert (outcome("run"), kills > 10) == (outcome("whole"), True)


def test_a_failed_save_is_tried_again_while_training_goes_on(command):
    before = partial(faults.before_write, 8, False)
    printed = run(*command, "--steps", 99, "--keep-every", 40, "--out", "run", before=before)
    assert "checkpoint of step 80 could not be saved" in printed
    assert (saved()[0], 80 < saved()[1] < 99, saved()[2]) == (40, True, 99)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGUSR1, 0), (signal.SIGINT, 130)])
def test_a_signal_saves_the_last_finished_step_without_finishing_this_one(command, number, status):
    command += ["--steps", 4, "--step-tokens", 999, "--micro-tokens", 10]
    run(*command, "--out", "whole")
    printed = run(*command, "--out", "run", before=partial(faults.signal_in_step, 3, number, 0), status=status)
    assert (f"Stopped by {number.name}" in printed, saved(), Path("run/model").exists()) == (True, [2], False)
    run(*command, "--out", "run")
    assert outcome("run") == outcome("whole")


def test_a_time_limit_saves_and_exits(command):
    printed = run(*command, "--steps", 10**6, "--out", "run", "--time-limit", "4s")
    assert ("Stopped by --time-limit" in printed, saved()) == (True, [len(read_jsonl("run/metrics.jsonl"))])


def test_a_live_run_keeps_its_folder(command, cli):
    job = start(*command, "--steps", 10**6, "--out", "run")
    job.until(Path("run/metrics.jsonl").exists)
    assert "run: another padless is writing here" in cli.fails(*command, "--out", "run")
    job.processes[0].terminate()
    assert "Stopped by SIGTERM" in job.wait()
