"""The patch for a model that computes attention itself, such as DeBERTa, MPNet or BLOOM.

Its body takes each token as a row of its own, so that it builds no mask or bias for all pairs of tokens. Attention
alone runs on padded groups of like length. This also serves any model for which packed attention fails the probe.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten
from transformers import PreTrainedModel

from padless.models.head_hooks import forward_replaced
from padless.models.layers import has_convolution, layer_stack
from padless.models.patches.overriding import Override, call_by_group, override_forward
from padless.models.patches.rehearsal import (
    MASK,
    MASKS,
    Arguments,
    ByGroup,
    LayerCaller,
    is_by_token,
    layers_called_through,
    parameter_names,
)
from padless.nn.attention.hook import Unsupported
from padless.nn.attention.metadata import AttentionMetadata, Groups

_FLAT_BOUNDARIES = ("seq_idx", "cu_seq_lens_q", "trunks")
_metadata: ContextVar[AttentionMetadata | None] = ContextVar("attention_metadata", default=None)


def has_own_attention(model: PreTrainedModel) -> bool:
    """Return whether transformers cannot replace the attention function of the layers, and this patch can serve."""
    attentions = _attentions(model)
    return bool(attentions) and not _body(model, attentions[0])._can_set_attn_implementation()


def _attentions(model: PreTrainedModel) -> list[nn.Module]:
    """Return the layers' innermost attention modules, and their mixers."""
    if model.config.is_encoder_decoder:
        return []
    maskable = [module for module in layer_stack(model).modules() if _takes_mask(module)]
    return [module for module in maskable if has_convolution(module) or _is_innermost_attention(module)]


def _takes_mask(module: nn.Module) -> bool:
    return not set(MASKS).isdisjoint(parameter_names(module))


def _is_innermost_attention(module: nn.Module) -> bool:
    return _is_attention(module) and not any(map(_is_attention, module.children()))


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") and _takes_mask(module)


def _body(model: PreTrainedModel, attention: nn.Module) -> PreTrainedModel:
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return next(module for module in reversed(models) if attention in module.modules())


def group_own_attention(model: PreTrainedModel) -> Callable[[], None] | None:
    return group_attention(model) if has_own_attention(model) else None


def group_attention(model: PreTrainedModel) -> Callable[[], None] | None:
    """The patch for any model, which keeps the attention that it has."""
    return _patch(model, _run_with_padded_groups)


def group_attention_unpadded(model: PreTrainedModel) -> Callable[[], None] | None:
    """The same, for attention whose result padding would change. Only sequences of one length make a group."""
    return _patch(model, _run_with_unpadded_groups)


def _patch(model: PreTrainedModel, run_body: Override) -> Callable[[], None] | None:
    attentions = _attentions(model)
    if not attentions:
        raise Unsupported("its layers have no attention that could run apart")
    undo_attentions = override_forward(attentions, _attend)
    if undo_attentions is None:
        return None
    body = _body(model, attentions[0])
    undo = ExitStack()
    undo.callback(undo_attentions)
    undo.callback(override_forward([body], run_body) or (lambda: None))
    undo.callback(override_forward([model], _run_model) or (lambda: None))
    return undo.close


