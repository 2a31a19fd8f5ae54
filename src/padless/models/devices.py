"""The choices that depend on the machine."""

import ctypes
import platform
from typing import Any

import torch

from padless.config.options import Precision
from padless.errors import UserError, warn
from padless.files.ranks import local_rank, local_world_size, world_size

HOST = torch.device("cpu")
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Tokens x layers x width from which compiling earns back its start-up on an H100: 6M tokens of SmolLM2-135M.
COMPILE_FROM = 1e11
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # malloc.h


def choose_device(given: str | None) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if given and not present[given]:
        raise UserError(
            f"--device is {given}, but torch finds no such device. Leave the flag out to use what there is."
        )
    kind = given or next(name for name, found in present.items() if found)
    if kind == "cuda" and local_world_size() > torch.cuda.device_count():
        gpus = torch.cuda.device_count()
        raise UserError(f"{local_world_size()} ranks share this machine's {gpus} GPUs. Give --nproc-per-node {gpus}.")
    if kind == "mps" and world_size() > 1:
        raise UserError("Several ranks cannot train on an Apple GPU. Start without torchrun, or pass --device cpu.")
    return torch.device(f"cuda:{local_rank()}" if kind == "cuda" else kind)


def choose_precision(given: Precision | None, device: torch.device, on_a_gpu: Precision | None = None) -> Precision:
    if given:
        return given
    if on_a_gpu and on_a_gpu != "fp32" and device.type == "cpu":
        warn(f"{on_a_gpu} is asked for on a GPU, so on this CPU the arithmetic is fp32. --precision sets another.")
    if on_a_gpu:
        return "fp32" if device.type == "cpu" else on_a_gpu
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    # torch offers no test of whether an Apple GPU has bf16 in hardware, or emulates it.
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def compiling_pays(model: Any, device: torch.device, tokens: int) -> bool:
    text = model.config.get_text_config()
    size = getattr(text, "num_hidden_layers", 0) * getattr(text, "hidden_size", 0)
    return device.type == "cuda" and tokens * size >= COMPILE_FROM


def tune_process(device: torch.device) -> None:
    """Settings of the whole process that suit tensors whose sizes differ in every micro-batch."""
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for every shape.
        torch.autograd.set_multithreading_enabled(False)  # With one device, a second thread only adds hand-overs.
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Reuse freed memory, which glibc would hand back for the kernel to zero and map again in the next pass.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def seed_device(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` would also record a stack trace for each kind of device that is not in use."""
    (torch.default_generator if device.type == "cpu" else getattr(torch, device.type)).manual_seed(seed)
