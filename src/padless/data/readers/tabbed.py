"""Sentence pairs with a tab in each line. Unlike other tables, they may lack a header, and a quote is mostly text."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain, islice

from padless.config.options import ReadOptions
from padless.data.readers.decoding import BYTE_ORDER_MARK
from padless.data.readers.languages import language_columns, may_be_a_language
from padless.data.readers.parallel import side_names
from padless.data.readers.record import Record, Unreadable, tidy
from padless.data.readers.tables import HEADER_WITHIN, REPEATED_HEADERS, TITLE_LINES
from padless.errors import RecordError
from padless.files.own_csv import csv

Line = tuple[int, str]

# Sentences begin with quotes, so those are text unless they are doubled inside, as a spreadsheet writes them.
_QUOTED = re.compile(r'"[^"]*(""[^"]*)+"')
_ALWAYS_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
_LEFT_OPEN = re.compile(r'"[^"]*(""[^"]*)*')
_NUMBER = re.compile(r'"?[-+]?\d+([.,]\d+)?(e[-+]?\d+)?"?', re.I)
_MOST_LINES = 100  # Of a row with line breaks inside quotes.


def read_pairs(lines: Iterator[Line], options: ReadOptions, notes: Counter[str]) -> Iterator[Record]:
    """Yield a record for each pair, with the header's names or else "source" and "target"."""
    lines = ((number, line.removeprefix(BYTE_ORDER_MARK)) for number, line in lines)
    head = list(islice(lines, HEADER_WITHIN))
    sides = [set(names) for names in side_names(options)]
    header_index = _find_header(head, sides, options)
    if header_index is None:
        header = None
        names = _unnamed_columns(head)
        sample = head
    else:
        notes[TITLE_LINES] += sum(1 for _, line in head[:header_index] if line.strip())
        header = head[header_index][1]
        names = _words(header.rstrip())
        sample = [head[header_index]]
        head = head[header_index + 1 :]
    # Where every cell is in quotes, a program put them there.
    first_cells = (cell for _, line in sample if line.strip() for cell in line.split("\t"))
    quoted = _ALWAYS_QUOTED if all(map(_ALWAYS_QUOTED.fullmatch, first_cells)) else _QUOTED

    ahead = deque(head)
    for number, line in _draining(ahead, lines):
        if line == header:
            notes[REPEATED_HEADERS] += 1
        elif header is None and _names_sides(line, sides):
            raise Unreadable("this is a header, and lines above it were read as pairs. Remove those.", number)
        elif line.strip():
            cells = line.split("\t")
            if '"' in line and not options.literal_quotes:
                unquoted = [cell[1:-1].replace('""', '"') if quoted.fullmatch(cell) else cell for cell in cells]
                cells = _with_quoted_breaks(line, ahead, lines, len(names)) or unquoted
            yield Record(number, max(len(line), sum(map(len, cells))), _row(cells, names))


def _draining(ahead: deque[Line], lines: Iterator[Line]) -> Iterator[Line]:
    """Yield the lines, with those that have been looked ahead at first."""
    while True:
        line = ahead.popleft() if ahead else next(lines, None)
        if line is None:
            return
        yield line


def _words(line: str) -> list[str]:
    return [tidy(cell.strip('"')) for cell in line.split("\t")]


def _names_sides(line: str, sides: list[set[str]]) -> bool:
    words = set(_words(line))
    return any(names <= words for names in sides)


def _find_header(head: list[Line], sides: list[set[str]], options: ReadOptions) -> int | None:
    """Return the index of the first line that names both sides, or else two languages. Lines above it are a title."""
    for index, (_, line) in enumerate(head):
        if _names_sides(line, sides):
            return index
    widths_above = set()
    for index, (number, line) in enumerate(head):
        words = [word for word in _words(line) if word]
        if len(words) in widths_above:  # Below a pair, `my` and `mon` are a pair too.
            continue
        widths_above.add(len(words))
        languages = set(language_columns(words, options))
        if len(languages) > 1:
            return index
        if languages and sum(map(may_be_a_language, set(words))) > 1:
            raise Unreadable(
                "this line could be a header or a pair. If it is the header, name its two languages with --source-lang "
                'and --target-lang; if not, begin the file with the header "source", tab, "target".',
                number,
            )
    return None


def _unnamed_columns(head: list[Line]) -> list[str]:
    """Return the names of the columns: source and target, among any that hold only numbers, such as ids."""
    rows = [line.rstrip().split("\t") for _, line in head if line.strip()]
    names = [f"column {number}" for number in range(1, 1 + min(map(len, rows), default=0))]
    texts = [column for column in range(len(names)) if not all(_NUMBER.fullmatch(row[column]) for row in rows)]
    if len(texts) != 2:
        return ["source", "target"]
    names[texts[0]] = "source"
    names[texts[1]] = "target"
    return names


def _with_quoted_breaks(line: str, ahead: deque[Line], lines: Iterator[Line], width: int) -> list[str] | None:
    """Return the cells, if only quotes around a tab or a line break make this a row. Its further lines are taken."""
    cells = line.split("\t")
    if len(cells) <= width and not _LEFT_OPEN.fullmatch(cells[-1]):
        return None
    ahead.extend(islice(lines, max(0, _MOST_LINES - len(ahead))))
    texts = chain([line], (text for _, text in ahead))
    reader = csv.reader((f"{text}\n" for text in texts), delimiter="\t", strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return None
    # A tab in a cell of several lines means that the quotes are text, in two different pairs.
    if len(cells) != width or (reader.line_num > 1 and any("\t" in cell for cell in cells)):
        return None
    for _ in range(reader.line_num - 1):
        ahead.popleft()
    return cells


def _row(cells: list[str], names: list[str]) -> dict[str, str] | RecordError:
    if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
        return RecordError(
            f"this line has {len(cells) - 1} tabs, not {len(names) - 1}. Give source, tab and target; a header that "
            'names "source" and "target" among the columns; or two files with --source and --target'
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}
