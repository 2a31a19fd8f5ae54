"""Which of a record's keys names a language."""

from collections.abc import Sequence
from functools import lru_cache

from langcodes import Language
from langcodes.tag_parser import LanguageTagError

from padless.readers.record import tidy


def key_of(language: str, keys: Sequence[str]) -> str | None:
    """The key that is spelt so, or else the only one that is a code of that language: `et` for `est_Latn`."""
    matches = [key for key in keys if tidy(key) == tidy(language)]
    matches = matches or [key for key in keys if _is_same_language(language, key)]
    return matches[0] if len(matches) == 1 else None


@lru_cache(maxsize=1024)
def _is_same_language(code: str, key: str) -> bool:
    """Whether both name one language. Where both say more than that, their scripts and regions must agree."""
    try:
        asked = Language.get(code).prefer_macrolanguage()
        offered = Language.get(key).prefer_macrolanguage()
    except LanguageTagError:
        return False
    if asked.language != offered.language:
        return False
    if not (asked.script or asked.territory) or not (offered.script or offered.territory):
        return True
    if asked.territory and offered.territory and asked.territory != offered.territory:
        return False
    return asked.maximize().script == offered.maximize().script  # zh_TW implies the traditional script.
