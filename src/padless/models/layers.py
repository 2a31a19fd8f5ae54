"""What is done to each layer of a transformers model."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice

import torch
import torch._functorch.config
import torch.fx.experimental._config as shape_config
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from padless.config.options import CheckpointingMode
from padless.errors import UserError
from padless.models.encoders import first_position

MATRIX_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "mlp", "moe")  # Types of layers.
_ROUTER = re.compile(r"\b(router|gate)\b")  # Of experts. It may compute in fp32, whatever autocast says.


def weight_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def trained_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)


def _stacks(model: PreTrainedModel) -> list[nn.ModuleList]:
    """Return the list of layers of the decoder and, before it, that of any encoder."""
    decoder = model.get_decoder()
    bodies = [model if isinstance(decoder, nn.Linear) else decoder]  # ModernBERT's "decoder" is its head.
    if model.config.is_encoder_decoder:
        bodies.insert(0, model.get_encoder())
    stacks = []
    for body in bodies:
        module_lists = [module for module in body.modules() if isinstance(module, nn.ModuleList)]
        if module_lists:
            stacks.append(max(module_lists, key=weight_count))
    return stacks


def layer_stack(model: PreTrainedModel) -> nn.ModuleList:
    """Return the layers that text goes through."""
    return nn.ModuleList(layer for stack in _stacks(model) for layer in stack)


def has_convolution(module: nn.Module) -> bool:
    """Return whether one of its children is a convolution, which PEFT may have wrapped to adapt or to train whole."""
    wrapped = ("base_layer", "original_module")
    return any(isinstance(getattr(child, name, child), nn.Conv1d) for child in module.children() for name in wrapped)


def attention_implementation(model: PreTrainedModel) -> str:
    return model.config.get_text_config()._attn_implementation


def trial_inputs(model: PreTrainedModel, tokens: int) -> dict[str, Tensor | bool]:
    """Return the fewest arguments with which any model runs on one sequence of this many tokens."""
    ids = torch.zeros(1, tokens, dtype=torch.long, device=model.device)
    inputs: dict[str, Tensor | bool] = {"input_ids": ids, "use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    return inputs


def decoder_start(model: PreTrainedModel, frame_end: Sequence[int]) -> int:
    """Return the id that an encoder-decoder puts before a target that ends in `frame_end`."""
    if getattr(model.config, "decoder_start_token_id", None) is not None:
        return model.config.decoder_start_token_id
    return int(model.prepare_decoder_input_ids_from_labels(labels=torch.tensor([frame_end]))[0, 0])


def positions_of(model: PreTrainedModel) -> int | None:
    """Return the length of the longest sequence that the model has positions for, or None if it states none."""
    text_config = model.config.get_text_config()
    limit = getattr(text_config, "max_position_embeddings", None) or getattr(text_config, "max_seq_len", None)
    return limit - first_position(model) if limit and limit > 0 else None


def attention_par(model: PreTrainedModel) -> float:
    """Return the sequence length at which causal attention takes as many FLOPs as the weights do."""
    stack = layer_stack(model)
    embedding = model.get_input_embeddings().weight  # [vocabulary, hidden]
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    attending = len(stack) - sum(layer_type in _WITHOUT_ATTENTION for layer_type in layer_types)
    return (weight_count(stack) + embedding.numel()) / (attending * embedding.shape[1]) if attending > 0 else math.inf


@contextmanager
def first_layers(model: PreTrainedModel) -> Iterator[None]:
    """Inside the block, cut the model to as few layers as hold one of each kind, and two at least."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    originals = [(stack, stack._modules) for stack in _stacks(model)]
    for stack, layers in originals:
        count = max(2, _layers_with_every_kind(stack, layer_types))
        stack._modules = dict(islice(layers.items(), count))
    try:
        yield
    finally:
        for stack, layers in originals:
            stack._modules = layers


