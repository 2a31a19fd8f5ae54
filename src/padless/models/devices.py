"""The choices that depend on the machine."""

import ctypes
import platform
from typing import Any

import torch

from padless.config.options import Precision
from padless.errors import UserError

# More only costs memory. Products are faster in bf16, so what each pass spends on the weights counts for more.
CPU_MICRO_TOKENS = {"fp32": 1024, "bf16": 2048}
GPU_MICRO_TOKENS = 32768
# Tokens x layers x width from which compiling earns back its start-up on an H100: 6M tokens of SmolLM2-135M.
COMPILE_FROM = 1e11
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # malloc.h


def choose_device(given: str | None) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if given and not present[given]:
        raise UserError(
            f"--device is {given}, but torch finds no such device. Leave the flag out to use what there is."
        )
    return torch.device(given or next(name for name, found in present.items() if found))


def choose_precision(given: Precision | None, device: torch.device) -> Precision:
    if given:
        return given
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    # torch offers no test of whether an Apple GPU has bf16 in hardware, or emulates it.
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def compiling_pays(model: Any, tokens: int) -> bool:
    text = model.config.get_text_config()
    size = getattr(text, "num_hidden_layers", 0) * getattr(text, "hidden_size", 0)
    return model.device.type == "cuda" and tokens * size >= COMPILE_FROM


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


def choose_micro_tokens(model: Any, precision: Precision, *, checkpointing: bool) -> int:
    """On CUDA, what an estimate of the activations says will fit beside gradients and optimizer state."""
    if (device := model.device).type != "cuda":
        return CPU_MICRO_TOKENS[precision]
    weights = sum(parameter.nbytes for parameter in model.parameters())
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    room = free - 3.5 * weights  # Gradients, two moments and bf16 copies.
    # A matrix keeps its input, and what follows it keeps its output, about twice over with norms and gates.
    widths = sum(sum(matrix.shape[-2:]) for matrix in model.parameters() if matrix.ndim > 1)
    tables = {model.get_input_embeddings().weight, getattr(model.get_output_embeddings(), "weight", None)}
    widths -= sum(sum(table.shape) for table in tables if table is not None)
    token_bytes = 2 * widths * (2 if precision == "bf16" else 4) / (6 if checkpointing else 1)
    return int(max(512, min(GPU_MICRO_TOKENS, 0.6 * room // token_bytes // 512 * 512)))
