"""Records that are tokenized already."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.encoding.messages import decoded, shown
from padless.errors import RecordError

Columns = dict[str, NDArray[np.int64]]

NO_LABEL = -100
POSITIONS = "masked_lm_positions"
MASK_FIELDS = ("input_mask", "segment_ids", POSITIONS, "masked_lm_ids", "masked_lm_weights", "next_sentence_labels")


def columns_of(fields: dict[str, Any]) -> Columns:
    """Less those that a table leaves blank."""
    return {
        name: value if isinstance(value, np.ndarray) else _integers(value, name)  # A binary file gives arrays.
        for name, value in fields.items()
        if isinstance(value, np.ndarray) or value not in (None, "")
    }


def ready_ids(columns: Columns, vocabulary: int) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
    """The ids as they are, less any padding, and which of them are trained."""
    columns = {name: column for name, column in columns.items() if name not in MASK_FIELDS[2:]}
    if len(columns.pop("seq_lengths", ())) > 1:
        raise RecordError('holds several examples ("seq_lengths"), which would read each other. Give them unpacked')
    ids = columns["input_ids"]
    if name := next((name for name, column in columns.items() if len(column) != len(ids)), None):
        raise RecordError(f'has {len(ids)} "input_ids" and {len(columns[name])} "{name}". Give one for each id')
    real = columns.get("attention_mask", columns.get("input_mask", np.ones_like(ids))) != 0
    labels = columns.get("labels", ids)
    trained = (labels != NO_LABEL) & real
    if (labels != ids)[trained].any():
        raise RecordError(f'its "labels" differ from its "input_ids". Give each id itself, unshifted, or {NO_LABEL}')
    for name in columns.keys() & {"completion_mask", "assistant_masks"}:
        trained &= columns[name] != 0
    return _known(ids[real], vocabulary).astype(np.uint32), trained[real]


def with_positions(columns: Columns, mask: int) -> Columns:
    """A record that is masked as transformers' collator does it, in BERT's form."""
    if POSITIONS in columns or "labels" not in columns or mask not in columns["input_ids"]:
        return columns
    (positions,) = np.nonzero(columns["labels"] != NO_LABEL)
    answers, weights = columns["labels"][positions], np.ones_like(positions)
    masks = {POSITIONS: positions, "masked_lm_ids": answers, "masked_lm_weights": weights}
    return {name: column for name, column in columns.items() if name != "labels"} | masks


def ready_masks(
    columns: Columns, ids: NDArray[np.uint32], vocabulary: int
) -> tuple[NDArray[np.bool_], NDArray[np.int64]] | None:
    """Of one of BERT's records: which of its `ids` are masked, and all else that it says, for `unpacked_masks`."""
    if POSITIONS not in columns:
        return None
    positions, answers = columns[POSITIONS], columns.get("masked_lm_ids", ())
    weights = columns.get("masked_lm_weights", positions > 0)
    pair = columns.get("next_sentence_labels", [NO_LABEL])
    if not len(positions) == len(answers) == len(weights) or not np.isin(weights, (0, 1)).all():
        raise RecordError(f'each of its "{POSITIONS}" needs one of "masked_lm_ids" and a weight of 0 or 1. Fix it')
    positions, answers = positions[weights > 0], _known(np.asarray(answers, np.int64)[weights > 0], vocabulary)
    is_masked = np.isin(np.arange(len(ids)), positions)
    if is_masked.sum() < len(positions) or not columns.get("input_mask", is_masked | True)[: len(ids)].all():
        raise RecordError(f'its "{POSITIONS}" repeat or lie in its padding, or that is not at its end. Fix it')
    types = columns.get("segment_ids", np.zeros(len(ids)))[: len(ids)]
    if not np.isin(types, (0, 1)).all() or (np.diff(types) < 0).any() or list(pair) not in ([0], [1], [NO_LABEL]):
        raise RecordError('its "segment_ids" are not 0s and then 1s, or its "next_sentence_labels" not 0 or 1. Fix it')
    return is_masked, np.concatenate([pair, [(types == 0).sum()], answers[positions.argsort()]])


def unpacked_masks(ready: NDArray[np.integer], size: int) -> tuple[int, NDArray[np.bool_], NDArray[np.integer]]:
    """The pair's label, which tokens are of its second part, and the ids that the masks hide."""
    return int(ready[0]), np.arange(size) >= ready[1], ready[2:]


def _known(ids: NDArray[np.int64], vocabulary: int) -> NDArray[np.int64]:
    if len(foreign := ids[(ids < 0) | (ids >= vocabulary)]):
        raise RecordError(
            f"has the id {foreign[0]}, and the vocabulary has {vocabulary}. Give the --tokenizer that made it"
        )
    return ids


def _integers(value: Any, name: str) -> NDArray[np.int64]:
    value = decoded(value, f'"{name}"')
    if name == "next_sentence_labels" and not isinstance(value, list):
        value = [value]
    if name == "masked_lm_weights" and isinstance(value, list):
        value = [int(weight) if weight in (0, 1) else weight for weight in value]
    if not isinstance(value, list) or not set(map(type, value)) <= {int, bool} or max(map(abs, value), default=0) >> 63:
        raise RecordError(f'"{name}" is {shown(value)}, not a list of whole numbers. Fix it')
    return np.array(value, np.int64)
