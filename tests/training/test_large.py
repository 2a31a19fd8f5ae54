"""A sharded model is never whole on a rank, trains as one process does, and takes the memory that was estimated."""

import ctypes
import json
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from padless import Callback
from padless.distributed import parallelize
from padless.models import weight_files
from padless.training import memory, run, setup
from tests import faults, processes, simulated_cuda
from tests.support import documents, flat, jsonl, load, relative, save_model, stock_loss, stored
from tests.trees import prompted_chats

pytestmark = pytest.mark.slow

# With a rate of 1, the only step moves the weights by their gradient.
GRADIENT = ("--optimizer", "momentum", "--lr", 1, "--schedule", "constant", "--warmup-steps", 0, "--clip-norm", 0)
ONE_STEP = (*GRADIENT, "--steps", 1, "--step-tokens", 9999, "--keep-last", 0, "--save-dtype", "fp32", "--device", "cpu")
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4
PR_SET_THP_DISABLE = 41
FEW = documents([9, 2, 5, 7])
DEEP = {"hidden_size": 384, "intermediate_size": 1344, "head_dim": 96, "num_hidden_layers": 40}  # 320 MB in fp32.


def command(model, *flags, out="run", records=FEW):
    return ["train", "--model", model, "--data", jsonl("a.jsonl", records), "--out", out, *flags]


def weights(folder):
    return flat(load(folder).parameters())


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def noting_peak(function, name):
    """Return the function, made to write down by how much the process's resident memory rose in it at most."""

    def measured(*arguments):
        libc = ctypes.CDLL(None)
        for setting in (M_MMAP_THRESHOLD, M_MMAP_MAX):
            libc.mallopt(setting, 2**16)  # What is freed then leaves at once. On a CPU the command keeps it for reuse.
        libc.prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)  # Huge pages would round each of these small tensors up.
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident_bytes("VmRSS")
        result = function(*arguments)
        Path(name).write_text(str(resident_bytes("VmHWM") - before))
        return result

    return measured


def measuring(model, rank):
    weight_files.FILE_BYTES = 20 * 10**6
    # A process's first passes bring in the libraries' code and buffers, which are no part of the model.
    warm = load("tiny")
    warm(torch.ones(1, 9).long()).logits.sum().backward()
    if rank == 0:
        noting_peak(load, "control-0")(model)
    setup.set_up_model = noting_peak(setup.set_up_model, f"loading-{rank}")
    run.save_models = noting_peak(run.save_models, f"saving-{rank}")


def peak_share(stage, model):
    """Return the largest of the ranks' peaks, as a share of the model's bytes in fp32."""
    model_bytes = 4 * sum(weight.numel() for weight in model.parameters())
    return max(int(file.read_text()) for file in Path().glob(f"{stage}-?")) / model_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_no_rank_of_four_holds_over_40_percent_of_the_model_and_the_gradient_is_the_stock_models():
    save_model("tiny")
    deep = save_model("deep", **DEEP)
    load(deep).bfloat16().save_pretrained(deep)  # Its tables are tied.
    flags = (*ONE_STEP, "--precision", "fp32", "--shard", "--micro-tokens", 64)
    processes.run(*command(deep, *flags), ranks=4, before=partial(measuring, deep))
    stock = load(deep)
    assert 0.25 < peak_share("loading", stock) < 0.4
    assert peak_share("saving", stock) < 0.25
    assert peak_share("control", stock) > 0.9  # Loading it whole.
    stock_loss(stock, list(stored("a.jsonl"))).backward()
    squared_error = 0.0
    for trained, weight in zip(load("run/model").parameters(), stock.parameters(), strict=True):
        squared_error += float((weight - trained - weight.grad).detach().norm()) ** 2
    assert squared_error**0.5 < 1e-5 * torch.nn.utils.get_total_norm(weight.grad for weight in stock.parameters())


def test_shards_start_from_the_random_weights_of_one_process(cli, llama):
    flags = (*ONE_STEP, "--precision", "fp32", "--from-scratch", "--seed", 5, "--add-tokens", "the t")
    cli(*command(llama, *flags, out="alone"))
    processes.run(*command(llama, *flags, "--shard"), ranks=3)
    assert relative(weights("run/model"), weights("alone/model")) < 1e-6


def noting_collectives(rank):
    """Write down the type in which each of FSDP's units is gathered and reduced."""
    types = set()

    def noting(name):
        collective = getattr(dist, name)

        def noted(*arguments, **keywords):
            tensor = next(value for value in (*arguments, *keywords.values()) if isinstance(value, torch.Tensor))
            types.add(f"{name.split('_')[1]} {tensor.dtype}")
            Path(f"types-{rank}").write_text(json.dumps(sorted(types)))
            return collective(*arguments, **keywords)

        setattr(dist, name, noted)

    for name in ("all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single"):
        if hasattr(dist, name):
            noting(name)


