"""Sentence pairs from two line-aligned files, or from one with a tab in each line."""

import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from padless.config.options import ReadOptions
from padless.errors import RecordError, UserError
from padless.readers.record import Record, Unreadable, tidy

SIDES = (("source", "target"), ("src", "tgt"), ("src", "trg"))
# Sentences begin with quotes, so those are text unless they are doubled inside, as a spreadsheet writes them.
_QUOTED, _ALWAYS_QUOTED = re.compile(r'"[^"]*(""[^"]*)+"'), re.compile(r'"[^"]*(""[^"]*)*"')


def aligned(sources: Iterable[Record], targets: Iterable[Record], names: tuple[str, str]) -> Iterator[Record]:
    """Each record holds a line, blank ones too."""
    pairs = zip_longest(sources, targets)
    for number, (source, target) in enumerate(pairs):
        if source is None or target is None:
            longer = number + 1 + sum(1 for _ in pairs)
            counts = (number, longer) if source is None else (longer, number)
            raise UserError(
                f"{names[0]} has {counts[0]} lines, and {names[1]} has {counts[1]}. "
                "Line n of one must translate line n of the other: find where they part."
            )
        yield Record(source.line, source.size + target.size, {"source": source.content, "target": target.content})


def tabbed(lines: Iterable[tuple[int, str]], options: ReadOptions) -> Iterator[Record]:
    """A first line that names both sides, or both languages, is a header."""
    named = [*SIDES, (options.source_lang, options.target_lang), (options.prompt_field, options.answer_field)]
    header, names, quoted = None, ["source", "target"], _QUOTED
    for number, line in lines:
        if not line.strip() or (cells := line.removeprefix("\ufeff").split("\t")) == header:
            continue
        words = [tidy(cell.strip('"')) for cell in cells]
        if sides := not header and next((s for s in named if all(s) and {*map(tidy, s)} <= {*words}), None):
            if header is not None:
                raise Unreadable("this is a header, and lines above it were read as pairs. Remove those.", number)
            roles = {} if options.prompt_field else dict(zip(map(tidy, sides), names, strict=True))
            header, names = cells, [roles.get(word, word) for word in words]
            quoted = _ALWAYS_QUOTED if cells[0][:1] == '"' else quoted
        elif len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            fault = f"this line has {len(cells) - 1} tabs, not {len(names) - 1}. Give source, tab and target"
            yield Record(number, len(line), RecordError(f"{fault}, or two files with --source and --target"))
        else:
            header, is_literal = header or [], options.literal_quotes
            texts = (c[1:-1].replace('""', '"') if not is_literal and quoted.fullmatch(c) else c for c in cells)
            yield Record(number, len(line), dict(zip(names, texts, strict=False)))
