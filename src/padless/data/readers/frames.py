"""A whole table saved as one JSON object, as pandas' `to_json` saves it unless told otherwise."""

import re
from collections.abc import Collection
from typing import Any

from padless.data.readers.record import tidy

_ROW_NUMBER = re.compile(r"-?\d+")
_PLAIN_FIELDS = {"text", "messages", "conversations", "prompt", "instruction", "question"}


def rows_of(table: dict[str, Any], known: Collection[str]) -> list[dict[str, Any]] | None:
    """Return the table's rows, or None if it is an ordinary record."""
    values = list(table.values())
    if values and all(isinstance(value, dict) for value in values):
        if _are_row_numbers(table):  # orient="index"
            return values
        are_columns = _are_row_numbers(values[0]) or _cannot_be_objects(table, known)
        if are_columns and all(column.keys() == values[0].keys() for column in values):
            return [{name: column[row] for name, column in table.items()} for row in values[0]]  # orient="columns"

    data = table.get("data")
    if not isinstance(data, list) or table.keys() - {"data", "schema", "columns", "index"}:
        return None
    names = table.get("columns")
    if isinstance(names, list) and all(isinstance(row, list) and len(row) == len(names) for row in data):
        return [dict(zip(map(str, names), row, strict=True)) for row in data]  # orient="split"
    if all(isinstance(row, dict) and any(tidy(name) in known for name in row) for row in data):
        return data  # orient="table"
    return None


def _cannot_be_objects(names: Collection[str], known: Collection[str]) -> bool:
    """Return whether one of these fields holds text or messages, and no dotted path looks inside it."""
    looked_inside = {path.partition(".")[0] for path in known if "." in path}
    plain = (set(known) & _PLAIN_FIELDS) - looked_inside
    return any(tidy(name) in plain for name in names)


def _are_row_numbers(names: Collection[str]) -> bool:
    return bool(names) and all(map(_ROW_NUMBER.fullmatch, names))
