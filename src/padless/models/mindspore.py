"""The weights in a MindSpore BERT checkpoint, under the names that transformers gives them."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from padless.errors import UserError
from padless.files.messages import message_class

_TRAILER = b"crc_num"  # The checksum follows it.
_TRAILER_BYTES = 17
_REMEDY = "Give --weights a .ckpt that MindSpore's BERT recipe saved, whole."
_DTYPES = {"Float32": torch.float32, "Float16": torch.float16, "BFloat16": torch.bfloat16, "Float64": torch.float64}
_RENAMED: dict[str, str | Callable[[re.Match[str]], str]] = {  # In this order.
    r"^bert\.": "",
    r"bert_embedding_lookup": "embeddings.word_embeddings",
    r"bert_embedding_postprocessor": "embeddings",
    r"(token_type_|full_(position_))embedding\.": lambda match: f"{match[2] or match[1]}embeddings.",
    r"bert_encoder\.layers": "encoder.layer",
    r"attention\.attention": "attention.self",
    r"(query|key|value)_layer": r"\1",
    r"_generate_relative_positions_embeddings": "relative",
    r"intermediate": "intermediate.dense",
    r"^bert\.dense": "bert.pooler.dense",
    r"^cls1\.output_bias": "cls.predictions.bias",
    r"^cls1": "cls.predictions.transform",
    r"^cls2\.dense": "cls.seq_relationship",
    r"layernorm": "LayerNorm",
    r"(gamma|embeddings?_table)$": "weight",
    r"beta$": "bias",
}


def read_weights(file: Path) -> dict[str, Tensor]:
    """Return the checkpoint's weights in fp32, without the optimizer's state."""
    checkpoint_class = message_class(
        Checkpoint={"entries": "*Entry"},
        Entry={"name": "string", "tensor": "Values"},
        Values={"shape": "*int64", "type": "string", "content": "bytes"},
    )
    chunks_by_name = defaultdict(list)  # A large tensor is several entries.
    try:
        for entry in checkpoint_class.FromString(_read_checked(file)).entries:
            if isinstance(entry.name, str) and entry.name.startswith("bert."):
                chunks_by_name[entry.name].append(entry.tensor)
    except DecodeError:
        raise UserError(f"{file}: is cut off, or is no MindSpore checkpoint. {_REMEDY}") from None
    if not chunks_by_name:
        raise UserError(f"{file}: holds no weight whose name begins with `bert.`. {_REMEDY}")

    weights = {}
    for name, chunks in chunks_by_name.items():
        first = chunks[0]
        values = bytearray().join(chunk.content for chunk in chunks)
        dtype = _DTYPES.get(first.type)
        if not dtype or not values or len(values) != math.prod(first.shape) * dtype.itemsize:
            raise UserError(f"{file}: {name} is not {first.type} numbers in the shape {first.shape}. {_REMEDY}")
        weights[_hf_name(name)] = torch.frombuffer(values, dtype=dtype).view(*first.shape).float()
    if any(".relative." in name for name in weights):  # It holds an absolute table too, which it never uses.
        weights.pop("bert.embeddings.position_embeddings.weight", None)
    return weights


def _read_checked(file: Path) -> memoryview:
    """Return the file's protobuf message, checked against the checksum after it if there is one."""
    content = memoryview(file.read_bytes())
    trailer = content[-_TRAILER_BYTES:]
    if trailer[: len(_TRAILER)] != _TRAILER:
        return content
    message = content[:-_TRAILER_BYTES]
    if zlib.crc32(message) != int.from_bytes(trailer[len(_TRAILER) :]):
        raise UserError(f"{file}: does not match its checksum. {_REMEDY}")
    return message


def _hf_name(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name
