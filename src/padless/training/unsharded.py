"""Whole copies of the model that trains, to be scored or saved on rank 0."""

from dataclasses import replace

from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.config.options import Precision
from padless.distributed.parallelize import gathered
from padless.errors import UserError
from padless.models.adapters import LoraSpec, adapt
from padless.models.devices import HOST
from padless.models.saved_adapters import merged
from padless.models.source import ModelSource
from padless.models.weight_files import keep_stored_names
from padless.models.weights import empty_model, load_model, stored_tensors
from padless.training.model_setup import ReadyModel

Weights = dict[str, Tensor]


def current_weights(model: ReadyModel) -> Weights:
    """Return the weights on rank 0, and nothing on the others, all of which must call this too."""
    model.parallel.reshard()
    return gathered(model.hf_model.state_dict(), model.parallel.ranks)


def unsharded_model(model: ReadyModel, weights: Weights) -> PreTrainedModel:
    """Build an unpatched model around these very tensors. LoRA layers stay unmerged."""
    whole = empty_model(model.source)
    keep_stored_names(whole, model.hf_model)
    if model.lora:
        adapt(whole, model.lora, HOST)
    whole.load_state_dict(weights, assign=True)
    if not model.lora:
        whole.tie_weights()
    return whole


def adapter_alone(source: ModelSource, lora: LoraSpec, base: str, revision: str | None, trained: Weights) -> nn.Module:
    """Return the adapter on an empty model, so that it can be saved whatever has become of its `base`."""
    model = empty_model(source)
    adapted = adapt(model, lora.on("fp32"), HOST)
    names = {weight: name for name, weight in stored_tensors(model).items()}  # A tied weight has several.
    named = model.named_parameters(remove_duplicate=False)
    model.load_state_dict(
        {name: trained[names[weight]] for name, weight in named if weight in names}, assign=True, strict=False
    )
    config = adapted.active_peft_config  # One that went on from another adapter belongs on that one's base.
    config.base_model_name_or_path = lora.settings.get("base_model_name_or_path", base)
    config.revision = lora.settings.get("revision", revision)
    return adapted


def merge(source: ModelSource, digest: str, lora: LoraSpec, trained: Weights, precision: Precision) -> PreTrainedModel:
    """Return the source, whose weights had this `digest`, with the adapter added: lazily, to save in `precision`."""
    if source.digest() != digest:
        raise UserError(f"{source.options.name}: has changed since the adapter was trained on it. Restore it.")
    lora = replace(lora, start=None).on("bf16" if source.precision == precision == "bf16" else "fp32")
    model = load_model(source, HOST, frozen=lora.options.frozen, lazy=True)
    adapted = adapt(model, lora, HOST)
    for name, weight in stored_tensors(model).items():
        weight.detach().copy_(trained[name])
    return merged(adapted)
