"""Models of their own, apart from the one that trains, to be scored or saved on rank 0."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from padless.config.options import Precision
from padless.distributed.parallelize import gathered
from padless.errors import UserError
from padless.models.adapters import LoraSpec, adapt
from padless.models.devices import HOST
from padless.models.saved_adapters import merged
from padless.models.source import ModelSource
from padless.models.weights import empty_model, load_model, stored_tensors
from padless.training.model_setup import Built

Weights = dict[str, Tensor]


def current_weights(built: Built, *, but_frozen: bool) -> Weights:
    """Every rank calls this, and rank 0 alone gets them."""
    built.parallel.reshard()
    only_trained = but_frozen and built.adapter
    return gathered(stored_tensors(built.model) if only_trained else built.model.state_dict(), built.parallel.ranks)


def unsharded_model(built: Built, weights: Weights) -> Any:
    """As it trains."""
    model = empty_model(built.source)
    if built.adapter:
        adapt(model, built.adapter, HOST)
    model.load_state_dict(weights, assign=True)
    if not built.adapter:
        model.tie_weights()
    return model


def adapter_alone(source: ModelSource, adapter: LoraSpec, base: str, revision: str | None, trained: Weights) -> Any:
    """On an empty model, so that it can be saved whatever has become of its `base`."""
    adapted = adapt(model := empty_model(source), adapter.on("fp32"), HOST)
    model.load_state_dict(trained, assign=True, strict=False)
    config = adapted.active_peft_config  # One that went on from another adapter belongs on that one's base.
    config.base_model_name_or_path = adapter.settings.get("base_model_name_or_path", base)
    config.revision = adapter.settings.get("revision", revision)
    return adapted


def merge(source: ModelSource, digest: str, adapter: LoraSpec, trained: Weights, precision: Precision) -> Any:
    """Into the source's own weights, which had this `digest`, to be saved in `precision`."""
    if source.digest() != digest:
        raise UserError(f"{source.options.name}: has changed since the adapter was trained on it. Restore it.")
    adapter = replace(adapter, start=None).on("bf16" if source.precision == precision == "bf16" else "fp32")
    adapted = adapt(model := load_model(source, HOST, frozen=adapter.options.frozen), adapter, HOST)
    for name, weight in stored_tensors(model).items():
        weight.detach().copy_(trained[name])
    return merged(adapted)
