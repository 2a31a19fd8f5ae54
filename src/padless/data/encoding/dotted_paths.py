"""The value that a dotted path, such as `answers.0.text`, names in a record."""

from padless.data.encoding.fields import Fields, decoded, is_blank, shown
from padless.data.readers.record import tidy
from padless.errors import RecordError


def value_at(path: str, record: Fields) -> object:
    """Return the value at a dotted path, or None if a blank lies on it. A field whose name holds the dots wins."""
    for name, value in record.items():
        if tidy(name) == tidy(path):
            return value
    steps = path.split(".")
    value = record
    for depth, step in enumerate(steps):
        if not is_blank(value):
            value = decoded(value, shown(".".join(steps[:depth])))
        if is_blank(value):
            return None
        children = _children(value)
        matches = [name for name in (step, *children) if name in children and tidy(name) == tidy(step)]
        if not matches:
            raise RecordError(
                f"has no field {shown(path)}; {shown(step)} is not among {shown(list(children))}. Name one that is"
            )
        value = children[matches[0]]
    return value


def _children(value: object) -> Fields:
    """Return what a step of a path can name in the value: an object's fields, or a list's items by number."""
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else {}