def _run_model(_model: nn.Module, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> object:
    """A model with a head may hand its body only the arguments that it knows."""
    token = _metadata.set(keywords.pop("attention_metadata", None))
    try:
        return forward(*arguments, **keywords)
    finally:
        _metadata.reset(token)


def _run_body(
    groups_of: Callable[[AttentionMetadata], Groups],
    body: PreTrainedModel,
    forward: Callable[..., Any],
    /,
    *arguments: Any,
    **keywords: Any,
) -> object:
    metadata = keywords.pop("attention_metadata", None) or _metadata.get()
    if metadata is None:
        return forward(*arguments, **keywords)
    if metadata.paths or metadata.context.spreads_tokens:
        raise Unsupported("its attention is its own, and takes only whole sequences")
    groups = groups_of(metadata)
    first_layer = layer_stack(body)[0]
    stack = next(module for module in body.modules() if first_layer in module.children())
    caller = LayerCaller(body, forward, stack, ByGroup(groups, metadata.tokens, []))

    def as_column(value: object) -> object:
        """A multimodal model gives its body embeddings, [1, tokens, hidden], and positions, [axes, 1, tokens]."""
        if not isinstance(value, Tensor):
            return value
        if value.shape[:2] == (1, metadata.tokens):
            return value.transpose(0, 1)
        return value.mT if value.shape[1:] == (1, metadata.tokens) else value

    keywords[MASK] = groups.padding_masks[0].new_ones(1, metadata.tokens)
    columns = {name: as_column(value) for name, value in keywords.items() if name not in _FLAT_BOUNDARIES}
    with layers_called_through(stack, caller, caller.layers), _convolving_by_group(body, groups):
        output = forward(*map(as_column, arguments), **columns)
    output.last_hidden_state = output.last_hidden_state.transpose(0, 1)
    return output


def _run_with_padded_groups(*arguments: Any, **keywords: Any) -> object:
    return _run_body(lambda metadata: metadata.module_groups, *arguments, **keywords)


def _run_with_unpadded_groups(*arguments: Any, **keywords: Any) -> object:
    return _run_body(lambda metadata: metadata.unpadded_groups, *arguments, **keywords)


def _attend(_attention: nn.Module, forward: Callable[..., Any], *arguments: object, **keywords: object) -> object:
    for value in (*arguments, *keywords.values()):
        if isinstance(value, ByGroup):
            return _attend_by_group(forward, value, arguments, keywords)
    return forward(*arguments, **keywords)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The number of groups differs in every micro-batch.
def _attend_by_group(
    forward: Callable[..., Any], mask: ByGroup, arguments: tuple[Any, ...], keywords: Arguments
) -> object:
    """Return the states as [tokens, 1, hidden], and any other results."""
    groups = mask.groups

    def for_each_group(value: object) -> list[Any]:
        if isinstance(value, ByGroup):
            return value.values
        if not is_by_token(value, mask.tokens):
            return [value] * len(groups.shapes)
        if isinstance(value, Tensor):
            return groups.to_rows(value.squeeze(1))
        leaves, structure = tree_flatten(value)
        return [structure.unflatten(own) for own in zip(*map(for_each_group, leaves), strict=True)]

    def other_result(values: tuple[Any, ...]) -> object:
        """A weight stays, and the keys that were chosen may serve later layers. Attention's weights are dropped."""
        if not isinstance(values[0], Tensor) or isinstance(values[0], nn.Parameter):
            return values[0]
        return None if values[0].is_floating_point() else replace(mask, values=list(values))

    outputs = call_by_group(forward, for_each_group, arguments, keywords)
    if isinstance(outputs[0], Tensor):
        return groups.to_flat(outputs)[:, None]
    states, *others = zip(*outputs, strict=True)
    return type(outputs[0])([groups.to_flat(states)[:, None], *map(other_result, others)])


@contextmanager
def _convolving_by_group(body: PreTrainedModel, groups: Groups) -> Iterator[None]:
    """Give whole sequences to each convolution outside the layers, such as the one in DeBERTa-v2's larger models."""
    with ExitStack() as replaced:
        for module in body.modules():  # The layers are hidden behind their stand-ins.
            if isinstance(module, nn.Conv1d):
                replaced.enter_context(forward_replaced(module, partial(_convolve, module.forward, groups)))
        yield


def _convolve(forward: Callable[[Tensor], Tensor], groups: Groups, columns: Tensor) -> Tensor:
    """`columns` and the result are [tokens, channels, 1]."""
    padded = zip(groups.to_rows(columns.squeeze(2)), groups.padding_masks, strict=True)
    return groups.to_flat([forward((rows * mask[..., None]).mT).mT for rows, mask in padded])[..., None]
