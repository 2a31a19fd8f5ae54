"""An adapter in a folder, as padless or PEFT saved it."""

import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.errors import UserError, cause
from padless.files.hub import ADAPTER_BASE, ADAPTER_CONFIG, ADAPTER_WEIGHTS
from padless.models.heads import Head, is_classifier, vocabulary_tables
from padless.models.lazy import LazyTensor, as_lazy, replace_weights

if TYPE_CHECKING:
    from peft import PeftModel


@dataclass(frozen=True)
class SavedAdapter:
    name: str
    weights_file: Path
    settings: dict[str, Any]  # PEFT's config.
    base_options: dict[str, Any]  # The --model-config and --weights that its base was loaded with, and any head's.
    shapes: dict[str, list[int]]  # Of its tensors.

    @property
    def rows(self) -> list[int]:
        """The tokens whose rows of the embedding or the head it holds one by one."""
        indices = self.settings.get("trainable_token_indices") or []
        if isinstance(indices, dict):
            return sorted({row for rows in indices.values() for row in rows})
        return sorted(indices)

    @property
    def head_settings(self) -> dict[str, Any]:
        """The entries of config.json for the classifier's head that it holds, if any. PEFT itself saves no labels."""
        if "head" in self.base_options or self.settings.get("task_type") not in ("SEQ_CLS", "TOKEN_CLS"):
            return self.base_options.get("head", {})
        sizes = [shape[0] for name, shape in self.shapes.items() if re.search(r"\.(classifier|score)\.", name)]
        return Head.unnamed(min(sizes)).settings() if sizes else {}

    def adapts(self, tables: list[str]) -> bool:
        """Return whether the adapter changes all the rows of any of these modules."""
        names = [name for name in self.shapes if "trainable_tokens" not in name]
        return any(f".{table}." in name for name in names for table in tables)

    def vocab_size(self, tables: list[str], stored_rows: int) -> int:
        """Return the number of rows to which its base's `tables` were resized when the adapter was trained."""
        for name, shape in self.shapes.items():
            for table in tables:
                if name.endswith((f".{table}.weight", f".{table}.base_layer.weight", f".{table}.lora_B.weight")):
                    return shape[0]
                if name.endswith(f".{table}.lora_embedding_A"):
                    return shape[1]
        return max(stored_rows, max(self.rows, default=0) + 1)

    def check_mergeable(self, model: PreTrainedModel) -> None:
        """Refuse what PEFT loads on this base, which may be empty, but cannot merge into it."""
        remedy = "Use it with PEFT itself, or give --model its base."
        if self.settings.get("layer_replication"):
            raise UserError(f"{self.name}: has layer_replication, so it cannot be merged into its base. {remedy}")
        for name, layer in model.named_modules():
            if f"base_model.model.{name}.lora_B.bias" in self.shapes and getattr(layer, "bias", None) is None:
                raise UserError(f"{self.name}: has lora_bias, and its base's {name} no bias to merge it into. {remedy}")

    def why_not_trainable(self) -> str | None:
        """Return what keeps the adapter from being trained further and saved for the same base, or None."""
        if self.settings["peft_type"] != "LORA":
            return f"is of the type {self.settings['peft_type']}"
        init = self.settings.get("init_lora_weights", True)
        if init not in (True, False, "gaussian", "eva", "orthogonal"):
            return f"changes its base as it is loaded, by {init}"
        saved_whole = [f".{module}." for module in self.settings.get("modules_to_save") or ()]
        for name in self.shapes:
            if not any(mark in name for mark in ("lora_", "trainable_tokens", *saved_whole)):
                return f"replaces its base's {name.removeprefix('base_model.model.')}"
        return None

    def merge_into(self, model: PreTrainedModel) -> PreTrainedModel:
        """Return the model with the adapter added to its weights."""
        peft_model = self._load_onto(model)
        try:
            return merged(peft_model).requires_grad_()
        except (AttributeError, NotImplementedError, ValueError):
            raise UserError(
                f"{self.name}: PEFT cannot merge this {self.settings['peft_type']} adapter into its base. "
                "Give a LoRA adapter, or a whole model."
            ) from None

    def take_weights(self, model: PreTrainedModel) -> dict[str, Tensor]:
        """Return the adapter's weights, by their names in an adapted model. Its single rows go into `model` instead."""
        from peft.tuners.trainable_tokens import TrainableTokensLayer

        peft_model = self._load_onto(model)
        for layer in model.modules():
            if isinstance(layer, TrainableTokensLayer):
                layer.merge()
        weights = {}
        for name, weight in model.named_parameters():
            if "lora_" in name or "modules_to_save" in name:
                weights[name] = weight.detach()
        peft_model.unload()
        return weights

    def _renaming(self, model: PreTrainedModel) -> dict[str, str] | None:
        """Return patterns and their replacements, if it was trained on the text side alone of a model that also sees.

        That side is all that `AutoModelForCausalLM` loads of some, such as Qwen3.5.
        """
        names = {module: name for name, module in model.named_modules()}
        is_of_text_side = any(name.startswith("base_model.model.model.layers.") for name in self.shapes)
        if not is_of_text_side or "model.layers" in names.values():
            return None
        body = names[model.get_input_embeddings()].rpartition(".")[0]
        return {r"^model\.": f"{body}.", r"^lm_head\b": names.get(model.get_output_embeddings(), "lm_head")}

    def _load_onto(self, model: PreTrainedModel) -> "PeftModel":
        from peft import PeftConfig, PeftModel

        try:
            with warnings.catch_warnings(action="ignore"):  # Its advice is for those who call it.
                folder = str(self.weights_file.parent)
                config = PeftConfig.from_pretrained(folder)
                if is_classifier(model) and not self.head_settings:  # A language model's adapter fits its body.
                    config.task_type = None
                return PeftModel.from_pretrained(
                    model,
                    folder,
                    config=config,
                    torch_device="cpu",
                    strict_adapter_check="error",
                    key_mapping=self._renaming(model),
                )
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(
                f"{self.name}: the adapter does not fit its base ({cause(error)}). Check base_model_name_or_path in "
                f"its {ADAPTER_CONFIG}, and leave out any flag that changes the model's sizes."
            ) from None


