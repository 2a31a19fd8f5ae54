"""Sentence pairs from two line-aligned files, or from one with a tab in each line."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest

from padless.config.options import ReadOptions
from padless.errors import RecordError, UserError
from padless.readers.record import Record, Unreadable, tidy

SIDES = (("source", "target"), ("src", "tgt"), ("src", "trg"))
# Sentences begin with quotes, so those are text unless they are doubled inside, as a spreadsheet writes them.
_QUOTED, _ALWAYS_QUOTED = re.compile(r'"[^"]*(""[^"]*)+"'), re.compile(r'"[^"]*(""[^"]*)*"')
_QUOTING_WITHIN = 30  # Lines. Where every cell of these is in quotes, a program put them there.


def aligned(sources: Iterable[Record], targets: Iterable[Record], names: tuple[str, str]) -> Iterator[Record]:
    """Each record holds a line, blank ones too. Blank lines past the end of the other file are passed over."""
    pairs = zip_longest(sources, targets)
    for number, (source, target) in enumerate(pairs):
        if source is None or target is None:
            extra = (one or other for one, other in chain([(source, target)], pairs))
            filled = Counter(bool(record and str(record.content).strip()) for record in extra)
            if not filled[True]:
                return
            longer = number + filled.total()
            counts = (number, longer) if source is None else (longer, number)
            raise UserError(
                f"{names[0]} has {counts[0]} lines, and {names[1]} has {counts[1]}. "
                "Line n of one must translate line n of the other: find where they part."
            )
        yield Record(source.line, source.size + target.size, {"source": source.content, "target": target.content})


def tabbed(lines: Iterator[tuple[int, str]], options: ReadOptions) -> Iterator[Record]:
    """A first line that names both sides, or both languages, is a header."""
    chosen = ((options.source_lang, options.target_lang), (options.prompt_field, options.answer_field))
    named = [*SIDES, *((tidy(source), tidy(target)) for source, target in chosen if source and target)]
    header: list[str] | None = None  # Empty once a pair has come before any.
    names = ["source", "target"]
    head = list(islice(lines, _QUOTING_WITHIN))
    firsts = (cell for _, line in head if line.strip() for cell in line.split("\t"))
    quoted = _ALWAYS_QUOTED if all(map(_ALWAYS_QUOTED.fullmatch, firsts)) else _QUOTED
    for number, line in chain(head, lines):
        if not line.strip() or (cells := line.removeprefix("\ufeff").split("\t")) == header:
            continue
        words = [] if header else [tidy(cell.strip('"')) for cell in cells]
        if sides := next((sides for sides in named if sides[0] in words and sides[1] in words), None):
            if header is not None:
                raise Unreadable("this is a header, and lines above it were read as pairs. Remove those.", number)
            roles = {} if options.prompt_field else dict(zip(sides, names, strict=True))
            header, names = cells, [roles.get(word, word) for word in words]
            quoted = _ALWAYS_QUOTED if cells[0][:1] == '"' else quoted
        elif len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            fault = f"this line has {len(cells) - 1} tabs, not {len(names) - 1}. Give source, tab and target"
            yield Record(number, len(line), RecordError(f"{fault}, or two files with --source and --target"))
        else:
            header = header or []
            if not options.literal_quotes:
                cells = [cell[1:-1].replace('""', '"') if quoted.fullmatch(cell) else cell for cell in cells]
            yield Record(number, len(line), dict(zip(names, cells, strict=False)))
