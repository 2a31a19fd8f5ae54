"""Whether a saved state fits the `Loader` or `Stream` that is to go on from it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from padless.data.preparing.chunks import Chunk
from padless.data.store.shards import Shard
from padless.errors import UserError

_NO_STATE = "This is not what `state_dict` returned. Pass that, whole."
_DIGESTS = {"data": "is from other data", "encoding": "is of another tokenizer, or of other options for the records"}
# The counts of a stream's ledger that follow from how its records are encoded, and from nothing else.
_OF_THE_ENCODING = {
    "records/read": "records",
    "tally/examples": "examples",
    "tally/tokens_stored": "tokens",
    "stored/targets": "targets",
    "stored/breaks": "further sequences",
}


class EncodedOtherwise(UserError):
    """A stream's place means nothing any more. `cause` is the message without its remedy."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Go on with that padless, or begin the stream again without this state.")
        self.cause = cause


def check_format(state: Mapping[str, Any], newest: int) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise UserError(_NO_STATE)
    if state["format"] > newest:
        raise UserError(f"The state has format {state['format']}, and this padless reads {newest}. Upgrade it.")


def check_keys(state: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    if not expected.keys() <= state.keys():
        raise UserError(_NO_STATE)


def check_identity(state: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    for name, value in identity.items():
        if state[name] != value:
            change = _DIGESTS.get(name, f"has {name} {state[name]}, and this has {value}")
            raise UserError(f"The state {change}. Give the data and options with which it was saved.")


def encoded_counts(chunk: Chunk) -> Counter[str]:
    """Return what `check_encoding` compares, under the names that a stream's state gives them."""
    counts = Counter({"records/read": chunk.counts["records", "read"]})
    for shard in map(Shard, chunk.rows):
        lengths = shard.column("length")
        counts["tally/examples"] += len(lengths)
        counts["tally/tokens_stored"] += int(lengths.sum())
        counts["stored/targets"] += int(shard.column("targets").sum())
        counts["stored/breaks"] += len(shard.breaks()[1])
    return counts


def check_encoding(recorded: Mapping[str, int], now: Mapping[str, int]) -> None:
    for name, noun in _OF_THE_ENCODING.items():
        before = recorded.get(name, 0)
        after = now.get(name, 0)
        if before != after:
            raise EncodedOtherwise(
                f"The stream was begun by a padless that encoded its records otherwise: what it has read made "
                f"{before:,} {noun} then, and makes {after:,} now."
            )
