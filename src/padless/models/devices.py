"""The choices that depend on the machine."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers import PreTrainedModel

from padless.config.options import Precision
from padless.errors import UserError, warn
from padless.files.ranks import local_rank, local_world_size, world_size
from padless.nn.products import onednn_pays, products_by_onednn

HOST = torch.device("cpu")
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Tokens x layers x width from which compiling earns back its start-up on an H100: 6M tokens of SmolLM2-135M.
COMPILE_FROM = 1e11


def _is_present(device_type: str) -> bool:
    return torch.get_device_module(device_type).is_available()


def fastest_device() -> str:
    """Return the type of device that a run takes by default."""
    return next(name for name in ("cuda", "mps", "cpu") if _is_present(name))


def choose_device(given: str | None) -> torch.device:
    """Return this rank's device, of the `given` type or else of the fastest."""
    if given and not _is_present(given):
        raise UserError(
            f"--device is {given}, but torch finds no such device. Leave the flag out to use what there is."
        )
    device_type = given or fastest_device()
    if device_type == "cuda" and local_world_size() > torch.cuda.device_count():
        gpus = torch.cuda.device_count()
        raise UserError(f"{local_world_size()} ranks share this machine's {gpus} GPUs. Give --nproc-per-node {gpus}.")
    if device_type == "mps" and world_size() > 1:
        raise UserError("Several ranks cannot train on an Apple GPU. Start without torchrun, or pass --device cpu.")
    return torch.device(f"cuda:{local_rank()}" if device_type == "cuda" else device_type)


def choose_precision(given: Precision | None, device: torch.device, on_a_gpu: Precision | None = None) -> Precision:
    """Return the `given` precision, or else the one asked for `on_a_gpu`, or else the fastest that the device has."""
    lacks_bf16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    if lacks_bf16 and (given or on_a_gpu) == "bf16":
        flag = "--precision" if given else "--gpu-precision"
        raise UserError(f"{flag} is bf16, which {torch.cuda.get_device_name(device)} lacks. Give {flag} fp16, or fp32.")
    if given:
        return given
    if on_a_gpu and device.type != "cpu":
        return on_a_gpu
    if on_a_gpu:
        if on_a_gpu != "fp32":
            warn(f"{on_a_gpu} is asked for on a GPU, so on this CPU the arithmetic is fp32. --precision sets another.")
        return "fp32"
    if device.type == "cuda":
        return "fp32" if lacks_bf16 else "bf16"
    # torch offers no test of whether an Apple GPU has bf16 in hardware, or emulates it.
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def compiling_pays(model: PreTrainedModel, device: torch.device, tokens: int) -> bool:
    """Return whether a run over this many tokens gains more from `torch.compile` than compiling takes."""
    text_config = model.config.get_text_config()
    size = getattr(text_config, "num_hidden_layers", 0) * getattr(text_config, "hidden_size", 0)
    return device.type == "cuda" and tokens * size >= COMPILE_FROM


@contextmanager
def borrowed(device: torch.device) -> Iterator[None]:
    """Set torch's flags for a run, whose generators may then be seeded. Afterwards all are as they were."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([] if device == HOST else [device], device_type=device.type))
        if device.type == "cpu" and onednn_pays():
            undo.enter_context(products_by_onednn())
        if device.type == "cuda":
            if device.index is not None:
                undo.callback(torch.cuda.set_device, torch.cuda.current_device())
                torch.cuda.set_device(device)
            undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for every shape.
            # With one device, a second thread only adds hand-overs.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def seed_device(device: torch.device, seed: int) -> None:
    """Seed this device's generator alone. `torch.manual_seed` would record a stack trace for each unused type."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        getattr(torch, device.type).manual_seed(seed)
