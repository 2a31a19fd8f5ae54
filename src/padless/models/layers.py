"""What is done to each layer of a stock model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from padless.errors import UserError
from padless.models.encoders import first_position


def weight_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def layer_stack(model: Any) -> nn.ModuleList:
    """The layers that text goes through. ModernBERT's "decoder" is its head."""
    body = model if isinstance(model.get_decoder(), nn.Linear) else model.get_decoder()
    stacks = (module for module in body.modules() if isinstance(module, nn.ModuleList))
    return max(stacks, key=weight_count, default=nn.ModuleList())


def positions_of(model: Any) -> int | None:
    text = model.config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit - first_position(model) if limit and limit > 0 else None


def attention_par(model: Any) -> float:
    """The length at which a piece's causal attention takes as many products as its weights do."""
    stack, table = layer_stack(model), model.get_input_embeddings().weight
    return (weight_count(stack) + table.numel()) / (max(1, len(stack)) * table.shape[1])


@contextmanager
def first_layers(model: Any) -> Iterator[None]:
    """Cut the model to as few layers as hold one of each kind, and two at least."""
    stack = layer_stack(model)
    types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    kinds = [
        (*types[n : n + 1], *((name, weight.shape) for name, weight in layer.named_parameters()))
        for n, layer in enumerate(stack)
    ]
    whole = stack._modules
    stack._modules = dict(islice(whole.items(), max([1, *map(kinds.index, kinds)]) + 1))
    try:
        yield
    finally:
        stack._modules = whole


def checkpoint_activations(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise UserError(f"{type(model).__name__} cannot recompute activations. Leave out --activation-checkpointing.")
    # The second name is that of transformers before 5.27.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def compile_layers(model: Any) -> Callable[[], None]:
    """Layers share their code, so this compiles one of each kind, for any number of tokens. Returns its undoing."""
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    for layer in layers:
        layer.compile(dynamic=True)

    def undo() -> None:
        for layer in layers:
            layer._compiled_call_impl = None

    return undo
