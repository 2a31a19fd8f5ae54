"""Which parts of a model get adapters, and which are trained whole, in the terms of PEFT's config."""

from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from padless.config.options import LoraOptions
from padless.errors import UserError, suggestion
from padless.models.encoders import is_of_pair_head
from padless.models.frozen import LinearLayer, stacked_weights
from padless.models.heads import head_modules, is_within, vocabulary_tables

# PEFT takes each of these names alone for the stacked experts too, which were such layers in transformers 4.
_ALSO_OF_EXPERTS = frozenset({"gate_proj", "up_proj", "down_proj"})


def chosen_settings(model: PreTrainedModel, options: LoraOptions) -> dict[str, Any]:
    """Return the entries of PEFT's config that follow from these options. Refuse a name that matches nothing."""
    settings = _whole_settings(model, options.modules_to_save or ())
    whole = settings.get("modules_to_save", ())
    layers = [name for name in adaptable_layers(model) if not holds_any(name, whole)]
    all_stacks = stacked_experts(model)
    stacks = [name for name in all_stacks if not holds_any(name, whole)]
    if options.targets:
        _check_targets(options.targets, [*layers, *stacks])
        layers = [name for name in layers if holds_any(name, options.targets)]
        stacks = [name for name in stacks if holds_any(name, options.targets)]
    if options.dropout and options.targets and stacks:
        raise UserError(
            f"--lora-targets takes in {stacks[0]}, and PEFT has no --lora-dropout for stacked experts. Leave out the "
            "dropout, or name other layers."
        )
    if options.dropout:
        stacks = []
    if not layers and not stacks:
        raise UserError("No layer is left for an adapter. Name less in --modules-to-save, or leave out --lora-rank.")

    is_mistakable = stacks != all_stacks and not _ALSO_OF_EXPERTS.isdisjoint(map(last_name, layers))
    settings["target_modules"] = shortest_names(layers, dict(model.named_modules()), 2 if is_mistakable else 1)
    if stacks:
        settings["target_parameters"] = shortest_names(stacks, dict(model.named_parameters()), 2)
    if options.rslora:
        settings["use_rslora"] = True
    return settings


def _check_targets(targets: Iterable[str], names: Collection[str]) -> None:
    for target in targets:
        if not any(holds_any(name, [target]) for name in names):
            known = ", ".join(sorted(set(map(last_name, names))))
            raise UserError(f"--lora-targets {target}: names no layer that can get an adapter. Give some of {known}.")


def _whole_settings(model: PreTrainedModel, wanted: Collection[str]) -> dict[str, Any]:
    """Return the entries for the modules that are trained whole. A tied embedding and head stay tied."""
    from peft.utils.constants import EMBEDDING_LAYER_NAMES

    modules = dict(model.named_modules(remove_duplicate=False))
    chosen = {name: module for ending in wanted for name, module in _trainable_by_ending(modules, ending).items()}
    if not chosen:
        return {}
    _check_not_nested([*chosen, *head_modules(model)])
    embedding, *heads = vocabulary_tables(model)
    tied = [embedding, *(head for head in heads if head.weight is embedding.weight)]
    holders = [name for name, module in chosen.items() if embedding.weight in set(module.parameters())]
    if len(tied) == 1 or not holders:
        return {"modules_to_save": list(wanted)}
    tables = [last_name(name) for name, module in modules.items() if module in tied]
    peft_ties = not model.config.is_encoder_decoder and any(table in EMBEDDING_LAYER_NAMES for table in tables)
    if not peft_ties or any(chosen[name] not in tied for name in holders):
        raise UserError(
            f"--modules-to-save takes in {holders[0]}, and PEFT would untie this model's embedding and head to train "
            "that whole. Leave it out, or leave out --lora-rank."
        )
    return {"modules_to_save": list(dict.fromkeys([*wanted, *tables])), "ensure_weight_tying": True}


