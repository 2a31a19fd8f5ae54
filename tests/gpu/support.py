import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import Tensor

import padless
from tests.support import flat

THREE_STEPS = {"steps": 3, "step_tokens": 9999, "micro_tokens": 512, "precision": "fp32", "dropout": 0, "keep_last": 0}
THREE_STEPS |= {"optimizer": "momentum", "lr": 0.5, "schedule": "constant", "warmup_steps": 0, "clip_norm": 0}

real_gpu_only = pytest.mark.skipif(
    "config.pluginmanager.has_plugin('tests.simulated_cuda')", reason="left to a real GPU"
)


@contextmanager
def waits_for_the_device():
    """Yields a list that gets `file:line` of each wait in the block, once the block has ended."""
    places = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@contextmanager
def fp32_precision(precision: str):
    """Of matrix products on the device: "ieee" or "tf32"."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = precision
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def some_only_on_a_real_gpu(cases, simulated):
    """Parameters for a test. To save time, the simulated device runs only the cases in `simulated`."""
    return [pytest.param(case, marks=() if case in simulated else real_gpu_only) for case in cases]


def weights(folder) -> Tensor:
    saved = safetensors.torch.load_file(Path(folder, "model.safetensors"))
    return flat(saved[name] for name in sorted(saved))


def update(out: str, device: str, **options) -> Tensor:
    """What three steps of `padless.train` add to the weights of `options["model"]`."""
    padless.train(out=out, device=device, **THREE_STEPS | options)
    return weights(f"{out}/model") - weights(options["model"])
