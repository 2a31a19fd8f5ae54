"""CoNLL: a word a line with its tags in columns, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from padless.config.options import ReadOptions
from padless.data.readers.decoding import BYTE_ORDER_MARK, TextFile
from padless.data.readers.record import Record, check_size, tidy
from padless.errors import RecordError

COMMENTS = "comments, headers and -DOCSTART- lines, left out"
WORD_FIELDS = ("tokens", "words")
TAG_FIELDS = ("ner_tags", "tags", "labels", "label")

_UNIVERSAL = ("id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")  # CoNLL-U's columns.
_WORD_HEADINGS = {*WORD_FIELDS, "word", "token", "form", "text"}
_TAG_HEADINGS = {*TAG_FIELDS, "tag", "ner", "ner_tag", "pos", "entity"}
_METADATA = re.compile(r"# [\w .-]+ = |# id |# new(doc|par)\b")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # The number of a contraction or an empty node, in CoNLL-U.
_SAMPLE_LINES = 1000

Row = tuple[int, list[str]]  # A line's number and its cells.


@dataclass(frozen=True)
class _Layout:
    has_tabs: bool
    width: int = 0
    is_numbered: bool = False  # Whether the first column counts the words of each sentence.

    @staticmethod
    def of(start: str) -> "_Layout":
        """Return the layout that most of a file's first lines have."""
        lines = [line for line in start.split("\n")[:_SAMPLE_LINES] if line.strip() and not line.startswith("#")]
        splitter = _Layout(has_tabs=2 * sum("\t" in line.rstrip() for line in lines) > len(lines))
        rows = [splitter.cells(line) for line in lines]
        widths = Counter(map(len, rows))
        width = max(widths, key=lambda width: (widths[width], width), default=2)
        numbers = [cells[0] for cells in rows if cells[0].isdecimal() or _NO_WORD.fullmatch(cells[0])]
        is_numbered = width > 2 and numbers[:1] in (["0"], ["1"], ["1-2"], ["1-3"]) and len(numbers) >= len(rows) - 1
        return _Layout(splitter.has_tabs, width, is_numbered and len(numbers) > 1)

    def cells(self, line: str) -> list[str]:
        """Only ASCII's white space divides them, as a word may be any other."""
        if self.has_tabs:
            return [cell.strip(" ") for cell in line.rstrip(" \t").split("\t")]
        return re.split("[ \t]+", line.strip(" \t"))

    def is_comment(self, line: str) -> bool:
        """A word may begin with #, or be one."""
        if not line.startswith("#"):
            return False
        cells = self.cells(line)
        is_no_row = len(cells) != self.width and line.split()[0].strip("#") == ""
        return self.is_numbered or is_no_row or bool(_METADATA.match(line))

    def fields(self, rows: list[Row]) -> dict[str, Any]:
        """Return the words and their tags, which are the last column's, or in CoNLL-U the universal parts of speech."""
        columns = [list(column) for column in zip(*(cells for _, cells in rows), strict=True)]
        words = 1 if self.is_numbered else 0
        is_universal = self.is_numbered and self.width == len(_UNIVERSAL)
        tags = _UNIVERSAL.index("upos") if is_universal else self.width - 1
        fields = {"tokens": columns[words]}
        for number in range(words + 1, self.width):
            fields[_UNIVERSAL[number] if is_universal else str(number + 1)] = columns[number]
        return fields | {"tags": columns[tags]} if tags > words else fields


def is_table(start: str, known: Collection[str]) -> bool:
    """Return whether a TSV file has a sentence in each row, below a header, and so is no CoNLL."""
    header, *rows = (line.split("\t") for line in start.strip().split("\n")[:_SAMPLE_LINES])
    if sum(tidy(name) in known for name in header) < 2:
        return False
    return any(" " in row[-1].strip() or row[-1].startswith(("[", '"[')) for row in rows)


def read_conll(text: TextFile, options: ReadOptions, notes: Counter[str]) -> Iterator[Record]:
    """Yield a record for each sentence. Beside `tokens` and `tags`, it has each column under its number or name."""
    layout = _Layout.of(text.start)
    lines = ((number, line.removeprefix(BYTE_ORDER_MARK)) for number, line in text.lines())
    is_first_row = True
    for is_filled, sentence in groupby(lines, key=lambda numbered: bool(numbered[1].strip())):
        if not is_filled:
            continue
        rows: list[Row] = []
        size = 0
        for number, line in sentence:
            cells = layout.cells(line)
            if not rows and (cells[0] == "-DOCSTART-" or layout.is_comment(line)):
                notes[COMMENTS] += 1
                continue
            if is_first_row and _is_header(cells):
                notes[COMMENTS] += 1
            elif not (layout.is_numbered and _NO_WORD.fullmatch(cells[0])):
                rows.append((number, cells))
                size += len(line)
                check_size(size, rows[0][0], options)
            is_first_row = False
        if rows:
            yield _record(rows, size, layout)


def _is_header(cells: list[str]) -> bool:
    names = [*map(tidy, cells)]
    return not _WORD_HEADINGS.isdisjoint(names[:2]) and not _TAG_HEADINGS.isdisjoint(names[1:])


def _record(rows: list[Row], size: int, layout: _Layout) -> Record:
    for number, cells in rows:
        if len(cells) != layout.width:
            delimiter = "a tab" if layout.has_tabs else "a space"
            fault = (
                f"this line has {len(cells)} columns, and most have {layout.width}. Write one word a line, with "
                f"{delimiter} before each tag, and a blank line after each sentence"
            )
            return Record(number, size, RecordError(fault))
    return Record(rows[0][0], size, layout.fields(rows))
