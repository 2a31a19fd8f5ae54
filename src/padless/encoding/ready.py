"""Records that are tokenized already."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.encoding.messages import decoded, shown
from padless.errors import RecordError

NO_LABEL = -100


def ready_ids(fields: dict[str, Any], vocabulary: int) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
    """The ids as they are, less any padding, and which of them are trained."""
    columns = {
        name: _integers(value, name)
        for name, value in fields.items()
        if value is not None and not (isinstance(value, str) and not value)
    }
    if len(columns.pop("seq_lengths", ())) > 1:
        raise RecordError('holds several examples ("seq_lengths"), which would read each other. Give them unpacked')
    ids = columns["input_ids"]
    if name := next((name for name, column in columns.items() if len(column) != len(ids)), None):
        raise RecordError(f'has {len(ids)} "input_ids" and {len(columns[name])} "{name}". Give one for each id')
    real = columns.get("attention_mask", np.ones_like(ids)) != 0
    labels = columns.get("labels", ids)
    trained = (labels != NO_LABEL) & real
    if (labels != ids)[trained].any():
        raise RecordError(f'its "labels" differ from its "input_ids". Give each id itself, unshifted, or {NO_LABEL}')
    for name in columns.keys() & {"completion_mask", "assistant_masks"}:
        trained &= columns[name] != 0
    if len(foreign := ids[real & ((ids < 0) | (ids >= vocabulary))]):
        raise RecordError(
            f"has the id {foreign[0]}, and the tokenizer has {vocabulary}. Give the --tokenizer that made it"
        )
    return ids[real].astype(np.uint32), trained[real]


def _integers(value: Any, name: str) -> NDArray[np.int64]:
    if isinstance(value, np.ndarray):  # From a binary file.
        return value
    value = decoded(value, f'"{name}"')
    if not isinstance(value, list) or not set(map(type, value)) <= {int, bool} or max(map(abs, value), default=0) >> 63:
        raise RecordError(f'"{name}" is {shown(value)}, not a list of whole numbers. Fix it')
    return np.array(value, np.int64)