def _layers_with_every_kind(stack: nn.ModuleList, layer_types: Sequence[str]) -> int:
    """Return how many layers from the first hold one of each kind. A kind is a layer type and the weights' shapes."""
    first_of_kind: dict[object, int] = {}
    for index, layer in enumerate(stack):
        layer_type = layer_types[index] if index < len(layer_types) else None
        shapes = tuple((name, weight.shape) for name, weight in layer.named_parameters())
        first_of_kind.setdefault((layer_type, shapes), index)
    return max(first_of_kind.values(), default=0) + 1


def narrow_matrices(model: PreTrainedModel) -> set[nn.Parameter]:
    """Return the layers' weights that only ever enter products, so that autocast rounds them before any use.

    None is returned if the layers' other weights add up to more than a layer, or if any is frozen: under LoRA the
    matrices are narrow already, and may be packed bits that no cast may touch.
    """
    layers = layer_stack(model)
    fp32_names = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    matrices = set()
    for name, module in layers.named_modules():
        if not fp32_names.isdisjoint(name.split(".")):
            continue
        if isinstance(module, nn.Linear | Conv1D) and not _ROUTER.search(name) and not hasattr(module, "top_k"):
            matrices.add(module.get_parameter("weight"))
        elif hasattr(module, "num_experts"):
            matrices.update(weight for weight in module.parameters(recurse=False) if weight.ndim == 3)
    others = weight_count(layers) - sum(weight.numel() for weight in matrices)
    is_trained = trained_count(layers) == weight_count(layers)
    return matrices if is_trained and others < max(map(weight_count, layers), default=0) else set()


def checkpoint_activations(model: PreTrainedModel, mode: CheckpointingMode = "full") -> None:
    """Make the backward pass compute each layer again: all of it, or all but its matrix products."""
    if not model.supports_gradient_checkpointing:
        raise UserError(f"{type(model).__name__} cannot recompute activations. Leave out --activation-checkpointing.")
    settings: dict[str, object] = {"use_reentrant": False}
    if mode == "selective":
        hidden_size = model.get_input_embeddings().weight.shape[1]
        settings["context_fn"] = partial(create_selective_checkpoint_contexts, partial(_keeps, hidden_size // 4))
    # The second name is that of transformers before 5.27.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(settings)
    model.checkpointing_mode = mode  # For `compile_layers`.


def _keeps(least_terms: int, _context: object, operator: object, *arguments: Tensor, **_: object) -> CheckpointPolicy:
    """Keep a matrix product, unless each of its values is a short sum, as in the second half of an adapter.

    Attention is computed again: were it skipped with its dropout, later draws would differ the second time.
    """
    is_costly = operator in MATRIX_PRODUCTS and len(arguments[-1]) > least_terms
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE


def compile_layers(model: PreTrainedModel) -> Callable[[], None]:
    """Compile the layers for any number of tokens, and return what undoes that. Layers of one kind share their code.

    A `PackedModel` that is made of it then compiles the head's loss too.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    widens_weights = any(hasattr(module, "compact_shapes") for module in model.modules())
    checkpointed = [layer for layer in layers if layer.gradient_checkpointing]
    for layer in layers:
        layer.compile(dynamic=True)
        # Or sizes that are equal by chance in the first call, such as those of two sides, are taken to be so for good.
        unequal_sizes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        layer._compiled_call_impl = unequal_sizes(layer._compiled_call_impl)
        if widens_weights:  # Eliminating common subexpressions would keep each widened weight for backward.
            layer._compiled_call_impl = torch._functorch.config.patch(cse=False)(layer._compiled_call_impl)
    for layer in checkpointed:
        if getattr(model, "checkpointing_mode", None) == "selective":
            layer.gradient_checkpointing = False  # No policy sees into compiled code, so the compiler must select.
            settings = torch._functorch.config.patch(aggressive_recomputation=True)
        else:  # transformers sets and resets a variable inside its checkpoint, for which the layer would run eagerly.
            settings = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
        layer._compiled_call_impl = settings(layer._compiled_call_impl)

    def undo() -> None:
        for layer in layers:
            layer._compiled_call_impl = None
            layer.gradient_checkpointing = layer in checkpointed

    return undo


def is_compiled(model: nn.Module) -> bool:
    return any(module._compiled_call_impl for module in model.modules())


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
