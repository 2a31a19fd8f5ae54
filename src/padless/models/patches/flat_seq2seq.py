"""An encoder-decoder on flat tokens, which computes with the very weights of transformers' Marian or Pegasus.

Marian is post-norm and Pegasus pre-norm; all else they share. Called in its usual way, the model works as before.
Beside its three rates of dropout, a config may give `input_dropout`, on what enters each sublayer, and
`embedding_dropout`, on the embeddings before positions are added.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.batching.micro_batch import MicroBatch
from padless.models.layers import layer_stack
from padless.nn.attention.hook import attend
from padless.nn.attention.metadata import AttentionMetadata
from padless.nn.attention.settings import AttentionSettings
from padless.nn.dropout import dropout

_Module = Any  # One of Marian's or Pegasus's, whose attributes `nn.Module` does not declare.


def is_marian_like(model: PreTrainedModel) -> bool:
    return model.config.model_type in ("marian", "pegasus")


def has_flat_layers(model: PreTrainedModel) -> bool:
    """Return whether this module runs the model's packed passes. Other encoder-decoders run their own code."""
    return model.config.is_encoder_decoder and is_marian_like(model)


def decoder_states(model: PreTrainedModel, source: MicroBatch, target: MicroBatch) -> Tensor:
    """Return the decoder's last hidden states, [target tokens, width]."""
    source_metadata, target_metadata = AttentionMetadata.paired(source, target)
    memory = _run_stack(model.get_encoder(), source.input_ids, source.position_ids, source_metadata)
    ids = target.input_ids.masked_fill(target.position_ids == 0, model.config.decoder_start_token_id)
    return _run_stack(model.get_decoder(), ids, target.position_ids, target_metadata, memory, source_metadata)


def _run_stack(
    stack: PreTrainedModel,
    ids: Tensor,
    positions: Tensor,
    metadata: AttentionMetadata,
    memory: Tensor | None = None,
    memory_metadata: AttentionMetadata | None = None,
) -> Tensor:
    """Return the last hidden states of the encoder or, given the encoder's as `memory`, of the decoder."""
    hidden = _dropout(stack.embed_tokens(ids), stack, getattr(stack.config, "embedding_dropout", 0))
    hidden = torch.add(F.embedding(positions, stack.embed_positions.weight), hidden, alpha=stack.embed_scale)
    hidden = _dropout(hidden, stack, stack.dropout)
    # The memory goes by position, as activation checkpointing needs of a tensor that takes a gradient.
    cross_attention = () if memory is None else (memory, memory_metadata)
    for layer in stack.layers:
        hidden = layer(hidden, *cross_attention, attention_metadata=metadata)
    return stack.layer_norm(hidden) if hasattr(stack, "layer_norm") else hidden


def _run_layer(
    layer: _Module,
    hidden: Tensor,
    metadata: AttentionMetadata,
    memory: Tensor | None = None,
    memory_metadata: AttentionMetadata | None = None,
) -> Tensor:
    config = layer.self_attn.config
    is_pre_norm = config.model_type == "pegasus"

    def sublayer(residual: Tensor, norm: nn.Module, body: Callable[[Tensor], Tensor]) -> Tensor:
        inputs = norm(residual) if is_pre_norm else residual
        inputs = _dropout(inputs, layer, getattr(config, "input_dropout", 0))
        output = residual + _dropout(body(inputs), layer, layer.dropout)
        return output if is_pre_norm else norm(output)

    def self_attention(inputs: Tensor) -> Tensor:
        return _attention(layer.self_attn, inputs, inputs, metadata, metadata)

    def cross_attention(inputs: Tensor) -> Tensor:
        assert memory is not None and memory_metadata is not None
        return _attention(layer.encoder_attn, inputs, memory, metadata, memory_metadata)

    def feed_forward(inputs: Tensor) -> Tensor:
        activations = layer.activation_fn(layer.fc1(inputs))
        return layer.fc2(_dropout(activations, layer, layer.activation_dropout))

    hidden = sublayer(hidden, layer.self_attn_layer_norm, self_attention)
    if memory is not None:
        hidden = sublayer(hidden, layer.encoder_attn_layer_norm, cross_attention)
    return sublayer(hidden, layer.final_layer_norm, feed_forward)


def _attention(
    module: _Module,
    query_states: Tensor,
    key_value_states: Tensor,
    query_metadata: AttentionMetadata,
    key_metadata: AttentionMetadata,
) -> Tensor:
    heads = (module.num_heads, -1)
    projections = (module.q_proj(query_states), module.k_proj(key_value_states), module.v_proj(key_value_states))
    query, key, value = (projection.unflatten(1, heads) for projection in projections)
    probability = module.dropout if module.training else 0.0
    settings = AttentionSettings(module.scaling, dropout=probability, causal=module.is_causal)
    return module.out_proj(attend(query, key, value, query_metadata, key_metadata, settings).flatten(1))


def _dropout(values: Tensor, module: nn.Module, probability: float | None) -> Tensor:
    return dropout(values, probability) if probability and module.training else values


@cache
def _flat_class(hf_class: type[nn.Module]) -> type[nn.Module]:
    """Return a subclass of a layer's class that takes flat tokens too.

    The layer is then still entered by its own call, on which sharding, activation checkpointing and compiling hang.
    """

    def forward(
        self: nn.Module,
        hidden: Tensor,
        *arguments: Any,
        attention_metadata: AttentionMetadata | None = None,
        **keywords: object,
    ) -> object:
        if attention_metadata is None:
            return hf_class.forward(self, hidden, *arguments, **keywords)
        return _run_layer(self, hidden, attention_metadata, *arguments)

    return type(hf_class.__name__, (hf_class,), {"forward": forward, "takes_flat_tokens": True})


def flatten_layers(model: PreTrainedModel) -> Callable[[], None] | None:
    """The patch: let each layer take flat tokens too."""
    if not has_flat_layers(model):
        return None
    classes: dict[nn.Module, type] = {
        layer: type(layer) for layer in layer_stack(model) if not hasattr(layer, "takes_flat_tokens")
    }
    for layer, original in classes.items():
        layer.__class__ = _flat_class(original)

    def undo() -> None:
        for layer, original in classes.items():
            layer.__class__ = original

    return undo


@torch.no_grad()
def draw_weights(model: PreTrainedModel) -> None:
    """Initialize as translation toolkits do. transformers' weights are so small that positions drown out the words."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
    for stack in (model.get_encoder(), model.get_decoder()):
        table = stack.embed_tokens.weight
        table.normal_(0, table.shape[1] ** -0.5)
        table[model.config.pad_token_id] = 0
