"""The settings by which a model writes text. They are kept in its generation_config.json."""

import json
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from transformers import GenerationConfig

from padless.config.options import SearchOptions
from padless.errors import UserError, naming
from padless.models.source import ModelSource

GENERATION_CONFIG = "generation_config.json"
LENGTH_FACTOR = 3  # Unless one is given, it only raises the limit of a long source.
SPARE_TOKENS = 5  # Beside the factor, which would cut the translation of a single word short.
_SEARCH_KEYS = {"beam_size": "num_beams", "length_penalty": "length_penalty", "length_factor": "length_factor"}
_NOT_OF_DECODING = ("_", "output_", "transformers_version", "use_cache")


def generation_settings(source: ModelSource) -> dict[str, Any]:
    """Those that transformers would load with the model, or an adapter's own."""
    file = source.folder_with(GENERATION_CONFIG) / GENERATION_CONFIG
    if file.is_file():
        try:
            settings = dict(json.loads(file.read_bytes()))
        except (TypeError, ValueError):
            raise UserError(f"{file}: is not a JSON object. Mend or delete it.") from None
    else:
        text = source.config.get_text_config()
        known = [key for key in vars(GenerationConfig()) if not key.startswith(_NOT_OF_DECODING)]
        settings = {key: source.config_json.get(key) for key in known}
        settings |= {key: getattr(text, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return {key: value for key, value in settings.items() if value is not None and key != "_from_model_config"}


def stops_in(settings: dict[str, Any]) -> list[int]:
    """The ids under `eos_token_id`, which may hold one, several or none."""
    stops = settings.get("eos_token_id")
    return [stops] if isinstance(stops, int) else list(stops or ())


def with_stops(source: ModelSource, stop_ids: list[int]) -> dict[str, Any]:
    """The source's settings, with the trained stops ahead of its own."""
    settings = generation_settings(source)
    # A new model has learnt no other stop, and its config's may be an ordinary token of this tokenizer.
    known = [] if source.options.from_scratch else stops_in(settings)
    stops = list(dict.fromkeys(stop_ids + known))
    if not stops:
        return settings
    return settings | {"eos_token_id": stops if len(stops) > 1 else stops[0]}


def length_limit(search: SearchOptions, source_tokens: int, max_length: int, positions: int | None) -> int:
    """The most ids in the translation of a source, the decoder's start included."""
    if search.length_factor is None:
        limit = max(1 + max_length, LENGTH_FACTOR * source_tokens + SPARE_TOKENS)
    else:
        limit = math.ceil(search.length_factor * source_tokens) + SPARE_TOKENS
    return min(limit, positions or limit)


def with_search(
    settings: dict[str, Any], search: SearchOptions, max_length: int, positions: int | None
) -> dict[str, Any]:
    """A translation model's settings, such that the stock `generate` searches as its run did."""
    settings = settings | {key: getattr(search, name) for name, key in _SEARCH_KEYS.items()}
    longest = length_limit(search, max_length, max_length, positions)  # It has one limit for all sources.
    settings |= {"max_length": longest, "max_new_tokens": None, "do_sample": None}
    if search.beam_size == 1:  # transformers warns of these without a beam.
        settings |= {"length_penalty": None, "early_stopping": None}
    return {key: value for key, value in settings.items() if value is not None}


def saved_search(source: ModelSource, search: SearchOptions, given: Collection[str]) -> SearchOptions:
    """`search`, with the model's own setting for each flag that was not `given`."""
    saved = generation_settings(source)
    said = {*given, *search.changed()}
    changes = {
        name: saved[key]
        for name, key in _SEARCH_KEYS.items()
        if key in saved and f"--{name.replace('_', '-')}" not in said
    }
    with naming(f"{source.options.name}, by its {GENERATION_CONFIG}"):
        return replace(search, **changes)
