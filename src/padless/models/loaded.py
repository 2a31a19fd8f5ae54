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
from transformers import PreTrainedModel

from padless.errors import UserError
from padless.files import hub

DIGEST_PREFIX = "in memory: "
_SAMPLED_VALUES = 4096  # Of each weight.
_RANDOM_AT_FIRST = ("lora_A", "lora_embedding_B")  # Their partners start at zero, so every new adapter is the same.


class LoadedModel:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.is_peft = hasattr(model, "get_base_model")
        self.base: PreTrainedModel = model.get_base_model() if self.is_peft else model  # type: ignore[operator]
        self.has_changed = False  # Whether padless has moved its weights from those that `digest` is of.
        self._scratch = tempfile.TemporaryDirectory(prefix="padless-")
        _check_trainable(self.base, is_peft=self.is_peft)

    @property
    def name(self) -> str:
        return self.base.name_or_path or type(self.base).__name__

    @cached_property
    def digest(self) -> str:
        """Of its config and a sample of each weight. It is taken once, before the model is trained."""
        settings = self.base.config.to_diff_dict()
        settings.pop("transformers_version", None)
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        for name, weight in self.base.named_parameters():
            digest.update(f"{name} {tuple(weight.shape)} {weight.requires_grad}".encode())
            if not any(mark in name for mark in _RANDOM_AT_FIRST):
                values = weight.detach().flatten()
                sample = values[:: max(1, len(values) // _SAMPLED_VALUES)]
                digest.update(sample.float().cpu().numpy().tobytes())
        return DIGEST_PREFIX + digest.hexdigest()

    def write_small_files(self) -> tuple[Path, Path | None]:
        """Return a folder with the base's configs and, for a PEFT model, one with the adapter as it is now."""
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
        theirs = dict(trained.named_parameters())
        if self.is_peft:
            own = _trainable(own)
            theirs = _trainable(theirs)
        differing = sorted(own.keys() ^ theirs.keys())
        if differing:
            raise UserError(
                f"{self.name}: padless trains exactly what PEFT saves of an adapter, and {differing[0]} is "
                f"{'trainable, but no part of that' if differing[0] in own else 'frozen'}. Name whole modules in "
                "modules_to_save, and freeze none of the adapter's weights."
            )
        dtypes = {name: weight.dtype for name, weight in own.items()}
        for name, weight in own.items():
            weight.data = theirs[name].data
        try:
            yield
        finally:
            for name, weight in own.items():
                weight.data = weight.data.to(dtypes[name])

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


def _trainable(weights: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in weights.items() if weight.requires_grad}


def _check_trainable(model: nn.Module, *, is_peft: bool) -> None:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise UserError(
            f"A {name} is no transformers model with a vocabulary head. Give a name, a folder, or what "
            "AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM or PEFT loads, not compiled or in DDP."
        )
    if getattr(model, "is_quantized", False):
        raise UserError(f'This {name} is quantized. Give its name or folder, with lora_rank and frozen_dtype="4bit".')
    devices = {weight.device for weight in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise UserError(f"This {name} does not lie whole on one device. Load it without device_map.")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError(f"All weights of this {name} are frozen. Load an adapter with is_trainable=True.")
    adapters = list(getattr(model, "peft_config", ()))
    if adapters and (not is_peft or adapters != ["default"]):
        raise UserError(f'This {name} has the adapters {adapters}. Give a PeftModel with one, named "default".')
