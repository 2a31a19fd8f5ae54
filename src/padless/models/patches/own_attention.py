"""The patch for a model that computes attention itself, such as DeBERTa, MPNet or BLOOM.

Its body takes each token as a row of its own, so that it builds no mask or bias for all pairs of tokens. Attention
alone runs on padded groups of like length. To learn the mask and the bias that each group would have had, the body is
first called on it, with no layer run. This also serves any model for which packed attention fails the probe.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves
from transformers import PreTrainedModel

from padless.models.head_hooks import forward_replaced
from padless.models.layers import layer_stack
from padless.models.patches.overriding import Override, call_by_group, override_forward
from padless.nn.attention.hook import Unsupported
from padless.nn.attention.metadata import AttentionMetadata, Groups

_MASK = "attention_mask"
_MASKS = (_MASK, "conv_mask")
_FLAT_BOUNDARIES = ("seq_idx", "cu_seq_lens_q", "trunks")
_Arguments = dict[str, Any]
_metadata: ContextVar[AttentionMetadata | None] = ContextVar("attention_metadata", default=None)


@dataclass(frozen=True)
class _ByGroup:
    """An argument that a layer hands on to its attention. Thus the boundaries reach a recomputation too."""

    groups: Groups
    tokens: int
    values: list[Any]


class _StandIn(nn.Module):
    """What the body calls in place of a layer, whose own call would start its hooks and its compiled code."""

    def __init__(self, layer: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = partial(call, layer)
        self._read = partial(getattr, layer)

    def __getattr__(self, name: str) -> Any:
        return self._read(name)


class _Stopped(Exception):
    """The body has reached the last layer whose arguments are wanted."""


def has_own_attention(model: PreTrainedModel) -> bool:
    """Return whether transformers cannot replace the attention function of the layers, and this patch can serve."""
    attentions = _attentions(model)
    return bool(attentions) and not _body(model, attentions[0])._can_set_attn_implementation()


def _attentions(model: PreTrainedModel) -> list[nn.Module]:
    """Return the layers' innermost attention modules, and their mixers."""
    if model.config.is_encoder_decoder:
        return []
    maskable = [module for module in layer_stack(model).modules() if _takes_mask(module)]
    return [module for module in maskable if _is_mixer(module) or _is_innermost_attention(module)]


def _takes_mask(module: nn.Module) -> bool:
    return not set(_MASKS).isdisjoint(_parameter_names(type(module)))


def _is_mixer(module: nn.Module) -> bool:
    return any(isinstance(getattr(child, "base_layer", child), nn.Conv1d) for child in module.children())


def _is_innermost_attention(module: nn.Module) -> bool:
    return _is_attention(module) and not any(map(_is_attention, module.children()))


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") and _takes_mask(module)


def _body(model: PreTrainedModel, attention: nn.Module) -> PreTrainedModel:
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return next(module for module in reversed(models) if attention in module.modules())


@cache
def _parameter_names(module_class: Any) -> list[str]:
    return list(signature(module_class.forward).parameters)[1:]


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
    caller = _LayerCaller(body, forward, stack, _ByGroup(groups, metadata.tokens, []))

    def as_column(value: object) -> object:
        """A multimodal model gives its body embeddings, [1, tokens, hidden], and positions, [axes, 1, tokens]."""
        if not isinstance(value, Tensor):
            return value
        if value.shape[:2] == (1, metadata.tokens):
            return value.transpose(0, 1)
        return value.mT if value.shape[1:] == (1, metadata.tokens) else value

    keywords[_MASK] = groups.padding_masks[0].new_ones(1, metadata.tokens)
    columns = {name: as_column(value) for name, value in keywords.items() if name not in _FLAT_BOUNDARIES}
    with _layers_called_through(stack, caller, caller.layers), _convolving_by_group(body, groups):
        output = forward(*map(as_column, arguments), **columns)
    output.last_hidden_state = output.last_hidden_state.transpose(0, 1)
    return output


def _run_with_padded_groups(*arguments: Any, **keywords: Any) -> object:
    return _run_body(lambda metadata: metadata.module_groups, *arguments, **keywords)


def _run_with_unpadded_groups(*arguments: Any, **keywords: Any) -> object:
    return _run_body(lambda metadata: metadata.unpadded_groups, *arguments, **keywords)


@contextmanager
def _layers_called_through(stack: nn.Module, call: Callable[..., Any], layers: list[nn.Module]) -> Iterator[None]:
    before = stack._modules
    stack._modules = {name: _StandIn(layer, call) for name, layer in zip(before, layers, strict=True)}
    try:
        yield
    finally:
        stack._modules = before


