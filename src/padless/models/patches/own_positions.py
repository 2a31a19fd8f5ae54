"""The patch for a stack that takes no `position_ids`, but counts positions along its input, as BART's do.

The module that embeds them is called on padded groups, in which each sequence begins a row.
"""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.models.head_hooks import forward_replaced
from padless.models.patches.flat_seq2seq import has_flat_layers
from padless.models.patches.overriding import call_by_group, override_forward
from padless.nn.attention.hook import Unsupported
from padless.nn.attention.metadata import Groups


def restart_positions(model: PreTrainedModel) -> Callable[[], None] | None:
    if has_flat_layers(model):
        return None
    stacks = [module for module in model.modules() if hasattr(module, "embed_positions")]
    counting = [stack for stack in stacks if "position_ids" not in signature(stack.forward).parameters]
    return override_forward((stack for stack in counting if isinstance(stack, PreTrainedModel)), _run_stack)


def _run_stack(stack: PreTrainedModel, forward: Callable[..., Any], *arguments: object, **keywords: Any) -> object:
    metadata = keywords.get("attention_metadata")
    if metadata is None:
        return forward(*arguments, **keywords)
    if metadata.paths:
        raise Unsupported("it counts its positions itself, from the start of its input")
    embedding: nn.Module = stack.embed_positions
    with forward_replaced(embedding, partial(_embed_by_group, embedding.forward, metadata.module_groups)):
        return forward(*arguments, **keywords)


def _embed_by_group(embed: Callable[..., Tensor], groups: Groups, *arguments: object, **keywords: object) -> Tensor:
    """Return [1, tokens, hidden]."""
    embedded = call_by_group(embed, partial(_for_each_group, groups), arguments, keywords)
    # Positions that all rows have in common may come as one row, or as none.
    rows = [positions.expand(*shape, -1) for positions, shape in zip(embedded, groups.shapes, strict=True)]
    return groups.to_flat(rows)[None]


def _for_each_group(groups: Groups, value: object) -> list[Any]:
    """Return what an argument would have been in a call of the stack on each group."""
    if isinstance(value, torch.Size):
        return [torch.Size(shape) for shape in groups.shapes]
    if not isinstance(value, Tensor) or value.ndim == 0:
        return [value] * len(groups.shapes)
    if value.ndim == 1:  # The stack's own count of the tokens.
        return [value[:width] for _, width in groups.shapes]
    return groups.to_rows(value[0].detach())
