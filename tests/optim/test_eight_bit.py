import copy
import importlib.util
from pathlib import Path

import pytest
import safetensors.torch
import torch

from padless.optim.eight_bit import AdamW8bit
from tests.runs import broken_off, small_run, weights
from tests.support import flat, load, relative, save_model

bitsandbytes = pytest.importorskip("bitsandbytes")


def test_it_steps_as_the_librarys_own_optimizer_and_near_fp32():
    torch.manual_seed(0)
    start = torch.nn.Linear(70, 90)  # The last block of its weight is short, and its bias is small.
    ours, theirs, exact = models = [copy.deepcopy(start) for _ in range(3)]
    settings = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.3}
    optimizers = [
        AdamW8bit([{"params": list(ours.parameters())}], settings, {ours.weight}),
        bitsandbytes.optim.AdamW8bit(theirs.parameters(), **settings),
        torch.optim.AdamW(exact.parameters(), **settings),
    ]
    for inputs in torch.randn(10, 32, 70):
        for model, optimizer in zip(models, optimizers, strict=True):
            model(inputs).mul(inputs[:, :1]).mul(torch.linspace(1, 2, 90)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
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
    assert state["optimizer/model.layers.0.mlp.up_proj.weight/exp_avg_sq"].dtype == torch.uint8
    assert state["optimizer/model.embed_tokens.weight/exp_avg_sq"].dtype == torch.float32
    assert "checkpoint of step 2" in cli(*command)
    assert weights() == weights("whole/model")

    cli(*command, "--out", "exact", "--optimizer-dtype", "fp32")
    start = flat(load("start").parameters())
    assert 0 < relative(*(flat(load(f"{out}/model").parameters()) - start for out in ("run", "exact"))) < 0.1
    fork = ("--out", "fork", "--from-checkpoint", "exact/checkpoints/step-3", "--epochs", 2)
    assert "optimizer state do not fit this run: --optimizer-dtype" in cli.fails(*command, *fork)


def test_what_it_cannot_do_is_refused(cli, command, monkeypatch):
    assert "which shards would cut" in cli.fails(*command, "--shard")
    assert "belongs to adamw" in cli.fails(*command, "--optimizer", "lamb")
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "bitsandbytes" else find_spec(name))
    assert "[8bit]" in cli.fails(*command)
    assert not Path("run").exists()
