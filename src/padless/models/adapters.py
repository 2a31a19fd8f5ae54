"""LoRA through PEFT. It changes a stock model in place, so the model trains on the same path as any other."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from padless.config.options import Frozen, LoraOptions
from padless.models.encoders import is_of_pair_head
from padless.models.frozen import compact

_TASK_TYPES = {"causal": "CAUSAL_LM", "translation": "SEQ_2_SEQ_LM"}
_NAME = "default"  # PEFT's, for a model's only adapter.


@dataclass(frozen=True)
class Adapter:
    """What is trained."""

    options: LoraOptions
    task: str
    rows: list[int]  # Of the embedding and the head.
    pairs: bool = False  # The pooler and the next-sentence head, whole.

    def on(self, frozen: Frozen) -> "Adapter":
        return replace(self, options=replace(self.options, frozen=frozen))


def adapt(model: Any, adapter: Adapter, device: torch.device, seed: int = 0) -> Any:
    """Returns PEFT's wrapper, by which the adapter is saved. All but the frozen linear weights end in fp32."""
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer

    layers, frozen = _linear_layers(model), adapter.options.frozen or "fp32"
    wide = getattr(model, "_keep_in_fp32_modules", None) or ()  # T5 rounds activations to these weights' type.
    kinds = {
        layer: "fp32" if frozen == "bf16" and name.split(".")[-1] in wide else frozen for name, layer in layers.items()
    }
    for weight in set(model.parameters()) - {layer.weight for layer in kinds}:
        weight.data = weight.data.float()
    config = LoraConfig(
        r=adapter.options.rank or 0,
        lora_alpha=adapter.options.alpha,
        lora_dropout=adapter.options.dropout,
        target_modules=_targets(model, layers),
        trainable_token_indices=dict.fromkeys(_table_names(model), adapter.rows) if adapter.rows else None,
        modules_to_save=["pooler.dense", "seq_relationship"] if adapter.pairs else None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in kinds),
        task_type=_TASK_TYPES.get(adapter.task),
    )
    with warnings.catch_warnings(action="ignore"):  # Its advice concerns the settings above.
        adapted = get_peft_model(model, config)
    torch.manual_seed(seed)  # PEFT's own draws have been rounded to whatever type the base was loaded in.
    for layer in (layer for layer in model.modules() if isinstance(layer, LoraLayer)):
        layer.reset_lora_parameters(_NAME, True)
    for layer, kind in kinds.items():
        compact(layer, kind, device)
    for name, kept in list(model.named_buffers()):  # Of an empty model: the rows as they were, for undoing a merge.
        if kept.is_meta:
            owner, _, key = name.rpartition(".")
            model.get_submodule(owner)[key] = torch.zeros(kept.shape)
    return adapted


def stock_head(model: Any) -> Any:
    """PEFT wraps one of which some rows are trained."""
    return getattr(head := model.get_output_embeddings(), "original_module", head)


def trained_rows(model: Any) -> tuple[list[int], Tensor] | None:
    """Of a frozen head: their numbers and their values.

    They are written into its weight, whose own values PEFT no longer reads there. Its way would copy the whole weight.
    """
    if not (rows := getattr(model.get_output_embeddings(), "token_adapter", None)):
        return None
    numbers, values = rows.token_indices[_NAME], rows.trainable_tokens_delta[_NAME]
    stock_head(model).weight.data[numbers] = values.detach()
    return numbers, values


def _linear_layers(model: Any) -> dict[str, Any]:
    """All that text goes through, but for the heads."""
    is_multimodal = model.config.get_text_config() is not model.config and not model.config.is_encoder_decoder
    of_text = set((model.get_decoder() if is_multimodal else model).modules()) - {model.get_output_embeddings()}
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


def _table_names(model: Any) -> list[str]:
    """PEFT finds those that are tied to the embedding by itself."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    return [name for name, module in model.named_modules() if module in tables]
