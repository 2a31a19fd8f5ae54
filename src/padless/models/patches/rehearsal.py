"""The masks and biases that a model's layers would get for groups of sequences, while its body runs on single tokens.

To learn them, the body is called on each group's padding, with stand-ins for its layers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from padless.nn.attention.hook import Unsupported
from padless.nn.attention.metadata import Groups

MASK = "attention_mask"
MASKS = (MASK, "conv_mask")
Arguments = dict[str, Any]


@dataclass(frozen=True)
class ByGroup:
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


@cache
def _forward_parameters(forward: Callable[..., Any]) -> list[str]:
    return list(signature(forward).parameters)[1:]


def parameter_names(module: nn.Module) -> list[str]:
    """Return those of its class's `forward`, after `self`."""
    return _forward_parameters(type(module).forward)


@contextmanager
def layers_called_through(stack: nn.Module, call: Callable[..., Any], layers: list[nn.Module]) -> Iterator[None]:
    before = stack._modules
    stack._modules = {name: _StandIn(layer, call) for name, layer in zip(before, layers, strict=True)}
    try:
        yield
    finally:
        stack._modules = before


def _by_name(layer: nn.Module, arguments: tuple[Any, ...], keywords: Arguments) -> Arguments:
    """Return a layer's arguments after the first, which is its hidden states."""
    return dict(zip(parameter_names(layer)[1:], arguments, strict=False)) | keywords


def is_by_token(value: object, tokens: int) -> bool:
    """Return whether it holds tensors, and each has a row for each token."""
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    return bool(tensors) and all(tensor.shape[:2] == (tokens, 1) for tensor in tensors)


def _is_same(value: object, other: object) -> bool:
    """Return whether they are, or hold, the very same objects."""
    return list(map(id, tree_leaves(value))) == list(map(id, tree_leaves(other)))


class LayerCaller:
    """Calls each layer of one pass with the groups' masks and biases, in place of those of single tokens."""

    def __init__(self, body: PreTrainedModel, forward: Callable[..., Any], stack: nn.Module, empty: ByGroup) -> None:
        self._body = body
        self._forward = forward
        self._stack = stack
        self._empty = empty
        self.layers = [layer for layer in stack._modules.values() if layer is not None]
        self._layers_differ = len(set(getattr(body.config, "layer_types", None) or ())) > 1
        self._other_outputs: int | None = None  # Of a layer that returns a sequence, after its hidden states.
        self._of_first_layer: Arguments | None = None
        self._rehearsed = self._rehearse(all_layers=False)

    def __call__(self, layer: nn.Module, hidden: Tensor, *arguments: object, **keywords: object) -> object:
        given = _by_name(layer, arguments, keywords)
        first = self._of_first_layer = self._of_first_layer or given
        if hidden.shape[1] != 1:
            raise Unsupported("it pads or reshapes the input of its layers")
        if self._layers_differ and layer not in self._rehearsed:  # Only now is it known what a layer returns.
            self._rehearsed = self._rehearse(all_layers=True)
        by_group = self._by_group(given, self._rehearsed.get(layer) or self._rehearsed[self.layers[0]])
        if not self._layers_differ and not all(_is_same(given.get(name), first.get(name)) for name in by_group):
            raise Unsupported("its attention is its own, and its layers differ in their masks")
        output = layer(hidden, **given | by_group)
        self._other_outputs = None if isinstance(output, Tensor) else len(output) - 1
        return output

    def _by_group(self, given: Arguments, rehearsed: list[Arguments]) -> dict[str, ByGroup]:
        """Return the arguments that concern whole sequences. Those of single tokens, such as positions, can stay."""
        by_group = {}
        for name in sorted({MASK, *rehearsed[0]}):
            values = [arguments.get(name) for arguments in rehearsed]
            has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(values))
            if name in MASKS or (has_tensors and not is_by_token(given.get(name), self._empty.tokens)):
                by_group[name] = replace(self._empty, values=values)
        return by_group

    def _rehearse(self, *, all_layers: bool) -> dict[nn.Module, list[Arguments]]:
        """Return what the body gives each layer, or the first, for each group's padding, whatever the tokens."""
        last = self.layers[-1 if all_layers else 0]
        rehearsed: dict[nn.Module, list[Arguments]] = {}

        def note(layer: nn.Module, hidden: Tensor, *arguments: object, **keywords: object) -> object:
            noted = layer if all_layers else last  # Layer drop may skip the very first.
            rehearsed.setdefault(noted, []).append(_by_name(layer, arguments, keywords))
            if noted is last:
                raise _Stopped
            return hidden if self._other_outputs is None else (hidden, *[None] * self._other_outputs)

        table = self._body.get_input_embeddings().weight
        masks = self._empty.groups.padding_masks
        with layers_called_through(self._stack, note, self.layers):
            for mask in masks:
                blanks = torch.zeros(*mask.shape, table.shape[1], dtype=table.dtype, device=mask.device)
                with suppress(_Stopped):
                    self._forward(inputs_embeds=blanks, attention_mask=mask, use_cache=False)
        if any(len(rehearsed.get(layer, ())) != len(masks) for layer in (last, *rehearsed)):
            raise Unsupported("it skips or repeats some of its layers")
        return rehearsed
