"""A transformers or PEFT model that its owner has loaded, and that padless trains in place.

padless never patches the owner's modules. It trains a copy of them whose weights are the owner's own tensors.
"""

import copy
import hashlib
import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from padless.errors import UserError
from padless.files import hub
from padless.models.heads import is_classifier
from padless.models.kinds import kind_of

DIGEST_PREFIX = "in memory: "
_OF_THE_SAVED_FILE = ("inference_mode", "peft_version", "auto_mapping", "base_model_name_or_path", "revision")
_SAMPLED_VALUES = 4096  # Of each weight.
_RANDOM_AT_FIRST = ("lora_A", "lora_embedding_B")  # Their partners start at zero, so every new adapter is the same.


class LoadedModel:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.is_peft = hasattr(model, "get_base_model")
        self.base: PreTrainedModel = model.get_base_model() if self.is_peft else model  # type: ignore[operator]
        self.has_changed = False  # Whether padless has moved its weights from those that `digest` is of.
        self._links: list[
            tuple[str, nn.Parameter, Tensor]
        ] = []  # While it trains: each weight, and the tensor that it is.
        self._scratch = tempfile.TemporaryDirectory(prefix="padless-")
        _check_trainable(model, self.base)
        self._adapter_layers = [module for module in self.base.modules() if "merged_adapters" in vars(module)]

    @property
    def name(self) -> str:
        return self.base.name_or_path or type(self.base).__name__

    @cached_property
    def digest(self) -> str:
        """Of its configs and its weights. It is taken once, before the model is trained."""
        settings = self.base.config.to_diff_dict()
        settings.pop("transformers_version", None)
        if self.is_peft:
            adapter = self.base.peft_config["default"].to_dict()
            settings["adapter"] = {name: value for name, value in adapter.items() if name not in _OF_THE_SAVED_FILE}
        encoded = json.dumps(
            settings, sort_keys=True, default=lambda value: sorted(value) if isinstance(value, set) else str(value)
        )
        digest = hashlib.sha256(encoded.encode())
        for name, weight in self.base.named_parameters():
            digest.update(f"{name} {tuple(weight.shape)} {weight.requires_grad}".encode())
            if not any(mark in name for mark in _RANDOM_AT_FIRST):
                digest.update(_fingerprint(weight.detach()))
        return DIGEST_PREFIX + digest.hexdigest()

    def check_state(self) -> None:
        """Refuse a model that its owner, or a callback, has left otherwise than padless would train it."""
        if any(layer.merged or layer.disable_adapters for layer in self._adapter_layers):
            raise UserError(f"The adapter of {self.name} is merged or disabled. Call unmerge_adapter(), or enable it.")
        for name, weight, trained in self._links:
            if weight.data_ptr() != trained.data_ptr():
                raise UserError(
                    f"A callback has cast, moved or replaced {name}, which no longer is the weight that trains. "
                    "Change weights in place, and cast a copy of the model."
                )

    def write_small_files(self) -> tuple[Path, Path | None]:
        """Return a folder with the base's configs and, for a PEFT model, one with the adapter as it is now."""
        self.check_state()
        folder = Path(self._scratch.name, "base")
        self.base.config.save_pretrained(folder)
        if self.base.can_generate():  # Its `save_pretrained` refuses some settings that transformers loads.
            self.base.generation_config.to_json_file(folder / "generation_config.json")
        if not self.is_peft:
            return folder, None
        adapter_folder = Path(self._scratch.name, "adapter")
        self.model.save_pretrained(adapter_folder, save_embedding_layers=False)  # type: ignore[operator]
        return folder, adapter_folder

    def copy(self, weight_of: Callable[[Tensor], Tensor]) -> PreTrainedModel:
        """Return new modules, without any adapter, whose weights are `weight_of` the owner's."""
        weights = {
            id(weight): nn.Parameter(weight_of(weight.detach()), weight.requires_grad)
            for weight in self.model.parameters()
        }
        model = copy.deepcopy(self.model, weights)
        if self.is_peft:
            with warnings.catch_warnings(action="ignore"):
                model = model.unload()  # type: ignore[operator]
        for module in model.modules():
            # With kernels from the Hub, each `eval()` and `train()` would swap layers that the probe has not seen.
            if getattr(module, "use_kernels", False) and not next(model.parameters()).is_meta:
                module.use_kernels = False  # type: ignore[assignment]
        return model

    @contextmanager
    def following(self, trained: PreTrainedModel) -> Iterator[None]:
        """Make the owner's weights the very tensors that train, in fp32. Afterwards they have their own types again."""
        own = dict(self.base.named_parameters())
        training = dict(trained.named_parameters())
        if self.is_peft:
            self._check_token_rows(trained)
            own = _trainable(own)
            training = _trainable(training)
        differing = sorted(own.keys() ^ training.keys())
        if differing:
            raise UserError(
                f"{self.name}: padless trains exactly what PEFT saves of an adapter, and {differing[0]} is "
                f"{'trainable, but no part of that' if differing[0] in own else 'frozen'}. Name whole modules in "
                "modules_to_save, and freeze none of the adapter's weights."
            )
        dtypes = {name: weight.dtype for name, weight in own.items()}
        self._links = [(name, weight, training[name].data) for name, weight in own.items()]
        for _, weight, tensor in self._links:
            weight.data = tensor
        try:
            yield
        finally:
            for name, weight, tensor in self._links:
                weight.data = tensor.to(dtypes[name])
            self._links = []

    def _check_token_rows(self, trained: PreTrainedModel) -> None:
        if _token_rows(self.base) != _token_rows(trained):
            indices = trained.peft_config["default"].trainable_token_indices
            raise UserError(
                f"{self.name}: padless trains the same rows, in rising order, of the embedding and of an untied head. "
                f"Give its LoraConfig trainable_token_indices={indices}."
            )

    def set_generation_config(self, content: bytes | None) -> None:
        """Give it a saved model's generation_config.json, so that it stops where it has learnt to."""
        if content:
            self.base.generation_config = GenerationConfig.from_dict(json.loads(content))

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Give the owner's model the weights of a saved model or, if it is a PEFT model, of a saved adapter."""
        self.has_changed = True
        if self.is_peft:
            from peft import set_peft_model_state_dict

            set_peft_model_state_dict(self.model, load_file(folder / hub.ADAPTER_WEIGHTS[0]))
        else:
            with torch.random.fork_rng(devices=[]):
                saved = type(self.base).from_pretrained(folder, config=copy.deepcopy(self.base.config), dtype="auto")
            self.base.load_state_dict(saved.state_dict())


