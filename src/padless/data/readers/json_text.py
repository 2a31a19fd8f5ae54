"""JSON: a record a line, an array of records, indented ones one after another, or a table in one object."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice

from padless.config.options import ReadOptions
from padless.data.readers.frames import rows_of
from padless.data.readers.record import Record, Unreadable, check_size, too_deep
from padless.data.readers.streams import gather
from padless.data.readers.text import lines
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


def read_json(texts: Iterator[str], options: ReadOptions, known: Collection[str]) -> Iterator[Record]:
    """The first record tells whether bare strings stand for texts, or bare lists for messages."""
    head = "".join(gather(texts, 2**16))
    texts = chain([head], texts)
    arrays_are_chats = _opens_chat(head, known)
    if not _SPANS_LINES.match(head) or (arrays_are_chats and _ARRAY_ON_A_LINE.match(head)):
        records = _lines(texts, options)
    else:
        records = _values(texts, options, arrays_hold_records=not arrays_are_chats)

    first = list(islice(records, 1))
    opening = str(first[0].content) if first else ""
    if _OPENS_TABLE.match(opening) and not head.lstrip().startswith("["):
        first += islice(records, 1)
        if len(first) == 1:
            first = _rows(first[0], options, known)
    field = "text" if opening.startswith('"') else "messages" if _OPENS_OBJECTS.match(opening) else None
    for record in chain(first, records):
        yield record._replace(field=field) if field else record


def _opens_chat(head: str, known: Collection[str]) -> bool:
    """Whether the file begins with an array whose first object is a message, and no record."""
    opening = _OPENS_OBJECTS.match(head)
    if opening:
        with suppress(ValueError, RecursionError):
            first = _SCANNER.raw_decode(head, opening.end())[0]
            is_message = any(role in first and text in first and text not in known for role, text in _MESSAGE_FIELDS)
            return is_message and "text" not in first
    return False


def _rows(record: Record, options: ReadOptions, known: Collection[str]) -> list[Record]:
    """The rows of a file's only record, if that is a table. Otherwise the record itself."""
    with suppress(RecordError):  # It is raised again where the record is parsed.
        rows = rows_of(record.fields(options.max_depth), known)
        if rows is not None:
            return [Record(record.line, record.size // len(rows), row, item) for item, row in enumerate(rows, 1)]
    return [record]


def _lines(texts: Iterator[str], options: ReadOptions) -> Iterator[Record]:
    for number, line in lines(texts, options):
        line = line.removeprefix("\ufeff")  # Files that were joined by `cat` keep each one's byte-order mark.
        if line and not line.isspace():
            yield Record(number, len(line), line)


def _values(texts: Iterator[str], options: ReadOptions, *, arrays_hold_records: bool) -> Iterator[Record]:
    """The standard parser finds where each value ends. Unlike a streaming parser, it thereby tells the line."""
    text, at, line, item, in_array, ended = "", 0, 1, 0, False, False
    arrays = 0  # That have been opened.
    while True:
        start = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if arrays_hold_records and text.startswith("]" if in_array else "[", at):
            if not in_array:
                arrays += 1
            in_array, at = not in_array, at + 1
        elif at < len(text) and (end := _end(text, at, line, ended, options.max_depth)):
            if arrays > 1 and text[at] == '"':
                raise Unreadable(
                    "this is a second array of strings, so it is unclear what a record is. Write each record as an "
                    'object, such as {"text": "..."} or {"prompt": "...", "completion": "..."}.',
                    line,
                )
            item += 1
            yield Record(line, end - at, text[at:end], item)
            line, at = line + text.count("\n", at, end), end
        elif not ended:
            check_size(len(text) - at, line, options)
            more = "".join(gather(texts, max(1, (len(text) - at) // 2)))
            text, at, ended = text[at:] + more, 0, not more
        elif in_array:
            raise Unreadable("the JSON array is never closed, so the file is cut off. Fetch or save it again.", line)
        else:
            return


def _end(text: str, at: int, line: int, ended: bool, max_depth: int) -> int | None:
    """Where the value at `at` ends, or None if more text is needed to tell."""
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
