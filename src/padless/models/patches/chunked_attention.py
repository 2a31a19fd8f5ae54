"""The patch for attention that goes by a token's place in its input, and not by its position, as Llama 4's does.

Some layers attend within chunks, which the model states only in a mask. Others scale each query by its place, which
they count from the length of the cache. So they are given a cache whose length turns each place into its position.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.models.layers import layer_stack
from padless.models.patches.overriding import override_forward
from padless.nn.attention.hook import Unsupported
from padless.nn.attention.metadata import AttentionMetadata

_Attention = Any  # `nn.Module` does not declare its attributes.


@dataclass(frozen=True)
class _Offsets:
    """A cache that holds nothing."""

    values: Tensor  # [tokens]

    def get_seq_length(self, _layer_index: int) -> Tensor:
        return self.values

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return keys, values


def attend_in_chunks(model: PreTrainedModel) -> Callable[[], None] | None:
    if not getattr(model.config.get_text_config(), "attention_chunk_size", None):
        return None
    layers = layer_stack(model)
    undo = ExitStack()
    undo.callback(override_forward(layers, _run_layer) or (lambda: None))
    undo.callback(override_forward((layer.get_submodule("self_attn") for layer in layers), _attend) or (lambda: None))
    return undo.close


def _run_layer(_layer: nn.Module, forward: Callable[..., Any], *arguments: object, **keywords: Any) -> object:
    """The layer keeps its positions from its attention. Nor can the cache be set here: checkpointing would drop it."""
    if "attention_metadata" in keywords:
        keywords["positions"] = keywords["position_ids"][0]
    return forward(*arguments, **keywords)


def _attend(attention: _Attention, forward: Callable[..., Any], *arguments: object, **keywords: Any) -> object:
    metadata = keywords.get("attention_metadata")
    if metadata is None:
        return forward(*arguments, **keywords)
    config = attention.config
    is_chunked = config.layer_types[attention.layer_idx] == "chunked_attention"
    if is_chunked and (metadata.paths or metadata).max_seqlen > config.attention_chunk_size:
        keywords["attention_metadata"] = _in_chunks(metadata, config.attention_chunk_size)
    positions = keywords.pop("positions")
    cache = "cache" if "cache" in keywords else "past_key_values"  # The second is its name before transformers 5.27.
    keywords[cache] = _Offsets(positions - torch.arange(len(positions), device=positions.device))
    return forward(*arguments, **keywords)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The number of chunks differs in every micro-batch.
def _in_chunks(metadata: AttentionMetadata, size: int) -> AttentionMetadata:
    if metadata.paths:
        raise Unsupported("it attends within chunks that are shorter than a sequence may be")
    return metadata.in_chunks(size)