def _trainable_by_ending(modules: dict[str, nn.Module], ending: str) -> dict[str, nn.Module]:
    """Return the modules whose names end so. Refuse them if they cannot be trained whole."""
    matches = {name: module for name, module in modules.items() if f".{name}".endswith(f".{ending}")}
    if not any(list(module.parameters()) for module in matches.values()):
        hint = suggestion(ending, set(map(last_name, modules))) or " Give one such as lm_head."
        raise UserError(f"--modules-to-save {ending}: names no module with weights.{hint}")
    for module in matches.values():
        if isinstance(module, nn.ModuleList | nn.ModuleDict | PreTrainedModel):
            raise UserError(f"--modules-to-save {ending}: is a collection of layers. Name modules inside it.")
        if hasattr(module, "create_weight"):
            raise UserError(f"--modules-to-save {ending}: holds sinusoids, which are never trained. Leave it out.")
    return matches


def _check_not_nested(whole: Collection[str]) -> None:
    """PEFT would wrap both modules, and could then neither save nor load the inner one."""
    for name in whole:
        outer = next((other for other in whole if name.startswith(f"{other}.")), None)
        if outer:
            raise UserError(
                f"--modules-to-save takes in {name}, which lies in {outer}, and that is trained whole too. "
                "Leave out one of them, or give more of its name."
            )


def holds_any(name: str, parts: Iterable[str]) -> bool:
    """Return whether a dotted name holds any of these runs of whole words, as `a.b.c` does `b` and `b.c`."""
    return any(f".{part}." in f".{name}." for part in parts)


def last_name(module_name: str) -> str:
    return module_name.rpartition(".")[2]


def shortest_names(chosen: Collection[str], names: Collection[str], least_words: int = 1) -> list[str]:
    """Return endings of the `chosen` names that none of the other `names` has. Servers expect the last words alone."""
    others = set(names).difference(chosen)

    def endings(of: Iterable[str], words: int) -> set[str]:
        return {".".join(name.split(".")[-words:]) for name in of}

    for words in range(least_words, 3):
        if endings(chosen, words).isdisjoint(endings(others, words)):
            return sorted(endings(chosen, words))
    return sorted(chosen)


def stacked_experts(model: PreTrainedModel) -> list[str]:
    """Return the names of the weights that hold all of a layer's experts."""
    return [f"{name}.{own_name}" for name, module in model.named_modules() for own_name in stacked_weights(module)]


def is_multimodal(model: PreTrainedModel) -> bool:
    return model.config.get_text_config() is not model.config and not model.config.is_encoder_decoder


def linear_layers(model: PreTrainedModel) -> dict[str, LinearLayer]:
    """Return the linear layers that text goes through, but for heads and for routers that choose `top_k` experts."""
    text_model = model.get_decoder() if is_multimodal(model) else model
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


def adaptable_layers(model: PreTrainedModel) -> list[str]:
    """Return the names of those `linear_layers` that PEFT takes."""
    return [name for name in linear_layers(model) if _peft_allows(model.config.model_type, last_name(name))]


@cache
def _peft_allows(model_type: str, name: str) -> bool:
    """Return whether PEFT adapts such a layer of a stand-in. It refuses those that Mamba's fused kernels pass over."""
    from peft import LoraConfig, inject_adapter_in_model

    stand_in: Any = nn.Module()
    stand_in.add_module(name, nn.Linear(1, 1, device="meta"))
    stand_in.config = PreTrainedConfig()
    stand_in.config.model_type = model_type
    try:
        with torch.random.fork_rng(devices=[]):
            inject_adapter_in_model(LoraConfig(target_modules=[name]), stand_in)
    except ValueError:
        return False
    return True


def table_names(model: PreTrainedModel) -> list[str]:
    """Return the module names of the embedding and, unless it is tied to that, of the head."""
    embedding, *heads = vocabulary_tables(model)
    tables = [embedding, *(head for head in heads if head.weight is not embedding.weight)]
    return [name for name, module in model.named_modules() if module in tables]
