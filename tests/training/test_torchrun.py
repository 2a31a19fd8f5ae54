"""The real launcher, on loopback."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.processes import free_port, run
from tests.support import documents, jsonl, read_jsonl

pytestmark = pytest.mark.slow
STEPS = 90


@pytest.fixture
def command(llama):
    data = jsonl("a.jsonl", documents([30, 2, 9, 17, 1, 12, 5, 21]))
    flags = ["--steps", STEPS, "--step-tokens", 60, "--dropout", 0.1, "--device", "cpu", "--precision", "fp32"]
    return [*map(str, ["train", "--model", llama, "--data", data, *flags])]


@contextmanager
def launched(*arguments):
    with Path("log").open("a") as log:
        agent = psutil.Popen([sys.executable, "-m", "torch.distributed.run", *arguments], stdout=log, stderr=log)
    try:
        yield agent
    finally:
        if agent.poll() is None:
            for process in (*agent.children(), agent):
                process.kill()


def wait_for_step(number):
    deadline = time.monotonic() + 180
    while not Path("run/metrics.jsonl").exists() or Path("run/metrics.jsonl").read_text().count("\n") < number:
        assert time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.01)


def assert_equals_the_unbroken_run(command):
    run(*command, "--out", "whole", ranks=2)
    assert [line["step"] for line in read_jsonl("run/metrics.jsonl")] == list(range(1, STEPS + 1))
    assert Path("run/model/model.safetensors").read_bytes() == Path("whole/model/model.safetensors").read_bytes()


def test_two_nodes_finish_by_themselves_after_a_worker_on_the_second_is_killed(command, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    node = ["--nnodes", "2", "--nproc-per-node", "1", "--max-restarts", "3", "--local-addr", "127.0.0.1"]
    node += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-id", "test"]
    job = ["-m", "padless", *command, "--out", "run", "--save-every", "20"]
    with (
        launched(*node, "--rdzv-conf", "is_host=1", *job) as first,
        launched(*node, "--rdzv-conf", "is_host=0", *job) as second,
    ):
        wait_for_step(30)
        (worker,) = second.children()
        worker.kill()
        assert (first.wait(300), second.wait(60)) == (0, 0), Path("log").read_text()
    assert "Resuming  from the checkpoint of step" in Path("log").read_text()
    assert_equals_the_unbroken_run(command)


def test_the_slurm_script_requeues_until_the_model_is_there(command, monkeypatch):
    """With stand-ins for Slurm's commands. `srun` hands a signal on to its task, and so here does `exec`."""
    Path("bin").mkdir()
    for name, body in {
        "srun": 'exec "$@"',
        "scontrol": '[ "$1" = show ] && echo 127.0.0.1 || echo "$@" >> requeued',
        "torchrun": f'exec "{sys.executable}" -m torch.distributed.run --local-addr 127.0.0.1 "$@"',
    }.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    slurm = {"SLURM_NNODES": "1", "SLURM_GPUS_ON_NODE": "2", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a"}
    environment = (
        os.environ | slurm | {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}", "PORT": str(free_port())}
    )
    script = ["bash", Path(__file__).parents[2] / "examples" / "slurm.sh", "run", *command[1:]]
    with Path("log").open("a") as log, subprocess.Popen(script, env=environment, stdout=log, stderr=log) as job:
        wait_for_step(5)
        psutil.Process(job.pid).children()[0].send_signal(signal.SIGUSR1)
    assert "Stopped by SIGUSR1" in Path("log").read_text()
    subprocess.run(script, env=environment, check=True, capture_output=True)
    assert Path("requeued").read_text() == "requeue 7\n"
    assert_equals_the_unbroken_run(command)
