"""A `Tally` as JSON: in run.json, in the output of --json, and as the counts in a stream's state."""

from collections.abc import Mapping

from padless.planning.sequences import Tally

# The stored key of each of a tally's fields.
_TALLY_KEYS = {
    "examples": "examples",
    "sequences": "pieces",
    "targets": "targets",
    "tokens_stored": "tokens_stored",
    "tokens_added": "tokens_added",
    "tokens_planned": "tokens_planned",
    "tokens_cut": "tokens_cut",
    "tokens_dropped": "tokens_dropped",
    "documents_split": "documents_split",
    "examples_cut": "examples_cut",
    "examples_dropped": "examples_dropped",
    "pairs": "pairs",
    "pairs_exchanged": "pairs_exchanged",
}


def tally_to_json(tally: Tally) -> dict[str, int]:
    return {key: getattr(tally, field) for field, key in _TALLY_KEYS.items()}


def tally_from_json(stored: Mapping[str, int]) -> Tally:
    """Return the stored tally. A count that is absent is 0."""
    return Tally(**{field: stored.get(key, 0) for field, key in _TALLY_KEYS.items()})
