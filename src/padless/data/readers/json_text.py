"""JSON: a record a line, an array of records, indented ones one after another, or a table in one object."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice

from padless.config.options import ReadOptions
from padless.data.readers.decoding import BYTE_ORDER_MARK, TextFile
from padless.data.readers.frames import rows_of
from padless.data.readers.record import Record, Unreadable, check_size, too_deep
from padless.data.readers.streams import gather
from padless.errors import RecordError, cause

OPENS_RECORDS = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
_OPENS_OBJECTS = re.compile(r"\s*(\[\s*)(?=\{)")
_OPENS_TABLE = re.compile(r'\{\s*"[^"]*"\s*:\s*[\[{]')
_SPANS_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")
_ARRAY_ON_A_LINE = re.compile(r"\s*\[[^\n]*\][ \t]*\n")
_GAP = re.compile(r"[\s,\ufeff]*")
_SCANNER = json.JSONDecoder()
_LONGEST_WORD = len("-Infinity")  # A value cut off further from the end of the text is cut off inside a string.
_MESSAGE_FIELDS = (("role", "content"), ("from", "value"))


def read_json(text: TextFile, options: ReadOptions, known: Collection[str]) -> Iterator[Record]:
    """Yield the records unparsed. The first tells whether bare strings stand for texts, or bare lists for messages."""
    arrays_are_chats = _opens_chat(text.start, known)
    if not _SPANS_LINES.match(text.start) or (arrays_are_chats and _ARRAY_ON_A_LINE.match(text.start)):
        records = _lines(text)
    else:
        records = _values(text.chunks(), options, arrays_hold_records=not arrays_are_chats)

    first = list(islice(records, 1))
    opening = str(first[0].content) if first else ""
    if _OPENS_TABLE.match(opening) and not text.start.lstrip().startswith("["):
        first += islice(records, 1)
        if len(first) == 1:
            first = _rows(first[0], options, known)
    field = _bare_field(opening)
    for record in chain(first, records):
        yield record._replace(field=field) if field else record


def _bare_field(first_record: str) -> str | None:
    """Return the field that a record which is no object stands for, if the file's first record is such a one."""
    if first_record.startswith('"'):
        return "text"
    if _OPENS_OBJECTS.match(first_record):
        return "messages"
    return None


def _opens_chat(head: str, known: Collection[str]) -> bool:
    """Return whether the file begins with an array whose first object is a message, and no record."""
    opening = _OPENS_OBJECTS.match(head)
    if opening:
        with suppress(ValueError, RecursionError):
            first = _SCANNER.raw_decode(head, opening.end())[0]
            is_message = any(role in first and text in first and text not in known for role, text in _MESSAGE_FIELDS)
            return is_message and "text" not in first
    return False


def _rows(record: Record, options: ReadOptions, known: Collection[str]) -> list[Record]:
    """Return the rows of a file's only record if that is a table, and else the record itself."""
    with suppress(RecordError):  # It is raised again where the record is parsed.
        rows = rows_of(record.fields(options.max_depth), known)
        if rows is not None:
            return [Record(record.line, record.size // len(rows), row, item) for item, row in enumerate(rows, 1)]
    return [record]


def _lines(text: TextFile) -> Iterator[Record]:
    for number, line in text.lines():
        line = line.removeprefix(BYTE_ORDER_MARK)
        if line and not line.isspace():
            yield Record(number, len(line), line)


def _values(chunks: Iterator[str], options: ReadOptions, *, arrays_hold_records: bool) -> Iterator[Record]:
    """Yield each top-level value, or each item of a top-level array.

    The standard parser finds where each value ends. Unlike a streaming parser, it thereby tells the line.
    """
    text = ""
    at = 0  # How much of `text` has been consumed.
    line = 1
    item = 0
    arrays_opened = 0
    in_array = False
    ended = False  # Whether `text` reaches the end of the file.
    while True:
        start = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        at = start
        if arrays_hold_records and text.startswith("]" if in_array else "[", at):
            if not in_array:
                arrays_opened += 1
            in_array = not in_array
            at += 1
            continue
        end = _end(text, at, line, ended, options.max_depth) if at < len(text) else None
        if end:
            if arrays_opened > 1 and text[at] == '"':
                raise Unreadable(
                    "this is a second array of strings, so it is unclear what a record is. Write each record as an "
                    'object, such as {"text": "..."} or {"prompt": "...", "completion": "..."}.',
                    line,
                )
            item += 1
            yield Record(line, end - at, text[at:end], item)
            line += text.count("\n", at, end)
            at = end
        elif not ended:
            check_size(len(text) - at, line, options)
            # Growing by half keeps the repeated parsing of a long value linear.
            more = "".join(gather(chunks, max(1, (len(text) - at) // 2)))
            text = text[at:] + more
            at = 0
            ended = not more
        elif in_array:
            raise Unreadable("the JSON array is never closed, so the file is cut off. Fetch or save it again.", line)
        else:
            return


def _end(text: str, at: int, line: int, ended: bool, max_depth: int) -> int | None:
    """Return where the value at `at` ends, or None if more text is needed to tell."""
    try:
        end = _SCANNER.raw_decode(text, at)[1]
    except json.JSONDecodeError as error:
        if not ended and (error.pos >= len(text) - _LONGEST_WORD or error.msg.startswith("Unterminated string")):
            return None
        raise Unreadable(
            f"this is not JSON ({error.msg.removesuffix(' at')} at {text[error.pos : error.pos + 20]!r}), and no "
            "record after it can be found. Mend it.",
            line + text.count("\n", at, error.pos),
        ) from None
    except RecursionError:
        raise Unreadable(f"{too_deep(max_depth)}, or remove it.", line) from None
    except ValueError as error:
        raise Unreadable(f"this record cannot be read ({cause(error)}). Simplify it.", line) from None
    return end if ended or end < len(text) - _LONGEST_WORD else None
