"""JSON: an object a line, an array of objects, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from itertools import chain

from padless.config.options import ReadOptions
from padless.errors import cause
from padless.readers.record import Record, Unreadable, check_size, too_deep
from padless.readers.streams import gather
from padless.readers.text import lines

OPENS_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')
_SPANS_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")
_GAP = re.compile(r"[\s,\ufeff]*")
_SCANNER = json.JSONDecoder()
_LONGEST_WORD = len("-Infinity")  # A value cut off further from the end of the text is cut off inside a string.


def read_json(texts: Iterator[str], options: ReadOptions) -> Iterator[Record]:
    head = "".join(gather(texts, 4096))
    if _SPANS_LINES.match(head):
        yield from _values(chain([head], texts), options)
        return
    for number, line in lines(chain([head], texts), options):
        # Files that were joined by `cat` keep each one's byte-order mark.
        if (line := line.removeprefix("\ufeff")) and not line.isspace():
            yield Record(number, len(line), line)


def _values(texts: Iterator[str], options: ReadOptions) -> Iterator[Record]:
    """The standard parser finds where each value ends. Unlike a streaming parser, it thereby tells the line."""
    text, at, line, item, in_array, ended = "", 0, 1, 0, False, False
    while True:
        start = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
        elif at < len(text) and (end := _end(text, at, line, ended, options.max_depth)):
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
