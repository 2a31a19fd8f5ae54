"""LoRA through PEFT. It changes a transformers model in place, so the model trains on the same path as any other."""

import copy
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from padless.config.options import Frozen, LoraOptions
from padless.models.encoders import is_of_pair_head
from padless.models.frozen import LinearLayer, compact
from padless.models.heads import head_modules, is_within, vocabulary_tables
from padless.models.kernels import no_hub_kernels
from padless.models.saved_adapters import SavedAdapter

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel

PAIR_HEAD = ("pooler.dense", "seq_relationship")

_ADAPTER_NAME = "default"  # PEFT's, for a model's only adapter.


@dataclass(frozen=True)
class LoraSpec:
    """The adapter that a run trains."""

    options: LoraOptions
    task_type: str | None  # As PEFT's config names it.
    rows: list[int]  # The ids of the tokens whose rows of the embedding and the head are trained.
    pairs: bool = False  # Whether the pooler and the next-sentence head are trained, whole.
    settings: dict[str, Any] = field(default_factory=dict)  # Entries of PEFT's config that replace the usual ones.
    start: SavedAdapter | None = None  # The adapter whose weights it begins with, in place of new ones.

    def on(self, frozen: Frozen) -> "LoraSpec":
        """Return this adapter on a base whose linear layers are kept as `frozen`."""
        return replace(self, options=replace(self.options, frozen=frozen))


@no_hub_kernels()
def adapt(model: PreTrainedModel, adapter: LoraSpec, device: torch.device, seed: int = 0) -> "PeftModel":
    """Add LoRA layers to the model in place, and return PEFT's wrapper, by which the adapter is saved.

    All weights end in fp32 but those of the frozen linear layers. `device` does any quantizing.
    """
    from peft import get_peft_model
    from peft.tuners.lora import LoraLayer, ParamWrapper

    layers = _linear_layers(model)
    frozen_types = _frozen_types(model, layers, adapter.options.frozen or "fp32")
    _widen_all_but(model, frozen_types)
    is_empty = model.get_input_embeddings().weight.is_meta
    with torch.random.fork_rng(devices=[]):
        start_weights = adapter.start.take_weights(model) if adapter.start and not is_empty else {}
        with warnings.catch_warnings(action="ignore"):  # Its advice concerns the settings that padless chose.
            peft_model = get_peft_model(model, _lora_config(model, adapter, layers))
        torch.default_generator.manual_seed(seed)  # PEFT's own draws were rounded to the type of the base.
        for module in model.modules():
            if isinstance(module, LoraLayer):
                module.reset_lora_parameters(_ADAPTER_NAME, init_lora_weights=True)
            if isinstance(module, ParamWrapper):  # It makes a new class in each call, which would be compiled anew.
                # A method, so that a copy of the model calls its own.
                module.forward = MethodType(torch.compiler.disable(ParamWrapper.forward), module)
    model.load_state_dict(start_weights, strict=False)
    for layer, frozen in frozen_types.items():
        compact(layer, frozen, device)
    # PEFT keeps the trained rows' first values in buffers, to undo a merge. An empty model's buffers must be real.
    for name, buffer in list(model.named_buffers()):
        if buffer.is_meta:
            owner, _, key = name.rpartition(".")
            model.get_submodule(owner)[key] = torch.zeros(buffer.shape)
    return peft_model


def freeze(model: PreTrainedModel, frozen: Frozen, device: torch.device) -> None:
    """Freeze all of a model in place, with its weights in the types that they would have under an adapter."""
    frozen_types = _frozen_types(model, _linear_layers(model), frozen)
    _widen_all_but(model, frozen_types)
    for layer, layer_type in frozen_types.items():
        compact(layer, layer_type, device)
    model.requires_grad_(False)


def _widen_all_but(model: PreTrainedModel, layers: Iterable[LinearLayer]) -> None:
    for weight in set(model.parameters()) - {layer.weight for layer in layers}:
        weight.data = weight.data.float()


def _frozen_types(model: PreTrainedModel, layers: dict[str, LinearLayer], frozen: Frozen) -> dict[LinearLayer, Frozen]:
    """Return the type in which each layer's weight is kept."""
    fp32_names = getattr(model, "_keep_in_fp32_modules", None) or ()  # T5 rounds activations to these weights' type.
    types: dict[LinearLayer, Frozen] = {}
    for name, layer in layers.items():
        stays_fp32 = frozen == "bf16" and _last_name(name) in fp32_names
        types[layer] = "fp32" if stays_fp32 else frozen
    return types


def _last_name(module_name: str) -> str:
    return module_name.rpartition(".")[2]


