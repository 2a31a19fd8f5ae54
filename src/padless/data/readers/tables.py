"""CSV and TSV. Every cell stays text."""

import io
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from itertools import chain, islice

from padless.config.options import ReadOptions
from padless.data.readers.decoding import BYTE_ORDER_MARK, TextFile
from padless.data.readers.headers import DELIMITERS, find_header
from padless.data.readers.record import MB, Record, Unreadable, check_size
from padless.data.readers.streams import CHUNK, gather
from padless.errors import RecordError
from padless.files.own_csv import csv

TITLE_LINES = "lines above a header, left out"
REPEATED_HEADERS = "repeated headers, left out"
SPACED = "tables in which the space after each delimiter was left out"
JOINED = "rows in which a quote joins lines that could each be a row"
HEADER_WITHIN = 30  # Lines.
_CR = "\ud800"  # Stands for a CR, which `csv` would take for a line end. Decoded text holds no lone surrogate.
_QUOTES = 'Double each " inside a quoted cell, pass --literal-quotes if no cell is quoted'


def read_table(text: TextFile, options: ReadOptions, known: Collection[str], notes: Counter[str]) -> Iterator[Record]:
    """Yield a record for each row below the header, and count in `notes` what was left out or is doubtful."""
    lines = (line.removeprefix(BYTE_ORDER_MARK).replace("\r", _CR) for _, line in text.lines())
    head = list(islice(lines, HEADER_WITHIN))
    if not any(map(str.strip, head)):
        head += islice(filter(str.strip, lines), 1)
        if not any(map(str.strip, head)):
            return
    if _CR in head[0].strip(_CR):
        raise Unreadable("its rows end in a lone CR, which ends no line in a file that has LFs. Save it with LF.", 1)

    header_index, delimiter, names = find_header(head, known)
    first_rows = head[header_index + 1 :]
    is_spaced = _has_space_after_each_delimiter(head[header_index], first_rows, delimiter)
    if is_spaced:
        notes[SPACED] += 1
    notes[TITLE_LINES] += sum(1 for line in head[:header_index] if line.strip(DELIMITERS + " "))

    row = _RowLines(chain(first_rows, lines), header_index + 2, options)
    quoting = csv.QUOTE_NONE if options.literal_quotes else csv.QUOTE_MINIMAL
    reader = csv.reader(row, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True)
    width = max(column for column, name in enumerate(names, 1) if name.strip())
    while True:
        row.start_next()
        try:
            cells = next(reader, None)
        except csv.Error:
            if len(row.lines) > 1:
                message = f"a quote opens here and is not closed as a cell should be. {_QUOTES}."
                raise Unreadable(message, row.line_number) from None
            error = RecordError(f"a quote here does not enclose a whole cell. {_QUOTES}")
            yield Record(row.line_number, row.size, error)
            continue
        if cells is None:
            return
        if len(row.lines) > 1:
            _check_joined_lines(row, delimiter, len(names), notes)
        if len(names) > 1 and cells == names:
            notes[REPEATED_HEADERS] += 1
        elif len(row.lines) > 1 or row.lines[0].strip():
            yield Record(row.line_number, row.size, _fields(cells, names, width, len(row.lines)))


class _RowLines:
    """Feeds lines to `csv.reader`, and keeps those of the row that it is reading.

    `csv` takes four bytes a character, so a quote that is never closed is found by looking ahead, and not by parsing.
    """

    def __init__(self, lines: Iterator[str], line_number: int, options: ReadOptions) -> None:
        self.lines: list[str] = []
        self.line_number = line_number  # Of the row's first line.
        self.size = 0
        self._options = options
        self._unread = (line + "\n" for line in lines)
        self._ahead: deque[str] = deque()  # Chunks of the lines that have been looked ahead at.
        self._current = ""  # The line or chunk that is being fed.

    def start_next(self) -> None:
        self.line_number += len(self.lines)
        self.size = 0
        self.lines.clear()

    def __iter__(self) -> Iterator[str]:
        for line in self._all_lines():
            self.lines.append(line)
            megabytes_before = self.size // MB
            self.size += len(line)
            check_size(self.size, self.line_number, self._options)
            is_long_cell = len(self.lines) > HEADER_WITHIN and self.size // MB > megabytes_before
            if is_long_cell and not self._is_closed_in_time():
                raise Unreadable(
                    f"a quote opens here and is not closed within {self._options.max_record_mb} MB. {_QUOTES}, or "
                    "raise --max-record-mb.",
                    self.line_number,
                )
            yield line

    def _all_lines(self) -> Iterator[str]:
        for line in self._unread:
            self._current = line
            yield line
            while self._ahead:
                self._current = self._ahead.popleft()
                yield from io.StringIO(self._current, newline="\n")

    def _is_closed_in_time(self) -> bool:
        """Return whether a quote that is not doubled comes within about the largest size of a record."""
        if any(map(_has_lone_quote, (self._current, *self._ahead))):
            return True
        remaining = self._options.max_record_mb * MB
        while chunk := "".join(gather(self._unread, CHUNK)):
            self._ahead.append(chunk)
            remaining -= len(chunk)
            if remaining < 0:
                return False
            if _has_lone_quote(chunk):
                return True
        return False


def _has_lone_quote(text: str) -> bool:
    return '"' in text.replace('""', "")


def _has_space_after_each_delimiter(header: str, rows: list[str], delimiter: str) -> bool:
    """Return whether the table is typed as `a, b`. One cell with no space before it shows that spaces are text."""
    unquoted = [re.sub('"[^"]*"', " ", row) for row in rows if delimiter in row]
    if not unquoted:
        return False
    return all(line.count(delimiter) == line.count(delimiter + " ") for line in (header, *unquoted))


def _check_joined_lines(row: _RowLines, delimiter: str, columns: int, notes: Counter[str]) -> None:
    """Note a row whose lines could each be a row. In TSV, where a quote is often text, refuse it."""
    if columns == 1 or any(line.count(delimiter) != columns - 1 for line in row.lines):
        return
    notes[JOINED] += 1
    if delimiter == "\t":
        raise Unreadable(
            f"a quote joins {len(row.lines)} lines that could each be a row. If they are, pass --literal-quotes; "
            "if not, save the file as CSV.",
            row.line_number,
        )


def _fields(cells: list[str], names: list[str], width: int, line_count: int) -> dict[str, str] | RecordError:
    """Return a row's cells by name. `width` counts the columns up to the last that has a name."""
    if any(map(str.strip, cells)) and (len(cells) < width or any(map(str.strip, cells[width:]))):
        span = f", over {line_count} lines," if line_count > 1 else ""
        return RecordError(
            f"this row{span} has {len(cells)} cells, and the header has {width}. "
            "Put quotes around each cell that holds the delimiter or a line end"
        )
    padded = chain(cells, [""] * width)
    return {name: cell.replace(_CR, "\r") for name, cell in zip(names, padded, strict=False) if name.strip()}
