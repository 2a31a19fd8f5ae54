"""LoRA through PEFT. It changes a transformers model in place, so the model trains on the same path as any other."""

import copy
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from padless.config.options import Frozen, LoraOptions
from padless.models.frozen import Change, compact, stacked_weights
from padless.models.heads import head_modules
from padless.models.kernels import no_hub_kernels
from padless.models.lora_targets import (
    adaptable_layers,
    holds_any,
    is_multimodal,
    last_name,
    linear_layers,
    shortest_names,
    table_names,
)
from padless.models.saved_adapters import SavedAdapter

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel
    from peft.tuners.lora import ParamWrapper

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
    unquantized: Sequence[str] = ()  # Patterns of the layers that a source in 4 bits has kept whole.

    def on(self, frozen: Frozen) -> "LoraSpec":
        """Return this adapter on a base whose linear layers are kept as `frozen`."""
        return replace(self, options=replace(self.options, frozen=frozen))


@no_hub_kernels()
def adapt(model: PreTrainedModel, adapter: LoraSpec, device: torch.device, seed: int = 0) -> "PeftModel":
    """Add LoRA layers to the model in place, and return PEFT's wrapper, by which the adapter is saved.

    All weights end in fp32 but those of the frozen linear layers and experts. `device` does any quantizing.
    """
    from peft import get_peft_model
    from peft.tuners.lora import LoraLayer, ParamWrapper

    config = _lora_config(model, adapter)
    frozen = adapter.options.frozen or "fp32"
    whole = copy.copy(config.modules_to_save)
    frozen_types = _frozen_types(model, frozen, whole or (), adapter.unquantized)
    _widen_all_but(model, frozen_types)
    is_empty = model.get_input_embeddings().weight.is_meta
    with torch.random.fork_rng(devices=[]):
        start_weights = adapter.start.take_weights(model) if adapter.start and not is_empty else {}
        with warnings.catch_warnings(action="ignore"):  # Its advice concerns the settings that padless chose.
            peft_model = get_peft_model(model, config)
        peft_model.active_peft_config.modules_to_save = whole  # PEFT drops a tied head, which a loader must know of.
        torch.default_generator.manual_seed(seed)  # PEFT's own draws were rounded to the type of the base.
        for module in model.modules():
            if isinstance(module, LoraLayer):
                module.reset_lora_parameters(_ADAPTER_NAME, init_lora_weights=True)
            if isinstance(module, ParamWrapper):  # Its own makes a class in each call, which would be compiled anew.
                is_of_stack = module.parameter_name in stacked_weights(module.get_base_layer())
                forward = _forward_of_stack if is_of_stack else ParamWrapper.forward
                module.forward = MethodType(torch.compiler.disable(forward), module)  # A copy then calls its own.
    model.load_state_dict(start_weights, strict=False)
    for layer, layer_type in frozen_types.items():
        compact(layer, layer_type, device)
    # PEFT keeps the trained rows' first values in buffers, to undo a merge. An empty model's buffers must be real.
    for name, buffer in list(model.named_buffers()):
        if buffer.is_meta:
            owner, _, key = name.rpartition(".")
            model.get_submodule(owner)[key] = torch.zeros(buffer.shape)
    return peft_model


def freeze(model: PreTrainedModel, frozen: Frozen, device: torch.device) -> None:
    """Freeze all of a model in place, with its weights in the types that they would have under an adapter."""
    frozen_types = _frozen_types(model, frozen)
    _widen_all_but(model, frozen_types)
    for layer, layer_type in frozen_types.items():
        compact(layer, layer_type, device)
    model.requires_grad_(False)


def _widen_all_but(model: PreTrainedModel, modules: Iterable[nn.Module]) -> None:
    narrow = {module.get_parameter(name) for module in modules for name in stacked_weights(module) or ["weight"]}
    for weight in set(model.parameters()) - narrow:
        weight.data = weight.data.float()


def _frozen_types(
    model: PreTrainedModel, frozen: Frozen, whole: Collection[str] = (), unquantized: Sequence[str] = ()
) -> dict[nn.Module, Frozen]:
    """Return the type in which each linear layer and each stack of experts is kept, but for those trained `whole`."""
    fp32_names = getattr(model, "_keep_in_fp32_modules", None) or ()  # T5 rounds activations to these weights' type.
    stacks = {name: module for name, module in model.named_modules() if stacked_weights(module)}
    types: dict[nn.Module, Frozen] = {}
    for name, module in (linear_layers(model) | stacks).items():
        if holds_any(name, whole):
            continue
        own_type = frozen
        if frozen == "4bit" and not should_convert_module(name, list(unquantized)):
            own_type = "bf16" if next(module.parameters()).dtype == torch.bfloat16 else "fp32"
        types[module] = "fp32" if own_type == "bf16" and last_name(name) in fp32_names else own_type
    return types


def _forward_of_stack(wrapper: "ParamWrapper", *arguments: Any, changes: Sequence[Change] = (), **keywords: Any) -> Any:
    """Hand an adapter's factors to its stack of experts, through any other wrapper of that. PEFT cannot widen one."""
    if not wrapper.disable_adapters and not wrapper.merged:
        down = wrapper.lora_A[_ADAPTER_NAME].weight.unflatten(0, (wrapper.num_experts, -1))  # [experts, rank, in]
        up = wrapper.lora_B[_ADAPTER_NAME].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
        factors = (down.mT, up.mT) if getattr(wrapper.get_base_layer(), "is_transposed", False) else (up, down)
        changes = [*changes, Change(wrapper.parameter_name, *factors, wrapper.scaling[_ADAPTER_NAME])]
    return wrapper.base_layer(*arguments, changes=changes, **keywords)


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


def _is_passed_over_by_auto_class(model: PreTrainedModel) -> bool:
    """Return whether it also sees, and `AutoModelForCausalLM` would refuse it, or load its text side by other names."""
    is_stock = type(model).__module__.startswith("transformers.")
    auto_choice = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    return is_stock and is_multimodal(model) and auto_choice is not type(model)


def _lora_config(model: PreTrainedModel, adapter: LoraSpec) -> "LoraConfig":
    from peft import LoraConfig

    settings = {
        "target_modules": shortest_names(adaptable_layers(model), dict(model.named_modules())),
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in linear_layers(model).values()),
        "task_type": adapter.task_type,
        **copy.deepcopy(adapter.settings),  # PEFT changes them in place.
    }
    if head_modules(model):  # It may go on from a language model's adapter.
        settings["task_type"] = adapter.task_type
    elif _is_passed_over_by_auto_class(model):  # PEFT then notes the model's class, and its loaders take that.
        settings["task_type"] = None
    modules_to_save = list(settings.get("modules_to_save") or ()) + head_modules(model)
    if adapter.pairs:
        modules_to_save += PAIR_HEAD
    tables = [name for name in table_names(model) if not holds_any(name, modules_to_save)]
    settings |= {
        "r": adapter.options.rank,
        "lora_alpha": adapter.options.alpha,
        "lora_dropout": adapter.options.dropout,
        "trainable_token_indices": dict.fromkeys(tables, adapter.rows) if tables and adapter.rows else None,
        "modules_to_save": list(dict.fromkeys(modules_to_save)) or None,
    }
    return LoraConfig.from_peft_type(**settings)
