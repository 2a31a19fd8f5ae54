"""torch's settings that round the inputs of fp32 products to TF32 or bf16, which would hide a fault from the probe."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def rounding_settings(device: torch.device) -> list[Any]:
    """Return the members of `torch.backends` under which this device rounds. cuDNN's convolutions do by default."""
    backends: Any = torch.backends
    settings = {
        "cuda": [backends.cuda.matmul, backends.cudnn.conv],
        "cpu": [backends.mkldnn.matmul, backends.mkldnn.conv],
    }
    return [setting for setting in settings.get(device.type, []) if setting.fp32_precision in ("tf32", "bf16")]


@contextmanager
def full_fp32(device: torch.device) -> Iterator[None]:
    """Compute fp32 products with all their bits, and put the caller's settings back afterwards."""
    before = [(setting, setting.fp32_precision) for setting in rounding_settings(device)]
    try:
        for setting, _ in before:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in before:
            setting.fp32_precision = "none"  # One that was inherited from `torch.backends` goes on following that.
            if setting.fp32_precision != precision:
                setting.fp32_precision = precision
