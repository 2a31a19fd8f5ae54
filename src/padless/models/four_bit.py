"""Weights that were saved in bitsandbytes' 4 bits, read as the values that they stand for."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from padless.models.devices import HOST
from padless.models.lazy import from_rows, read

# What is stored beside a weight, under its name and a dot.
_STATE = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")
_SCALES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def dequantized(stored: Mapping[str, Tensor], model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the stored tensors, with a lazy one in fp32 for each 4-bit weight and its scales. `model` may be empty."""
    from bitsandbytes.utils import unpack_tensor_to_dict

    transposed = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Conv1D)}
    tensors = dict(stored)
    for name, packed in stored.items():
        state = {part: tensors.pop(f"{name}.{part}") for part in (*_STATE, *_SCALES) if f"{name}.{part}" in stored}
        if not state:
            continue
        shape = unpack_tensor_to_dict(read(next(iter(state.values()))))["shape"]
        weight = from_rows(partial(_read_rows, packed, state), torch.empty(shape, device="meta"))
        tensors[name] = weight.T if name in transposed else weight
    return tensors


def _read_rows(packed: Tensor, stored_state: Mapping[str, Tensor], rows: slice) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    state = QuantState.from_dict({part: read(tensor) for part, tensor in stored_state.items()}, HOST)
    state.dtype = torch.float32
    return dequantize_4bit(read(packed).view(torch.uint8).view(-1, 1), state).view(state.shape)[rows]
