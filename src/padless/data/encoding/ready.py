"""Records that are tokenized already."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.fields import decoded, refusal, shown
from padless.errors import RecordError

Columns = dict[str, NDArray[np.int64]]

NO_LABEL = -100
# Notes for the ledger.
OWN_MASKS = "records that keep their own masks"
FOREIGN_START = "of those, records that do not begin as this tokenizer begins a text"
POSITIONS = "masked_lm_positions"
MASK_FIELDS = ("input_mask", "segment_ids", POSITIONS, "masked_lm_ids", "masked_lm_weights", "next_sentence_labels")
_LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask", "response_mask")
_NOT_READ = ("shift_labels", "decoder_input_ids", "cu_seqlens", "cu_seq_lens_q", "document_ids", "loss_weights")
ID_FIELDS = ("labels", "attention_mask", "position_ids", "seq_lengths", *_LOSS_MASKS, *MASK_FIELDS, *_NOT_READ)


def columns_of(fields: dict[str, Any]) -> Columns:
    """Less those that a table leaves blank."""
    given = {name: value for name, value in fields.items() if isinstance(value, np.ndarray) or value not in (None, "")}
    for name in _NOT_READ:
        if name in given:
            raise refusal(name, "is not read", 'Say it with "labels", or with "position_ids" that restart')
    # A binary file gives arrays.
    return {name: value if isinstance(value, np.ndarray) else _integers(value, name) for name, value in given.items()}


def ready_ids(columns: Columns, vocabulary: int) -> tuple[NDArray[np.uint32], NDArray[np.bool_], tuple[int, ...]]:
    """The ids as they are, less any padding; which of them are trained; and where each later sequence begins."""
    columns = {name: column for name, column in columns.items() if name not in MASK_FIELDS[2:]}
    lengths = columns.pop("seq_lengths", None)
    ids = columns["input_ids"]
    if name := next((name for name, column in columns.items() if len(column) != len(ids)), None):
        raise RecordError(f'has {len(ids)} "input_ids" and {len(columns[name])} "{name}". Give one for each id')
    mask = columns.get("attention_mask", columns.get("input_mask", np.ones_like(ids)))
    real = mask != 0
    labels = columns.get("labels", ids)
    trained = (labels != NO_LABEL) & real
    if (labels != ids)[trained].any():
        raise RecordError(f'its "labels" differ from its "input_ids". Give each id itself, unshifted, or {NO_LABEL}')
    for name in columns.keys() & _LOSS_MASKS:
        trained &= columns[name] != 0
    known, trained = _known(ids[real], vocabulary).astype(np.uint32), trained[real]
    breaks = _breaks(mask, columns.get("position_ids"), lengths)
    if not len(breaks):
        return known, trained, ()
    starts = np.append(0, breaks)
    trained[starts] = False
    sizes = np.diff(starts, append=len(known))
    has_targets = np.logical_or.reduceat(trained, starts)  # A sequence with none is padding.
    kept = has_targets.repeat(sizes)
    return known[kept], trained[kept], tuple(sizes[has_targets].cumsum()[:-1].tolist())


def _breaks(
    mask: NDArray[np.int64], positions: NDArray[np.int64] | None, lengths: NDArray[np.int64] | None
) -> NDArray[np.intp]:
    """Among the real tokens. A packed row numbers its sequences in its mask, restarts positions, or lists lengths."""
    real = mask != 0
    is_break = np.diff(mask[real]) != 0
    if positions is not None:
        steps = np.diff(positions[real])
        if (steps > 1).any():
            raise refusal("position_ids", "skip some positions", "Count up by one in each sequence")
        is_break |= steps < 1
    if lengths is not None and len(lengths):
        if (lengths < 0).any() or lengths.sum() not in (len(mask), real.sum()):
            raise refusal("seq_lengths", f"add up to {lengths.sum()}, for {len(mask)} ids", "Give the true ones")
        owners = np.repeat(np.arange(len(lengths)), lengths)
        is_break |= np.diff(owners[real] if len(owners) == len(mask) else owners) != 0
    return np.flatnonzero(is_break) + 1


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
