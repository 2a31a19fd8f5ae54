"""Which names stand for a language, and for which: `en`, `pt-BR`, `deu_Latn` and `English` all do."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache

from langcodes import Language
from langcodes.registry_parser import parse_registry

from padless.config.options import ReadOptions
from padless.data.readers.record import tidy

DIRECTION = "translation from "  # How the ledger's name for a shape begins, where a record holds its languages.
_CODE = re.compile(r"[a-z]{2,3}([-_][a-z]{4})?([-_]([a-z]{2}|\d{3}))?")  # Language, script and region.
# Codes that more often head a column of row numbers, times or categories.
_COLUMN_NAMES = frozenset({"id", "ind", "no", "nr", "ts", "to", "os", "cat", "lat"})


def key_of(language: str, keys: Sequence[str]) -> str | None:
    """Return the key that is spelled so, or else the only one for that language: `et` or `Estonian` for `est_Latn`."""
    matches = [key for key in keys if tidy(key) == tidy(language)]
    matches = matches or [key for key in keys if _is_same_language(language, key)]
    return matches[0] if len(matches) == 1 else None


def language_columns(names: Iterable[str], options: ReadOptions) -> list[str]:
    """Return the names that plainly stand for a language, and any other that --source-lang or --target-lang finds."""
    names = list(names)
    columns = [name for name in names if _is_plainly_a_language(name)]
    for language in filter(None, (options.source_lang, options.target_lang)):
        key = key_of(language, columns) or key_of(language, names)
        if key and key not in columns:
            columns.append(key)
    return columns


def may_be_a_language(name: str) -> bool:
    return _language_of(name) is not None


class WithLanguages(Collection[str]):
    """The fields to look for in parallel text: the known ones, and any that is named for a language."""

    def __init__(self, known: Collection[str], options: ReadOptions) -> None:
        self._known = known
        self._options = options

    def __contains__(self, name: object) -> bool:
        return name in self._known or bool(language_columns([str(name)], self._options))

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)


@lru_cache(maxsize=1024)
def _is_plainly_a_language(name: str) -> bool:
    """Return whether it names a script too, or a language with a two-letter code. Most three letters are some code."""
    language = _language_of(name)
    if language is None or tidy(name) in _COLUMN_NAMES or language.territory == "ID":  # As in `en_id`.
        return False
    return bool(language.script) or len(language.language or "") == 2 or language.language == "fil"  # Of `tl`.


@lru_cache(maxsize=1024)
def _is_same_language(one: str, other: str) -> bool:
    """Return whether both name one language. Where both say more than that, their scripts and regions must agree."""
    asked = _language_of(one)
    offered = _language_of(other)
    if asked is None or offered is None or _usual_code(asked) != _usual_code(offered):
        return False
    if not (asked.script or asked.territory) or not (offered.script or offered.territory):
        return True
    if asked.territory and offered.territory and asked.territory != offered.territory:
        return False
    return asked.maximize().script == offered.maximize().script  # zh_TW implies the traditional script.


def _usual_code(language: Language) -> str | None:
    """Return its code, or its family's if it is the family's standard form: `ar` for `arb`, and `no` for Bokmål."""
    code = language.prefer_macrolanguage().language
    return "no" if code == "nb" else code


@lru_cache(maxsize=1024)
def _language_of(name: str) -> Language | None:
    """Return the language with this code or English name."""
    code = tidy(name) if _CODE.fullmatch(tidy(name)) else _codes_by_name().get(tidy(name))
    with suppress(ValueError):
        if code and Language.get(code).is_valid():
            return Language.get(code)
    return None


@cache
def _codes_by_name() -> dict[str, str]:
    """Return each English name's code. IANA lists two-letter codes first, and writes `Modern Greek (1453-)`."""
    codes: dict[str, str] = {}
    for entry in parse_registry():
        if entry["Type"] == "language":
            for description in entry["Description"]:
                codes.setdefault(tidy(description.partition("(")[0]).removeprefix("modern "), entry["Subtag"])
    return codes
