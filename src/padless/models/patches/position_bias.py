"""The patch for attention that adds a bias by distance, and computes it for all pairs of its tokens, as T5's does.

It gets the bias of the longest sequence, of which packed attention takes each group's corner.
"""

from collections.abc import Callable
from inspect import signature
from typing import Any
from unittest import mock

from torch import Tensor
from transformers import PreTrainedModel

from padless.models.patches.overriding import override_forward
from padless.nn.attention.metadata import AttentionMetadata

_Attention = Any  # `nn.Module` does not declare its attributes.


def bias_by_distance(model: PreTrainedModel) -> Callable[[], None] | None:
    attentions = [module for module in model.modules() if hasattr(module, "compute_bias")]
    takers = [module for module in attentions if "position_bias" in signature(module.forward).parameters]
    return override_forward(takers, _attend) if takers else override_forward(attentions, _attend_with_own_bias)


def _bias(attention: _Attention, metadata: AttentionMetadata, hidden: Tensor) -> Tensor:
    """Return an empty tensor for attention that has no bias, and would make zeros for all pairs."""
    if not attention.has_relative_attention_bias:
        return hidden.new_empty(0)
    return attention.compute_bias(metadata.max_seqlen, metadata.max_seqlen).contiguous()


def _attend(
    attention: _Attention, forward: Callable[..., Any], hidden: Tensor, *arguments: object, **keywords: Any
) -> object:
    """The model hands the first layer's bias on to the others."""
    metadata = keywords.get("attention_metadata")
    if metadata is not None and keywords.get("position_bias") is None:
        keywords["position_bias"] = _bias(attention, metadata, hidden)
    return forward(hidden, *arguments, **keywords)


def _attend_with_own_bias(
    attention: _Attention, forward: Callable[..., Any], hidden: Tensor, *arguments: object, **keywords: Any
) -> object:
    """Each layer computes a bias, as in UMT5."""
    metadata = keywords.get("attention_metadata")
    if metadata is None:
        return forward(hidden, *arguments, **keywords)
    bias = _bias(attention, metadata, hidden)
    with mock.patch.multiple(attention, has_relative_attention_bias=True, compute_bias=lambda *_, **__: bias):
        return forward(hidden, *arguments, **keywords)
