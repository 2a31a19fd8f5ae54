"""What is done to each layer of a stock model."""

from collections.abc import Callable
from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer

from padless.errors import UserError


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