def read_adapter(name: str, folder: Path) -> SavedAdapter:
    """Return the adapter in `folder`. Only its settings and the shapes of its weights are read."""
    settings = _read_settings(folder / ADAPTER_CONFIG)
    if "peft_type" not in settings:
        raise UserError(f"{folder / ADAPTER_CONFIG}: names no peft_type. Give --model an adapter that PEFT saved.")
    files = [folder / file for file in ADAPTER_WEIGHTS if (folder / file).is_file()]
    if not files:
        raise UserError(f"{name}: holds no {ADAPTER_WEIGHTS[0]}. Copy the whole of the adapter's folder.")
    base_options = _read_settings(folder / ADAPTER_BASE) if (folder / ADAPTER_BASE).is_file() else {}
    return SavedAdapter(name, files[0], settings, base_options, _read_shapes(files[0]))


def merged(peft_model: "PeftModel") -> PreTrainedModel:
    """Return the transformers model under PEFT's wrapper, with the adapter added to its weights."""
    model = peft_model.get_base_model()
    if any(isinstance(weight, LazyTensor) for weight in model.parameters()):
        replace_weights(model, as_lazy)  # Or each product of the adapter's own weights would be held, at full size.
    for table in vocabulary_tables(model):
        if hasattr(table, "lora_A"):  # PEFT would add its change to a tied table too.
            table.get_submodule("base_layer").weight = nn.Parameter(table.weight.detach().clone())
    with warnings.catch_warnings(action="ignore"):
        return peft_model.merge_and_unload()


def _read_settings(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError):
        raise UserError(f"{file}: is not a JSON object. Restore it.") from None


def _read_shapes(file: Path) -> dict[str, list[int]]:
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                return {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
        return {name: list(tensor.shape) for name, tensor in torch.load(file, "meta", weights_only=True).items()}
    except Exception:  # Each format has exceptions of its own, and torch's advise to unpickle.
        raise UserError(f"{file}: is damaged, or holds more than tensors. Restore it.") from None
