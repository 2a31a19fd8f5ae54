"""Every collective, on two devices: gradients, norms, THOR's factors, scores, and sharded loading and saving."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import padless
from padless.distributed.ranks import Ranks
from tests import processes, simulated_cuda
from tests.faults import AfterForward, add_callback
from tests.gpu.support import THREE_STEPS, update, weights
from tests.runs import column
from tests.support import documents, jsonl, relative

pytestmark = pytest.mark.skipif(
    torch.cuda.device_count() < 2 and bool(simulated_cuda.building.obstacle()),
    reason=f"there are no two GPUs, and {simulated_cuda.building.obstacle()}",
)


def with_a_device(rank):
    if not torch.cuda.is_available():
        simulated_cuda.install_on_rank()


def summing_on_the_host(rank):
    with_a_device(rank)
    Ranks.all_reduce = lambda self, values: dist.all_reduce(values.cpu())


def train_on_two(options, *more, before=with_a_device, status=0) -> str:
    flags = [word for name, value in (THREE_STEPS | options).items() for word in (f"--{name.replace('_', '-')}", value)]
    return processes.run(
        "train", "--out", "run", "--device", "cuda", *flags, *more, ranks=2, before=before, status=status
    )


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "bound"), [("momentum", 1e-5), ("thor", 1e-4)])
def test_copies_give_the_cpus_weights(causal, optimizer, bound):
    options = causal | {"optimizer": optimizer, "lr": 0.05, "eval_data": causal["data"], "micro_tokens": 100}
    train_on_two(options)
    assert relative(weights("run/model") - weights(causal["model"]), update("cpu", "cpu", **options)) < bound


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
def test_shards_save_and_resume_to_the_cpus_weights(causal, optimizer):
    options = causal | {"optimizer": optimizer, "eps": 1e-4, "lr": 0.05, "eval_data": causal["data"], "keep_last": 1}
    options |= {"steps": 4, "clip_norm": 1}
    train_on_two(options | {"steps": 3}, "--shard")
    assert "checkpoint of step 3" in train_on_two(options, "--shard")
    assert relative(weights("run/model") - weights(causal["model"]), update("cpu", "cpu", **options)) < 1e-4


@pytest.mark.slow
def test_context_parallel_shards_with_muon_give_the_cpus_weights(causal):
    options = causal | {"optimizer": "muon", "eps": 1e-4, "lr": 0.05, "eval_data": causal["data"]}
    train_on_two(options, "--shard", "--context-parallel", 2)
    assert relative(weights("run/model") - weights(causal["model"]), update("cpu", "cpu", **options)) < 1e-4


def run_out(_gradient=None):
    torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda")


def short_of_memory_on_rank_1(rank):
    """In step 3: first in the only forward pass, and then in the backward pass of the first of two micro-batches."""
    with_a_device(rank)
    tries = []

    def fail(step, _batch, sums):
        if step == 3 and rank == 1:
            tries.append(step)
            if len(tries) == 1:
                run_out()
            elif len(tries) == 2:
                sums["loss"].register_hook(run_out)

    add_callback(AfterForward(fail))


@pytest.mark.slow
def test_copies_run_a_step_again_when_one_of_them_runs_out_of_memory(llama):
    options = {"model": llama, "data": jsonl("a.jsonl", documents([9, 5, 12] * 30)), "steps": 4, "step_tokens": 400}
    options |= {"micro_tokens": 256, "lr": 0.05}
    assert "after step 2. The run goes on with --micro-tokens 53" in train_on_two(
        options, before=short_of_memory_on_rank_1
    )
    assert relative(weights("run/model") - weights(llama), update("cpu", "cpu", **options)) < 1e-5


def short_of_memory_early_in_a_long_step(rank):
    with_a_device(rank)
    tries = []

    def fail(step, _batch, _sums):
        if step == 2 and rank == 1 and not tries:
            tries.append(step)
            run_out()

    add_callback(AfterForward(fail))


@pytest.mark.slow
def test_ranks_that_plan_shared_prefixes_ahead_stay_in_step_when_one_runs_out_of_memory(llama):
    data = jsonl("a.jsonl", documents([9, 5, 12] * 60))
    options = {"model": llama, "data": data, "steps": 3, "step_tokens": 800, "micro_tokens": 32, "lr": 0.05}
    assert "goes on with --micro-tokens 16" in train_on_two(options, before=short_of_memory_early_in_a_long_step)
    assert relative(weights("run/model") - weights(llama), update("cpu", "cpu", **options)) < 1e-5


def short_of_memory_behind_a_queued_step(rank):
    with_a_device(rank)

    def fail(step, _batch, sums):
        if step == 4 and rank == 1:
            assert Path("run/metrics.jsonl").read_text().count("\n") <= 2, "Step 3 is queued, and not finished."
            sums["loss"].register_hook(run_out)

    add_callback(AfterForward(fail))


@pytest.mark.slow
def test_shards_that_run_out_of_memory_save_the_step_that_was_queued(llama):
    options = {"model": llama, "data": jsonl("a.jsonl", documents([9, 5, 12] * 30)), "steps": 5, "step_tokens": 100}
    options |= {"lr": 0.05, "keep_last": 1}
    printed = train_on_two(options, "--shard", before=short_of_memory_behind_a_queued_step, status=2)
    assert "goes on from the checkpoint of step 3" in printed
    padless.train(out="run", device="cpu", **THREE_STEPS | options)
    assert column("step") == [1, 2, 3, 4, 5]
    assert relative(weights("run/model") - weights(llama), update("cpu", "cpu", **options)) < 1e-4


@pytest.mark.slow
def test_control_a_host_tensor_in_a_collective_fails(causal):
    assert "No backend type associated with device type cpu" in train_on_two(
        causal, before=summing_on_the_host, status=1
    )
