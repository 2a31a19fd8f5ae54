"""Each optimizer against its formula in NumPy, and against MindSpore's own steps."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import padless
from padless.config import defaults
from padless.config.options import OptimizerOptions
from padless.distributed.parallelize import Parallel
from padless.distributed.ranks import Ranks
from padless.optim import lamb, thor
from padless.optim.registry import OPTIMIZERS
from tests.encoders import articles, load_encoder, masked_store, plain_losses, sequences_of
from tests.support import documents, flat, load, relative, save_model, train

SHAPES = {"dense.weight": (4, 3), "dense.bias": (3,), "layernorm.gamma": (3,)}


def stepped(weights, gradients, **settings):
    """The weights after each step."""
    model = nn.ModuleDict({"dense": nn.Module(), "layernorm": nn.Module()})
    for name, values in weights.items():
        setattr(model[name.split(".")[0]], name.split(".")[1], nn.Parameter(torch.tensor(values).float()))
    given = OptimizerOptions(**{"schedule": "constant", "warmup_steps": 0, "clip_norm": 0} | settings)
    options = defaults.optimizer(given, defaults.OptimizerDefaults(), from_scratch=True, steps=9)
    updater = OPTIMIZERS[options.name].updater(SimpleNamespace(model=model), options, 9, Parallel(model, Ranks()))
    for number, step in enumerate(gradients, 1):
        updater.start_step(number)
        for name, weight in model.named_parameters():
            weight.grad = torch.tensor(step[name]).float() * 8
        updater.update(torch.stack([(weight.grad / 8).square().sum() for weight in updater.weights]), 8)
        yield {name: weight.detach().numpy().copy() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("clip_by", ["global", "tensor"])
@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize(("name", "large"), [("adamw", 0), ("lamb", 0), ("lamb", 99)])
def test_adamw_and_lamb_follow_their_formulas(name, large, corrected, clip_by, monkeypatch):
    monkeypatch.setattr(lamb, "LARGE", large)
    draws = np.random.default_rng(0)
    weights = {key: draws.normal(size=shape) * 20 * ("bias" not in key) for key, shape in SHAPES.items()}
    gradients = [{key: draws.normal(size=shape) for key, shape in SHAPES.items()} for _ in range(5)]
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.03, "decay_filter": ("Weight",)}
    found = stepped(
        weights, gradients, name=name, bias_correction=corrected, clip_norm=1.5, clip_by=clip_by, **settings
    )
    m, v = dict.fromkeys(SHAPES, 0), dict.fromkeys(SHAPES, 0)
    for t, (step, ours) in enumerate(zip(gradients, found, strict=True), 1):
        whole = np.sqrt(sum((g**2).sum() for g in step.values()))
        for key, g in step.items():
            g = g / max(1, (whole if clip_by == "global" else np.linalg.norm(g)) / 1.5)
            m[key], v[key] = 0.8 * m[key] + 0.2 * g, 0.9 * v[key] + 0.1 * g**2
            u = m[key] / (1 - corrected * 0.8**t) / (np.sqrt(v[key] / (1 - corrected * 0.9**t)) + 1e-3)
            u = u + 0.03 * weights[key] * ("weight" not in key)
            trust = np.linalg.norm(weights[key]) / np.linalg.norm(u) if name == "lamb" and weights[key].any() else 1
            weights[key] = weights[key] - 0.1 * trust * u
            np.testing.assert_allclose(ours[key], weights[key], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["adam_weight_decay", "adam_weight_decay_strong_decay_small_gradients", "momentum", "lamb_1x"]
)
def test_mindspores_own_steps(foreign, name):
    case = json.loads((foreign / "mindspore_optimizer_steps.json").read_text())["cases"][name]
    theirs = case["settings"]
    settings = {"name": "momentum", "momentum": theirs.get("momentum")}
    if name != "momentum":
        settings = {
            "name": "lamb" if "lamb" in name else "adamw",
            "bias_correction": "lamb" in name,
            "eps": theirs["eps"],
        }
        betas = np.float32([theirs["beta1"], theirs["beta2"]]).tolist()  # As MindSpore holds them.
        settings |= {"betas": tuple(betas), "weight_decay": theirs["weight_decay"]}
    found = stepped(case["initial_weights"], case["gradients"], lr=theirs["learning_rate"], **settings)
    for ours, expected in zip(found, case["weights_after_step"], strict=True):
        for key in expected:
            np.testing.assert_allclose(ours[key], expected[key], atol=1e-6)


def inverse_of_blocks(matrix, shift, block):
    places = np.arange(len(matrix)) // block
    return np.linalg.inv(matrix * (places[:, None] == places) + shift * np.eye(len(matrix)))


def test_thor_follows_its_formulas(bert, monkeypatch):
    monkeypatch.setattr(thor, "BLOCK", 20)  # Widths of 32 and 48 end in a short block.
    shared = {"max_length": 24, "step_examples": 6, "next_sentence": True}
    settings = {"lr": 0.05, "schedule": "constant", "weight_decay": 0.01, "damping": 0.1, "end_damping": 0.01}
    settings["damping_steps"] = 3
    store = masked_store(articles([9, 1, 4, 7, 2, 3, 12]))
    settings |= {
        "refresh_every": 2,
        "steps": 3,
        "micro_tokens": 40,
        "dropout": 0,
        "precision": "fp32",
        "loss_scale": 64,
    }
    padless.train(model=bert, data=store, out="run", task="masked", optimizer="thor", **shared, **settings)

    model, loader = load_encoder(bert).double(), padless.Loader(store, **shared)
    before, velocities, inverses, seen = flat(model.parameters()), {}, {}, {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding) and "decoder" not in name:
            layer.register_forward_hook(lambda _, x, y, name=name: y.retain_grad() or seen[name].append((x[0], y)))
            seen[name] = []
    for number in range(3):
        sequences = list(sequences_of(loader.step(number)))
        sum(plain_losses(model, sequences)).backward()
        size, shift = len(sequences), np.sqrt(0.01 + 0.09 * (1 - number / 3) ** 4)
        for name, calls in seen.items() if number % 2 == 0 else ():
            x = torch.cat(
                [
                    x.detach()[0].view(-1, *x.shape[2:] or x.shape[1:][: x.is_floating_point()])
                    for x, y in calls
                    if y.grad is not None
                ]
            ).numpy()
            d = torch.cat([y.grad.flatten(0, -2) for _, y in calls if y.grad is not None]).numpy()
            if "transform" in name:  # The stock head runs on every token, and ours on the targets.
                x, d = (rows[np.concatenate([labels >= 0 for _, labels, *_ in sequences])] for rows in (x, d))
            outputs = inverse_of_blocks(size**2 * d.T @ d / len(d), shift, 20)
            if x.ndim == 1:
                counts = np.bincount(x, minlength=model.get_submodule(name).num_embeddings)
                inverses[name + ".weight"] = np.diag(1 / (counts / size + shift)), outputs
            else:
                inverses[name + ".weight"] = outputs, inverse_of_blocks(x.T @ x / len(x), shift, 20)
        for name, weight in model.named_parameters():
            g, w = weight.grad.numpy(), weight.detach().numpy()
            if name in inverses:
                g = inverses[name][0] @ g @ inverses[name][1] + 0.01 * w
            elif "LayerNorm" in name:
                g = g / (g**2 / size + shift)
            velocities[name] = 0.9 * velocities.get(name, 0) + g / max(1, np.linalg.norm(g))
            w -= 0.05 * velocities[name]
        model.zero_grad()
        for calls in seen.values():
            calls.clear()
    assert relative(flat(load_encoder("run/model").parameters()) - before, flat(model.parameters()) - before) < 1e-5


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("name", ["lamb", "thor"])
def test_causal_models_take_them_at_any_micro_batch_size(name, kind):
    start, changes = save_model("start", kind), []
    for size in (1, 999):
        settings = {
            "optimizer": {"name": name, "lr": 0.01, **({"eps": 1e-4} if name == "lamb" else {})},
            "dropout": 0.0,
        }
        plan, machine = {"steps": 3, "step_tokens": 40}, {"micro_tokens": size}
        _, weights = train(start, documents([30, 2, 9, 17, 1]), f"run{size}", plan=plan, machine=machine, **settings)
        changes.append(flat(weights.values()) - flat(load(start).state_dict().values()))
    assert relative(*changes) < 1e-4
