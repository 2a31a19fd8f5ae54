"""Real `cuda` tensors on a CPU-only torch: `python -m pytest -p tests.simulated_cuda tests/gpu`.

As on a GPU, they cannot be mixed with the host's, `torch.cuda.set_sync_debug_mode` reports each wait for them, their
memory is counted and runs out, and they have their own random generator. The arithmetic is the CPU's, so this shows
nothing of speed, of compiling, or of CUDA's and NCCL's own kernels.
"""

import ctypes
import importlib
import importlib.util
import os

import pytest
import torch

from tests.simulated_cuda import building, collectives, operators, runtime

is_installed = False


def install() -> None:
    """Give this process the device for good. No backward pass may have run in it yet."""
    if importlib.util.find_spec("bitsandbytes"):
        importlib.import_module("bitsandbytes")  # While it sees no GPU, it takes its kernels written in PyTorch.
        operators.install_8_bit_optimizer()
    _add_device(index=0, count=1)


def install_on_rank() -> None:
    """The same for one of several ranks, each of which may use only its own device."""
    _add_device(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))


def _add_device(index: int, count: int) -> None:
    global is_installed
    library = ctypes.CDLL(str(building.built_library()))
    runtime.install(library, index, count)
    operators.install(library)
    collectives.install()
    torch.compiler.set_stance("force_eager")  # Inductor would write Triton for this device.
    is_installed = True


def pytest_configure() -> None:
    obstacle = building.obstacle()
    if obstacle:
        pytest.exit(f"No CUDA device can be simulated: {obstacle}.")
    torch.set_num_threads(1)
    install()