def _fingerprint(weight: Tensor) -> bytes:
    """Return a sample of its values and the sum of all their bits, which is exact on any device."""
    values = weight.flatten()
    stride = len(values) // _SAMPLED_VALUES | 1  # An even one would keep to the same few columns.
    total = sum(int(part.view(torch.int16).sum()) for part in values.split(2**22))
    return values[::stride].float().cpu().numpy().tobytes() + str(total).encode()


def _token_rows(model: nn.Module) -> dict[str, list[int]]:
    """Return the single rows that PEFT trains, by their module."""
    modules = {name: vars(module) for name, module in model.named_modules()}
    return {
        name: list(state["token_indices"]["default"]) for name, state in modules.items() if "token_indices" in state
    }


def _trainable(weights: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in weights.items() if weight.requires_grad}


def _check_trainable(given: nn.Module, model: nn.Module) -> None:
    """`model` is the one under any PEFT wrapper."""
    is_peft = given is not model
    for config in getattr(given, "peft_config", {}).values():
        if config.peft_type != "LORA":
            raise UserError(
                f"This adapter is of the type {config.peft_type.value}, and padless trains LoRA. Give that."
            )
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel) or (is_classifier(model) and kind_of(model).has_vocabulary_head):
        raise UserError(
            f"A {name} is no transformers model with a vocabulary head or a classifier's. Give a name, a folder, or "
            "what an AutoModelFor... class, such as AutoModelForCausalLM, or PEFT loads, not compiled or in DDP."
        )
    if getattr(model, "is_quantized", False):
        raise UserError(f'This {name} is quantized. Give its name or folder, with lora_rank and frozen_dtype="4bit".')
    devices = {weight.device for weight in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise UserError(f"This {name} does not lie whole on one device. Load it without device_map.")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError(f"All weights of this {name} are frozen. Load an adapter with is_trainable=True.")
    for weight_name, weight in model.named_parameters():
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            raise UserError(
                f"{weight_name} has a hook on its gradient, which padless would not call. Remove it. To train single "
                "rows, use PEFT's trainable_token_indices."
            )
    adapters = list(getattr(model, "peft_config", ()))
    if adapters and (not is_peft or adapters != ["default"]):
        raise UserError(f'This {name} has the adapters {adapters}. Give a PeftModel with one, named "default".')
