"""The patch for attention that adds a bias by distance, and computes it for all pairs of its tokens, as T5's does.

It gets the bias of the longest sequence, of which packed attention takes each group's corner.
"""

from collections.abc import Callable
from inspect import signature
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from padless.models.patches.overriding import override_forward

_Attention = Any  # `nn.Module` does not declare its attributes.


def bias_by_distance(model: PreTrainedModel) -> Callable[[], None] | None:
    attentions = [module for module in model.modules() if hasattr(module, "compute_bias")]
    takers = [module for module in attentions if "position_bias" in signature(module.forward).parameters]
    return override_forward(takers, _attend)


def _attend(
    attention: _Attention, forward: Callable[..., Any], hidden: Tensor, *arguments: object, **keywords: Any
) -> object:
    """The model hands the first layer's bias on to the others."""
    metadata = keywords.get("attention_metadata")
    if metadata is not None and keywords.get("position_bias") is None:
        if attention.has_relative_attention_bias:
            longest = metadata.max_seqlen
            keywords["position_bias"] = attention.compute_bias(longest, longest).contiguous()
        else:  # Without one, it would make zeros for all pairs.
            keywords["position_bias"] = hidden.new_empty(0)
    return forward(hidden, *arguments, **keywords)
