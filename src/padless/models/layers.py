"""What is done to each layer of a stock model."""

from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer

from padless.errors import UserError


def checkpoint_activations(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise UserError(f"{type(model).__name__} cannot recompute activations. Leave out --activation-checkpointing.")
    # The second name is that of transformers before 5.27.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def compile_layers(model: Any) -> None:
    """Layers share their code, so this compiles one of each kind, once, for any number of tokens."""
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.compile(dynamic=True)
