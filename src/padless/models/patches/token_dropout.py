"""The patch for embeddings that scale a sequence by its share of mask tokens, as ESM's do. They run on groups."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from padless.models.head_hooks import forward_replaced
from padless.models.patches.overriding import override_forward
from padless.nn.attention.hook import Unsupported
from padless.nn.attention.metadata import Groups

_Embeddings = Any  # `nn.Module` does not declare its attributes.


def embed_by_sequence(model: PreTrainedModel) -> Callable[[], None] | None:
    body = model.base_model
    drops_tokens = getattr(getattr(body, "embeddings", None), "token_dropout", False)
    return override_forward([body], _run_body) if drops_tokens else None


def _run_body(body: PreTrainedModel, forward: Callable[..., Any], *arguments: object, **keywords: Any) -> object:
    metadata = keywords.get("attention_metadata")
    if metadata is None:
        return forward(*arguments, **keywords)
    if metadata.context.spreads_tokens:
        raise Unsupported("its embeddings depend on the whole sequence")
    embeddings = body.embeddings
    with forward_replaced(embeddings, partial(_embed, embeddings, embeddings.forward, metadata.module_groups)):
        return forward(*arguments, **keywords)


def _embed(
    embeddings: _Embeddings, forward: Callable[..., Tensor], groups: Groups, input_ids: Tensor, **_: object
) -> Tensor:
    """Return [1, tokens, hidden]."""
    words = groups.to_rows(embeddings.word_embeddings(input_ids)[0])
    rows = [
        forward(input_ids=ids.masked_fill(mask == 0, embeddings.padding_idx), attention_mask=mask, inputs_embeds=own)
        for ids, mask, own in zip(groups.to_rows(input_ids[0]), groups.padding_masks, words, strict=True)
    ]
    return groups.to_flat(rows)[None]
