"""Standing test 3: killed at any moment, or with a full disk at any write, a run ends as the unbroken one."""

import random
import shutil
import signal
import time
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import faults
from tests.processes import run, start
from tests.runs import saved, shared_folder, small_run
from tests.support import read_jsonl

FLAGS = ("--lr", 0.01, "--dropout", 0.1, "--keep-last", 1)
IN_PASSES = ("--steps", 4, "--step-tokens", 999, "--micro-tokens", 10)


@pytest.fixture
def command(llama):
    return [*small_run(llama), *FLAGS]


def outcome(out):
    lines = [(line["step"], line["loss"]) for line in read_jsonl(f"{out}/metrics.jsonl")]
    return lines, Path(out, "model/model.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("kill", [False, True])
def test_a_fault_at_each_write_of_a_save(command, cli, kill):
    command += ["--steps", 5, "--save-every", 2]
    run(*command, "--out", "whole")
    for number in count():
        shutil.rmtree("run", ignore_errors=True)
        printed = run(*command, "--out", "run", before=partial(faults.before_write, number, kill), status=None)
        if "Planted" not in printed:
            break
        if kill:
            assert saved() in ([2], [2, 4], [4]), printed
            assert f"from the checkpoint of step {saved()[-1]}" in cli(*command, "--out", "run")
        else:
            assert "No space left on device" in printed or "os.mkdir" in printed  # Of a folder that exists.
        assert (outcome("run"), saved()) == (outcome("whole"), [5]), printed
    assert number > 15


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "flags"), [(1, ()), (2, ("--shard",))])
def test_killed_at_many_moments(command, ranks, flags):
    command += ["--steps", 30, "--save-every", 1, "--eval-fraction", 0.2, "--eval-every", 7, *flags]
    run(*command, "--out", "whole", ranks=ranks)
    draws, kills = random.Random(0), 0
    while not Path("run/model").exists():
        job, reached = start(*command, "--out", "run", ranks=ranks), max(saved(), default=0)
        if draws.random() < 0.8:  # Otherwise while it starts.
            job.until(lambda reached=reached: max(saved(), default=0) > reached)
        time.sleep(draws.random() * 0.1)
        job.kill()
        kills += 1
        if max(saved(), default=0) > 22:
            run(*command, "--out", "run", ranks=ranks)
    assert (outcome("run"), kills > 5) == (outcome("whole"), True)


@pytest.mark.slow
def test_a_failed_save_is_tried_again_while_training_goes_on(command):
    printed = run(*command, "--steps", 39, "--keep-every", 10, before=partial(faults.before_write, 8, False))
    assert "checkpoint of step 20 could not be saved" in printed
    assert (saved()[0], 20 < saved()[1] <= 30, saved()[-1]) == (10, True, 39)


@pytest.fixture(scope="module")
def unbroken(llama, tmp_path_factory):
    with shared_folder(tmp_path_factory):
        run(*small_run(llama), *FLAGS, *IN_PASSES)
        return outcome("run")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGUSR1, 138), (signal.SIGINT, 130)])
def test_a_signal_saves_the_last_finished_step_and_ends_with_its_usual_status(command, unbroken, number, status):
    printed = run(*command, *IN_PASSES, before=partial(faults.signal_in_step, 3, number, 0), status=status)
    assert (f"Stopped by {number.name}" in printed, saved(), Path("run/model").exists()) == (True, [2], False)
    if number == signal.SIGTERM:
        run(*command, *IN_PASSES)
        assert outcome("run") == unbroken


def test_a_time_limit_saves_and_exits(command, cli, monkeypatch):
    clock = count()  # A second passes with each look at it.
    monkeypatch.setattr("padless.training.stopping.time", SimpleNamespace(monotonic=lambda: next(clock)))
    printed = cli(*command, "--steps", 999, "--time-limit", "4s")
    assert ("Stopped by --time-limit" in printed, saved(), len(read_jsonl("run/metrics.jsonl"))) == (True, [4], 4)


@pytest.mark.slow
def test_a_live_run_keeps_its_folder(command, cli):
    job = start(*command, "--steps", 10**5)
    job.until(Path("run/metrics.jsonl").exists)
    assert "run: another padless is writing here" in cli.fails(*command)
    job.processes[0].terminate()
    assert "Stopped by SIGTERM" in job.wait(143)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stream_that_fails_on_one_rank_is_saved_before_the_run_gives_up(command, ranks):
    command += ["--stream", "--steps", 9, "--max-length", 16, "--step-tokens", 16 * ranks]
    printed = run(*command, ranks=ranks, before=partial(faults.stream_fails_after, 2, ranks - 1), status=2)
    assert "the server is gone. The same command then goes on from the checkpoint of step 2" in printed
    assert saved() == [2]
