"""The patch for a model whose layers take their attention function from transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from transformers import PreTrainedModel

from padless.models.layers import attention_implementation
from padless.models.patches.flat_seq2seq import has_flat_layers
from padless.models.patches.own_attention import has_own_attention
from padless.nn.attention.hook import PACKED_ATTENTION, Unsupported


def refuse_expert_capacity(model: PreTrainedModel) -> None:
    """No patch, but a condition of all: the probe's few tokens would stay below the capacity."""
    if any(hasattr(module, "expert_capacity") for module in model.modules()):
        raise Unsupported("its examples would compete for the capacity of its experts")


def use_packed_attention(model: PreTrainedModel) -> Callable[[], None] | None:
    before = attention_implementation(model)
    if before == PACKED_ATTENTION or has_flat_layers(model) or has_own_attention(model):
        return None
    model.set_attn_implementation(PACKED_ATTENTION)
    if attention_implementation(model) != PACKED_ATTENTION:
        raise Unsupported("its attention cannot be replaced")
    return partial(model.set_attn_implementation, before)


@contextmanager
def usual_attention(model: PreTrainedModel | None) -> Iterator[None]:
    """Inside the block, give a model that has packed attention the one that transformers would load it with."""
    if model is None or attention_implementation(model) != PACKED_ATTENTION:
        yield
        return
    model.set_attn_implementation(model.get_correct_attn_implementation(None))
    try:
        yield
    finally:
        model.set_attn_implementation(PACKED_ATTENTION)
