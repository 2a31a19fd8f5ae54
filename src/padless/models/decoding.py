"""The settings by which a model writes text. They are kept in its generation_config.json."""

import json
from typing import Any

from transformers import GenerationConfig

from padless.errors import UserError
from padless.models.source import ModelSource

GENERATION_CONFIG = "generation_config.json"

_NOT_OF_DECODING = ("_", "output_", "transformers_version", "use_cache")


def generation_settings(source: ModelSource) -> dict[str, Any]:
    """Return the generation config that transformers would load with the model, or an adapter's own."""
    file = source.folder_with(GENERATION_CONFIG) / GENERATION_CONFIG
    if file.is_file():
        try:
            settings = dict(json.loads(file.read_bytes()))
        except (TypeError, ValueError):
            raise UserError(f"{file}: is not a JSON object. Mend or delete it.") from None
    else:
        text_config = source.config.get_text_config()
        keys = [key for key in vars(GenerationConfig()) if not key.startswith(_NOT_OF_DECODING)]
        settings = {key: source.config_json.get(key) for key in keys}
        settings |= {key: getattr(text_config, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return {key: value for key, value in settings.items() if value is not None and key != "_from_model_config"}


def stops_in(settings: dict[str, Any]) -> list[int]:
    """Return the ids under `eos_token_id`, which may hold one, several or none."""
    stops = settings.get("eos_token_id")
    return [stops] if isinstance(stops, int) else list(stops or ())


def with_stops(source: ModelSource, stop_ids: list[int]) -> dict[str, Any]:
    """Return the source's generation config, with the trained stops ahead of its own."""
    settings = generation_settings(source)
    # A new model has learned no other stop, and its config's may be an ordinary token of this tokenizer.
    source_stops = [] if source.options.from_scratch else stops_in(settings)
    stops = list(dict.fromkeys(stop_ids + source_stops))
    if not stops:
        return settings
    return settings | {"eos_token_id": stops if len(stops) > 1 else stops[0]}
