"""The standing tests on CUDA. They need no download, and no package that `padless.api` does not."""

from pathlib import Path

import pytest
import torch

import padless
from padless import api
from padless.attention import varlen
from padless.config import commands, options
from tests import encoders, translators
from tests.processes import run
from tests.support import (
    PACKED,
    PADDED,
    documents,
    flat,
    gradient,
    jsonl,
    load,
    packed_errors,
    relative,
    save_model,
    stock_loss,
    tiny_model,
    train,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

LENGTHS = [600, 550, 130, 70, 9, 9, 3, 2]
SGD = {"name": "momentum", "lr": 0.5, "schedule": "constant", "clip_norm": 0}
RECORDS = documents([200, 2, 90, 17, 1, 12, 60])


@pytest.mark.parametrize("kind", PACKED | PADDED)
def test_together_equals_alone(kind):
    lengths = LENGTHS if kind in PACKED else LENGTHS[3:]
    verdict, loss_error, gradient_error = packed_errors(tiny_model(kind, max_position_embeddings=600).cuda(), lengths)
    assert verdict.path == ("packed" if kind in PACKED else "padded"), verdict.reason
    assert loss_error < 1e-6
    assert gradient_error < 1e-5


@pytest.mark.parametrize("kind", PACKED | PADDED)
def test_bf16_is_as_near_as_the_stock_model_and_uses_the_varlen_kernel(kind, monkeypatch):
    calls, kernel = [], varlen.varlen_attn
    monkeypatch.setattr(varlen, "varlen_attn", lambda *given, **named: calls.append(1) or kernel(*given, **named))
    model, lengths = tiny_model(kind, max_position_embeddings=600).cuda(), LENGTHS if kind in PACKED else LENGTHS[3:]
    model.set_attn_implementation("eager")
    pieces, found = [(torch.randint(300, (length,)), [1] * length) for length in lengths], []
    for half in (False, True):
        with torch.autocast("cuda", torch.bfloat16, enabled=half):
            loss = stock_loss(model, pieces)
        loss.backward()
        found.append(gradient(model))
    verdict, _, gradient_error = packed_errors(model, lengths, "bf16")
    assert verdict.path == ("packed" if kind in PACKED else "padded"), verdict.reason
    assert gradient_error < 3 * relative(found[1], found[0])
    assert kind in PADDED or bool(calls) == (kind not in ("gemma2", "gpt_oss"))


def change(folder, out, **machine):
    plan = {"epochs": 3, "step_tokens": 9999}
    weights = train(folder, RECORDS, out, plan=plan, optimizer=SGD, machine=machine)[1]
    return flat(weights.values()) - flat(load(folder).state_dict().values())


@pytest.mark.parametrize("machine", [{"micro_tokens": 1}, {"micro_tokens": 150, "activation_checkpointing": True}, {}])
def test_any_micro_batch_size_gives_the_cpus_weights(llama, machine):
    assert relative(change(llama, "gpu", device="cuda", **machine), change(llama, "cpu")) < 1e-5


@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled_layers_train_as_near_to_fp32_as_eager_ones(checkpointing):
    folder, half = save_model("start", "mistral"), {"device": "cuda", "precision": "bf16", "micro_tokens": 250}
    exact = change(folder, "exact")
    compiled = change(folder, "compiled", compile=True, activation_checkpointing=checkpointing, **half)
    assert "compile: true" in Path("compiled/run.yaml").read_text()
    assert relative(compiled, exact) < 2 * relative(change(folder, "eager", **half), exact)


@pytest.mark.parametrize(
    ("kind", "optimizer"), [*((kind, "momentum") for kind in encoders.PACKED), ("bert", "lamb"), ("bert", "thor")]
)
def test_masked_training_gives_the_cpus_weights_and_is_packed_in_bf16(kind, optimizer):
    start, store = encoders.save_encoder("start", kind), encoders.masked_store(encoders.articles([9, 1, 4, 7, 12]))
    shared = {"task": "masked", "model": start, "data": store, "next_sentence": True, "steps": 3, "step_examples": 4}
    shared |= {"optimizer": optimizer, "lr": 0.05, "eps": 1e-4 if optimizer == "lamb" else None, "require_packed": True}
    for device in ("cpu", "cuda"):
        padless.train(out=device, device=device, precision="fp32", dropout=0, **shared)
    before, on_cpu, on_gpu = (encoders.saved(folder) for folder in (start, "cpu/model", "cuda/model"))
    changes = (flat(after[name] - before[name] for name in before) for after in (on_gpu, on_cpu))
    assert relative(*changes) < 1e-4
    padless.train(out="half", device="cuda", precision="bf16", dropout=0.1, **shared)
    assert flat(encoders.saved("half/model").values()).isfinite().all()


@pytest.mark.parametrize("kind", [*translators.PACKED, "t5"])
def test_translation_gives_the_cpus_weights_and_trains_in_bf16(kind):
    start = translators.save_translator("start", kind)
    store = translators.pair_store(translators.sentences([12, 3, 9, 9, 1, 14]), start)
    shared = {"task": "translation", "model": start, "data": store, "steps": 3, "optimizer": "momentum", "lr": 0.1}
    shared |= {"label_smoothing": 0.1, "smoothing": 0.1, "eval_data": store, "metrics": "loss"}
    for device in ("cpu", "cuda"):
        padless.train(out=device, device=device, precision="fp32", dropout=0, **shared)
    before, on_cpu, on_gpu = (
        flat(translators.load_translator(f).parameters()) for f in (start, "cpu/model", "cuda/model")
    )
    assert relative(on_gpu - before, on_cpu - before) < 1e-4
    padless.train(out="half", device="cuda", precision="bf16", require_packed=kind != "t5", dropout=0.1, **shared)
    assert flat(translators.load_translator("half/model").parameters()).isfinite().all()


def test_cuda_and_bf16_are_chosen_unasked_and_dropout_trains():
    machine = {"device": None, "precision": None}
    run, weights = train(save_model("start", "gpt2"), RECORDS, machine=machine, plan={"steps": 3})
    assert (run.config.machine.device, run.config.machine.precision, run.verdict.path) == ("cuda", "bf16", "packed")
    assert flat(weights.values()).isfinite().all()


def test_the_default_micro_batch_fits_in_the_memory_that_is_free():
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "head_dim": 256}
    folder = save_model("start", **sizes)
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 8 * 2**30, dtype=torch.uint8, device="cuda")
    try:
        machine, plan = {"device": "cuda", "precision": "bf16"}, {"steps": 3, "step_tokens": 32768}
        run, _ = train(folder, documents([199] * 500), machine=machine, plan=plan)
    finally:
        del ballast
        torch.cuda.empty_cache()
    assert 2048 <= run.config.machine.micro_tokens < 32768


