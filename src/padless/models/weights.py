"""A source's model in memory, with its own weights or new ones."""

import copy
import re
from typing import Any

import torch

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
    try:
        model = (auto_class(config).from_config(config, **settings) if pretrained is None else pretrained).to(device)
        with torch.no_grad():
            model.eval()(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
    except torch.OutOfMemoryError:
        raise UserError(
            f"{source.options.name}: its fp32 weights do not fit on {device}. Try a smaller model."
        ) from None
    except Exception as error:  # Sizes that do not go together fail in any way.
        failure = f"{type(error).__name__}: {cause(error)}"
        raise UserError(f"{source.options.name}: the model does not run ({failure}). Check its config.") from None
    return model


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
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # To be named below.
            **settings,
        )
    except Exception as error:  # safetensors has exceptions of its own.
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
