"""No step waits for the device, and a run is the same as if each did."""

import os
import signal
from contextlib import ExitStack

import pytest
import torch

import padless
from padless.errors import UserError
from padless.training import step_totals
from tests import encoders, translators
from tests.faults import AfterForward
from tests.gpu.support import THREE_STEPS, waits_for_the_device, weights
from tests.runs import column, saved
from tests.support import documents, jsonl, relative

STEPS = THREE_STEPS | {"steps": 6, "step_tokens": 90, "micro_tokens": 64, "max_length": 48, "keep_last": 9}
STEPS |= {"optimizer": "adamw", "lr": 0.001, "eps": 1e-4, "clip_norm": 1, "device": "cuda"}
LENGTHS = [30, 2, 9, 17, 1, 12, 5, 21, 40, 3, 8, 26]


@pytest.fixture
def options(llama):
    return STEPS | {"model": llama, "data": jsonl("a.jsonl", documents(LENGTHS))}


def fit(out, *callbacks, **options):
    return padless.Trainer(out=out, callbacks=callbacks, **options).fit()


def waits_of_steps(monkeypatch, **options):
    """In steps 4 to 6: each wait for all queued work, and the step that was under way at each wait for a mark."""
    late_reads = []
    current = []
    synchronize = torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda mark: late_reads.extend(current) or synchronize(mark))
    waits = []

    def watch(step, _batch, _sums):
        if step == 4 and not waits:
            waits.append(watching.enter_context(waits_for_the_device()))
        current[:] = [step] if 4 <= step < 7 else []
        if step == 7:
            watching.close()

    with ExitStack() as watching:
        fit("run", AfterForward(watch), **options | {"steps": 7})
    assert len(set(column("tokens")[3:6])) > 1
    return waits[0], late_reads


@pytest.mark.parametrize(
    "more",
    [
        {"precision": "bf16", "smoothing": 0.1, "z_loss": 0.1},
        {"optimizer": "lamb", "precision": "fp16", "loss_scale": 8, "lora_rank": 2, "clip_by": "tensor"},
        {"optimizer": "momentum", "eps": None, "stream": True},
    ],
)
def test_a_causal_step_is_read_once_and_during_the_next(options, more, monkeypatch):
    assert waits_of_steps(monkeypatch, **options | more) == ([], [4, 5, 6])


def test_a_masked_step_is_read_once_and_during_the_next(bert, monkeypatch):
    store = encoders.masked_store(encoders.articles([9, 1, 4, 7, 12]))
    more = {"task": "masked", "model": bert, "data": store, "next_sentence": True, "precision": "bf16", "dropout": 0.1}
    assert waits_of_steps(monkeypatch, **STEPS | more) == ([], [4, 5, 6])


def test_a_translation_step_is_read_once_and_during_the_next(monkeypatch):
    model = translators.save_translator("start")
    store = translators.pair_store(translators.sentences([12, 3, 9, 9, 1, 14, 6, 2] * 3), model)
    more = {"task": "translation", "model": model, "data": store, "precision": "bf16", "dropout": 0.1}
    assert waits_of_steps(monkeypatch, **STEPS | more | {"label_smoothing": 0.1}) == ([], [4, 5, 6])


def test_thor_waits_once_in_a_step(options, monkeypatch):
    waits, _ = waits_of_steps(monkeypatch, **options | {"optimizer": "thor", "eps": None})
    assert len(waits) == 3


def test_control_a_read_inside_a_step_is_counted(options, monkeypatch):
    norms = step_totals.squared_norms
    monkeypatch.setattr(step_totals, "squared_norms", lambda tensors: tensors[0].cpu().sum() * 0 + norms(tensors))
    assert len(waits_of_steps(monkeypatch, **options)[0]) == 3


def overflowing(*steps):
    def overflow(step, _batch, sums):
        if step in steps:
            sums["loss"].register_hook(lambda gradient: gradient * torch.inf)

    return AfterForward(overflow)


@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "momentum"])
def test_steps_that_the_device_skips_and_scales_are_the_cpus(options, optimizer):
    options |= {"optimizer": optimizer, "lr": 0.05, "loss_scale": 64, "loss_scale_window": 2, "smoothing": 0.1}
    options |= {"eps": None} if optimizer == "momentum" else {}
    fit("run", overflowing(2, 5), **options)
    fit("cpu", overflowing(2, 5), **options | {"device": "cpu"})
    assert column("skipped") == [False, True, False, False, True, False]
    assert column("loss_scale") == [64, 64, 32, 32, 64, 32]
    start = weights(options["model"])
    assert relative(weights("run/model") - start, weights("cpu/model") - start) < 1e-4


class IdleInStep4(padless.Callback):
    def on_train_begin(self, trainer):
        weight = trainer.run.model.hf_model.model.norm.weight
        weight.register_hook(lambda gradient: gradient * (trainer.run.updater.step != 4))


def test_a_weight_that_is_idle_for_one_step_is_left_alone_as_on_the_cpu(options):
    options |= {"lr": 0.05}
    for device in ("cuda", "cpu"):
        fit(device, IdleInStep4(), **options | {"device": device})
    start = weights(options["model"])
    expected = weights("cpu/model") - start
    assert column("step", "cuda") == [1, 2, 3, 4, 5, 6]
    assert relative(weights("cuda/model") - start, expected) < 1e-4


def test_a_signal_saves_the_step_that_was_queued_and_the_run_resumes_exactly(options, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    options |= {"dropout": 0.1, "loss_scale": 8, "loss_scale_window": 2, "eval_data": options["data"], "eval_every": 4}
    options |= {"data": jsonl("b.jsonl", documents([9, 5, 12] * 9))}  # So that each step has two micro-batches.
    expected = fit("whole", **options)

    def interrupt(step, _batch, _sums):
        if step == 4:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        fit("run", AfterForward(interrupt), **options)
    assert saved() == [3]
    assert column("step") == [1, 2, 3]
    found = fit("run", **options)
    assert [each["loss"] for each in found.evaluations] == pytest.approx([e["loss"] for e in expected.evaluations])
    assert column("loss_scale") == column("loss_scale", "whole")
    start = weights(options["model"])
    assert relative(weights("run/model") - start, weights("whole/model") - start) < 1e-5


def test_a_run_that_diverges_stops_at_its_fifth_failure_with_the_checkpoints_before(options):
    with pytest.raises(UserError, match=r"Step 7: .*not been finite for 5 steps"):
        fit("run", overflowing(*range(3, 20)), **options | {"steps": 20, "save_every": 2})
    assert saved() == [2]
    assert column("step")[-1] == 7


def test_a_callback_sees_each_step_before_the_next_begins(options):
    begun = []

    class Watcher(padless.Callback):
        def on_step_end(self, trainer, metrics):
            begun.append(trainer.run.updater.step)

    fit("run", Watcher(), **options)
    assert begun == [1, 2, 3, 4, 5, 6]


def test_memory_that_is_taken_in_mid_run_costs_no_step(options, caplog):
    def run_out(step, batch, _sums):
        if step >= 4 and len(batch.input_ids) > 64:
            torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda")

    options |= {"micro_tokens": 128, "lr": 0.05, "data": jsonl("b.jsonl", documents([9, 5, 12] * 30))}
    fit("run", AfterForward(run_out), **options)
    fit("whole", **options)
    assert "memory ran out after step 3" in caplog.text
    assert column("tokens") == column("tokens", "whole")
    start = weights(options["model"])
    assert relative(weights("run/model") - start, weights("whole/model") - start) < 1e-4
