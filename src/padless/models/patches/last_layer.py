"""The patch that runs as much of the last layer as it can only on the tokens whose states are used.

It acts only in a pass whose `AttentionMetadata` has `used_indices`. BERT's layer then returns those tokens alone. Any
other returns all tokens, of which the unused ones have skipped its feed-forward block.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.models.layers import layer_stack
from padless.nn.attention.hook import attend
from padless.nn.attention.settings import AttentionSettings
from padless.nn.autocast import computing_dtype

Output = Tensor | tuple[Any, ...]  # A module's states, maybe with other things after them.


def skip_unused_states(model: PreTrainedModel) -> Callable[[], None] | None:
    layers = layer_stack(model)
    if not layers or model.config.is_encoder_decoder:
        return None
    layer: Any = layers[-1]
    if hasattr(layer, "feed_forward_chunk") and hasattr(layer, "attention"):
        return _shorten_after_attention(layer.attention)
    feed_forward = getattr(layer, "mlp", None) or getattr(layer, "ffn", None)
    is_patched = any(isinstance(hook, _UsedTokens) for hook in layer._forward_pre_hooks.values())
    if feed_forward is None or is_patched:
        return None
    used = _UsedTokens()
    with ExitStack() as hooks:
        hooks.enter_context(layer.register_forward_pre_hook(used, with_kwargs=True))
        hooks.enter_context(feed_forward.register_forward_pre_hook(used.select))
        hooks.enter_context(feed_forward.register_forward_hook(used.put_back))
        return hooks.pop_all().close


def _shorten_after_attention(attention: nn.Module) -> Callable[[], None] | None:
    if "forward" in vars(attention):
        return None
    attention.forward = MethodType(_attend_for_used, attention)  # A method, so that a copy calls its own.
    return lambda: delattr(attention, "forward")


def _attend_for_used(attention: Any, hidden: Tensor, *arguments: Any, **keywords: Any) -> Output:
    metadata = keywords.get("attention_metadata")
    if metadata is None or metadata.used_indices is None:
        return type(attention).forward(attention, hidden, *arguments, **keywords)
    if metadata.first_tokens is None or not _is_plain(attention):
        output = type(attention).forward(attention, hidden, *arguments, **keywords)
        return _changed(output, lambda states: states.index_select(1, metadata.used_indices))

    projections = attention.self
    firsts = hidden.index_select(1, metadata.cu_seqlens[:-1])  # With that of any filler.
    dtype = computing_dtype(hidden.device, hidden.dtype)
    heads = (projections.num_attention_heads, -1)
    query = projections.query(firsts)[0].unflatten(1, heads).to(dtype)
    key = projections.key(hidden)[0].unflatten(1, heads).to(dtype)
    value = projections.value(hidden)[0].unflatten(1, heads).to(dtype)
    dropout = projections.dropout.p if projections.training else 0.0
    settings = AttentionSettings(scale=projections.scaling, dropout=dropout, causal=False)
    attended = attend(query, key, value, metadata.first_tokens, metadata, settings)
    return attention.output(attended.flatten(1)[None], firsts)[:, : len(metadata.used_indices)], None


def _is_plain(attention: Any) -> bool:
    """Return whether it has BERT's parts and no others, such as would give it relative positions."""
    if attention._modules.keys() != {"self", "output"}:
        return False
    projections = attention.self
    has_others = projections._parameters or projections._buffers
    return projections._modules.keys() == {"query", "key", "value", "dropout"} and not has_others


class _UsedTokens:
    """Hooks that hand a layer's used tokens to its feed-forward block, which is not given the metadata."""

    def __init__(self) -> None:
        self._indices: Tensor | None = None
        self._tokens = 0

    def __call__(self, _layer: nn.Module, _arguments: object, keywords: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():  # A compiled last layer would need code of its own.
            metadata = keywords.get("attention_metadata")
            self._indices = None if metadata is None else metadata.used_indices
            self._tokens = 0 if metadata is None else metadata.tokens

    def select(self, _block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if torch.compiler.is_compiling() or self._indices is None:
            return None
        if len(arguments) != 1 or arguments[0].shape[:-1] != (1, self._tokens):
            self._indices = None
            return None
        return (arguments[0].index_select(1, self._indices),)

    def put_back(self, _block: nn.Module, _arguments: object, output: Output) -> Output | None:
        if torch.compiler.is_compiling() or self._indices is None:
            return None
        indices = self._indices
        # Row 0 is zeros. Of a token that is used twice one row is taken, or its gradient would count double.
        rows = indices.new_zeros(self._tokens).scatter_(0, indices, torch.arange(1, len(indices) + 1).to(indices))
        return _changed(output, lambda states: F.pad(states, (0, 0, 1, 0)).index_select(1, rows))


def _changed(output: Output, change: Callable[[Tensor], Tensor]) -> Output:
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])
