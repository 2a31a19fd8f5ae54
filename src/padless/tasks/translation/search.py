"""The beam search of a translation model, as its generation_config.json holds it."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from padless.config.options import SearchOptions
from padless.errors import naming
from padless.models.decoding import GENERATION_CONFIG, generation_settings
from padless.models.source import ModelSource
from padless.tasks.translation.sides import Side

LENGTH_FACTOR = 3  # Unless one is given, it only raises the limit of a long source.
SPARE_TOKENS = 5  # Beside the factor, which would cut the translation of a single word short.
_SEARCH_KEYS = {"beam_size": "num_beams", "length_penalty": "length_penalty", "length_factor": "length_factor"}


def length_limit(search: SearchOptions, source_tokens: int, max_length: int, positions: int | None) -> int:
    """Return the most ids in the translation of a source, the decoder's start included."""
    if search.length_factor is None:
        limit = max(1 + max_length, LENGTH_FACTOR * source_tokens + SPARE_TOKENS)
    else:
        limit = math.ceil(search.length_factor * source_tokens) + SPARE_TOKENS
    return min(limit, positions or limit)


def with_search(
    settings: dict[str, Any], search: SearchOptions, max_length: int, positions: int | None
) -> dict[str, Any]:
    """Return the generation settings under which transformers' `generate` searches as the run did."""
    settings = settings | {key: getattr(search, name) for name, key in _SEARCH_KEYS.items()}
    longest = length_limit(search, max_length, max_length, positions)  # It has one limit for all sources.
    settings |= {"max_length": longest, "max_new_tokens": None, "do_sample": None}
    if search.beam_size == 1:  # transformers warns of these without a beam.
        settings |= {"length_penalty": None, "early_stopping": None}
    return {key: value for key, value in settings.items() if value is not None}


def saved_search(source: ModelSource, search: SearchOptions, given: Collection[str]) -> SearchOptions:
    """Return `search`, with the model's own setting for each flag that was not `given`."""
    saved = generation_settings(source)
    said = {*given, *search.changed()}
    changes = {}
    for name, key in _SEARCH_KEYS.items():
        if key in saved and f"--{name.replace('_', '-')}" not in said:
            changes[name] = saved[key]
    with naming(f"{source.options.name}, by its {GENERATION_CONFIG}"):
        return replace(search, **changes)


def start_of_generation(
    config: PreTrainedConfig, hf_tokenizer: PreTrainedTokenizerBase, target: Side
) -> dict[str, Any]:
    """Return the settings by which a translation begins as the trained targets did."""
    settings: dict[str, Any] = {}
    if config.model_type == "mbart":  # Its decoder starts from the last token of a target's frame.
        settings["decoder_start_token_id"] = target.after[-1]
    if hf_tokenizer.pad_token_id != hf_tokenizer.eos_token_id:
        settings["bad_words_ids"] = [[hf_tokenizer.pad_token_id]]
    if target.before:  # A language's code is given, not guessed.
        settings["forced_bos_token_id"] = target.before[0]
    return settings
