"""A config of an earlier format, as one of today's."""

from typing import Any

from padless.config.tree import OptionPath

_LENGTH_FACTOR = ("search", "length_factor")
_VOCAB_SIZE = ("data", "vocab_size")


def from_format_1(values: dict[OptionPath, Any]) -> dict[OptionPath, Any]:
    """Return a file's values without those that padless wrote unasked and to no effect, which are now refused."""
    unasked = []
    if values.get(("task",)) in ("causal", "masked"):  # A run's YAML has it at its default of then.
        unasked.append(_LENGTH_FACTOR)
    if values.get(("data", "vocabs")):  # Sockeye's importer printed both.
        unasked.append(_VOCAB_SIZE)
    return {path: value for path, value in values.items() if path not in unasked}
