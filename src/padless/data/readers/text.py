"""Plain text to documents: a file, a paragraph or a line each."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

from padless.config.options import ReadOptions
from padless.data.readers.decoding import TextFile
from padless.data.readers.record import MB, Record, check_size

LOOKS_LIKE = {unit: f"text files that look like a document a {unit}" for unit in ("line", "paragraph")}
_HINT_FROM = 10  # Lines or paragraphs,
_LONG_DOCUMENT = 2000  # or fewer of so many characters.
_SAMPLE_LINES = 500
_WRAP_WIDTHS = range(30, 133)
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f\u0964]\W*$")


def documents(text: TextFile, options: ReadOptions, notes: Counter[str]) -> Iterator[Record]:
    """Yield a record for each `--text-unit`. Without that flag, note a file that seems to hold many documents."""
    if options.text_unit == "line":
        for number, line in text.lines():
            if line.strip():
                yield Record(number, len(line), {"text": line})
    elif options.text_unit == "paragraph":
        for is_filled, lines in groupby(text.lines(), key=lambda numbered: bool(numbered[1].strip())):
            if is_filled:
                yield _joined(lines, "\n", options)
    else:
        record = _joined(((1, chunk) for chunk in text.chunks()), "", options)
        assert isinstance(record.content, dict)
        unit = None if options.text_unit else _likely_unit(record.content["text"][: 4 * MB])
        if unit:
            notes[LOOKS_LIKE[unit]] += 1
        yield record


def _joined(parts: Iterable[tuple[int, str]], separator: str, options: ReadOptions) -> Record:
    """Return one document of these texts, each of which comes with its line's number."""
    first_line = 0
    texts = []
    size = 0
    for line, text in parts:
        first_line = first_line or line
        texts.append(text)
        size += len(text)
        check_size(size, first_line, options)
    return Record(first_line or 1, size, {"text": separator.join(texts)})


def _likely_unit(text: str) -> str | None:
    """Return "line" or "paragraph" if the text seems to hold a document in each, and else None."""
    sample = [line.rstrip() for line in text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]]
    filled = [line for line in sample if line]
    long_lines = sum(len(line) >= _LONG_DOCUMENT for line in filled)
    if (len(filled) < _HINT_FROM and long_lines < 2) or _is_wrapped(sample):
        return None
    paragraphs = sum(is_filled for is_filled, _ in groupby(sample, key=bool))
    return "paragraph" if paragraphs >= _HINT_FROM else "line"


def _is_wrapped(sample: list[str]) -> bool:
    """Return whether most lines that another follows run to one width, and end inside a sentence."""
    inner = [line for line, following in pairwise(sample) if line and following]
    if not inner:
        return False
    width = sorted(map(len, inner))[len(inner) * 9 // 10]
    broken = [line for line in inner if len(line) > 0.75 * width and not _SENTENCE_END.search(line[-8:])]
    return width in _WRAP_WIDTHS and len(broken) > len(inner) / 2
