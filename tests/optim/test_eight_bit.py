import copy
import importlib.util
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from padless.optim.eight_bit import AdamW8bit
from tests import processes
from tests.faults import add_callback
from tests.runs import StopAfter, broken_off, small_run, weights
from tests.support import flat, load, relative, save_model

bitsandbytes = pytest.importorskip("bitsandbytes")


@pytest.mark.parametrize("width", [512, 300])
def test_it_steps_as_the_librarys_own_optimizer_on_whole_blocks_and_near_fp32(width):
    """The library's gets rows of 512, with columns whose gradient is zero."""
    torch.manual_seed(0)
    start = torch.nn.Linear(width, 90)  # Its bias is small.
    ours, theirs, exact = models = [copy.deepcopy(start) for _ in range(3)]
    theirs.weight.data = F.pad(theirs.weight.data, (0, 512 - width))
    settings = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.3}
    optimizers = [
        AdamW8bit([{"params": list(ours.parameters())}], settings, {ours.weight}),
        bitsandbytes.optim.AdamW8bit(theirs.parameters(), **settings),
        torch.optim.AdamW(exact.parameters(), **settings),
    ]
    for inputs in torch.randn(10, 32, width):
        for model, optimizer in zip(models, optimizers, strict=True):
            outputs = model(F.pad(inputs, (0, model.weight.shape[1] - width)))
            outputs.mul(inputs[:, :1]).mul(torch.linspace(1, 2, 90)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    theirs.weight.data = theirs.weight.data[:, :width]
    ours, theirs, exact = (flat(model.parameters()) - flat(start.parameters()) for model in models)
    assert relative(ours, theirs) < 1e-5
    assert 1e-4 < relative(ours, exact) < 0.1


@pytest.fixture
def command():
    return [*small_run(save_model("start", intermediate_size=128)), "--optimizer-dtype", "8bit", "--lr", 0.01]


def test_a_run_keeps_a_byte_for_each_moment_and_resumes_exactly(cli, command):
    cli(*command, "--out", "whole")
    broken_off(*command, after=2)
    (file,) = Path("run/checkpoints/step-2").glob("*.safetensors")
    state = safetensors.torch.load_file(file)
    assert state["optimizer/model.layers.0.mlp.down_proj.weight/exp_avg_sq"].dtype == torch.uint8
    assert state["optimizer/model.embed_tokens.weight/exp_avg_sq"].dtype == torch.float32
    assert "checkpoint of step 2" in cli(*command)
    assert weights() == weights("whole/model")

    cli(*command, "--out", "exact", "--optimizer-dtype", "fp32")
    start = flat(load("start").parameters())
    assert 0 < relative(*(flat(load(f"{out}/model").parameters()) - start for out in ("run", "exact"))) < 0.1
    fork = ("--out", "fork", "--from-checkpoint", "exact/checkpoints/step-3", "--epochs", 2)
    assert "optimizer state do not fit this run: --optimizer-dtype" in cli.fails(*command, *fork)


@pytest.mark.slow
def test_shards_resume_from_one_process_and_are_resumed_by_it(cli, command):
    """Three shards have 11, 11 and 10 of a matrix's 32 rows, so blocks that ran on from row to row would be cut."""
    command += ["--epochs", 2, "--schedule", "constant", "--eps", 1e-4]
    cli(*command, "--out", "whole")
    broken_off(*command, after=2)
    assert "checkpoint of step 2" in processes.run(*command, "--shard", ranks=3, before=stop_after_step_4)
    assert "checkpoint of step 4" in cli(*command)
    start = flat(load("start").parameters())
    assert relative(*(flat(load(f"{out}/model").parameters()) - start for out in ("run", "whole"))) < 1e-4


def stop_after_step_4(rank):
    add_callback(StopAfter(4))


def test_what_it_cannot_do_is_refused(cli, command, monkeypatch):
    assert "belongs to adamw" in cli.fails(*command, "--optimizer", "lamb")
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "bitsandbytes" else find_spec(name))
    assert "[8bit]" in cli.fails(*command)
    assert not Path("run").exists()
