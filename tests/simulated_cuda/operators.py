"""The simulated device's operators: the CPU's under CUDA's rules, and those that only CUDA has."""

import ctypes
import enum
import re
import warnings
from pathlib import Path

import torch
import torchgen
from torch import Tensor

from tests.simulated_cuda import flash_attention

DECLARATIONS = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
HOST_ONLY = re.compile("_for_cpu|_fused_sdp_choice|mkldnn")
INDEXING = {"index", "_index_put_impl_"}
# Their result, or its size, goes to the host.
SYNCHRONIZING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"}
SYNCHRONIZING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
PRODUCTS = ("mm", "mm.out", "bmm", "bmm.out", "addmm", "addmm.out", "addmm_", "baddbmm", "baddbmm.out", "baddbmm_")

_aten = torch.library.Library("aten", "IMPL")  # Its kernels last as long as it does.


class Trait(enum.IntFlag):
    """The same numbers are in device.cpp."""

    TAKES_HOST_SCALARS = 1
    INDEXES = 2
    COPIES = 4
    SYNCHRONIZES = 8
    LOOKS_AT_DEVICE = 16


def install(library: ctypes.CDLL) -> None:
    for declaration in DECLARATIONS.read_text().split("\n- func: ")[1:]:
        name = declaration.partition("(")[0]
        if not HOST_ONLY.search(name):
            library.add_kernel(name.encode(), _traits(name, declaration).value)
    kernels = {
        "_flash_attention_forward": flash_attention.forward,
        "_flash_attention_backward": flash_attention.backward,
        "record_stream": lambda tensor, stream: None,
    }
    for name in PRODUCTS:
        kernels[name] = _with_tf32(_simulated(name))
    for name in ("_softmax", "_log_softmax"):
        kernels[name] = _widening(_simulated(name))
        kernels[f"{name}_backward_data"] = _narrowing(_simulated(f"{name}_backward_data"))
    for name in ("mm", "addmm"):
        kernels[f"{name}.dtype"] = kernels[f"{name}.dtype_out"] = _with_out_dtype(getattr(torch, name))
    kernels["histc"] = _of_integers(_simulated("histc"))
    with warnings.catch_warnings(action="ignore"):  # Of replacing a kernel.
        for name, kernel in kernels.items():
            _aten.impl(name, kernel, "CUDA")


def install_8_bit_optimizer() -> None:
    """bitsandbytes has no kernel in PyTorch for this, so the CPU's runs on copies."""
    operator = torch.ops.bitsandbytes.optimizer_update_8bit_blockwise.default

    def kernel(*arguments):
        assert all(each.is_cuda and each.is_contiguous() for each in arguments if isinstance(each, Tensor))
        copies = [each.to("cpu", non_blocking=True) if isinstance(each, Tensor) else each for each in arguments]
        operator(*copies)
        for original, copy in zip(arguments, copies, strict=True):
            if isinstance(original, Tensor):
                original.copy_(copy, non_blocking=True)

    torch.library.register_kernel(operator, "cuda", kernel)


def _traits(name: str, declaration: str) -> Trait:
    base_name = name.partition(".")[0]
    traits = Trait(0)
    if "device_check: NoCheck" in declaration or "TensorIterator" in declaration:
        traits |= Trait.TAKES_HOST_SCALARS
    if base_name in INDEXING:
        traits |= Trait.INDEXES | Trait.TAKES_HOST_SCALARS
    if base_name in SYNCHRONIZING:
        traits |= Trait.SYNCHRONIZES
    if base_name == "copy_":
        traits |= Trait.COPIES
    if base_name in ("copy_", "convolution", "convolution_backward"):
        traits |= Trait.LOOKS_AT_DEVICE
    return traits


def _simulated(name: str):
    """The kernel that device.cpp has given the operator, as a function."""
    kernel = torch.library.get_kernel(f"aten::{name}", "CUDA")
    keys = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    return lambda *arguments, **keywords: kernel.call_boxed(keys, *arguments, **keywords)


def _with_tf32(product):
    def kernel(*arguments, **keywords):
        *others, left, right = arguments
        if left.dtype == right.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            left = _rounded_to_tf32(left)
            right = _rounded_to_tf32(right)
        return product(*others, left, right, **keywords)

    return kernel


def _rounded_to_tf32(values: Tensor) -> Tensor:
    """It keeps 10 of the 23 bits after the point."""
    bits = values.view(torch.int32)
    return ((bits + 0x1000) & ~0x1FFF).view(torch.float32)


def _with_out_dtype(product):
    """Only CUDA multiplies half-precision matrices to an fp32 result."""

    def kernel(*arguments, **keywords):
        *matrices, dtype = arguments
        with torch.autocast("cuda", enabled=False):
            return product(*(matrix.to(dtype) for matrix in matrices), **keywords)

    return kernel


def _widening(softmax):
    """CUDA's softmax goes from fp16 to fp32 in one call."""
    return lambda scores, dim, half_to_float: softmax(scores.float() if half_to_float else scores, dim, False)


def _narrowing(backward):
    return lambda gradient, output, dim, dtype: backward(gradient, output, dim, gradient.dtype).to(dtype)


def _of_integers(histc):
    return lambda values, *arguments: histc(values.float(), *arguments).to(values.dtype)
