"""Data options as a store's key holds them. Each is stored under its flag's keyword, never under a Python name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from padless.config.options import DataOptions, ReadOptions
from padless.config.tree import leaves
from padless.data.preparing.groups import transform_digest

READ_KEYWORDS = frozenset(leaf.keyword for leaf in leaves(ReadOptions))  # These say how files are read, not encoded.
# The key holds these by what they lead to: the files, the template, the vocabulary.
_IN_OTHER_PARTS = (
    "data",
    "target",
    "chat_template",
    "add_tokens",
    "vocabs",
    "vocab_size",
    "separate_vocabs",
    "pretokenized",
    "source_prefix",
)


def settings_of(options: DataOptions) -> dict[str, Any]:
    """Return the options for a store's key: those not at their defaults, so that a new option changes no older key."""
    settings: dict[str, Any] = {}
    for leaf in leaves(DataOptions):
        value = leaf.value(options)
        if leaf.about.free or leaf.keyword in _IN_OTHER_PARTS or value == leaf.default:
            continue
        settings[leaf.keyword] = as_stored(value)
    if options.transform:
        settings["transform"] = transform_digest(options)
    return settings


def as_stored(value: object) -> object:
    """Return an option's value as it comes back from JSON."""
    return list(value) if isinstance(value, tuple) else value


def with_stored_encoding(options: DataOptions, settings: Mapping[str, Any]) -> DataOptions:
    """Return `options`, changed to encode as the `settings` of a store's key say. Files are read as before."""
    changes: dict[str, Any] = {}
    for leaf in leaves(DataOptions):
        # Of a transform, the key holds only a digest.
        if leaf.keyword in settings and leaf.keyword not in READ_KEYWORDS and leaf.keyword != "transform":
            value = settings[leaf.keyword]
            changes[leaf.path[0]] = tuple(value) if isinstance(value, list) else value
    return replace(options, **changes)