def _by_name(layer: nn.Module, arguments: tuple[Any, ...], keywords: _Arguments) -> _Arguments:
    """Return a layer's arguments after the first, which is its hidden states."""
    return dict(zip(_parameter_names(type(layer))[1:], arguments, strict=False)) | keywords


def _is_by_token(value: object, tokens: int) -> bool:
    """Return whether it holds tensors, and each has a row for each token."""
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    return bool(tensors) and all(tensor.shape[:2] == (tokens, 1) for tensor in tensors)


def _is_same(value: object, other: object) -> bool:
    """Return whether they are, or hold, the very same objects."""
    return list(map(id, tree_leaves(value))) == list(map(id, tree_leaves(other)))


class _LayerCaller:
    """Calls each layer of one pass with the groups' masks and biases, in place of those of single tokens."""

    def __init__(self, body: PreTrainedModel, forward: Callable[..., Any], stack: nn.Module, empty: _ByGroup) -> None:
        self._body = body
        self._forward = forward
        self._stack = stack
        self._empty = empty
        self.layers = [layer for layer in stack._modules.values() if layer is not None]
        self._layers_differ = len(set(getattr(body.config, "layer_types", None) or ())) > 1
        self._other_outputs: int | None = None  # Of a layer that returns a sequence, after its hidden states.
        self._of_first_layer: _Arguments | None = None
        self._rehearsed = self._rehearse(self.layers[0])

    def __call__(self, layer: nn.Module, hidden: Tensor, *arguments: object, **keywords: object) -> object:
        given = _by_name(layer, arguments, keywords)
        first = self._of_first_layer = self._of_first_layer or given
        if hidden.shape[1] != 1:
            raise Unsupported("it pads or reshapes the input of its layers")
        if self._layers_differ and layer not in self._rehearsed:  # Only now is it known what a layer returns.
            self._rehearsed = self._rehearse(self.layers[-1])
        by_group = self._by_group(given, self._rehearsed.get(layer) or self._rehearsed[self.layers[0]])
        if not self._layers_differ and not all(_is_same(given.get(name), first.get(name)) for name in by_group):
            raise Unsupported("its attention is its own, and its layers differ in their masks")
        output = layer(hidden, **given | by_group)
        self._other_outputs = None if isinstance(output, Tensor) else len(output) - 1
        return output

    def _by_group(self, given: _Arguments, rehearsed: list[_Arguments]) -> dict[str, _ByGroup]:
        """Return the arguments that concern whole sequences. Those of single tokens, such as positions, can stay."""
        by_group = {}
        for name in sorted({_MASK, *rehearsed[0]}):
            values = [arguments.get(name) for arguments in rehearsed]
            has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(values))
            if name in _MASKS or (has_tensors and not _is_by_token(given.get(name), self._empty.tokens)):
                by_group[name] = replace(self._empty, values=values)
        return by_group

    def _rehearse(self, last: nn.Module) -> dict[nn.Module, list[_Arguments]]:
        """Return what the body gives each layer up to `last` for each group's padding, whatever the tokens."""
        rehearsed: dict[nn.Module, list[_Arguments]] = {}

        def note(layer: nn.Module, hidden: Tensor, *arguments: object, **keywords: object) -> object:
            rehearsed.setdefault(layer, []).append(_by_name(layer, arguments, keywords))
            if layer is last:
                raise _Stopped
            return hidden if self._other_outputs is None else (hidden, *[None] * self._other_outputs)

        table = self._body.get_input_embeddings().weight
        masks = self._empty.groups.padding_masks
        with _layers_called_through(self._stack, note, self.layers):
            for mask in masks:
                blanks = torch.zeros(*mask.shape, table.shape[1], dtype=table.dtype, device=mask.device)
                with suppress(_Stopped):
                    self._forward(inputs_embeds=blanks, attention_mask=mask, use_cache=False)
        if any(len(rehearsed.get(layer, ())) != len(masks) for layer in (last, *rehearsed)):
            raise Unsupported("it skips or repeats some of its layers")
        return rehearsed


def _attend(_attention: nn.Module, forward: Callable[..., Any], *arguments: object, **keywords: object) -> object:
    for value in (*arguments, *keywords.values()):
        if isinstance(value, _ByGroup):
            return _attend_by_group(forward, value, arguments, keywords)
    return forward(*arguments, **keywords)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The number of groups differs in every micro-batch.
def _attend_by_group(
    forward: Callable[..., Any], mask: _ByGroup, arguments: tuple[Any, ...], keywords: _Arguments
) -> object:
    """Return the states as [tokens, 1, hidden], and any other results."""
    groups = mask.groups

    def for_each_group(value: object) -> list[Any]:
        if isinstance(value, _ByGroup):
            return value.values
        if not _is_by_token(value, mask.tokens):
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
