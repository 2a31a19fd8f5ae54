"""The patch for a model that computes attention itself, such as DeBERTa, MPNet or BLOOM.

Its body takes each token as a row of its own, so that it builds no mask or bias for all pairs of tokens. Attention
alone runs on padded groups of like length. To learn the mask and the bias that each group would have had, the body is
first called on it, and stopped before its first layer.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.models.head_hooks import forward_replaced
from padless.models.layers import layer_stack
from padless.models.patches.overriding import call_by_group, override_forward
from padless.nn.attention.hook import Unsupported
from padless.nn.attention.metadata import AttentionMetadata, Groups

_MASK = "attention_mask"
_Arguments = dict[str, Any]


@dataclass(frozen=True)
class _ByGroup:
    """An argument that a layer hands on to its attention. Thus the boundaries reach a recomputation too."""

    groups: Groups
    values: list[Any]


class _StandIn(nn.Module):
    """What the body calls in place of a layer, whose own call would start its hooks and its compiled code."""

    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = call


class _Stopped(Exception):
    """The body has reached a layer, with these arguments."""


def own_attentions(model: PreTrainedModel) -> list[nn.Module]:
    """Return the innermost attention modules of the layers, if transformers cannot replace their function."""
    if model.config.is_encoder_decoder or model._can_set_attn_implementation():
        return []
    attentions = [module for module in layer_stack(model).modules() if _is_attention(module)]
    return [module for module in attentions if not any(map(_is_attention, module.children()))]


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") and _MASK in _parameter_names(type(module))


@cache
def _parameter_names(module_class: type[nn.Module]) -> list[str]:
    return list(signature(module_class.forward).parameters)[1:]


def group_own_attention(model: PreTrainedModel) -> Callable[[], None] | None:
    attentions = own_attentions(model)
    undo_attentions = override_forward(attentions, _attend)
    if undo_attentions is None:
        return None
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    body = next(module for module in reversed(models) if attentions[0] in module.modules())
    undo = ExitStack()
    undo.callback(undo_attentions)
    undo.callback(override_forward([body], _run_body) or (lambda: None))
    if _pass_as_mask not in model._forward_pre_hooks.values():
        undo.enter_context(model.register_forward_pre_hook(_pass_as_mask, with_kwargs=True))
    return undo.close


def _pass_as_mask(_model: nn.Module, arguments: tuple[Any, ...], keywords: _Arguments) -> tuple[Any, _Arguments]:
    """A model with a head may hand its body only the arguments that it knows."""
    if "attention_metadata" not in keywords:
        return arguments, keywords
    others = {name: value for name, value in keywords.items() if name != "attention_metadata"}
    return arguments, others | {_MASK: keywords["attention_metadata"]}


def _run_body(body: PreTrainedModel, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> object:
    metadata = keywords.pop("attention_metadata", None) or keywords.get(_MASK)
    if not isinstance(metadata, AttentionMetadata):
        return forward(*arguments, **keywords)
    if metadata.paths or metadata.context.spreads_tokens:
        raise Unsupported("its attention is its own, and takes only whole sequences")
    groups = metadata.module_groups
    first_layer = layer_stack(body)[0]
    stack = next(module for module in body.modules() if first_layer in module.children())
    with _layers_called_through(stack, _stop):
        rehearsed = [_layer_arguments(body, forward, mask) for mask in groups.padding_masks]

    def as_column(value: object) -> object:
        is_row = isinstance(value, Tensor) and value.shape == (1, metadata.tokens)
        return value.T if is_row else value  # type: ignore[attr-defined]

    keywords[_MASK] = groups.padding_masks[0].new_ones(1, metadata.tokens)
    columns = {name: as_column(value) for name, value in keywords.items()}
    with _layers_called_through(stack, _LayerCaller(groups, rehearsed)), _convolving_by_group(body, groups):
        output = forward(*map(as_column, arguments), **columns)
    output.last_hidden_state = output.last_hidden_state.transpose(0, 1)
    return output


@contextmanager
def _layers_called_through(stack: nn.Module, call: Callable[..., Any]) -> Iterator[None]:
    layers = stack._modules
    stack._modules = {name: _StandIn(partial(call, layer)) for name, layer in layers.items()}
    try:
        yield
    finally:
        stack._modules = layers


def _by_name(layer: nn.Module, arguments: tuple[Any, ...], keywords: _Arguments) -> _Arguments:
    """Return a layer's arguments after the first, which is its hidden states."""
    return dict(zip(_parameter_names(type(layer))[1:], arguments, strict=False)) | keywords


def _stop(layer: nn.Module, _hidden: Tensor, *arguments: object, **keywords: object) -> None:
    raise _Stopped(_by_name(layer, arguments, keywords))


def _layer_arguments(body: PreTrainedModel, forward: Callable[..., Any], mask: Tensor) -> _Arguments:
    """Return what the body gives its first layer for sequences with this padding, whatever their tokens."""
    table = body.get_input_embeddings().weight
    blanks = torch.zeros(*mask.shape, table.shape[1], dtype=table.dtype, device=mask.device)
    try:
        forward(inputs_embeds=blanks, attention_mask=mask, use_cache=False)
    except _Stopped as stopped:
        return stopped.args[0]
    raise Unsupported("it skips its layers at random")


class _LayerCaller:
    """Calls each layer of one pass with the groups' masks and biases, in place of those of single tokens."""

    def __init__(self, groups: Groups, rehearsed: list[_Arguments]) -> None:
        names = {_MASK} | {name for given in rehearsed for name, value in given.items() if isinstance(value, Tensor)}
        self._by_group = {name: _ByGroup(groups, [given.get(name) for given in rehearsed]) for name in sorted(names)}
        self._of_first_layer: _Arguments | None = None

    def __call__(self, layer: nn.Module, hidden: Tensor, *arguments: object, **keywords: object) -> object:
        given = _by_name(layer, arguments, keywords)
        first = self._of_first_layer = self._of_first_layer or given
        if hidden.shape[1] != 1:
            raise Unsupported("it pads or reshapes the input of its layers")
        if any(given.get(name) is not first.get(name) for name in self._by_group):
            raise Unsupported("its attention is its own, and its layers differ in their masks")
        return layer(hidden, **given | self._by_group)


def _attend(_attention: nn.Module, forward: Callable[..., Any], *arguments: object, **keywords: object) -> object:
    for value in (*arguments, *keywords.values()):
        if isinstance(value, _ByGroup):
            return _attend_by_group(forward, value.groups, arguments, keywords)
    return forward(*arguments, **keywords)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The number of groups differs in every micro-batch.
def _attend_by_group(
    forward: Callable[..., Any], groups: Groups, arguments: tuple[Any, ...], keywords: _Arguments
) -> object:
    """Return the states as [tokens, 1, hidden], and None for each other result, such as attention's weights."""

    def for_each_group(value: object) -> list[Any]:
        if isinstance(value, _ByGroup):
            return value.values
        if isinstance(value, Tensor) and value.shape[1:2] == (1,):
            return groups.to_rows(value.squeeze(1))
        return [value] * len(groups.shapes)

    outputs = call_by_group(forward, for_each_group, arguments, keywords)
    if isinstance(outputs[0], Tensor):
        return groups.to_flat(outputs)[:, None]
    states = groups.to_flat([output[0] for output in outputs])[:, None]
    return type(outputs[0])([states, *(None for _ in outputs[0][1:])])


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
