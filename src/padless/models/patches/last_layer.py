"""The patch that runs the feed-forward block of BERT's last layer only on the tokens whose states are used."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.models.layers import layer_stack


def skip_unused_states(model: PreTrainedModel) -> Callable[[], None] | None:
    """The hook acts only in a pass whose `AttentionMetadata` has `used_indices`."""
    layers = layer_stack(model)
    if not layers or not hasattr(layers[-1], "feed_forward_chunk"):
        return None
    attention = getattr(layers[-1], "attention", None)
    if attention is None or _keep_used in attention._forward_hooks.values():
        return None
    return attention.register_forward_hook(_keep_used, with_kwargs=True).remove


def _keep_used(
    _attention: nn.Module, _arguments: tuple[Any, ...], keywords: dict[str, Any], output: Tensor | tuple[Any, ...]
) -> Tensor | tuple[Any, ...] | None:
    used = getattr(keywords.get("attention_metadata"), "used_indices", None)
    if used is None:
        return None
    if isinstance(output, Tensor):
        return output.index_select(1, used)
    return output[0].index_select(1, used), *output[1:]
