"""Packed attention, registered as an implementation that transformers' models can be set to."""

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from padless.nn.attention import grouped, tree, varlen
from padless.nn.attention.metadata import AttentionMetadata, PathMetadata
from padless.nn.attention.settings import AttentionSettings
from padless.nn.autocast import computing_dtype
from padless.nn.trunks import TrunkTensors

PACKED_ATTENTION = "padless"

# Arguments that models hand on to attention, and that have no bearing on its result.
_IGNORED_ARGUMENTS = frozenset(
    {"position_ids", "use_cache", "return_dict", "seq_idx", "cu_seq_lens_q", "logits_to_keep", "cache_position"}
    | {"deterministic", "output_router_logits", "decoder_position_ids"}
)


class Unsupported(Exception):
    """The model asks for something that packed attention would silently get wrong."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_metadata: AttentionMetadata,
    key_metadata: AttentionMetadata,
    settings: AttentionSettings,
) -> Tensor:
    """Return attention's output, with no sequence seeing another. All tensors are [tokens, heads, head size]."""
    if isinstance(key_metadata, PathMetadata) and tree.supports(query, value, key_metadata, settings):
        return tree.attend(query, key, value, key_metadata, settings)
    backend = varlen if varlen.supports(query, value, settings) else grouped
    return backend.attend(query, key, value, query_metadata, key_metadata, settings)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # Each layer has other tensors in the trunks.
def _attend_with_trunks(
    module: nn.Module,
    trunks: TrunkTensors,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: AttentionMetadata,
    settings: AttentionSettings,
) -> Tensor:
    key = trunks.joined((module, "key"), key)
    value = trunks.joined((module, "value"), value)
    return attend(query, key, value, metadata, metadata.paths or metadata, settings)


def _bias_by_distance(position_bias: Tensor | None, metadata: AttentionMetadata) -> Tensor | None:
    """Return [heads, longest, longest]. An empty tensor stands for no bias."""
    if position_bias is None or not position_bias.numel():
        return None
    if position_bias.shape[-1] != metadata.max_seqlen:
        raise Unsupported("it builds a position bias for all pairs of a micro-batch's tokens")
    return position_bias.squeeze(0)


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    attention_metadata: AttentionMetadata | None = None,
    trunks: TrunkTensors | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    relative: Tensor | None = None,
    position_bias: Tensor | None = None,
    **other_arguments: object,
) -> tuple[Tensor, None]:
    """Return [1, tokens, heads, head size] for inputs of [1, heads, tokens, head size], as transformers expects."""
    if attention_metadata is None:
        raise Unsupported("the boundaries of the sequences do not reach its attention")
    if attention_mask is not None:
        raise Unsupported("it builds an attention mask of its own")
    for name, argument in other_arguments.items():
        if name not in _IGNORED_ARGUMENTS and argument is not None and argument is not False:
            raise Unsupported(f"its attention takes `{name}`, which padless does not know")

    # Under autocast, rotary embeddings leave queries and keys in fp32.
    dtype = computing_dtype(query.device, value.dtype)
    query, key, value = (x.to(dtype).squeeze(0).transpose(0, 1) for x in (query, key, value))
    context = attention_metadata.context
    if context.spreads_tokens:
        if s_aux is not None:
            s_aux = s_aux[context.own(len(s_aux))]
        query, key, value = context.to_heads(query, key, value, attention_metadata.tokens)
    settings = AttentionSettings(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=sliding_window or None,
        dropout=dropout,
        softcap=softcap or None,
        sinks=s_aux,
        causal=getattr(module, "is_causal", True) if is_causal is None else is_causal,
        relative=relative,
        bias=_bias_by_distance(position_bias, attention_metadata),
    )
    if trunks:
        output = _attend_with_trunks(module, trunks, query, key, value, attention_metadata, settings)
    elif attention_metadata.memory and not settings.causal:  # Cross-attention.
        output = attend(query, key, value, attention_metadata, attention_metadata.memory, settings)
    else:
        output = attend(query, key, value, attention_metadata, attention_metadata.paths or attention_metadata, settings)
    if context.spreads_tokens:
        output = context.to_tokens(output)
    return output.unsqueeze(0), None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
