"""Whether labels are one class, several or a number, and each as the numbers that its loss takes."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.example import Labels
from padless.data.encoding.fields import shown
from padless.data.encoding.labels import is_fraction, is_number
from padless.errors import UserError
from padless.planning.labels import LabelSet, Occurrence

SINGLE = "single_label_classification"
MULTI = "multi_label_classification"
REGRESSION = "regression"
PROBLEM_TYPES = {"single-label": SINGLE, "multi-label": MULTI, "regression": REGRESSION}  # By --problem-type.
NUMBER = LabelSet(("LABEL_0",), REGRESSION)

_FLAGS = {"0": False, "1": True, "false": False, "true": True}
_SEPARATORS = re.compile(r"\s*[,;|]\s*")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+(?:[.\s][0-9]{3})*,[0-9]+")


def problem_type_of(found: Sequence[Occurrence]) -> str:
    """Return what the labels look like. Lists are several labels, and numbers with fractions are a quantity."""
    names = [(occurrence.labels, occurrence) for occurrence in found if isinstance(occurrence.labels, str)]
    if len(names) < len(found):
        return MULTI
    words = [(name, occurrence) for name, occurrence in names if not is_number(name)]
    with_commas = [(name, occurrence) for name, occurrence in words if _DECIMAL_COMMA.fullmatch(name)]
    if 2 * len(with_commas) > len(words):
        name, occurrence = with_commas[0]
        raise UserError(
            f"{occurrence.place}: the label {shown(name)} may be a number or two classes. Write a number with a "
            "decimal point, or give --problem-type multi-label."
        )
    fractions = sum(occurrence.count for name, occurrence in names if is_fraction(name))
    return REGRESSION if fractions > sum(occurrence.count for _, occurrence in words) else SINGLE


def flag_count(found: Sequence[Occurrence]) -> int:
    """Return the length of the lists if all are alike, with a 0 or a 1 for each class, and otherwise 0."""
    width = len(found[0].labels)
    return width if all(_are_flags(occurrence.labels, width) for occurrence in found) else 0


def _are_flags(labels: Labels, width: int) -> bool:
    return isinstance(labels, list) and len(labels) == width > 1 and all(label in _FLAGS for label in labels)


def classes_of(labels: Labels, known: LabelSet) -> list[str]:
    """Return the classes that a record has, of which it may have several."""
    if isinstance(labels, str):
        return [labels] if labels in known.ids else [name for name in _SEPARATORS.split(labels) if name]
    if _are_flags(labels, len(known.names)):
        return [name for name, flag in zip(known.names, labels, strict=True) if _FLAGS[flag]]
    return list(dict.fromkeys(labels))


def checked_classes(occurrence: Occurrence, known: LabelSet) -> list[str]:
    """Return the classes that it names. Refuse a label of another form than the problem's."""
    labels = occurrence.labels
    if known.problem_type == MULTI:
        is_repeated = len(set(labels)) < len(labels)
        if is_repeated and _are_flags(labels, len(labels)) and len(labels) != len(known.names):
            raise UserError(
                f"{occurrence.place}: has {len(labels)} flags, and other records have more or fewer. Give every "
                "record a 0 or a 1 for each class, or list the names of its classes."
            )
        if known.names == ("0", "1") and isinstance(labels, list) and len(labels) == 1:
            raise UserError(
                f"{occurrence.place}: lists its classes by number, so that [0, 1] could mean both classes or only the "
                "second. Give the classes names, or every record a 0 or a 1 for each."
            )
        return classes_of(labels, known)
    if known.problem_type == SINGLE and isinstance(labels, str):
        return [labels]
    if isinstance(labels, str) and is_number(labels):
        return []
    wanted = "one class" if known.problem_type == SINGLE else "a number"
    raise UserError(
        f"{occurrence.place}: its label is {shown(labels)}, and the model is to predict {wanted}. Correct it, or give "
        "another --problem-type."
    )


def as_array(records: Sequence[Labels], known: LabelSet) -> NDArray[Any]:
    """Return [records] of classes or numbers, or for several labels [records, classes] of 0 and 1."""
    if known.problem_type == REGRESSION:
        return np.array(records, np.float32)
    if known.problem_type == SINGLE:
        return np.array([known.ids[str(name)] for name in records], np.int64)
    flags = np.zeros((len(records), len(known.names)), np.float32)
    for row, labels in zip(flags, records, strict=True):
        row[[known.ids[name] for name in classes_of(labels, known)]] = 1
    return flags
