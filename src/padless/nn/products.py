"""Large fp32 matrix products by oneDNN, on the processors where torch's choice, MKL, leaves AVX-512 unused."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

LEAST_SIDE = 64  # With a shorter one, or fewer multiplications, oneDNN's set-up for a new shape outweighs its gain.
LEAST_MULTIPLICATIONS = 2**24
BLOCK_ROWS = 2048  # oneDNN returns a new tensor. So many rows of it are still in the cache when they are copied.
_StandIn = Callable[..., Tensor | None]  # None leaves the call to torch.


def onednn_pays() -> bool:
    """Return whether this is such a processor. No timing decides, so that a resumed run rounds as it did before."""
    backends = torch.backends
    has_both = backends.mkl.is_available() and backends.mkldnn.is_available() and bool(backends.mkldnn.enabled)
    is_wide = backends.cpu.get_cpu_capability() == "AVX512"
    is_amd = bool(torch.cpu.get_capabilities().get("sse4a"))  # No other maker has these instructions.
    return has_both and is_wide and is_amd


@contextmanager
def products_by_onednn() -> Iterator[None]:
    """Stand in for torch's CPU kernels, which backward passes call too."""
    stand_ins: dict[str, _StandIn] = {"mm": _mm, "mm.out": _mm, "addmm": _addmm, "addmm_": _addmm_}
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, ours in stand_ins.items():
                either = partial(_ours_or_stock, ours, torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed)
                library.impl(name, either, "CPU", with_keyset=True, allow_override=True)
        yield


def _ours_or_stock(
    ours: _StandIn,
    stock: Callable[..., Tensor],
    keys: torch.DispatchKeySet,
    *operands: Tensor,
    **keywords: Any,
) -> Tensor:
    result = ours(*operands, **keywords) if _suits(*operands[-2:]) else None
    return stock(keys, *operands, **keywords) if result is None else result


def _suits(left: Tensor, right: Tensor) -> bool:
    if not (left.dtype == right.dtype == torch.float32 and left.ndim == right.ndim == 2):
        return False
    (rows, inner), columns = left.shape, right.shape[1]
    is_large = min(rows, inner, columns) >= LEAST_SIDE and rows * inner * columns >= LEAST_MULTIPLICATIONS
    return is_large and inner == len(right)


def _mm(left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Tensor | None:
    return _product(left, right) if out is None else _addmm_(out, left, right, beta=0)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Tensor | None:
    is_plain = bias.shape == right.shape[1:] and bias.dtype == right.dtype and not factors
    return _product(left, right, bias.contiguous()) if is_plain else None


def _addmm_(total: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor | None:
    if total.shape != (len(left), right.shape[1]) or total.dtype != left.dtype or beta not in (0, 1) or alpha != 1:
        return None
    if not total.is_contiguous() and total.T.is_contiguous():
        _addmm_(total.T, right.T, left.T, beta=beta)
        return total
    inner = len(right) if left.is_contiguous() else BLOCK_ROWS  # Such a `left` is copied, and may be all the logits.
    for total_rows, left_rows in zip(total.split(BLOCK_ROWS), left.split(BLOCK_ROWS), strict=True):
        for number, blocks in enumerate(zip(left_rows.split(inner, 1), right.split(inner), strict=True)):
            write = Tensor.add_ if beta or number else Tensor.copy_
            write(total_rows, _product(*blocks))
    return total


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()  # With gaps between its rows, oneDNN would take its slow reference kernel.
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return product
