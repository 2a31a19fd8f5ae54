"""Each optimizer and precision gives on the device what it gives on the CPU."""

import json
from pathlib import Path

import pytest
import torch

import padless
from padless.batching import collate, micro_batch
from tests import simulated_cuda
from tests.gpu.support import THREE_STEPS, real_gpu_only, update, weights
from tests.host import changes_since, host_state
from tests.support import Recorder, documents, flat, jsonl, load, relative, save_model

LOADED = {name: value for name, value in THREE_STEPS.items() if name != "dropout"}  # Such a model has its own.


def fitted(**options):
    """Train, and return the `Run`."""
    recorder = Recorder()
    padless.Trainer(out="run", callbacks=[recorder], **options).fit()
    return recorder.run


@pytest.mark.parametrize(
    "machine", [{"micro_tokens": 1}, {"micro_tokens": 150, "activation_checkpointing": True}, {"micro_tokens": None}]
)
def test_any_micro_batch_size_gives_the_cpus_weights(causal, cpu_update, machine):
    assert relative(update("gpu", "cuda", **causal, **machine), cpu_update) < 1e-5


def test_control_a_micro_batch_left_on_the_host_fails(causal, monkeypatch):
    for module in (collate, micro_batch):
        monkeypatch.setattr(module, "on_device", lambda values, device: torch.as_tensor(values))
    with pytest.raises(Exception, match="same device"):
        update("gpu", "cuda", **causal)


@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "muon", "thor"])
def test_an_optimizer_resumed_on_the_gpu_gives_the_cpus_weights(causal, optimizer):
    options = causal | {"optimizer": optimizer, "lr": 0.05, "clip_norm": 1, "keep_last": 1}
    options |= {} if optimizer == "thor" else {"eps": 1e-4}
    update("gpu", "cuda", steps=2, **options)
    assert relative(update("gpu", "cuda", **options), update("cpu", "cpu", **options)) < 1e-4


def test_8_bit_adamw_resumed_on_the_gpu_gives_about_the_cpus_weights(causal):
    pytest.importorskip("bitsandbytes")
    options = causal | {"model": save_model("start", intermediate_size=128), "keep_last": 1}
    options |= {"optimizer": "adamw", "optimizer_dtype": "8bit", "lr": 0.01, "eps": 1e-4}
    update("gpu", "cuda", steps=2, **options)
    assert relative(update("gpu", "cuda", **options), update("cpu", "cpu", **options)) < 0.05  # Codes are 1% apart.


def test_a_run_begun_on_the_gpu_goes_on_on_the_cpu(causal, cpu_update):
    update("run", "cuda", steps=2, keep_last=1, **causal)
    assert relative(update("run", "cpu", **causal), cpu_update) < 1e-5


def test_fp16_trains_near_fp32(causal, cpu_update):
    assert relative(update("half", "cuda", precision="fp16", **causal), cpu_update) < 5e-3


@pytest.mark.parametrize("frozen", ["fp32", "bf16", "4bit"])
def test_lora_gives_the_cpus_merge(causal, frozen):
    if frozen == "4bit":
        pytest.importorskip("bitsandbytes")
    options = causal | {"lora_rank": 4, "frozen_dtype": frozen}
    assert relative(update("gpu", "cuda", **options), update("cpu", "cpu", **options)) < 1e-3


@pytest.mark.parametrize("home", ["cuda", "cpu"])
def test_a_loaded_model_is_trained_in_place(causal, cpu_update, home):
    model = load(causal["model"]).to(home)
    trainer = padless.Trainer(model, causal["data"], tokenizer=causal["model"], out="run", device="cuda", **LOADED)
    trainer.fit()
    assert trainer.model is model
    assert flat(model.parameters()).equal(flat(load("run/model").parameters()))
    assert relative(weights("run/model") - weights(causal["model"]), cpu_update) < 1e-5
    assert model(input_ids=torch.arange(5, device=model.device)[None]).logits.isfinite().all()


def test_a_loaded_peft_model_is_trained_in_place(causal):
    peft = pytest.importorskip("peft")
    changes = []
    for device in ("cuda", "cpu"):
        torch.manual_seed(0)
        adapter = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(load(causal["model"]), adapter).to(device)
        before = flat(model.parameters())
        padless.Trainer(model, causal["data"], tokenizer=causal["model"], out=device, device=device, **LOADED).fit()
        assert {weight.device.type for weight in model.parameters()} == {device}
        changes.append(flat(model.parameters()) - before)
    assert relative(*changes) < 1e-4


@real_gpu_only
@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled_layers_train_as_near_to_fp32_as_eager_ones(causal, checkpointing):
    options = causal | {"model": save_model("start", "mistral"), "micro_tokens": 250}
    exact = update("exact", "cpu", **options)
    eager = update("eager", "cuda", precision="bf16", **options)
    options |= {"compile": True, "activation_checkpointing": checkpointing}
    compiled = update("compiled", "cuda", precision="bf16", **options)
    assert "compile: true" in Path("compiled/run.yaml").read_text()
    assert relative(compiled, exact) < 2 * relative(eager, exact)


def test_a_default_run_takes_cuda_and_bf16_and_leaves_its_host_as_it_was(causal):
    model = save_model("start", "gpt2")  # It has dropout.
    before = host_state()
    run = fitted(model=model, data=causal["data"], steps=3)
    assert changes_since(before) == []
    assert (run.config.machine.device, run.config.machine.precision, run.model.probe.path) == ("cuda", "bf16", "packed")
    assert weights("run/model").isfinite().all()


def test_dropout_follows_the_runs_seed_and_not_the_hosts(causal, cpu_update):
    updates = []
    for host_seed in (1, 2):
        torch.manual_seed(host_seed)
        updates.append(update(f"run-{host_seed}", "cuda", dropout=0.5, **causal))
    assert relative(*updates) < 1e-5
    assert relative(updates[0], cpu_update) > 1e-2


def test_a_mixture_and_a_stream_give_the_cpus_weights(causal):
    sources = [{"name": "a", "data": causal["data"]}, {"name": "b", "data": jsonl("b.jsonl", documents([5, 8, 30]))}]
    mixture = {"model": causal["model"], "sources": sources, "step_tokens": 300}
    stream = causal | {"stream": True, "max_length": 64, "step_tokens": 100}
    for name, options in {"mixture": mixture, "stream": stream}.items():
        assert relative(update(f"{name}-gpu", "cuda", **options), update(f"{name}-cpu", "cpu", **options)) < 1e-5


def test_the_default_micro_batch_fits_in_the_memory_that_is_free():
    if simulated_cuda.is_installed:
        model = save_model("start")
        free_bytes = 2**25
    else:
        model = save_model("start", hidden_size=1024, intermediate_size=4096, num_hidden_layers=8, head_dim=256)
        free_bytes = 8 * 2**30
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - free_bytes, dtype=torch.uint8, device="cuda")
    try:
        run = fitted(model=model, data=jsonl("a.jsonl", documents([199] * 160)), steps=1, step_tokens=32768)
    finally:
        del ballast
        torch.cuda.empty_cache()
    assert 2048 <= run.config.machine.micro_tokens < 32768


def test_the_devices_clock_accounts_for_the_steps(causal):
    padless.train(out="run", device="cuda", **THREE_STEPS | {"steps": 20, "lr": 0.01}, **causal)
    account = json.loads(Path("run/run.json").read_text())["time"]
    inside = sum(account["seconds"][part] for part in ("data", "forward", "backward", "optimizer"))
    assert inside == pytest.approx(account["step_seconds"], rel=0.2)
    assert 0 < account["flop_rate"] < account["matrix_rate"]
