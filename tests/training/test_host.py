"""Called as a library, padless leaves its host as it found it. The command tunes its own process."""

import importlib
import os
import pkgutil
import platform
import subprocess
import sys
import warnings
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import padless
from tests import processes
from tests.host import changes_since, host_state
from tests.support import documents, jsonl, load

glibc_only = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is not glibc's")
BLOCK_BYTES = 2**27


def options(llama):
    return {"model": llama, "data": jsonl("a.jsonl", documents([9, 4, 7])), "out": "run", "steps": 2, "device": "cpu"}


def freed_memory_is_returned() -> bool:
    block = torch.ones(BLOCK_BYTES, dtype=torch.uint8)
    held = psutil.Process().memory_info().rss
    del block
    return psutil.Process().memory_info().rss < held - BLOCK_BYTES // 2


@pytest.mark.parametrize("more", [{"from_scratch": True, "dropout": 0.1, "eval_data": "a.jsonl"}, {"lora_rank": 2}])
def test_training_changes_nothing(llama, more):
    before = host_state()
    padless.train(**options(llama), **more)
    assert changes_since(before) == []


def test_preparing_loading_and_wrapping_change_nothing(llama):
    Path("a.csv").write_text("id,text\n1,red cat\n2,blue dog\n")
    model = load(llama)
    before = host_state()
    loader = padless.Loader(padless.prepare("a.csv", tokenizer=llama, out="store"), max_length=16)
    padless.wrap(model)(next(iter(loader.step(0)))).backward()
    assert changes_since(before) == []


def test_control_a_seed_shows():
    before = host_state()
    torch.default_generator.seed()
    assert changes_since(before) == ["torch's generator"]


def train_and_fail_in_the_hosts_group(rank):
    given = {"model": os.environ["MODEL"], "data": "a.jsonl", "steps": 1, "device": "cpu"}
    dist.init_process_group("gloo")
    before = host_state()
    padless.train(out="first", **given)
    with pytest.raises(padless.UserError):
        padless.train(out="refused", **given | {"data": "absent.jsonl"})
    assert changes_since(before) == []
    dist.barrier()
    assert platform.libc_ver()[0] != "glibc" or freed_memory_is_returned()
    sys.exit(0)


@pytest.mark.slow
def test_ranks_leave_the_hosts_process_group_and_allocator_alone(llama, monkeypatch):
    monkeypatch.setenv("MODEL", str(options(llama)["model"]))
    processes.run(ranks=2, before=train_and_fail_in_the_hosts_group)


def import_everything_anew(rank):
    """Twice, since what the libraries under padless do when first imported is their own affair."""
    names = [module.name for module in pkgutil.walk_packages(padless.__path__, "padless.")]
    names.remove("padless.__main__")
    for name in names:
        importlib.import_module(name)
    for name in ("padless", *names):
        del sys.modules[name]
    os.environ.clear()
    warnings.resetwarnings()
    before = host_state()
    for name in names:
        importlib.import_module(name)
    assert changes_since(before) == []
    sys.exit(0)


@pytest.mark.slow
def test_importing_changes_nothing():
    processes.run(before=import_everything_anew)


TUNED = """
import sys
from padless.cli.tuning import tune_process
assert "torch" not in sys.modules
tune_process("cpu")
import psutil, torch
torch.ones(2**27, dtype=torch.uint8)
before = psutil.Process().memory_info().rss
block = torch.ones(2**26, dtype=torch.uint8)
assert psutil.Process().memory_info().rss < before + 2**25, "freed memory was not reused"
"""


@glibc_only
def test_the_command_reuses_freed_memory_and_its_idle_threads_soon_sleep():
    environment = os.environ | {"OMP_DISPLAY_ENV": "VERBOSE"}
    done = subprocess.run([sys.executable, "-c", TUNED], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "GOMP_SPINCOUNT = '3000'" in done.stderr  # As OpenMP itself reports it.
