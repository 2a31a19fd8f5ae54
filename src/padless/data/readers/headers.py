"""Which of a table's first lines is its header, and which delimiter it has."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from padless.data.readers.record import Unreadable, tidy, unknown_shape
from padless.files.own_csv import csv

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud801"  # Parts no cells, since decoded text holds no lone surrogate.


class _Line(NamedTuple):
    place: int
    delimiter: str
    cells: list[str]
    named: int  # The fields that we look for among its cells.


def find_header(head: list[str], known: Collection[str]) -> tuple[int, str, list[str]]:
    """Its place, delimiter and cells. It is the first line that names a field and is no row of a table above it."""
    tables = {delimiter: _rows(head, delimiter) for delimiter in DELIMITERS}

    def is_row(place: int, delimiter: str) -> bool:
        above = [len(cells) for at, cells in tables[delimiter].items() if at < place and sum(map(bool, cells)) > 1]
        width = len(tables[delimiter][place])
        return width in above or (width == 1 and len(above) > 1)

    sure: list[_Line] = []
    doubtful: list[_Line] = []
    for place in sorted(set.intersection(*map(set, tables.values()))):  # Any other line lies inside a quoted cell.
        lines = [
            _Line(place, d, rows[place], sum(name in known for name in {*map(tidy, rows[place])} if name))
            for d, rows in tables.items()
        ]
        if (line := max(lines, key=lambda line: (line.named, len(line.cells)))).named:
            rows_of = [d for d in DELIMITERS if is_row(place, d) and (d == line.delimiter or len(tables[d][place]) > 1)]
            # Below a row of as many cells, one known word is more likely a value than a name.
            is_name = not rows_of or (rows_of == [line.delimiter] and line.named > 1)
            (sure if is_name else doubtful).append(line)
    if not sure:
        widest = ((next(csv.reader([line], delimiter=d)) for d in DELIMITERS) for line in head[:5] if line.strip())
        firsts = [max(rows, key=len) for rows in widest] or [[]]
        names = next((row for row in firsts if sum(map(bool, row)) > 1), firsts[0])
        title = f" If line {doubtful[0].place + 1} is the header, delete the title above it." if doubtful else ""
        raise Unreadable(f"{unknown_shape(names)}; the file needs a header that names them.{title}", 1)

    def heads_the_rest(line: _Line) -> bool:
        widths = {len(cells) for at, cells in tables[line.delimiter].items() if at > line.place and cells}
        return len(line.cells) > 1 and widths == {len(line.cells)}

    # One word on a line may be a title, such as Text, or the header of a single column.
    header = sure[0] if len(sure[0].cells) > 1 else next(filter(heads_the_rest, sure), sure[0])
    if twice := [name for name, count in Counter(map(tidy, header.cells)).items() if count > 1 and name in known]:
        raise Unreadable(f'two columns are named "{twice[0]}". Rename one.', header.place + 1)
    return header.place, header.delimiter if len(header.cells) > 1 else _NO_DELIMITER, header.cells


def _rows(head: list[str], delimiter: str) -> dict[int, list[str]]:
    """By the line on which each begins."""
    reader, rows, place = csv.reader(head, delimiter=delimiter, skipinitialspace=True), {}, 0
    for cells in reader:
        rows[place], place = cells, reader.line_num
    return rows
