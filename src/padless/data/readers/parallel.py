"""Sentence pairs from two line-aligned files, and the names under which a table holds its two sides."""

from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest

from padless.config.options import ReadOptions
from padless.data.readers.record import Record, tidy
from padless.errors import UserError

_SIDES = (
    ("source", "target"),
    ("src", "tgt"),
    ("src", "trg"),
    ("prompt", "completion"),
    ("input", "output"),
    ("source_text", "target_text"),
    ("src_text", "tgt_text"),
    ("input_text", "target_text"),
    ("source_sentence", "target_sentence"),
)


def side_names(options: ReadOptions) -> list[tuple[str, str]]:
    """Return the names that a source and its target may have, in a header and in a record alike."""
    chosen = ((options.source_lang, options.target_lang), (options.prompt_field, options.answer_field))
    return [(tidy(source), tidy(target)) for source, target in (*_SIDES, *chosen) if source and target]


def aligned(sources: Iterable[Record], targets: Iterable[Record], names: tuple[str, str]) -> Iterator[Record]:
    """Yield a pair for each line of two files. Blank lines past the end of the other file are passed over."""
    pairs = zip_longest(sources, targets)
    for number, (source, target) in enumerate(pairs):
        if source is None or target is None:
            longer = number
            has_more_text = False
            for extra_source, extra_target in chain([(source, target)], pairs):
                extra = extra_source or extra_target
                longer += 1
                if extra and str(extra.content).strip():
                    has_more_text = True
            if not has_more_text:
                return
            counts = (number, longer) if source is None else (longer, number)
            raise UserError(
                f"{names[0]} has {counts[0]} lines, and {names[1]} has {counts[1]}. "
                "Line n of one must translate line n of the other: find where they part."
            )
        yield Record(source.line, source.size + target.size, {"source": source.content, "target": target.content})
