"""What every reader yields."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from padless.config.options import ReadOptions
from padless.errors import RecordError, UserError, cause

MB = 2**20
# Reasons to drop a logged call.
FAILED = "failed call"
NO_RESPONSE = "no response"

ClassNames = dict[str, list[str]]  # By the name of a column that holds their numbers.


class Unreadable(Exception):
    """The file cannot be read past this point, so there is no record to skip. The reader's caller adds the name."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class _EveryField(Collection[str]):
    def __contains__(self, name: object) -> bool:
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


EVERY_FIELD = _EveryField()  # In place of the names of the fields to read.


class Record(NamedTuple):
    line: int  # Where it begins; in Parquet, Arrow and Python, its row, from 1.
    size: int  # In characters or bytes.
    content: str | dict[str, Any] | RecordError  # JSON stays text until a worker parses it.
    item: int | None = None  # Its number in a JSON array, which may be all on one line.
    field: str | None = None  # What its JSON stands for, in a file of bare texts or bare lists of messages.
    dropped: str | None = None  # Why it makes no example, where its reader can tell.
    response: str | None = None  # Of a batch's request: the `file:line` of the response that it was joined with.
    class_names: ClassNames | None = None

    def where(self) -> dict[str, int | str]:
        """Return the record's place, as dropped.jsonl gives it."""
        place: dict[str, int | str] = {"line": self.line}
        if self.item:
            place["record"] = self.item
        if self.response:
            place["response"] = self.response
        return place

    def fields(self, max_depth: int) -> dict[str, Any]:
        """Return the record's fields by name. Raise `RecordError` if it is malformed."""
        if isinstance(self.content, RecordError):
            raise self.content
        value = parse_json(self.content, max_depth) if isinstance(self.content, str) else self.content
        if isinstance(value, dict) and self.class_names:
            return value | {name: _named(value.get(name), names) for name, names in self.class_names.items()}
        if isinstance(value, dict):
            return value
        bare_type = str if self.field == "text" else list
        if self.field and isinstance(value, bare_type):
            return {self.field: value}
        raise RecordError(
            'this record is not a JSON object. Write each as one, such as {"text": "..."} (from pandas: '
            'to_json(orient="records", lines=True))'
        )


def _named(value: object, names: list[str]) -> object:
    """Return the names for a class's number, or for a list of them. -1 is the datasets library's mark of no label."""
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if not isinstance(value, int):
        return value
    return names[value] if 0 <= value < len(names) else None


def malformed(name: str, entry: dict[str, Any]) -> UserError:
    """Return the error that stops at a malformed record, given its file's name and its entry for dropped.jsonl."""
    item = f"record {entry['record']}: " if "record" in entry else ""
    response = f"with its response at {entry['response']}: " if "response" in entry else ""
    return UserError(f"{name}:{entry['line']}: {item}{response}{entry['detail']}, or pass --on-error skip.")


def check_size(size: int, line: int | None, options: ReadOptions) -> None:
    if size > options.max_record_mb * MB:
        raise too_large(line, options)


def too_large(line: int | None, options: ReadOptions) -> Unreadable:
    return Unreadable(
        f"this record is larger than {options.max_record_mb} MB. Split it (in plain text: --text-unit line or "
        'paragraph; from pandas: to_json(orient="records", lines=True)), or raise --max-record-mb.',
        line,
    )


def too_deep(max_depth: int) -> RecordError:
    return RecordError(f"this record nests more than {max_depth} levels deep. Flatten it, raise --max-depth")


def parse_json(text: str, max_depth: int, what: str = "this line") -> Any:
    """Return the JSON value in `text`. Raise `RecordError`, which calls the text `what`, if there is none."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        fault = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        if text[error.pos - 1 : error.pos] == "\r":
            fault = "a lone CR ends no line in a file that has LFs"
        raise RecordError(f"{what} is not JSON ({fault}). Write one whole JSON value there") from None
    except RecursionError:
        raise too_deep(max_depth) from None
    except ValueError as error:
        raise RecordError(f"{what} cannot be read ({cause(error)}). Simplify it") from None
    may_be_too_deep = text.count("[") + text.count("{") > max_depth
    if may_be_too_deep and _is_deeper_than(value, max_depth):
        raise too_deep(max_depth)
    return value


def _is_deeper_than(value: Any, max_depth: int) -> bool:
    if isinstance(value, str):
        return False
    level = [value]
    for _ in range(max_depth):
        contents = (container.values() if isinstance(container, dict) else container for container in level)
        level = [inner for values in contents for inner in values if type(inner) in (dict, list)]
        if not level:
            return False
    return True


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise RecordError(f"the field {json.dumps(repeated)} occurs twice in one object. Keep one")
    return fields


def _constant(word: str) -> float | None:
    """Return None for NaN: pandas holds an empty field as NaN, and Python's `json` writes it so."""
    return None if word == "NaN" else float(word)


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_constant=_constant)


def tidy(name: object) -> str:
    """Return a field's name or a role in lower case, without stray spaces."""
    return str(name).strip().lower()


def unknown_shape(names: list[str]) -> str:
    """Return the message for a record whose fields have these names, and fit no shape."""
    listed = ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in names[:20]) or "none"
    tidied = {*map(tidy, names)}
    if tidied & {"tokens", "words"} and any("tag" in name or "label" in name for name in tidied):
        return f"its fields ({listed}) are words with tags. Give --task token-classification"
    hint = ", and to train on its label --task classification" if tidied & {"label", "labels"} else ""
    return (
        f"no known shape among its fields ({listed}). Pass --text-field NAME, or --prompt-field NAME and "
        f"--answer-field NAME{hint}"
    )
