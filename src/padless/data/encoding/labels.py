"""A record's label, or its list of labels or tags, as names: the same from JSON, a table's cell and Python."""

import ast
import math
import re
import unicodedata
from collections.abc import Sequence

from padless.data.encoding.characters import well_formed
from padless.data.encoding.dotted_paths import value_at
from padless.data.encoding.fields import Fields, is_blank, shown
from padless.data.readers.record import parse_json, tidy
from padless.errors import RecordError

_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_WHOLE = re.compile(r"(-?[0-9]+)\.0*")  # As pandas writes a column of whole numbers in which one is missing.
# Of a list in a cell, as JSON, Python and NumPy write it. NumPy puts no commas.
_ITEM = re.compile(rf"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|{_NUMBER}|(?i:true|false)""")


def is_number(name: str) -> bool:
    return bool(re.fullmatch(_NUMBER, name)) and math.isfinite(float(name))


def is_fraction(name: str) -> bool:
    return is_number(name) and not float(name).is_integer()


def find_field(record: Fields, names: Sequence[str]) -> tuple[str, object] | None:
    """Return the first of these fields, or dotted paths, that the record has a value for, and that value."""
    present = {*map(tidy, record)}
    for name in names:
        if not present.isdisjoint(roots_of([name])):
            value = value_at(name, record)
            if value == [] or not is_blank(value):
                return name, value
    return None


def roots_of(paths: Sequence[str]) -> set[str]:
    """Return the tidied names of the fields in which these names, or dotted paths, may lie."""
    return {tidy(name) for path in paths for name in (path, path.partition(".")[0])}


def as_list(value: object) -> list[object] | None:
    """Return the items of a list, which a table holds as text, or None for any other value."""
    if isinstance(value, list):
        return value
    text = value.strip() if isinstance(value, str) else ""
    if text[:1] + text[-1:] != "[]" or _ITEM.sub("", text[1:-1]).replace(",", "").strip():
        return None
    return [_item(written) for written in _ITEM.findall(text)]


def _item(written: str) -> object:
    if written[0] not in "'\"":
        return float(written) if is_fraction(written) else written
    try:
        return parse_json(written, 1)
    except RecordError:
        pass
    try:
        return ast.literal_eval(written)
    except (ValueError, SyntaxError):
        raise RecordError(f"{shown(written)} in its list is no string of JSON or Python. Write it as JSON") from None


def name_of(label: object, field: str) -> str:
    """Return one label as text. A whole number, a truth value and an accented letter each have one spelling."""
    if isinstance(label, float) and not math.isfinite(label):
        raise RecordError(f'its "{field}" is {label}. Give a finite number')
    if not isinstance(label, str | int | float) or is_blank(label):
        raise RecordError(f'its "{field}" holds {shown(label)}, which is no label. Give a name or a number')
    name = unicodedata.normalize("NFC", well_formed(str(label).strip()))
    if name.lower() in ("true", "false"):
        return name.lower()
    whole = _WHOLE.fullmatch(name)
    return whole[1] if whole else name


def names_of(labels: Sequence[object], field: str) -> list[str]:
    for label in labels:
        if isinstance(label, float) and not label.is_integer():
            raise RecordError(f'its "{field}" lists {label}, and a list holds classes. Give names, or one number')
    return [name_of(label, field) for label in labels]
