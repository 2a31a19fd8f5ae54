"""Where the time went, with causes planted in real processes."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.distributed.clock import Clock
from padless.models.flops import Work
from tests import faults
from tests.processes import run
from tests.runs import succeed
from tests.support import documents, jsonl, read_jsonl, tiny_model


def timed(model, *flags, lengths=(200,) * 24, **others):
    data = jsonl("a.jsonl", documents(lengths))
    command = ["train", "--model", model, "--data", data, "--out", "run", "--device", "cpu", "--keep-last", 0, *flags]
    printed = run(*command, **others) if others else succeed(*command)
    account = json.loads(Path("run/run.json").read_text())["time"]
    assert all(line in printed for line in account["advice"]) and "measured matrix rate" in printed
    return account, " ".join(account["advice"])


@pytest.mark.slow
def test_a_slow_disk_is_named(llama):
    account, advice = timed(llama, "--steps", 4, "--step-tokens", 800, before=partial(faults.slow_disk, 0.1, 0))
    assert max(account["seconds"], key=account["seconds"].get) == "data"
    assert advice.startswith("Data took") and "local disk" in advice
    lines = read_jsonl("run/metrics.jsonl")
    assert sum(line["data_seconds"] for line in lines) == pytest.approx(account["seconds"]["data"], abs=0.05)
    inside = ("data", "forward", "backward", "optimizer", "ranks")
    assert all(sum(line[f"{part}_seconds"] for part in inside) <= line["seconds"] + 0.01 for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--shard",)])
@pytest.mark.parametrize("way", ["forward", "backward"])
def test_a_slow_rank_is_named_and_the_others_wait(llama, way, flags):
    pause = 0.4 if flags else 0.2  # It must stand out from the exchanges, of which shards have many.
    slow = partial(faults.slow_layers, pause, way, 1)
    account, advice = timed(
        llama, "--steps", 3, "--step-tokens", 900, "--micro-tokens", 999, *flags, ranks=2, before=slow
    )
    planted = 3 * 2 * pause  # Steps and layers.
    assert account["of_ranks"]["ranks"][0] > 0.85 * planted and account["seconds"][way] > planted / 2
    assert "Rank 1 is slowest" in advice


@pytest.mark.slow
def test_one_ranks_slow_disk_is_told_from_a_slow_device(llama):
    _, advice = timed(llama, "--steps", 3, "--step-tokens", 900, ranks=2, before=partial(faults.slow_disk, 0.5, 1))
    assert "Rank 1 reads its data slowly" in advice


@pytest.mark.slow
def test_a_tiny_step_is_named_and_a_large_one_is_not(llama):
    assert "Raise --step-tokens" in timed(llama, "--steps", 5, "--step-tokens", 8, lengths=(3,) * 40)[1]
    Path("run").rename("tiny")
    assert "--step-tokens" not in timed(llama, "--steps", 1, "--step-tokens", 9999)[1]


@pytest.mark.slow
def test_evaluation_is_its_own_part(llama):
    held = jsonl("held.jsonl", documents([200] * 80))
    account, advice = timed(llama, "--steps", 3, "--step-tokens", 400, "--eval-data", held, "--eval-every", 1)
    assert max(account["seconds"], key=account["seconds"].get) == "evaluation" and "--eval-every" in advice


@pytest.mark.parametrize("frozen", [False, True])
def test_the_work_is_what_torch_counts_in_transformers_own_model(frozen):
    import numpy as np

    from padless.planning.host_batch import HostBatch

    model, ids = tiny_model().requires_grad_(not frozen), np.arange(20)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=torch.zeros(1, 20, 32, requires_grad=True)).logits.sum().backward()
    batch = collate(HostBatch(np.array([20]), ids, ids), {}, BatchLayout(99), torch.device("cpu"))
    # Eager attention computes the whole square, as an encoder must. The rotary angles are a small product too.
    assert Work.of(model, causal=False, frozen=frozen)(batch) == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_on_a_gpu_a_part_is_booked_once_the_device_has_passed_it(monkeypatch):
    device = {"queued": 0, "passed": 0}

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = device["queued"]

        def query(self):
            return self.at <= device["passed"]

        def elapsed_time(self, later):
            assert later.query()
            return later.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    clock = Clock()
    clock.start(torch.device("cuda"))
    laps = []
    for part, milliseconds in (("forward", 1000), ("backward", 2000), ("optimizer", 500)):
        clock.enter(part)
        device["queued"] += milliseconds
        laps.append(clock.lap())
    device["passed"] = 3000
    assert {part: spent for part, spent in clock.take(laps[1]).items() if spent} == {"forward": 1, "backward": 2}
    device["passed"] = 3500
    assert {part: spent for part, spent in clock.take(laps[2]).items() if spent} == {"optimizer": 0.5}
