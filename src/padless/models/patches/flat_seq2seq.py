"""An encoder-decoder on flat tokens, which computes with the very weights of a stock Marian or Pegasus model.

Marian is post-norm and Pegasus pre-norm; all else they share. Called in its usual way, the model stays the stock one.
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


def is_marian_like(model: PreTrainedModel) -> bool:
    return model.config.model_type in ("marian", "pegasus")


def decoder_states(model: PreTrainedModel, source: MicroBatch, target: MicroBatch) -> Tensor:
    """Return the decoder's last hidden states, [target tokens, width]."""
    sources, targets = AttentionMetadata.paired(source, target)
    memory = _stack(model.get_encoder(), source.input_ids, source.position_ids, sources)
    ids = target.input_ids.masked_fill(target.position_ids == 0, model.config.decoder_start_token_id)
    return _stack(model.get_decoder(), ids, target.position_ids, targets, memory, sources)


def _stack(stack: Any, ids: Tensor, positions: Tensor, boundaries: AttentionMetadata, *source: Any) -> Tensor:
    hidden = _dropped(stack.embed_tokens(ids), stack, getattr(stack.config, "embedding_dropout", 0))
    hidden = torch.add(F.embedding(positions, stack.embed_positions.weight), hidden, alpha=stack.embed_scale)
    hidden = _dropped(hidden, stack, stack.dropout)
    for layer in stack.layers:
        hidden = layer(hidden, *source, boundaries=boundaries)
    return stack.layer_norm(hidden) if hasattr(stack, "layer_norm") else hidden


def _layer(
    layer: Any,
    hidden: Tensor,
    own: AttentionMetadata,
    memory: Tensor | None = None,
    source: AttentionMetadata | None = None,
) -> Tensor:
    config = layer.self_attn.config

    def sublayer(hidden: Tensor, norm: nn.Module, body: Callable[[Tensor], Tensor]) -> Tensor:
        is_pre_norm = config.model_type == "pegasus"
        entering = _dropped(norm(hidden) if is_pre_norm else hidden, layer, getattr(config, "input_dropout", 0))
        hidden = hidden + _dropped(body(entering), layer, layer.dropout)
        return hidden if is_pre_norm else norm(hidden)

    def feed_forward(x: Tensor) -> Tensor:
        return layer.fc2(_dropped(layer.activation_fn(layer.fc1(x)), layer, layer.activation_dropout))

    hidden = sublayer(hidden, layer.self_attn_layer_norm, lambda x: _attention(layer.self_attn, x, x, own, own))
    if memory is not None and source is not None:
        attention = layer.encoder_attn
        hidden = sublayer(
            hidden, layer.encoder_attn_layer_norm, lambda x: _attention(attention, x, memory, own, source)
        )
    return sublayer(hidden, layer.final_layer_norm, feed_forward)


def _attention(
    module: Any, asking: Tensor, seen: Tensor, queries: AttentionMetadata, keys: AttentionMetadata
) -> Tensor:
    projected = (module.q_proj(asking), module.k_proj(seen), module.v_proj(seen))
    query, key, value = (x.unflatten(1, (module.num_heads, -1)) for x in projected)
    settings = AttentionSettings(module.scaling, dropout=module.dropout * module.training, causal=module.is_causal)
    return module.out_proj(attend(query, key, value, queries, keys, settings).flatten(1))


def _dropped(values: Tensor, module: nn.Module, rate: float | None) -> Tensor:
    return dropout(values, rate) if rate and module.training else values


@cache
def _taking_boundaries(stock: Any) -> type:
    """A layer is still entered by its own call, on which sharding, recomputing and compiling hang."""

    def forward(
        self: Any, hidden: Tensor, *others: Any, boundaries: AttentionMetadata | None = None, **named: Any
    ) -> Any:
        return (
            _layer(self, hidden, boundaries, *others) if boundaries else stock.forward(self, hidden, *others, **named)
        )

    return type(stock.__name__, (stock,), {"forward": forward, "takes_boundaries": True})


def flatten_layers(model: PreTrainedModel) -> Callable[[], None] | None:
    """The patch: let each layer take flat tokens too."""
    if not is_marian_like(model):
        return None
    classes: dict[nn.Module, type] = {
        layer: type(layer) for layer in layer_stack(model) if not hasattr(layer, "takes_boundaries")
    }
    for layer, original in classes.items():
        layer.__class__ = _taking_boundaries(original)

    def undo() -> None:
        for layer, original in classes.items():
            layer.__class__ = original

    return undo


def is_flattened(model: PreTrainedModel) -> bool:
    return hasattr(model.get_decoder(), "layers") and hasattr(model.get_decoder().layers[0], "takes_boundaries")


@torch.no_grad()
def draw_weights(model: Any) -> None:
    """As translation toolkits do. transformers' own are so small that positions drown out the words."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
    for table in (stack.embed_tokens.weight for stack in (model.get_encoder(), model.get_decoder())):
        table.normal_(0, table.shape[1] ** -0.5)[model.config.pad_token_id] = 0
