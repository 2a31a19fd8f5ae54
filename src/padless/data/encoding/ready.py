"""Records that are tokenized already."""

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.fields import Fields, decoded, refusal, shown
from padless.errors import RecordError

Columns = dict[str, NDArray[np.int64]]

NO_LABEL = -100
# Notes for the ledger.
OWN_MASKS = "records that keep their own masks"
FOREIGN_START = "of those, records that do not begin as this tokenizer begins a text"
POSITIONS = "masked_lm_positions"
_NOT_PER_TOKEN = (POSITIONS, "masked_lm_ids", "masked_lm_weights", "next_sentence_labels")
MASK_FIELDS = ("input_mask", "segment_ids", *_NOT_PER_TOKEN)
_LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask", "response_mask")
_NOT_READ = ("shift_labels", "decoder_input_ids", "cu_seqlens", "cu_seq_lens_q", "document_ids", "loss_weights")
ID_FIELDS = ("labels", "attention_mask", "position_ids", "seq_lengths", *_LOSS_MASKS, *MASK_FIELDS, *_NOT_READ)


def columns_of(fields: Fields) -> Columns:
    """Return a record's fields as arrays of integers, less those that a table leaves blank."""
    given = {name: value for name, value in fields.items() if isinstance(value, np.ndarray) or value not in (None, "")}
    for name in _NOT_READ:
        if name in given:
            raise refusal(name, "is not read", 'Say it with "labels", or with "position_ids" that restart')
    # A binary file gives arrays.
    return {name: value if isinstance(value, np.ndarray) else _integers(value, name) for name, value in given.items()}


def ready_ids(columns: Columns, vocab_size: int) -> tuple[NDArray[np.uint32], NDArray[np.bool_], tuple[int, ...]]:
    """Return the ids less any padding, which of them are trained, and where each sequence but the first begins."""
    columns = {name: column for name, column in columns.items() if name not in _NOT_PER_TOKEN}
    lengths = columns.pop("seq_lengths", None)
    ids = columns["input_ids"]
    for name, column in columns.items():
        if len(column) != len(ids):
            raise RecordError(f'has {len(ids)} "input_ids" and {len(column)} "{name}". Give one for each id')

    mask = columns.get("attention_mask", columns.get("input_mask", np.ones_like(ids)))
    is_real = mask != 0
    labels = columns.get("labels", ids)
    trained = (labels != NO_LABEL) & is_real
    if (labels != ids)[trained].any():
        raise RecordError(f'its "labels" differ from its "input_ids". Give each id itself, unshifted, or {NO_LABEL}')
    for name in columns.keys() & _LOSS_MASKS:
        trained &= columns[name] != 0
    trained = trained[is_real]
    ids = ids[is_real]
    _check_ids(ids, vocab_size)
    real_ids = ids.astype(np.uint32)

    breaks = _breaks(mask, columns.get("position_ids"), lengths)
    if not len(breaks):
        return real_ids, trained, ()
    starts = np.append(0, breaks)
    trained[starts] = False
    sizes = np.diff(starts, append=len(real_ids))
    has_targets = np.logical_or.reduceat(trained, starts)  # A sequence with none is padding.
    kept = has_targets.repeat(sizes)
    kept_breaks = sizes[has_targets].cumsum()[:-1]
    return real_ids[kept], trained[kept], tuple(kept_breaks.tolist())


def _breaks(
    mask: NDArray[np.int64], positions: NDArray[np.int64] | None, lengths: NDArray[np.int64] | None
) -> NDArray[np.intp]:
    """Return where each sequence but the first begins, among the tokens that are not padding.

    A packed row numbers its sequences in its mask, restarts its positions, or lists their lengths.
    """
    is_real = mask != 0
    is_break = np.diff(mask[is_real]) != 0
    if positions is not None:
        steps = np.diff(positions[is_real])
        if (steps > 1).any():
            raise refusal("position_ids", "skip some positions", "Count up by one in each sequence")
        is_break |= steps < 1
    if lengths is not None and len(lengths):
        if (lengths < 0).any() or lengths.sum() not in (len(mask), is_real.sum()):
            raise refusal("seq_lengths", f"add up to {lengths.sum()}, for {len(mask)} ids", "Give the true ones")
        sequence_of = np.repeat(np.arange(len(lengths)), lengths)
        if len(sequence_of) == len(mask):  # The lengths count padding.
            sequence_of = sequence_of[is_real]
        is_break |= np.diff(sequence_of) != 0
    return np.flatnonzero(is_break) + 1


