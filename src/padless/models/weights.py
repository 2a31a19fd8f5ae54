"""A source's model in memory, with its own weights or new ones."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from padless.errors import UserError, cause, warn
from padless.models.source import Source, auto_class, not_causal

_DROPOUT = re.compile(r"(dropout|dropout_rate|dropout_prob|dropout_p|pdrop)$")
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def load_model(source: Source, device: torch.device, *, seed: int = 0, dropout: float | None = None) -> Any:
    """The stock model in fp32, whatever the source's precision. It has been seen to run."""
    config = _working_config(source, dropout)
    settings = {"dtype": torch.float32, "trust_remote_code": source.options.trust_remote_code}
    torch.manual_seed(seed)  # New weights are drawn on the CPU, so that they are the same for every device.
    pretrained = None if source.options.from_scratch else _pretrained(source, config, settings)
    with _blaming_the_config(source):
        model = (auto_class(config).from_config(config, **settings) if pretrained is None else pretrained).to(device)
        with torch.no_grad():
            model.eval()(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
    return model


def empty_model(source: Source, *, dropout: float | None = None) -> Any:
    """With weights that take no memory. Its buffers are real, since no file holds them."""

    def emptied(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    config, trusted = _working_config(source, dropout), source.options.trust_remote_code
    with _blaming_the_config(source), nn.modules.module.register_module_parameter_registration_hook(emptied):
        return auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=trusted)


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give an empty model's weights memory, to be loaded into. Buffers keep their values."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        buffer.copy_(buffers[name])


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The weights and lasting buffers themselves, a tied one under its first name alone."""
    lasting = model.state_dict().keys()
    return {name: tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name in lasting}


def is_out_of_memory(error: BaseException) -> bool:
    """Only on a GPU has torch an exception for it."""
    words = isinstance(error, RuntimeError) and re.search("can't allocate memory|out of memory", str(error))
    return bool(words) or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def _blaming_the_config(source: Source) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Sizes that do not go together fail in any way.
        if is_out_of_memory(error):
            raise
        failure = f"{type(error).__name__}: {cause(error)}"
        raise UserError(f"{source.options.name}: the model does not run ({failure}). Check its config.") from None


def _working_config(source: Source, dropout: float | None) -> Any:
    """The config to train with. The saved model gets the source's own."""
    config = copy.deepcopy(source.config)
    for part in (config, config.get_text_config()):
        part.return_dict, part._attn_implementation = True, None
        for name in _EXTRA_OUTPUTS:
            if getattr(part, name, False):
                setattr(part, name, False)
        for name, value in list(vars(part).items()):
            if dropout is not None and _DROPOUT.search(name) and isinstance(value, int | float):
                setattr(part, name, dropout)
    return config


def _pretrained(source: Source, config: Any, settings: dict[str, Any]) -> Any:
    name = source.options.name
    try:
        model, report = auto_class(config).from_pretrained(
            source.folder if source.is_local else name,
            config=config,
            revision=source.revision,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # To be named below.
            **settings,
        )
    except Exception as error:  # safetensors has exceptions of its own.
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"{name}: the weights do not load ({cause(error)}). "
            "Check the files or, to start from random weights, pass --from-scratch."
        ) from None
    kind, missing, unused = type(model).__name__, sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
    if getattr(model, "is_quantized", False):
        raise UserError(f"{name}: its weights are quantised, so cannot all be trained. Give the unquantised model.")
    if missing and kind not in (source.config.architectures or [kind]):
        raise not_causal(name, f"it is a {source.config.architectures[0]}, whose weights lack {missing[0]}")
    if missing:
        raise UserError(f"{name}: its weights lack {missing[0]}, which its config asks for. Check the config.")
    if mismatched := sorted(report["mismatched_keys"]):
        weight, stored, wanted = mismatched[0]
        raise UserError(f"{name}: {weight} has shape {list(stored)}, and its config asks for {list(wanted)}. Check it.")
    if unused:
        warn(f"{name}: {kind} has no place for {len(unused)} of its weights, such as {unused[0]!r}; they are left out.")
    return model
