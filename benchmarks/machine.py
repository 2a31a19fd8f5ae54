"""The machine that races: fresh processes on it, what it is, and how fast it multiplies matrices."""

import multiprocessing
import platform
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from padless.cli.tuning import tune_process

# Imported once, with CUDA left untouched, so that a fresh process costs little.
PRELOADED = ["transformers.trainer", "transformers.models.llama.modeling_llama", "padless.training.trainer"]
# Dense bf16 FLOP/s of the SXM cards, by the name that torch gives them.
PEAK_RATES = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12}


@dataclass(frozen=True)
class Hardware:
    name: str
    libraries: str
    has_bf16: bool


@dataclass(frozen=True)
class Machine:
    device: str
    is_simulated: bool = False

    def preload(self) -> None:
        """Have the libraries imported once for all later processes, and after the environment is tuned."""
        tune_process(self.device)
        for_simulation = ["bitsandbytes", "tests.simulated_cuda"] if self.is_simulated else []
        multiprocessing.set_forkserver_preload([*PRELOADED, *for_simulation])

    def apart(self, function, *arguments):
        """Return the function's result, from a fresh process."""
        context = multiprocessing.get_context("forkserver")
        with ProcessPoolExecutor(1, context, _simulate_gpu if self.is_simulated else None) as process:
            return process.submit(function, *arguments).result()


def _simulate_gpu() -> None:
    from tests import simulated_cuda

    simulated_cuda.runtime.MEMORY_BYTES = 2**32
    simulated_cuda.install()


def hardware(device: str) -> Hardware:
    import torch

    from padless.models.devices import choose_precision

    name = torch.cuda.get_device_name() if device == "cuda" else f"{_processor()}, {torch.get_num_threads()} threads"
    libraries = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers"))
    return Hardware(name, libraries, choose_precision(None, torch.device(device)) == "bf16")


def _processor() -> str:
    if sys.platform == "linux":
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def matrix_rate(precision: str, device: str, is_tiny: bool) -> float:
    """Return the FLOP/s of `torch.mm` on large squares, sustained for some seconds as training is."""
    import torch

    from padless.models.devices import borrowed

    size = 8192 if device == "cuda" else 2048
    duration = 1 if device == "cuda" else 3
    if is_tiny:
        size = 64
        duration = 0.01
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    left = torch.randn(size, size, device=device, dtype=dtype)
    right = torch.randn_like(left)
    with borrowed(torch.device(device)):
        (left @ right)[0, 0].item()  # Waits for the device.
        products = 0
        started = time.perf_counter()
        while time.perf_counter() - started < duration:
            for _ in range(4):
                product = left @ right
            product[0, 0].item()
            products += 4
    return 2 * size**3 * products / (time.perf_counter() - started)
