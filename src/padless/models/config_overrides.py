"""The NAME=VALUE assignments of --model-config, as entries of a model's config."""

import json
from typing import Any

from transformers import PreTrainedConfig

from padless.errors import UserError, suggestion

# An encoder-decoder's config has each of these twice, as in `encoder_layers` and `decoder_layers`.
_ENCODER_DECODER_SUFFIXES = {
    "num_hidden_layers": "layers",
    "num_attention_heads": "attention_heads",
    "intermediate_size": "ffn_dim",
}


def parse_overrides(assignments: tuple[str, ...], config: PreTrainedConfig) -> dict[str, Any]:
    """Return the entries of config.json that --model-config's NAME=VALUE `assignments` set."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        name, equals_sign, text = assignment.partition("=")
        keys = [config.attribute_map.get(name, name)]
        if name in _ENCODER_DECODER_SUFFIXES and hasattr(config, "decoder_layers"):
            keys = [f"{side}_{_ENCODER_DECODER_SUFFIXES[name]}" for side in ("encoder", "decoder")]
        if not equals_sign or not hasattr(config, keys[0]):
            hint = suggestion(name, config.to_dict())
            raise UserError(f"--model-config {name}: give NAME=VALUE, with a name from the model's config.{hint}")
        overrides |= dict.fromkeys(keys, _parse_value(text))
    if getattr(config, "layer_types", None) and "num_hidden_layers" in overrides:
        overrides.setdefault("layer_types", config.layer_types[: overrides["num_hidden_layers"]])
    return overrides


def _parse_value(text: str) -> object:
    """Return the JSON value or Python boolean that `text` spells, or else the text itself."""
    if text in ("True", "False"):
        return text == "True"
    try:
        return json.loads(text)
    except ValueError:
        return text
