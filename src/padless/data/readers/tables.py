"""CSV and TSV. Every cell stays text."""

import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any

from padless.config.options import ReadOptions
from padless.data.readers.headers import DELIMITERS, find_header
from padless.data.readers.record import MB, Record, Unreadable, check_size
from padless.data.readers.text import lines
from padless.errors import RecordError
from padless.files.own_csv import csv

TITLE_LINES = "lines above a header, left out"
REPEATED_HEADERS = "repeated headers, left out"
SPACED = "tables in which the space after each delimiter was left out"
JOINED = "rows in which a quote joins lines that could each be a row"
HEADER_WITHIN = 30
_CR = "\ud800"  # Stands for a CR, which `csv` would take for a line end. Decoded text holds no lone surrogate.
_QUOTES = 'Double each " inside a quoted cell, pass --literal-quotes if no cell is quoted'


class _Text:
    """A table's text in chunks, which can look ahead for the end of a quoted cell.

    `csv` takes four bytes a character, so a quote that is never closed must not reach it.
    """

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._ahead: deque[str] = deque()
        self._current = ""

    def __iter__(self) -> Iterator[str]:
        for chunk in self._chunks:
            self._ahead.append(chunk)
            while self._ahead:
                self._current = self._ahead.popleft()
                yield self._current

    def has_quote_within(self, size: int) -> bool:
        """Whether a quote that is not doubled comes in about the next `size` characters."""
        if any(map(_has_lone_quote, (self._current, *self._ahead))):
            return True
        for chunk in self._chunks:
            self._ahead.append(chunk)
            size -= len(chunk)
            if _has_lone_quote(chunk) or size < 0:
                return size >= 0
        return False


def _has_lone_quote(text: str) -> bool:
    return '"' in text.replace('""', "")


def read_table(
    chunks: Iterator[str], options: ReadOptions, known: Collection[str], notes: Counter[str]
) -> Iterator[Record]:
    text = _Text(chunks)
    texts = (line.removeprefix("\ufeff").replace("\r", _CR) for _, line in lines(text, options))
    head = list(islice(texts, HEADER_WITHIN))
    if not any(map(str.strip, head)):
        head += islice(filter(str.strip, texts), 1)
        if not any(map(str.strip, head)):
            return
    if _CR in head[0].strip(_CR):
        raise Unreadable("its rows end in a lone CR, which ends no line in a file that has LFs. Save it with LF.", 1)
    place, delimiter, names = find_header(head, known)
    # `a, b` as people type it. One cell with no space before it shows that the spaces belong to the text.
    typed = [head[place], *(re.sub('"[^"]*"', " ", line) for line in head[place + 1 :] if delimiter in line)]
    spaced = len(typed) > 1 and all(line.count(delimiter) == line.count(delimiter + " ") for line in typed)
    notes[SPACED] += spaced
    notes[TITLE_LINES] += sum(bool(line.strip(DELIMITERS + " ")) for line in head[:place])

    taken: list[str] = []  # The lines of the row that is being read,
    first, size = place + 2, 0  # its first line, and its size.

    def fed() -> Iterator[str]:
        nonlocal size
        for line in chain(head[place + 1 :], texts):
            taken.append(line)
            megabytes_before = size // MB
            size += len(line) + 1
            check_size(size, first, options)
            is_long_cell = len(taken) > HEADER_WITHIN and size // MB > megabytes_before
            if is_long_cell and not text.has_quote_within(options.max_record_mb * MB):
                raise Unreadable(
                    f"a quote opens here and is not closed within {options.max_record_mb} MB. {_QUOTES}, or raise "
                    "--max-record-mb.",
                    first,
                )
            yield line + "\n"

    quoting: Any = csv.QUOTE_NONE if options.literal_quotes else csv.QUOTE_MINIMAL
    rows = csv.reader(fed(), delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
    needed = max(column for column, name in enumerate(names, 1) if name.strip())
    while True:
        first, size = first + len(taken), 0
        taken.clear()
        try:
            cells = next(rows, None)
        except csv.Error:
            if len(taken) > 1:
                raise Unreadable(
                    f"a quote opens here and is not closed as a cell should be. {_QUOTES}.", first
                ) from None
            yield Record(first, size, RecordError(f"a quote here does not enclose a whole cell. {_QUOTES}"))
            continue
        if cells is None:
            return
        joins = len(taken) > 1 and all(line.count(delimiter) == len(names) - 1 for line in taken)
        notes[JOINED] += joins and len(names) > 1
        if joins and delimiter == "\t":
            raise Unreadable(
                f"a quote joins {len(taken)} lines that could each be a row. If they are, pass --literal-quotes; "
                "if not, save the file as CSV.",
                first,
            )
        if len(names) > 1 and cells == names:
            notes[REPEATED_HEADERS] += 1
        elif len(taken) > 1 or taken[0].strip():
            yield Record(first, size, _row(cells, names, needed, len(taken)))


def _row(cells: list[str], names: list[str], needed: int, line_count: int) -> dict[str, str] | RecordError:
    if any(map(str.strip, cells)) and (len(cells) < needed or any(map(str.strip, cells[needed:]))):
        span = f", over {line_count} lines," if line_count > 1 else ""
        return RecordError(
            f"this row{span} has {len(cells)} cells, and the header has {needed}. "
            "Put quotes around each cell that holds the delimiter or a line end"
        )
    filled = chain(cells, [""] * needed)
    return {name: cell.replace(_CR, "\r") for name, cell in zip(names, filled, strict=False) if name.strip()}