def with_positions(columns: Columns, mask_id: int) -> Columns:
    """Return a record that transformers' collator has masked in the form of BERT's records, and any other unchanged."""
    if POSITIONS in columns or "labels" not in columns or mask_id not in columns["input_ids"]:
        return columns
    converted = dict(columns)
    labels = converted.pop("labels")
    (positions,) = np.nonzero(labels != NO_LABEL)
    converted[POSITIONS] = positions
    converted["masked_lm_ids"] = labels[positions]
    converted["masked_lm_weights"] = np.ones_like(positions)
    return converted


def ready_masks(
    columns: Columns, ids: NDArray[np.uint32], vocab_size: int
) -> tuple[NDArray[np.bool_], NDArray[np.int64]] | None:
    """Return which `ids` of one of BERT's records are masked, and all else that it says, for `unpacked_masks`.

    Return None for a record that has no masks.
    """
    if POSITIONS not in columns:
        return None
    positions = columns[POSITIONS]
    target_ids = np.asarray(columns.get("masked_lm_ids", ()), np.int64)
    weights = columns.get("masked_lm_weights", positions > 0)
    if not len(positions) == len(target_ids) == len(weights) or not np.isin(weights, (0, 1)).all():
        raise RecordError(f'each of its "{POSITIONS}" needs one of "masked_lm_ids" and a weight of 0 or 1. Fix it')
    positions = positions[weights > 0]
    target_ids = target_ids[weights > 0]
    _check_ids(target_ids, vocab_size)

    is_masked = np.isin(np.arange(len(ids)), positions)
    has_inner_padding = "input_mask" in columns and not columns["input_mask"][: len(ids)].all()
    if is_masked.sum() < len(positions) or has_inner_padding:
        raise RecordError(f'its "{POSITIONS}" repeat or lie in its padding, or that is not at its end. Fix it')

    segments = columns.get("segment_ids", np.zeros(len(ids)))[: len(ids)]
    pair_label = columns.get("next_sentence_labels", [NO_LABEL])
    are_segments_valid = np.isin(segments, (0, 1)).all() and (np.diff(segments) >= 0).all()
    if not are_segments_valid or list(pair_label) not in ([0], [1], [NO_LABEL]):
        raise RecordError('its "segment_ids" are not 0s and then 1s, or its "next_sentence_labels" not 0 or 1. Fix it')
    first_segment_size = (segments == 0).sum()
    return is_masked, np.concatenate([pair_label, [first_segment_size], target_ids[positions.argsort()]])


def unpacked_masks(ready: NDArray[np.integer], size: int) -> tuple[int, NDArray[np.bool_], NDArray[np.integer]]:
    """Return the pair's label, which tokens are of its second part, and the ids that the masks hide."""
    return int(ready[0]), np.arange(size) >= ready[1], ready[2:]


def _check_ids(ids: NDArray[np.int64], vocab_size: int) -> None:
    foreign = ids[(ids < 0) | (ids >= vocab_size)]
    if len(foreign):
        raise RecordError(
            f"has the id {foreign[0]}, and the vocabulary has {vocab_size}. Give the --tokenizer that made it"
        )


def _integers(value: object, name: str) -> NDArray[np.int64]:
    value = decoded(value, f'"{name}"')
    if name == "next_sentence_labels" and not isinstance(value, list):
        value = [value]
    if name == "masked_lm_weights" and isinstance(value, list):
        value = [int(weight) if weight in (0, 1) else weight for weight in value]
    if not _fits_int64(value):
        raise RecordError(f'"{name}" is {shown(value)}, not a list of whole numbers. Fix it')
    return np.array(value, np.int64)


def _fits_int64(value: object) -> bool:
    if not isinstance(value, list) or not set(map(type, value)) <= {int, bool}:
        return False
    return max(map(abs, value), default=0) < 2**63
