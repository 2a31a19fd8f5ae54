"""The weights in a MindSpore BERT checkpoint, under the names that transformers gives them."""

import math
import re
import zlib
from collections import defaultdict
from pathlib import Path

import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from padless.errors import UserError
from padless.files.messages import message_class

_TRAILER, _TRAILER_BYTES = b"crc_num", 17
_DTYPES = {"Float32": torch.float32, "Float16": torch.float16, "BFloat16": torch.bfloat16, "Float64": torch.float64}
_RENAMED = {  # In this order.
    r"^bert\.": "",
    r"bert_embedding_lookup": "embeddings.word_embeddings",
    r"bert_embedding_postprocessor": "embeddings",
    r"(token_type_|full_(position_))embedding\.": lambda found: f"{found[2] or found[1]}embeddings.",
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
    """The optimizer's state is left out."""
    remedy = "Give --weights a .ckpt that MindSpore's BERT recipe saved, whole."
    content = memoryview(file.read_bytes())
    if content[-_TRAILER_BYTES:][: len(_TRAILER)] == _TRAILER:
        content, checksum = content[:-_TRAILER_BYTES], content[len(_TRAILER) - _TRAILER_BYTES :]
        if zlib.crc32(content) != int.from_bytes(checksum):
            raise UserError(f"{file}: does not match its checksum. {remedy}")
    kind = message_class(
        Checkpoint={"entries": "*Entry"},
        Entry={"name": "string", "tensor": "Values"},
        Values={"shape": "*int64", "type": "string", "content": "bytes"},
    )
    parts = defaultdict(list)  # A large tensor is several entries.
    try:
        for entry in kind.FromString(content).entries:
            if isinstance(entry.name, str) and entry.name.startswith("bert."):
                parts[entry.name].append(entry.tensor)
    except DecodeError:
        raise UserError(f"{file}: is cut off, or is no MindSpore checkpoint. {remedy}") from None
    if not parts:
        raise UserError(f"{file}: holds no weight whose name begins with `bert.`. {remedy}")
    weights = {}
    for name, (first, *_) in parts.items():
        values, dtype = bytearray().join(part.content for part in parts[name]), _DTYPES.get(first.type)
        if not dtype or not values or len(values) != math.prod(first.shape) * dtype.itemsize:
            raise UserError(f"{file}: {name} is not {first.type} numbers in the shape {first.shape}. {remedy}")
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
        weights[name] = torch.frombuffer(values, dtype=dtype).view(*first.shape).float()
    if any(".relative." in name for name in weights):  # It holds an absolute table too, which it never uses.
        weights.pop("bert.embeddings.position_embeddings.weight", None)
    return weights
