"""Muon against torch's class and its formula, in one process and sharded."""

import numpy as np
import pytest
import torch

import padless
from padless.optim import muon
from tests.processes import run
from tests.runs import RECORDS, broken_off, small_run, weights
from tests.support import flat, jsonl, load, relative, save_model, stock_loss, stored, tiny_model

# The last names of each model's hidden matrices. Mixtral's are stacks of experts, GPT-2's fused and transposed.
MATRICES = {
    "llama": ("_proj.weight",),
    "gpt2": ("c_attn.weight", "c_proj.weight", "c_fc.weight"),
    "mixtral": ("_proj.weight", "gate_up_proj", "down_proj"),
}
SETTINGS = {"optimizer": "muon", "lr": 0.01, "eps": 1e-4, "weight_decay": 0.1, "schedule": "constant", "dropout": 0}
SETTINGS |= {"warmup_steps": 0, "clip_norm": 0.5, "epochs": 3, "step_tokens": 999, "device": "cpu", "precision": "fp32"}


def orthogonalized(matrix):
    """What five steps of the quintic iteration make of the singular values."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), 1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values[..., None, :] @ right


def change_by_the_formula(folder, kind, data):
    """Three steps on all the examples, each alone through the stock model."""
    model, examples = load(folder).eval(), list(stored(data))
    before = flat(model.parameters())
    matrices = [weight for name, weight in model.named_parameters() if name.endswith(MATRICES[kind])]
    others = [weight for name, weight in model.named_parameters() if not name.endswith(MATRICES[kind])]
    groups = [{"params": [weight], "weight_decay": 0.1 if weight.ndim > 1 else 0} for weight in others]
    adamw = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-4)
    momenta = dict.fromkeys(matrices, 0)
    for _ in range(3):
        stock_loss(model, examples).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        adamw.step()
        for weight in matrices:
            gradient, values = weight.grad.double().numpy(), weight.detach().numpy()
            momenta[weight] = 0.95 * momenta[weight] + gradient
            direction = orthogonalized(gradient + 0.95 * momenta[weight]) * 0.2 * max(values.shape[-2:]) ** 0.5
            values -= 0.01 * (direction + 0.1 * values)
        model.zero_grad()
    return flat(model.parameters()) - before


def error_of_the_run(folder, kind):
    change = flat(load("run/model").parameters()) - flat(load(folder).parameters())
    return relative(change, change_by_the_formula(folder, kind, "a.jsonl"))


@pytest.mark.parametrize("kind", MATRICES)
def test_muon_follows_its_formula_and_adamw_takes_the_other_weights(kind):
    folder = save_model("start", kind)
    padless.train(model=folder, data=jsonl("a.jsonl", RECORDS), out="run", loss_scale=64, **SETTINGS)
    assert error_of_the_run(folder, kind) < 1e-4


def optimizer_of(matrices, dtype=torch.float32, momentum=0.9):
    groups = [{"params": matrices, "lr": 0.1, "weight_decay": 0.1, "momentum": momentum}]
    return muon.Muon(groups, torch.optim.AdamW([{"params": []}], fused=True), dtype)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_is_torchs_muon_up_to_the_rounding_of_bf16(dtype, momentum):
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((16, 48), (48, 16), (16, 48))]
    own, stock = ([weight.clone() for weight in start] for _ in range(2))
    settings = {"lr": 0.1, "weight_decay": 0.1, "momentum": momentum, "adjust_lr_fn": "match_rms_adamw"}
    optimizers = (optimizer_of(own, dtype, momentum), torch.optim.Muon(stock, **settings))
    for _ in range(3):
        for one, other in zip(own, stock, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert relative(flat(own) - flat(start), flat(stock) - flat(start)) < 0.04


def test_a_step_that_the_device_skips_changes_neither_weights_nor_momentum():
    weight = torch.randn(4, 6)
    optimizer = optimizer_of([weight])
    weight.grad = torch.randn(4, 6)
    optimizer.step()
    tensors = [weight, optimizer.state[weight]["momentum_buffer"]]
    before = flat(tensors)
    weight.grad.fill_(torch.nan)
    optimizer.found_inf = torch.ones(())
    optimizer.step()
    assert torch.equal(flat(tensors), before)


def test_convolutions_and_the_biases_of_experts_are_no_matrices():
    for kind in ("lfm2", "gpt_oss"):
        model = tiny_model(kind)
        matrices = muon.hidden_matrices(model)
        names = [name for name, weight in model.named_parameters() if weight in matrices]
        assert any("proj" in name for name in names)
        assert not [name for name in names if name.endswith(("conv.weight", "bias"))]


@pytest.mark.parametrize("flags", [(), ("--lora-rank", 2)])
def test_a_resumed_run_is_bit_identical(llama, cli, flags):
    arguments = [*small_run(llama), "--optimizer", "muon", "--lr", 0.01, *flags]
    cli(*arguments, "--out", "whole")
    broken_off(*arguments, after=2)
    cli(*arguments)
    assert weights() == weights("whole/model") != weights(llama)


def orthogonalize_each_shard_alone(_rank):
    muon._orthogonalize_shards = lambda shards, _weight: muon._orthogonalize(shards)


def sharded_run(kind, *flags, **others):
    folder = save_model("start", kind)
    settings = [word for name, value in SETTINGS.items() for word in (f"--{name.replace('_', '-')}", value)]
    run("train", "--model", folder, "--data", jsonl("a.jsonl", RECORDS), "--out", "run", *settings, *flags, **others)
    return error_of_the_run(folder, kind)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "ranks", "flags"), [("mixtral", 3, ("--shard",)), ("gpt2", 4, ("--shard-size", 2))])
def test_shards_give_the_result_of_one_process(kind, ranks, flags):
    assert sharded_run(kind, *flags, ranks=ranks) < 1e-4


@pytest.mark.slow
def test_control_shards_that_are_orthogonalized_apart_give_another():
    assert sharded_run("llama", "--shard", ranks=2, before=orthogonalize_each_shard_alone) > 0.1
