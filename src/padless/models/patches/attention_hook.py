"""The patch for a model whose layers take their attention function from transformers' `AttentionInterface`."""

from collections.abc import Callable
from functools import partial

from transformers import PreTrainedModel

from padless.models.layers import attention_implementation
from padless.nn.attention.hook import PACKED_ATTENTION, Unsupported


def use_packed_attention(model: PreTrainedModel) -> Callable[[], None] | None:
    before = attention_implementation(model)
    if model.config.is_encoder_decoder or before == PACKED_ATTENTION:  # Cross-attention has two sets of boundaries.
        return None
    model.set_attn_implementation(PACKED_ATTENTION)
    if attention_implementation(model) != PACKED_ATTENTION:
        raise Unsupported("its attention cannot be replaced")
    return partial(model.set_attn_implementation, before)
