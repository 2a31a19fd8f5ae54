"""Sentence pairs from two line-aligned files, and the names under which a table holds its two sides."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, zip_longest

from padless.errors import UserError
from padless.readers.record import Record, tidy

SIDES = (("source", "target"), ("src", "tgt"), ("src", "trg"))
_LANGUAGE = re.compile(r"(?P<language>[a-z]+)([-_](?P<script>[a-z]{4}))?([-_](?!id)[a-z]{2})?")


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


def language_columns(names: Collection[str]) -> list[str]:
    """Those that name a language, as `en`, `pt-BR`, `deu_Latn` and `English` do."""
    row_numbers = ("id", "no") if len(names) > 2 else ()  # Rather than Indonesian and Norwegian.
    return [name for name in names if is_language(name) and tidy(name) not in row_numbers]


def is_language(name: str) -> bool:
    parts = _LANGUAGE.fullmatch(tidy(name))
    if parts and parts["script"]:
        return parts["script"] in _subtags("script") and len(parts["language"]) <= 3
    return bool(parts and parts["language"] in _languages())


@cache
def _subtags(kind: str) -> dict[str, list[str]]:
    """The names of each code in IANA's registry."""
    from langcodes.registry_parser import parse_registry

    return {tidy(entry["Subtag"]): entry["Description"] for entry in parse_registry() if entry["Type"] == kind}


@cache
def _languages() -> set[str]:
    """The codes and English names of those with a two-letter code. Nearly any three letters are some other's code."""
    import langcodes

    names = set()
    for code, descriptions in _subtags("language").items():
        if len(code) == 2:
            names |= {code, *map(tidy, descriptions)}
            language = langcodes.Language.make(code)
            with suppress(LookupError):
                names |= {language.to_alpha3(), language.to_alpha3(variant="B")}
    return names


class WithLanguages(Collection[str]):
    """The fields to look for in parallel text: the known ones, and any that is named for a language."""

    def __init__(self, known: Collection[str]) -> None:
        self._known = known

    def __contains__(self, name: object) -> bool:
        return name in self._known or is_language(str(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)
