"""Bytes to text with LF line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

import webencodings

from padless.config.options import ReadOptions
from padless.data.readers.record import MB, Unreadable, too_large
from padless.data.readers.streams import CHUNK, ChunkFile, gather
from padless.errors import cause

BYTE_ORDER_MARK = "\ufeff"  # Files that were joined by `cat` keep each one's, at the start of a line.
_START_BYTES = 2**18
_PART_LENGTH = 1024  # Characters of a line that are read at once,
_PARTS_IN_CHUNK = 512  # and how many such parts make a chunk.
_CRLF = re.compile(r"\r\r?\n")  # A CRLF written in text mode on Windows has two CRs.
_ANY_LINE_END = re.compile(r"\r\n?|\n")
_REMEDY = "Pass the file's encoding, such as --encoding cp1252 or utf-16-le; if it is not text, leave it out."


class TextFile:
    """A text that is read once, by lines or by chunks. `start` previews it, for telling its format."""

    def __init__(self, chunks: Iterator[bytes], options: ReadOptions) -> None:
        self._options = options
        head = b"".join(gather(chunks, _START_BYTES))
        default = webencodings.Encoding(options.encoding, codecs.lookup(options.encoding))
        try:
            start, encoding = webencodings.decode(head, default, "replace")
        except UnicodeError as error:  # From a codec that is not meant for files, such as idna.
            raise Unreadable(f"this is not {options.encoding} text ({cause(error)}). {_REMEDY}", 1) from None
        codec = encoding.codec_info.name
        if encoding is not default:
            head = head.removeprefix(BYTE_ORDER_MARK.encode(codec))

        # UTF-16 with no byte-order mark is often valid UTF-8, and would be trained on with a NUL after each letter.
        first_line, _, following = start.partition("\n")
        if "\0" in first_line + following[:1]:
            raise Unreadable(f"this line holds NUL bytes, so it is not {options.encoding} text. {_REMEDY}", 1)

        # Where lines end in LF, a lone CR is text. As a line end it would split a record, or shift parallel files.
        self._has_line_feeds = "\n" in start
        self.start: str = _CRLF.sub("\n", start) if self._has_line_feeds else start.replace("\r", "\n")
        self._file = io.TextIOWrapper(
            io.BufferedReader(ChunkFile(chain([head], chunks)), CHUNK),
            encoding=codec,
            newline="\n" if self._has_line_feeds else None,
        )

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line's number, from 1, and its text without the line end."""
        limit = self._options.max_record_mb * MB
        lines = iter(partial(self._file.readline, limit + len("\r\r\n")), "")
        number = 0
        try:
            for number, line in enumerate(lines, 1):
                if line.endswith("\n"):
                    line = line[:-1].removesuffix("\r").removesuffix("\r")
                if len(line) > limit:
                    raise too_large(number, self._options)
                yield number, line
        except UnicodeError as error:
            raise self._undecodable(error, number + 1) from None

    def chunks(self) -> Iterator[str]:
        """Yield the text in chunks of bounded size, however long its lines are."""
        # `read` would lose the text before a byte that does not decode, and with it the number of that byte's line.
        parts = iter(partial(self._file.readline, _PART_LENGTH), "")
        number = 1
        carried = ""  # The CRs at a chunk's end, which may begin a CRLF.
        while True:
            taken: list[str] = []
            try:
                taken.extend(islice(parts, _PARTS_IN_CHUNK))
            except UnicodeError as error:
                raise self._undecodable(error, number + "".join(taken).count("\n")) from None
            if not taken:
                break
            text = carried + "".join(taken)
            chunk = text.removesuffix("\r").removesuffix("\r")
            carried = text[len(chunk) :]
            number += chunk.count("\n")
            if chunk:
                yield _CRLF.sub("\n", chunk) if "\r" in chunk else chunk
        if carried:
            yield carried

    def _undecodable(self, error: UnicodeError, line: int) -> Unreadable:
        """Return the error for the block of bytes that failed to decode while `line` was read."""
        if not isinstance(error, UnicodeDecodeError):
            return Unreadable(f"this is not {self._options.encoding} text ({cause(error)}). {_REMEDY}", line)
        before = error.object[: error.start].decode(error.encoding, "replace")
        line += before.count("\n") if self._has_line_feeds else len(_ANY_LINE_END.findall(before))
        encoding = self._options.encoding if error.encoding == "charmap" else error.encoding
        return Unreadable(f"the byte 0x{error.object[error.start]:02x} is not {encoding.upper()} text. {_REMEDY}", line)
