"""CoNLL: a word a line with its tags in columns, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from padless.config.options import ReadOptions
from padless.data.readers.decoding import BYTE_ORDER_MARK, TextFile
from padless.data.readers.record import Record, check_size, tidy
from padless.errors import RecordError

COMMENTS = "comments, headers and -DOCSTART- lines, left out"
WORD_FIELDS = ("tokens", "words")
TAG_FIELDS = ("ner_tags", "tags", "labels", "label")

_UNIVERSAL = ("id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")  # CoNLL-U's columns.
# Of a header, the first that it has is taken.
_WORD_HEADINGS = (*WORD_FIELDS, "word", "token", "form", "text")
_TAG_HEADINGS = (*TAG_FIELDS, "ner_tag", "ner", "entity", "tag", "upos", "pos")
_SENTENCE_HEADINGS = ("sentence_id", "sent_id", "sentence #", "sentence")
_METADATA = re.compile(r"# [\w .-]+ = |# id |# new(doc|par)\b")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # The number of a contraction or an empty node, in CoNLL-U.
_SAMPLE_LINES = 1000

Row = tuple[int, list[str]]  # A line's number and its cells.


@dataclass(frozen=True)
class _Layout:
    has_tabs: bool
    width: int = 0
    is_numbered: bool = False  # Whether the first column counts the words of each sentence.
    header: tuple[str, ...] = ()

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
        first = tuple(map(tidy, rows[0])) if rows else ()
        is_header = len(first) == width and _find(_WORD_HEADINGS, first) and _find(_TAG_HEADINGS, first)
        return _Layout(splitter.has_tabs, width, is_numbered and len(numbers) > 1, first if is_header else ())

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

    def begins_sentence(self, cells: list[str], first_cells: list[str]) -> bool:
        """Return whether a column that names the sentences has another name here than in a sentence's first row."""
        heading = _find(_SENTENCE_HEADINGS, self.header)
        if not heading or not len(cells) == len(first_cells) == self.width:
            return False
        column = self.header.index(heading)
        return cells[column] not in ("", first_cells[column])

    def fields(self, rows: list[Row]) -> dict[str, Any]:
        """Return the words and their tags, which are the last column's unless a header or CoNLL-U names another."""
        columns = [list(column) for column in zip(*(cells for _, cells in rows), strict=True)]
        names = self.header or (_UNIVERSAL if self.is_numbered and self.width == len(_UNIVERSAL) else ())
        if names:
            fields = dict(zip(names, columns, strict=True))
            words = fields[_find(_WORD_HEADINGS, names)]
            return fields | {"tokens": words, "tags": fields[_find(_TAG_HEADINGS, names)]}
        first = 1 if self.is_numbered else 0
        fields = {str(number + 1): columns[number] for number in range(first + 1, self.width)}
        if fields:
            fields["tags"] = columns[-1]
        return {"tokens": columns[first]} | fields


def _find(headings: Sequence[str], names: Collection[str]) -> str:
    """Return the first of the headings that is among the names, or an empty text."""
    return next((heading for heading in headings if heading in names), "")


def is_table(start: str, known: Collection[str]) -> bool:
    """Return whether a TSV file has a sentence in each row, below a header, and so is no CoNLL."""
    header, *rows = (line.split("\t") for line in start.strip().split("\n")[:_SAMPLE_LINES])
    if sum(tidy(name) in known for name in header) < 2:
        return False
    return any(" " in row[-1].strip() or row[-1].startswith(("[", '"[')) for row in rows)


def read_conll(text: TextFile, options: ReadOptions, notes: Counter[str]) -> Iterator[Record]:
    """Yield a record for each sentence. Beside `tokens` and `tags`, it has each column under its name or number."""
    layout = _Layout.of(text.start)
    rows: list[Row] = []
    size = 0
    for number, line in text.lines():
        line = line.removeprefix(BYTE_ORDER_MARK)
        cells = layout.cells(line)
        is_blank = not line.strip()
        if rows and (is_blank or layout.begins_sentence(cells, rows[0][1])):
            yield _record(rows, size, layout)
            rows = []
            size = 0
        if is_blank:
            continue
        is_header = layout.header and tuple(map(tidy, cells)) == layout.header
        if is_header or (not rows and (cells[0] == "-DOCSTART-" or layout.is_comment(line))):
            notes[COMMENTS] += 1
        elif not (layout.is_numbered and _NO_WORD.fullmatch(cells[0])):
            rows.append((number, cells))
            size += len(line)
            check_size(size, rows[0][0], options)
    if rows:
        yield _record(rows, size, layout)


def _record(rows: list[Row], size: int, layout: _Layout) -> Record:
    for number, cells in rows:
        if len(cells) != layout.width:
            delimiter = "a tab" if layout.has_tabs else "a space"
            fault = (
                f"most lines have {layout.width} columns, and this one has {len(cells)}. Write one word a line, with "
                f"{delimiter} before each tag, and a blank line after each sentence"
            )
            return Record(number, size, RecordError(fault))
    return Record(rows[0][0], size, layout.fields(rows))
