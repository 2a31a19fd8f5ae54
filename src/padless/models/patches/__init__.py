"""Changes to a transformers model that let it run packed sequences, one for each mechanism.

A patch changes the modules that it recognises, and returns the function that undoes that. It declares nothing about
its result: the probe finds out whether the patched model keeps its sequences apart.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from transformers import PreTrainedModel

from padless.models.patches.attention_hook import refuse_expert_capacity, use_packed_attention
from padless.models.patches.chunked_attention import attend_in_chunks
from padless.models.patches.flat_seq2seq import flatten_layers
from padless.models.patches.last_layer import skip_unused_states
from padless.models.patches.mixers import bound_mixers
from padless.models.patches.own_attention import group_attention, group_attention_unpadded, group_own_attention
from padless.models.patches.own_positions import restart_positions
from padless.models.patches.position_bias import bias_by_distance
from padless.models.patches.token_dropout import embed_by_sequence

Undo = Callable[[], None]
Patch = Callable[[PreTrainedModel], Undo | None]  # None if there was nothing to change.

PATCHES: tuple[Patch, ...] = (
    refuse_expert_capacity,
    use_packed_attention,
    group_own_attention,
    restart_positions,
    bias_by_distance,
    attend_in_chunks,
    embed_by_sequence,
    flatten_layers,
    skip_unused_states,
    bound_mixers,
)
# For a model that fails the probe with those. Only its attention and its mixers then get whole sequences.
BY_GROUP: tuple[Patch, ...] = (refuse_expert_capacity, group_attention)
BY_LENGTH: tuple[Patch, ...] = (refuse_expert_capacity, group_attention_unpadded)


def apply_patches(model: PreTrainedModel, patches: Sequence[Patch] = PATCHES) -> Undo:
    """Apply every patch that matches, since one model may need several. Applying them again changes nothing."""
    with ExitStack() as applied:
        for patch in patches:
            undo = patch(model)
            if undo:
                applied.callback(undo)
        return applied.pop_all().close
