"""Passwords, tokens and signatures in URLs, kept out of all that padless writes or says."""

import re
from typing import Any

REDACTED = "#redacted"  # Ends a stored URL that has lost a secret. Without it, the URL might name other data.

_SCHEME = r"[a-z][a-z0-9+]{0,30}://"
# An unescaped password may hold a slash, so a colon that no port follows begins one.
_WITH_SLASH = r"[^/:@\[]*:(?!:|\d*(?:[/?#]|::|$))[^@]*(?:@[^/?#]*)?"
_USER = re.compile(rf"({_SCHEME})([^/?#]*|{_WITH_SLASH})@", re.IGNORECASE)
_WEB_QUERY = re.compile(r"(https?://[^?#]*)[?#].*", re.IGNORECASE | re.DOTALL)
_OTHER_QUERY = re.compile(r"\?[^/?]*=.*", re.DOTALL)  # Here a bare question mark is a wildcard.
# Before the @, these have a container, a repository or an account's name.
_NAMING_SCHEMES = ("abfs", "abfss", "wasb", "wasbs", "oci", "hf", "ftp", "sftp", "ssh", "smb", "hdfs")
_URL_IN_TEXT = re.compile(rf"{_SCHEME}\S*[^\s.,:;)'\"]", re.IGNORECASE)
_URL_AS_VALUE = re.compile(r"([^/=]+=)?[a-z][a-z0-9]+(://|::)", re.IGNORECASE)  # Perhaps as NAME=URL.
# Options that are trained on, so that a URL in them is text, and no address.
_TEXT_OPTIONS = ("templates", "template_args", "source_prefix", "add_tokens", "config", "model_config")


def public_url(url: str) -> str:
    """Return the URL, or fsspec's chain of them, without any password, token or query."""
    url = _USER.sub(_without_user, url.removesuffix(REDACTED))
    return _OTHER_QUERY.sub("", _WEB_QUERY.sub(r"\1", url))


def _without_user(match: re.Match[str]) -> str:
    """Return a match of `_USER` without the part before the @, unless that is a name and no secret."""
    scheme = match[1].removesuffix("://")
    is_a_name = scheme in _NAMING_SCHEMES and ":" not in match[2]
    return match[0] if is_a_name or scheme == "github" else match[1]


def public_text(text: str) -> str:
    """Return the text with each URL in it made public."""
    return _URL_IN_TEXT.sub(lambda match: public_url(match[0]), text)


def redacted(value: Any) -> Any:
    """Return a copy of JSON, such as a run's options, to be stored. A URL that loses a secret ends in `REDACTED`."""
    if isinstance(value, dict):
        return {key: inner if _is_text_option(key) else redacted(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(inner) for inner in value]
    if not isinstance(value, str):
        return value
    if not _URL_AS_VALUE.match(value):
        return public_text(value)
    public = public_url(value)
    return value if public == value else public + REDACTED


def _is_text_option(key: object) -> bool:
    return str(key).removeprefix("--").replace("-", "_") in _TEXT_OPTIONS