def stacked_experts(model: PreTrainedModel) -> list[str]:
    """Return the last names of the weights that hold all of a layer's experts, as [experts, ..., ...]."""
    names = set()
    for name, module in model.named_modules():
        for own_name, weight in module.named_parameters(recurse=False):
            if weight.ndim == 3 and len(weight) == getattr(module, "num_experts", None):
                names.add(f"{_last_name(name)}.{own_name}")
    return sorted(names)


def hf_lm_head(model: PreTrainedModel) -> nn.Linear:
    """Return the linear layer that gives the logits, from inside any wrapper that PEFT has put around it."""
    head = model.get_output_embeddings()
    if hasattr(head, "modules_to_save"):
        return head.modules_to_save[_ADAPTER_NAME]
    return getattr(head, "original_module", head)


def trained_rows(model: PreTrainedModel) -> tuple[list[int], Tensor] | None:
    """Return the indices and the values of a frozen head's trained rows, or None if it has none.

    They are written into its weight, whose own values PEFT no longer reads there. Its way would copy the whole weight.
    """
    token_adapter = getattr(model.get_output_embeddings(), "token_adapter", None)
    if not token_adapter:
        return None
    indices = token_adapter.token_indices[_ADAPTER_NAME]
    values = token_adapter.trainable_tokens_delta[_ADAPTER_NAME]
    hf_lm_head(model).weight.data[indices] = values.detach()
    return indices, values


def _lora_config(model: PreTrainedModel, adapter: LoraSpec, layers: dict[str, LinearLayer]) -> "LoraConfig":
    from peft import LoraConfig

    settings = {
        "target_modules": _targets(model, layers),
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in layers.values()),
        "task_type": adapter.task_type,
        **copy.deepcopy(adapter.settings),  # PEFT changes them in place.
    }
    if head_modules(model):  # It may go on from a language model's adapter.
        settings["task_type"] = adapter.task_type
    modules_to_save = list(settings.get("modules_to_save") or ()) + head_modules(model)
    if adapter.pairs:
        modules_to_save += PAIR_HEAD
    settings |= {
        "r": adapter.options.rank,
        "lora_alpha": adapter.options.alpha,
        "lora_dropout": adapter.options.dropout,
        "trainable_token_indices": dict.fromkeys(table_names(model), adapter.rows) if adapter.rows else None,
        "modules_to_save": list(dict.fromkeys(modules_to_save)) or None,
    }
    return LoraConfig.from_peft_type(**settings)


def _linear_layers(model: PreTrainedModel) -> dict[str, LinearLayer]:
    """Return the linear layers that text goes through, but for heads and for routers that choose `top_k` experts."""
    is_multimodal = model.config.get_text_config() is not model.config and not model.config.is_encoder_decoder
    text_model = model.get_decoder() if is_multimodal else model
    text_modules = set(text_model.modules()) - {model.get_output_embeddings()}
    head = head_modules(model)
    # Mamba's mixer multiplies by this layer's weight itself.
    uncalled = {getattr(module, "dt_proj", None) for module in text_modules if hasattr(module, "A_log")}
    layers = {}
    for name, module in model.named_modules():
        is_linear = module in text_modules and isinstance(module, nn.Linear | Conv1D)
        is_of_head = is_of_pair_head(f".{name}.") or is_within(name, head)
        if is_linear and module not in uncalled and not hasattr(module, "top_k") and not is_of_head:
            layers[name] = module
    return layers


def _targets(model: PreTrainedModel, layers: dict[str, LinearLayer]) -> list[str]:
    """Return PEFT's `target_modules`: the layers' last names, as servers expect, unless those match other modules."""
    layers = {name: layer for name, layer in layers.items() if _peft_allows(model.config.model_type, _last_name(name))}
    last_names = {_last_name(name) for name in layers}
    other_last_names = {_last_name(name) for name, _ in model.named_modules() if name not in layers}
    return sorted(last_names if last_names.isdisjoint(other_last_names) else layers)


@cache
def _peft_allows(model_type: str, last_name: str) -> bool:
    """Return whether PEFT adapts such a layer of a stand-in. It refuses those that Mamba's fused kernels pass over."""
    from peft import LoraConfig, inject_adapter_in_model

    stand_in: Any = nn.Module()
    stand_in.add_module(last_name, nn.Linear(1, 1))
    stand_in.config = PreTrainedConfig()
    stand_in.config.model_type = model_type
    try:
        inject_adapter_in_model(LoraConfig(target_modules=[last_name]), stand_in)
    except ValueError:
        return False
    return True


def table_names(model: PreTrainedModel) -> list[str]:
    """Return the module names of the embedding and, unless it is tied to that, of the head."""
    embedding, *heads = vocabulary_tables(model)
    tables = [embedding, *(head for head in heads if head.weight is not embedding.weight)]
    return [name for name, module in model.named_modules() if module in tables]
