"""Which of a table's first lines is its header, and which delimiter it has."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from padless.data.readers.record import Unreadable, tidy, unknown_shape
from padless.files.own_csv import csv

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud801"  # Splits no line, since decoded text holds no lone surrogate.

Rows = dict[int, list[str]]  # The cells of each row, by the index of the line on which it begins.


class Header(NamedTuple):
    line_index: int
    delimiter: str
    names: list[str]


def find_header(head: list[str], known: Collection[str]) -> Header:
    """Return the first line of `head` that names one of the `known` fields and is no row of a table above it."""
    tables = {delimiter: _parse(head, delimiter) for delimiter in DELIMITERS}
    candidates = _lines_naming_a_field(tables, known)
    headers = [line for line in candidates if not _is_data(line, tables, known)]
    if not headers:
        hint = ""
        if candidates:
            hint = f" If line {candidates[0].line_index + 1} is the header, delete the title above it."
        raise Unreadable(f"{unknown_shape(_likely_names(head))}; the file needs a header that names them.{hint}", 1)

    header = headers[0]
    if len(header.names) == 1:  # One word may be a title, such as Text, or the header of a single column.
        header = next((line for line in headers if _fits_rows_below(line, tables[line.delimiter])), header)
    for name, count in Counter(map(tidy, header.names)).items():
        if count > 1 and name in known:
            raise Unreadable(f'two columns are named "{name}". Rename one.', header.line_index + 1)
    return header if len(header.names) > 1 else header._replace(delimiter=_NO_DELIMITER)


def _parse(head: list[str], delimiter: str) -> Rows:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    rows = {}
    line_index = 0
    for cells in reader:
        rows[line_index] = cells
        line_index = reader.line_num
    return rows


def _lines_naming_a_field(tables: dict[str, Rows], known: Collection[str]) -> list[Header]:
    """Return each such line, split by the delimiter that yields the most known fields, and then the most cells."""
    row_starts = set.intersection(*map(set, tables.values()))  # Any other line lies inside a quoted cell.
    lines = []
    for line_index in sorted(row_starts):
        readings = [Header(line_index, delimiter, rows[line_index]) for delimiter, rows in tables.items()]
        best = max(readings, key=lambda line: (_count_known(line.names, known), len(line.names)))
        if _count_known(best.names, known):
            lines.append(best)
    return lines


def _count_known(cells: list[str], known: Collection[str]) -> int:
    return sum(name in known for name in set(map(tidy, cells)) if name)


def _is_data(line: Header, tables: dict[str, Rows], known: Collection[str]) -> bool:
    """Return whether the line is a row that happens to hold a field's name, such as `input` in a sentence."""
    for delimiter, rows in tables.items():
        if not _continues_table(rows, line.line_index):
            continue
        if delimiter == line.delimiter:
            # Below a row of as many cells, one known word is more likely a value than a name.
            if _count_known(line.names, known) == 1:
                return True
        elif len(rows[line.line_index]) > 1:
            return True
    return False


def _continues_table(rows: Rows, line_index: int) -> bool:
    widths_above = [len(cells) for index, cells in rows.items() if index < line_index and _has_several_values(cells)]
    width = len(rows[line_index])
    return width in widths_above or (width == 1 and len(widths_above) > 1)


def _fits_rows_below(line: Header, rows: Rows) -> bool:
    widths_below = {len(cells) for index, cells in rows.items() if index > line.line_index and cells}
    return len(line.names) > 1 and widths_below == {len(line.names)}


def _likely_names(head: list[str]) -> list[str]:
    """Return the cells to quote in the error for a header that names no known field."""
    rows = []
    for line in filter(str.strip, head[:5]):
        readings = [next(csv.reader([line], delimiter=delimiter)) for delimiter in DELIMITERS]
        rows.append(max(readings, key=len))
    if not rows:
        return []
    return next(filter(_has_several_values, rows), rows[0])


def _has_several_values(cells: list[str]) -> bool:
    return len(cells) - cells.count("") > 1
