"""JSON that any parser reads."""

import json


def to_json(value: object, indent: int | None = None) -> str:
    """Return `value` as ASCII JSON, in which a number that is not finite is null.

    `pydantic_core.to_json` does not serve: it raises on the lone surrogates of a file name that is not UTF-8.
    """
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)
