"""The patch for *mixers*: modules that carry a state from token to token, by a short convolution and often a scan.

A mixer runs its own code on the flat tokens, so its projections, gates and norms compute each token once. Only its
kernels, which transformers keeps as functions beside its class, are replaced for the length of that call.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from itertools import count
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from padless.errors import UserError
from padless.models.layers import has_convolution, layer_stack
from padless.models.patches.overriding import override_forward
from padless.nn.attention.metadata import AttentionMetadata
from padless.nn.mixers.boundaries import Boundaries
from padless.nn.mixers.kernels import Arguments, StandIn, stand_in_for

# A kernel is given groups of whole rows, so these boundaries of the flat tokens would be wrong.
_WITHHELD = ("attention_metadata", "trunks", "seq_idx", "cu_seq_lens_q", "cu_seqlens")


class _Current(threading.local):
    """What some models, and some layers, do not hand on."""

    of_model: Boundaries | None = None
    of_layer: Boundaries | None = None


class _Kernel(NamedTuple):
    name: str
    signature: inspect.Signature
    stand_in: StandIn


_current = _Current()
_boundaries: WeakKeyDictionary[AttentionMetadata, Boundaries] = WeakKeyDictionary()
_replacing = threading.RLock()


def bound_mixers(model: PreTrainedModel) -> Callable[[], None] | None:
    """The patch: let the mixers keep sequences apart in a call that brings attention metadata."""
    stack = layer_stack(model)
    undo_mixers = override_forward(_mixers_in(stack), _mixer_forward)
    if undo_mixers is None:
        return None
    undo = ExitStack()
    undo.callback(undo_mixers)
    for module in stack.modules():
        # A layer may hold another, which activation checkpointing runs again by itself.
        is_layer = module in stack or isinstance(module, GradientCheckpointingLayer)
        if is_layer and _mixers_in(module) and not hasattr(module, "takes_boundaries"):
            undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = _layer_class(type(module))  # type: ignore[arg-type]
    undo.enter_context(model.register_forward_pre_hook(_enter_model, with_kwargs=True))
    undo.enter_context(model.register_forward_hook(_leave_model, with_kwargs=True, always_call=True))
    return undo.close


def _mixers_in(module: nn.Module) -> list[nn.Module]:
    """Return the modules that have a convolution of their own, and kernels that are known."""
    return [candidate for candidate in module.modules() if has_convolution(candidate) and _kernels(_home(candidate))]


def _home(mixer: nn.Module) -> ModuleType:
    """Return the Python module in which a mixer's code finds its kernels."""
    return sys.modules[type(mixer).forward.__module__]


@cache
def _kernels(home: ModuleType) -> list[_Kernel]:
    kernels = []
    for name, value in vars(home).items():
        function = type(value).forward.__get__(value) if isinstance(value, nn.Module) else value  # With `kernels`.
        if inspect.isroutine(function) and not inspect.isbuiltin(function):
            signature = inspect.signature(function)
            stand_in = stand_in_for(signature.parameters)
            if stand_in:
                kernels.append(_Kernel(name, signature, stand_in))
    return kernels


def _boundaries_in(keywords: dict[str, Any]) -> Boundaries | None:
    metadata = keywords.get("attention_metadata")
    if metadata is None:
        return None
    if metadata not in _boundaries:
        _boundaries[metadata] = Boundaries(metadata, keywords.get("trunks"))
    return _boundaries[metadata]


def _enter_model(_model: nn.Module, _arguments: object, keywords: dict[str, Any]) -> None:
    if "attention_metadata" in keywords:
        _current.of_model = _boundaries_in(keywords)


def _leave_model(_model: nn.Module, _arguments: object, keywords: dict[str, Any], _output: object) -> None:
    if "attention_metadata" in keywords:
        _current.of_model = None


@cache
def _layer_class(hf_class: type[nn.Module]) -> type[nn.Module]:
    """Return a subclass that takes the boundaries as an argument, which activation checkpointing gives it again."""

    def call(self: nn.Module, *arguments: object, **keywords: object) -> object:
        boundaries = _boundaries_in(keywords) or _current.of_layer or _current.of_model
        if boundaries is None:
            return hf_class.__call__(self, *arguments, **keywords)
        calls_before = boundaries.kernel_calls
        output = hf_class.__call__(self, *arguments, boundaries=boundaries, **keywords)
        if boundaries.kernel_calls == calls_before:
            raise UserError(
                f"The boundaries of the sequences do not reach the kernels of {hf_class.__name__}. Load the model "
                "without what replaces its layers' `forward`, such as a `device_map` or kernels from the Hub."
            )
        return output

    def forward(
        self: nn.Module, *arguments: object, boundaries: Boundaries | None = None, **keywords: object
    ) -> object:
        if boundaries is None:
            return hf_class.forward(self, *arguments, **keywords)
        before = _current.of_layer
        _current.of_layer = boundaries
        try:
            return hf_class.forward(self, *arguments, **keywords)
        finally:
            _current.of_layer = before

    return type(hf_class.__name__, (hf_class,), {"__call__": call, "forward": forward, "takes_boundaries": True})


def _mixer_forward(mixer: nn.Module, forward: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
    if _current.of_layer is None:
        return forward(*arguments, **keywords)
    return _with_stand_ins(mixer, forward, arguments, keywords)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The number of groups differs in every micro-batch.
def _with_stand_ins(
    mixer: nn.Module, forward: Callable[..., Any], arguments: tuple[object, ...], keywords: Arguments
) -> Any:
    home = _home(mixer)
    names = ((mixer, number) for number in count())
    with _replacing:
        stand_ins = {
            kernel.name: partial(_call_kernel, kernel, getattr(home, kernel.name), names) for kernel in _kernels(home)
        }
        with mock.patch.multiple(home, **stand_ins):  # type: ignore[call-overload]
            return forward(*arguments, **keywords)


def _call_kernel(
    kernel: _Kernel, original: Callable[..., Any], names: Iterator[object], /, *arguments: object, **keywords: object
) -> Any:
    boundaries = _current.of_layer
    if boundaries is None:  # An ordinary call, on another thread.
        return original(*arguments, **keywords)
    parameters = kernel.signature.parameters
    positional = list(parameters)[: len(arguments)]  # These stay so, since an installed kernel has its own names.

    def run(given: Arguments) -> Any:
        others = {name: value for name, value in given.items() if name not in (*positional, *_WITHHELD)}
        return original(*(given[name] for name in positional), **others)

    given: Arguments = dict(zip(positional, arguments, strict=True)) | keywords
    if "chunk_size" in parameters and given[positional[0]].is_cpu:
        given.setdefault("chunk_size", parameters["chunk_size"].default)
    boundaries.kernel_calls += 1
    return kernel.stand_in(run, given, boundaries, next(names))