def rounding_the_norms_too(rank):
    parallelize.narrow_matrices = lambda model: set(model.model.layers.parameters())


def with_uneven_norms(kind):
    """Return the folder of a model whose norms' weights are not all 1, which bf16 would hold exactly."""
    model = load(save_model("start", kind))
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data.add_(torch.randn(len(weight)) / 10)
    model.save_pretrained("start")
    return "start"


def error_of_shards_in_bf16(model, before):
    flags = (*ONE_STEP, "--precision", "bf16", "--dropout", 0, "--micro-tokens", 32)
    records = [*FEW, *prompted_chats()]  # Whose common prefix is kept over several micro-batches.
    processes.run(*command(model, *flags, out="copies", records=records), ranks=2)
    processes.run(*command(model, *flags, "--shard", records=records), ranks=2, before=before)
    return relative(weights("run/model") - weights(model), weights("copies/model") - weights(model))


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_layers_are_gathered_in_bf16_and_reduced_in_fp32_which_changes_no_arithmetic(kind):
    assert error_of_shards_in_bf16(with_uneven_norms(kind), noting_collectives) < 1e-5
    types = json.loads(Path("types-0").read_text())
    assert types == ["gather torch.bfloat16", "gather torch.float32", "scatter torch.float32"]


def test_control_norms_in_bf16_would_change_it():
    assert error_of_shards_in_bf16(with_uneven_norms("llama"), rounding_the_norms_too) > 1e-3


def test_a_result_that_cannot_be_saved_stops_all_ranks_with_the_reason(llama):
    flags = (*ONE_STEP, "--lr", 1e7, "--save-dtype", "fp16", "--precision", "fp32", "--shard")
    assert "not finite in fp16, so no model was saved" in processes.run(*command(llama, *flags), ranks=2, status=2)


def with_free_bytes(free, rank):
    memory.free_bytes = lambda device: free


@pytest.mark.parametrize(("bytes_per_weight", "shards"), [(99, 2), (8, 4)])
def test_across_machines_a_copy_is_sharded_over_as_few_as_can_hold_it(bytes_per_weight, shards):
    model = save_model("start", hidden_size=128, intermediate_size=256, num_hidden_layers=16)
    free = bytes_per_weight * len(weights(model))  # AdamW takes 16.
    flags = ("--steps", 1, "--device", "cpu", "--precision", "fp32", "--shard")
    printed = processes.run(*command(model, *flags), ranks=4, hosts=2, before=partial(with_free_bytes, free))
    assert f"4 ranks, with each copy of the model sharded over {shards}" in printed
    assert ("To save memory, each copy of the model is sharded over 2 machines" in printed) == (shards == 4)


class NotePeak(Callback):
    """Writes down the device's peak in the second step, which like all later ones begins with everything in place."""

    def on_step_end(self, trainer, metrics):
        if metrics["step"] == 2:
            Path(f"peak-{trainer.rank}").write_text(str(torch.cuda.max_memory_allocated()))
        torch.cuda.reset_peak_memory_stats()


def on_a_device(rank):
    if not torch.cuda.is_available():
        simulated_cuda.install_on_rank()
    faults.add_callback(NotePeak())


# Llama 3 8B at half its depth and a 64th of its other sizes. So 128 tokens stand for 8,192.
SMALL_8B = {"hidden_size": 64, "intermediate_size": 224, "head_dim": 16, "num_key_value_heads": 1}
SMALL_8B |= {"num_hidden_layers": 16, "vocab_size": 2004, "tie_word_embeddings": False}


@pytest.mark.skipif(bool(simulated_cuda.building.obstacle()), reason="no device can be simulated")
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ["--no-activation-checkpointing"]),
        (1, ["--lora-rank", 1, "--activation-checkpointing-mode", "selective"]),
        (2, ["--shard", "--no-activation-checkpointing"]),
        (2, ["--shard", "--activation-checkpointing"]),
    ],
)
def test_the_estimate_is_within_15_percent_of_the_allocators_peak(cli, ranks, flags):
    model = save_model("start", **SMALL_8B)
    records = [{"input_ids": [number + 1] * 32} for number in range(16 * ranks)]
    options = ["--model", model, "--data", jsonl("a.jsonl", records), "--precision", "bf16", *flags]
    options += ["--micro-tokens", 128, "--step-tokens", 256 * ranks, "--steps", 2, "--keep-last", 0]
    processes.run("train", *options, "--device", "cuda", "--out", "run", ranks=ranks, before=on_a_device)
    layout, *_ = cli.json("inspect", *options, "--devices", ranks, "--device-memory", "2GB")["memory"]["layouts"]
    assert layout["total"] == pytest.approx(int(Path("peak-0").read_text()), rel=0.15)
