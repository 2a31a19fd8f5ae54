import warnings
from contextlib import contextmanager

import pytest
import torch

from tests import simulated_cuda

real_gpu_only = pytest.mark.skipif(simulated_cuda.is_installed, reason="the simulated device shows nothing of this")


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
