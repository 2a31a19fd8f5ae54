import math
from pathlib import Path

import pytest
import torch

from padless import Callback
from padless.config.options import CheckpointOptions, LossScaleOptions
from padless.errors import UserError
from padless.nn.cross_entropy import chunked_cross_entropy
from padless.nn.head import LinearHead
from padless.optim.scale import LossScale, LossScaler
from tests.faults import add_callback
from tests.support import documents, flat, load, read_jsonl, relative, save_model, train

RECORDS = documents([30, 2, 9, 17, 1, 12])
SGD = {"name": "momentum", "lr": 0.5, "schedule": "constant", "clip_norm": 0.5}
FP16 = {"precision": "fp16"}


def change(llama, out, steps=3, **others):
    weights = train(llama, RECORDS, out, plan={"steps": steps, "step_tokens": 999}, optimizer=SGD, **others)[1]
    return flat(weights.values()) - flat(load(llama).state_dict().values())


def test_fp16_trains_near_fp32_whatever_the_scale(llama):
    exact = change(llama, "exact")
    for scale in (64, 4096):
        half = change(llama, f"{scale}", machine=FP16, loss_scale=LossScaleOptions(initial=scale, fixed=True))
        assert relative(half, exact) < 5e-3
        assert read_jsonl(f"{scale}/metrics.jsonl")[0]["grad_norm"] == pytest.approx(
            read_jsonl("exact/metrics.jsonl")[0]["grad_norm"], rel=5e-3
        )


def test_the_loss_scale_reaches_the_heads_smallest_gradients():
    hidden, weight = torch.ones(1, 1), torch.tensor([[20.0], [0.0]], requires_grad=True)
    head = LinearHead(weight, dtype=torch.float16)
    (chunked_cross_entropy(hidden, torch.tensor([0]), head, gain=2**15).total * 2**15).backward()
    assert weight.grad[1].item() / 2**15 == pytest.approx(math.exp(-20), rel=1e-2)  # Below the least fp16.


def test_a_dynamic_scale_falls_until_nothing_overflows_and_rises_after_its_window(llama):
    change(llama, "run", 14, machine=FP16, loss_scale=LossScaleOptions(initial=2**32, factor=4, window=2))
    lines = read_jsonl("run/metrics.jsonl")
    first = [line["skipped"] for line in lines].index(False)
    assert first > 5
    expected = [2**32 / 4**n for n in (*range(first + 1), first, first - 1)]
    assert [line["loss_scale"] for line in lines[: first + 3]] == expected


@pytest.mark.parametrize(
    ("start", "is_finite", "expected"),
    [(LossScale(1.5, 2, 9), False, 1), (LossScale(2.0**64, 2, 1), True, 2**64), (LossScale(8, 2, 3, 700), True, 16)],
)
def test_the_scale_keeps_its_bounds_and_follows_a_shortened_window(start, is_finite, expected):
    scaler = LossScaler(start, torch.device("cpu"))
    scaler.update(torch.tensor(is_finite))
    assert scaler.value.item() == expected


def test_the_scale_is_resumed(llama):
    settings = {"machine": FP16, "loss_scale": LossScaleOptions(initial=8, window=3)}
    change(llama, "run", 4, **settings)
    assert torch.equal(change(llama, "run", 8, **settings), change(llama, "whole", 8, **settings))
    assert [line["loss_scale"] for line in read_jsonl("run/metrics.jsonl")] == [8, 8, 8, 16, 16, 16, 32, 32]


def test_an_activation_of_70000_stops_the_run_with_its_checkpoint_intact(llama, monkeypatch):
    class SwellAfterStep2(Callback):
        def on_step_end(self, trainer, metrics):
            if trainer.step == 2:
                layer = trainer.run.model.hf_model.model.layers[0].mlp.up_proj
                layer.register_forward_hook(lambda _module, _input, output: output + 70_000)

    with monkeypatch.context() as patch:
        add_callback(SwellAfterStep2(), patch.setattr)
        with pytest.raises(UserError, match=r"Step 7: .*try --precision bf16 or fp32"):
            change(llama, "run", 20, machine=FP16, checkpoints=CheckpointOptions(save_every=1, keep_last=1))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-2"]
    assert change(llama, "run", 20).isfinite().all()


def test_a_model_that_overflows_from_the_start_is_refused():
    model = load(save_model("swollen"))
    model.model.layers[0].mlp.up_proj.weight.data *= 1e7
    model.save_pretrained("swollen")
    with pytest.raises(UserError, match="overflows in fp16 before any training"):
        train("swollen", RECORDS, machine=FP16)
