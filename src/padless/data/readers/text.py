"""Bytes to text with LF line ends, text to lines, and plain text to documents."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, pairwise

import webencodings

from padless.config.options import ReadOptions
from padless.data.readers.record import MB, Record, Unreadable, check_size
from padless.errors import cause

LOOKS_LIKE = {unit: f"text files that look like a document a {unit}" for unit in ("line", "paragraph")}
_HINT_FROM = 10  # Lines or paragraphs,
_LONG_DOCUMENT = 2000  # or fewer of so many characters.
_SAMPLE_LINES = 500
_WRAP_WIDTHS = range(30, 133)
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f\u0964]\W*$")
_CRLF = re.compile(r"\r\r?\n")  # A CRLF written in text mode on Windows has two CRs.
_REMEDY = "Pass the file's encoding, such as --encoding cp1252 or utf-16-le; if it is not text, leave it out."


def decoded(chunks: Iterable[bytes], options: ReadOptions) -> Iterator[str]:
    return _with_line_feeds(_characters(chunks, options.encoding), options.max_record_mb * MB)


def _characters(chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    feeds = returns = 0
    try:
        texts, _ = webencodings.iter_decode(chunks, webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")
        for text in texts:
            if not feeds and "\0" in text[: text.find("\n") + 2 if "\n" in text else None]:
                raise Unreadable(f"this line holds NUL bytes, so it is not {encoding} text. {_REMEDY}", 1)
            feeds += text.count("\n")
            returns += 0 if feeds else text.count("\r")
            yield text
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line = 1 + (feeds + before.count("\n") or returns + before.count("\r"))
        found, name = error.object[error.start], encoding if error.encoding == "charmap" else error.encoding
        raise Unreadable(f"the byte 0x{found:02x} is not {name.upper()} text. {_REMEDY}", line) from None
    except UnicodeError as error:
        raise Unreadable(f"this is not {encoding} text ({cause(error)}). {_REMEDY}", feeds + 1) from None


def _with_line_feeds(texts: Iterator[str], patience: int) -> Iterator[str]:
    """A lone CR ends a line only in a file with no LF, so text waits from the first CR until that is known."""
    held: list[str] = []
    for text in texts:
        if held or "\r" in text or "\n" in text:
            held.append(text)
            if "\n" in text or (patience := patience - len(text)) < 0:
                break
        else:
            yield text
    has_feeds, carried = bool(held) and "\n" in held[-1], ""
    for text in chain(held, texts):
        if has_feeds:
            text = carried + text
            end = max(len(text.rstrip("\r")), len(text) - 2)
            text, carried = text[:end], text[end:]
            yield _CRLF.sub("\n", text) if "\r" in text else text
        elif "\n" in text:
            raise Unreadable("its lines end in CR at first and in LF later. Save it with one kind of line end.")
        else:
            yield text.replace("\r", "\n")
    yield carried


def lines(texts: Iterable[str], options: ReadOptions) -> Iterator[tuple[int, str]]:
    """Each line with its number, and without its end."""
    begun: list[str] = []
    number, size = 1, 0
    for text in texts:
        *ended, rest = text.split("\n")
        if ended:
            ended[0], begun, size = "".join([*begun, ended[0]]), [], 0
            yield from enumerate(ended, number)
            number += len(ended)
        begun.append(rest)
        check_size(size := size + len(rest), number, options)
    if size:
        last, begun = "".join(begun), []
        yield number, last


def documents(texts: Iterable[str], options: ReadOptions, notes: Counter[str]) -> Iterator[Record]:
    if options.text_unit == "line":
        yield from (Record(n, len(line), {"text": line}) for n, line in lines(texts, options) if line.strip())
    elif options.text_unit == "paragraph":
        for filled, run in groupby(lines(texts, options), key=lambda numbered: bool(numbered[1].strip())):
            if filled:
                yield _joined(run, "\n", options)
    else:
        record = _joined(((1, text) for text in texts), "", options)
        assert isinstance(record.content, dict)
        unit = None if options.text_unit else _likely_unit(record.content["text"][: 4 * MB])
        if unit:
            notes[LOOKS_LIKE[unit]] += 1
        yield record


def _joined(parts: Iterable[tuple[int, str]], between: str, options: ReadOptions) -> Record:
    first, texts, size = 0, [], 0
    for line, text in parts:
        first = first or line
        texts.append(text)
        check_size(size := size + len(text), first, options)
    return Record(first, size, {"text": between.join(texts)})


def _likely_unit(text: str) -> str | None:
    """What a document seems to be, if the text seems to hold several."""
    sample = [line.rstrip() for line in text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]]
    filled = [line for line in sample if line]
    long_lines = sum(len(line) >= _LONG_DOCUMENT for line in filled)
    if (len(filled) < _HINT_FROM and long_lines < 2) or _is_wrapped(sample):
        return None
    paragraphs = sum(is_filled for is_filled, _ in groupby(sample, key=bool))
    return "paragraph" if paragraphs >= _HINT_FROM else "line"


def _is_wrapped(sample: list[str]) -> bool:
    """Whether most lines that another follows run to one width, and end inside a sentence."""
    inner = [line for line, following in pairwise(sample) if line and following]
    if not inner:
        return False
    width = sorted(map(len, inner))[len(inner) * 9 // 10]
    broken = [line for line in inner if len(line) > 0.75 * width and not _SENTENCE_END.search(line[-8:])]
    return width in _WRAP_WIDTHS and len(broken) > len(inner) / 2
