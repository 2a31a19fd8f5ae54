"""What is done to each layer of a stock model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
import torch._functorch.config
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from padless.errors import UserError
from padless.models.encoders import first_position


def weight_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def trained_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)


def _stacks(model: Any) -> list[nn.ModuleList]:
    """ModernBERT's "decoder" is its head."""
    bodies = [model if isinstance(model.get_decoder(), nn.Linear) else model.get_decoder()]
    bodies = [model.get_encoder(), *bodies] if model.config.is_encoder_decoder else bodies
    lists = ([module for module in body.modules() if isinstance(module, nn.ModuleList)] for body in bodies)
    return [max(found, key=weight_count) for found in lists if found]


def layer_stack(model: Any) -> nn.ModuleList:
    """The layers that text goes through."""
    return nn.ModuleList(layer for stack in _stacks(model) for layer in stack)


def attention_implementation(model: PreTrainedModel) -> str:
    return model.config.get_text_config()._attn_implementation


def trial_inputs(model: Any, tokens: int) -> dict[str, Any]:
    """The least with which any model runs."""
    ids = torch.zeros(1, tokens, dtype=torch.long, device=model.device)
    return {"input_ids": ids, "use_cache": False} | (
        {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    )


def decoder_start(model: Any, frame_end: Sequence[int]) -> int:
    """Return the id that an encoder-decoder puts before a target that ends in `frame_end`."""
    if getattr(model.config, "decoder_start_token_id", None) is not None:
        return model.config.decoder_start_token_id
    return int(model.prepare_decoder_input_ids_from_labels(labels=torch.tensor([frame_end]))[0, 0])


def positions_of(model: Any) -> int | None:
    text = model.config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit - first_position(model) if limit and limit > 0 else None


def attention_par(model: Any) -> float:
    """The length at which a sequence's causal attention takes as many products as its weights do."""
    stack, table = layer_stack(model), model.get_input_embeddings().weight
    return (weight_count(stack) + table.numel()) / (max(1, len(stack)) * table.shape[1])


@contextmanager
def first_layers(model: Any) -> Iterator[None]:
    """Cut the model to as few layers as hold one of each kind, and two at least."""
    types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    whole = [(stack, stack._modules) for stack in _stacks(model)]
    for stack, layers in whole:
        kinds = [
            (*types[n : n + 1], *((name, weight.shape) for name, weight in layer.named_parameters()))
            for n, layer in enumerate(stack)
        ]
        stack._modules = dict(islice(layers.items(), max([1, *map(kinds.index, kinds)]) + 1))
    try:
        yield
    finally:
        for stack, layers in whole:
            stack._modules = layers


def checkpoint_activations(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise UserError(f"{type(model).__name__} cannot recompute activations. Leave out --activation-checkpointing.")
    # The second name is that of transformers before 5.27.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def compile_layers(model: Any) -> Callable[[], None]:
    """Layers share their code, so this compiles one of each kind, for any number of tokens. Returns its undoing."""
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    widens_weights = any(hasattr(module, "full_shape") for module in model.modules())
    for layer in layers:
        layer.compile(dynamic=True)
        if widens_weights:  # This pass would keep each widened frozen weight, to spare widening it again.
            layer._compiled_call_impl = torch._functorch.config.patch(cse=False)(layer._compiled_call_impl)

    def undo() -> None:
        for layer in layers:
            layer._compiled_call_impl = None

    return undo


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """Run the compiled layers eagerly inside the block."""
    compiled = {module: module._compiled_call_impl for module in model.modules() if module._compiled_call_impl}
    for module in compiled:
        module._compiled_call_impl = None
    try:
        yield
    finally:
        for module, call in compiled.items():
            module._compiled_call_impl = call
