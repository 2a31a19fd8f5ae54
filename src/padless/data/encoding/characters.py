"""What is checked and mended of any text's characters before it is tokenized."""

import re
import string

from padless.errors import RecordError

_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]+")


def well_formed(text: str) -> str:
    """Return the text. Raise `RecordError` if UTF-8 cannot encode it."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(text[error.start]):04x}"
        raise RecordError(f"{half} is half of a character (a lone surrogate). Remove it") from None
    return text


def has_characters(text: str, least: int) -> bool:
    """Return whether it has so many, as CoreNet counts: no ASCII punctuation, and each run of white space as one."""
    for end in (8 * least, len(text)):  # The beginning of a long text settles it.
        words = _PUNCTUATION.sub("", text[:end].lower()).split()
        if len(" ".join(words)) >= least:
            return True
    return False
