"""A classifier's head: its labels, its entries in the config, and its modules."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

_UNNAMED = "LABEL_"  # transformers names labels by this and their index.


@dataclass(frozen=True)
class Head:
    labels: tuple[str, ...]  # One for each logit.
    problem_type: str | None = None  # As transformers names it.

    @staticmethod
    def of(config: PreTrainedConfig) -> "Head":
        return Head(tuple(str(label) for _, label in sorted(config.id2label.items())), config.problem_type)

    @staticmethod
    def unnamed(size: int) -> "Head":
        return Head(tuple(f"{_UNNAMED}{index}" for index in range(size)))

    def continues(self, other: "Head | None") -> bool:
        """Return whether each logit means what that of `other` does, so that it can start from those weights."""
        if other is None or len(self.labels) != len(other.labels):
            return False
        pairs = zip(self.labels, other.labels, strict=True)
        are_alike = all(ours.removeprefix(_UNNAMED) == theirs.removeprefix(_UNNAMED) for ours, theirs in pairs)
        return are_alike or len(self.labels) == 1

    def settings(self) -> dict[str, Any]:
        """Return its entries of config.json."""
        return {
            "id2label": {str(index): label for index, label in enumerate(self.labels)},
            "label2id": {label: index for index, label in enumerate(self.labels)},
            "problem_type": self.problem_type,
        }


def apply_settings(config: PreTrainedConfig, settings: dict[str, Any]) -> None:
    """Write a head's entries of config.json into the config."""
    for name, value in settings.items():
        if name == "id2label":
            value = {int(index): label for index, label in value.items()}
        holder = config.get_text_config() if name == "pad_token_id" else config
        setattr(holder, name, value)


def is_classifier(model: PreTrainedModel) -> bool:
    """Return whether the model has a head for labels, and not one for its vocabulary."""
    return model.get_output_embeddings() is None


def head_modules(model: PreTrainedModel) -> list[str]:
    """Return the names of a classifier's modules that come after its last hidden states. Any other model has none."""
    if not is_classifier(model):
        return []
    body = model.base_model
    names = [name for name, module in model.named_children() if module is not body and list(module.parameters())]
    if getattr(body, "pooler", None) is not None:
        names.insert(0, f"{model.base_model_prefix}.pooler")
    return names


def is_within(name: str, modules: list[str]) -> bool:
    """Return whether a weight or a module of this name is one of these modules, or lies in one."""
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def output_layer(model: PreTrainedModel) -> nn.Linear:
    """Return the linear layer that gives the logits, of the vocabulary or of the labels."""
    if not is_classifier(model):
        return model.get_output_embeddings()
    modules = (module for name in head_modules(model) for module in model.get_submodule(name).modules())
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    return [layer for layer in layers if layer.out_features == model.config.num_labels][-1]


def restart_output_layer(model: PreTrainedModel, seed: int) -> None:
    """Give a classifier's last layer new weights, which depend on the seed alone."""
    layer = output_layer(model)
    spread = getattr(model.config.get_text_config(), "initializer_range", 0.02)
    weight = spread * torch.randn(layer.weight.shape, generator=torch.Generator().manual_seed(seed))
    layer.weight = nn.Parameter(weight)
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.zeros(len(weight)))


def vocabulary_tables(model: PreTrainedModel) -> list[nn.Embedding | nn.Linear]:
    """Return the modules that have a row for each token: the embedding, and any vocabulary head."""
    return [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]
