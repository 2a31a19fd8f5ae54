"""Runs tests/gpu on the simulated device, in a process of its own, since a device cannot be taken away again."""

import os
import sys
from pathlib import Path

import pytest

from tests import processes
from tests.simulated_cuda import building

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run_gpu_tests(environment: dict[str, str], log: Path) -> None:
    os.environ.clear()
    os.environ.update({name: value for name, value in environment.items() if not name.startswith("PYTEST_")})
    os.chdir(ROOT)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    flags = ["-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", str(log.parent / "tests")]
    sys.exit(pytest.main(["-p", "tests.simulated_cuda", *flags, "tests/gpu", "--ignore", "tests/gpu/test_ranks.py"]))


def test_the_gpu_tests_pass_on_the_simulated_device(tmp_path):
    obstacle = building.obstacle()
    if obstacle:
        pytest.skip(obstacle)
    log = tmp_path / "log"
    process = processes._CONTEXT.Process(target=run_gpu_tests, args=(dict(os.environ), log))
    process.start()
    assert " passed" in processes.Job([process], log).wait(seconds=600)
