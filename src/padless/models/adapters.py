"""LoRA through PEFT. It changes a stock model in place, so the model trains on the same path as any other."""

import copy
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from padless.config.options import Frozen, LoraOptions
from padless.models.encoders import is_of_pair_head
from padless.models.frozen import compact
from padless.models.kernels import no_hub_kernels
from padless.models.saved_adapters import SavedAdapter

PAIR_HEAD = ("pooler.dense", "seq_relationship")

_NAME = "default"  # PEFT's, for a model's only adapter.


@dataclass(frozen=True)
class LoraSpec:
    """What is trained."""

    options: LoraOptions
    task_type: str | None  # PEFT's.
    rows: list[int]  # Of the embedding and the head.
    pairs: bool = False  # The pooler and the next-sentence head, whole.
    settings: dict[str, Any] = field(default_factory=dict)  # Of PEFT's config, in place of the usual ones.
    start: SavedAdapter | None = None  # Whose weights it begins with, in place of new ones.

    def on(self, frozen: Frozen) -> "LoraSpec":
        return replace(self, options=replace(self.options, frozen=frozen))


@no_hub_kernels()
def adapt(model: Any, adapter: LoraSpec, device: torch.device, seed: int = 0) -> Any:
    """Returns PEFT's wrapper, by which the adapter is saved. All but the frozen linear weights end in fp32."""
    from peft import get_peft_model
    from peft.tuners.lora import LoraLayer, ParamWrapper

    layers, frozen = _linear_layers(model), adapter.options.frozen or "fp32"
    wide = getattr(model, "_keep_in_fp32_modules", None) or ()  # T5 rounds activations to these weights' type.
    kinds = {
        layer: "fp32" if frozen == "bf16" and name.split(".")[-1] in wide else frozen for name, layer in layers.items()
    }
    for weight in set(model.parameters()) - {layer.weight for layer in kinds}:
        weight.data = weight.data.float()
    is_empty = model.get_input_embeddings().weight.is_meta
    with torch.random.fork_rng(devices=[]):
        start = adapter.start.take_weights(model) if adapter.start and not is_empty else {}
        with warnings.catch_warnings(action="ignore"):  # Its advice concerns the settings that padless chose.
            adapted = get_peft_model(model, _lora_config(model, adapter, layers))
        torch.default_generator.manual_seed(seed)  # PEFT's own draws were rounded to the type of the base.
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                layer.reset_lora_parameters(_NAME, True)
            if isinstance(layer, ParamWrapper):  # It makes a new class in each call, which would be compiled anew.
                layer.forward = torch.compiler.disable(layer.forward)
    model.load_state_dict(start, strict=False)
    for layer, kind in kinds.items():
        compact(layer, kind, device)
    for name, kept in list(model.named_buffers()):  # Of an empty model: the rows as they were, for undoing a merge.
        if kept.is_meta:
            owner, _, key = name.rpartition(".")
            model.get_submodule(owner)[key] = torch.zeros(kept.shape)
    return adapted


def stacked_experts(model: Any) -> list[str]:
    """The last names of the weights that hold all of a layer's experts, as [experts, ..., ...]."""
    names = set()
    for name, module in model.named_modules():
        for own_name, weight in module.named_parameters(recurse=False):
            if weight.ndim == 3 and len(weight) == getattr(module, "num_experts", None):
                names.add(f"{name.split('.')[-1]}.{own_name}")
    return sorted(names)


def hf_lm_head(model: Any) -> Any:
    """The linear layer that gives the logits. PEFT wraps one that is trained, whole or in some rows."""
    head = model.get_output_embeddings()
    if hasattr(head, "modules_to_save"):
        return head.modules_to_save[_NAME]
    return getattr(head, "original_module", head)


def trained_rows(model: Any) -> tuple[list[int], Tensor] | None:
    """Of a frozen head: their numbers and their values.

    They are written into its weight, whose own values PEFT no longer reads there. Its way would copy the whole weight.
    """
    if not (rows := getattr(model.get_output_embeddings(), "token_adapter", None)):
        return None
    numbers, values = rows.token_indices[_NAME], rows.trainable_tokens_delta[_NAME]
    hf_lm_head(model).weight.data[numbers] = values.detach()
    return numbers, values


def _lora_config(model: Any, adapter: LoraSpec, layers: dict[str, Any]) -> Any:
    from peft import LoraConfig

    settings = {
        "target_modules": _targets(model, layers),
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in layers.values()),
        "task_type": adapter.task_type,
        **copy.deepcopy(adapter.settings),  # PEFT changes them in place.
    }
    whole = [*(settings.get("modules_to_save") or ()), *(PAIR_HEAD if adapter.pairs else ())]
    settings |= {
        "r": adapter.options.rank,
        "lora_alpha": adapter.options.alpha,
        "lora_dropout": adapter.options.dropout,
        "trainable_token_indices": dict.fromkeys(table_names(model), adapter.rows) if adapter.rows else None,
        "modules_to_save": list(dict.fromkeys(whole)) or None,
    }
    return LoraConfig.from_peft_type(**settings)


def _linear_layers(model: Any) -> dict[str, Any]:
    """All that text goes through, but for the heads, and for routers that also choose their `top_k` experts."""
    is_multimodal = model.config.get_text_config() is not model.config and not model.config.is_encoder_decoder
    of_text = set((model.get_decoder() if is_multimodal else model).modules()) - {model.get_output_embeddings()}
    of_text = {module for module in of_text if not hasattr(module, "top_k")}
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer in of_text and isinstance(layer, nn.Linear | Conv1D) and not is_of_pair_head(f".{name}.")
    }


def _targets(model: Any, layers: dict[str, Any]) -> list[str]:
    """By their last names, as servers expect, where those match nothing else."""
    lasts = {name.split(".")[-1] for name in layers}
    others = (name.split(".")[-1] for name, _ in model.named_modules() if name not in layers)
    return sorted(lasts if lasts.isdisjoint(others) else layers)


def table_names(model: Any) -> list[str]:
    """The names of the embedding and, unless it is tied to that, of the head."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    return [name for name, module in model.named_modules() if module in tables]