def test_fp16_trains_near_fp32(llama):
    assert relative(change(llama, "half", device="cuda", precision="fp16"), change(llama, "exact")) < 5e-3


def test_a_run_begun_on_the_gpu_goes_on_there_and_on_the_cpu(llama):
    for epochs, device in ((1, "cuda"), (2, "cuda"), (3, "cpu")):
        plan = {"epochs": epochs, "step_tokens": 9999}
        weights = train(llama, RECORDS, plan=plan, optimizer=SGD, machine={"device": device})[1]
    assert relative(flat(weights.values()) - flat(load(llama).state_dict().values()), change(llama, "cpu")) < 1e-5


def test_a_step_waits_for_the_device_once(llama):
    config = commands.TrainConfig(
        model=options.ModelOptions(name=str(llama)),
        data=options.DataOptions(paths=(jsonl("a.jsonl", RECORDS),)),
        out="run",
        plan=options.PlanOptions(epochs=3, step_tokens=9999),
        machine=options.TrainingMachineOptions(device="cuda", micro_tokens=100),
    )
    next(events := api.train(config).events)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            next(events)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
@pytest.mark.parametrize("flags", [(), ("--shard",)])
def test_two_gpus_give_the_cpus_weights(llama, flags):
    expected = change(llama, "cpu")
    command = ["train", "--model", llama, "--data", "data.jsonl", "--out", "run", "--epochs", 3, "--step-tokens", 9999]
    command += ["--optimizer", "momentum", "--lr", 0.5, "--schedule", "constant", "--clip-norm", 0]
    run(*command, "--precision", "fp32", "--save-every", 1, *flags, ranks=2)
    assert (
        relative(flat(load("run/model").state_dict().values()) - flat(load(llama).state_dict().values()), expected)
        < 1e-5
    )


@pytest.mark.parametrize("frozen", ["fp32", "bf16", "4bit"])
def test_lora_gives_the_cpus_merge(llama, frozen):
    if frozen == "4bit":
        pytest.importorskip("bitsandbytes")
    lora, plan = options.LoraOptions(rank=4, frozen=frozen), {"epochs": 3, "step_tokens": 9999}
    before = flat(load(llama).state_dict().values())
    cpu, cuda = (
        flat(train(llama, RECORDS, device, plan=plan, optimizer=SGD, machine={"device": device}, lora=lora)[1].values())
        for device in ("cpu", "cuda")
    )
    assert relative(cuda - before, cpu - before) < 1e-3


def test_the_devices_clock_accounts_for_the_steps(llama):
    account = train(llama, RECORDS, plan={"steps": 50}, machine={"device": "cuda"})[0].time
    inside = sum(account["seconds"][part] for part in ("data", "forward", "backward", "optimizer"))
    assert inside == pytest.approx(account["step_seconds"], rel=0.2)
    assert 0 < account["flop_rate"] < account["matrix_rate"]
