"""A chat's messages and tools, in the one form that chat templates read.

Beside what templates read, a message may have a `weight` of 0 or 1, which overrides whether its role is trained, and
`untrained`, the (start, end) spans of its content that are no targets.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from padless.data.encoding.fields import (
    REASONING,
    SWITCHES,
    Fields,
    as_text,
    check_is_an_example,
    decoded,
    is_switched_on,
    refusal,
    shown,
    tidied,
)
from padless.data.readers.record import tidy
from padless.errors import RecordError

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLE_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
}
_OTHER_FIELD_NAMES = {
    **{"from": "role", "value": "content"},  # ShareGPT's.
    **{"refusal": "content", "function_call": "tool_calls"},  # OpenAI's.
    "training_detail": "train_detail",  # Axolotl's.
}
_TEXT_KINDS = ("text", "input_text", "output_text")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
MESSAGE_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", "untrained", *REASONING, *SWITCHES}
_WRITTEN_OUT = re.compile(
    r"""(?s)\s*\[\s*\{.*?["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["'].*\]\s*"""
)


@dataclass(frozen=True)
class _Part:
    kind: str  # text, reasoning or tool_call.
    value: Any
    trained: bool | None = None  # None: as its message is.


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def holds_messages(value: Any) -> bool:
    """Of a field that may hold either text or messages. In a table, a list is written out as text."""
    if isinstance(value, dict):
        return not {"role", "from"}.isdisjoint(map(tidy, value))
    return isinstance(value, list) or (isinstance(value, str) and bool(_WRITTEN_OUT.fullmatch(value)))


def read_messages(found: Any, ignored: Collection[str] = ()) -> list[Message]:
    found = decoded(found, "the text in place of its messages")
    if isinstance(found, dict) and holds_messages(found):
        found = [found]
    if not isinstance(found, list) or not all(isinstance(message, dict) for message in found):
        raise RecordError('its messages are not a list of objects with "role" and "content". Fix it')
    return [_message(message, ignored) for message in found]


def read_tools(found: Any, name: str) -> list[dict[str, Any]] | None:
    tools = decoded(found or None, f'"{name}"')
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RecordError(f'"{name}" is not a list of objects. Fix it')
    return _as_json(tools or None, f'"{name}"')


def from_bare_functions(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
    """Adds what ShareGPT and OpenAI's `functions` leave out, and some templates need.

    That is ids which tie results to calls, and a type on each tool.
    """
    waiting: list[dict[str, Any]] = []
    for place, message in enumerate(messages):
        for number, call in enumerate(message.get("tool_calls", ())):
            call.setdefault("id", f"c{place:05d}{number:03d}")  # Mistral v0.3 demands nine characters.
        if message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0)["id"])
        waiting = list(message.get("tool_calls", waiting))
    return tools and [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def with_reasoning(message: Message, reasoning: str) -> Message:
    return message | dict.fromkeys(REASONING, reasoning)


def _message(fields: Fields, ignored: Collection[str]) -> Message:
    blanks_first = sorted(tidied(fields, ignored).items(), key=lambda field: field[1] not in (None, "", []))
    named = {_OTHER_FIELD_NAMES.get(name, name): value for name, value in blanks_first}
    if "role" not in named or not {"content", "tool_calls"} & named.keys():
        raise RecordError(f'a message has the fields {shown(list(fields))}. Give it "role" and "content"')
    role = _OTHER_ROLE_NAMES.get(tidy(named["role"]), tidy(named["role"]))
    if role not in _ROLES:
        raise RecordError(f"role {shown(named['role'])} is not one of {', '.join(_ROLES)}. Fix it")
    check_is_an_example(named)
    weight = is_switched_on(named)

    message = {name: value for name, value in named.items() if value not in (None, []) and name not in SWITCHES}
    if tidy(named["role"]) == "function_call":
        message["tool_calls"] = message.pop("content", None)
    parts = _parts(message.get("content", ""), role, ignored)
    if "train_detail" in message:
        parts = _detailed(parts, decoded(message.pop("train_detail"), '"train_detail"'), ignored)
    message |= {"role": role, "content": "".join(part.value for part in parts if part.kind == "text")}

    calls = decoded(message.pop("tool_calls", None) or [], "a tool call") or []
    calls = calls if isinstance(calls, list) else [calls]
    calls = calls + [decoded(part.value, "a tool call") for part in parts if part.kind == "tool_call"]
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    reasoning = next(filter(None, map(message.get, REASONING)), "")
    reasoning = reasoning or "".join(part.value for part in parts if part.kind == "reasoning")
    if reasoning:
        message = with_reasoning(message, as_text(reasoning, "a message's reasoning"))
    message.pop("untrained", None)
    return message | _targets(parts, weight, usual=role == "assistant")


def _targets(parts: list[_Part], weight: bool | None, *, usual: bool) -> Fields:
    """A message's `weight` and `untrained`, where they differ from what is `usual` for its role."""
    inherited = usual if weight is None else weight
    trained = [inherited if part.trained is None else part.trained for part in parts] or [inherited]
    if len(set(trained)) == 1:
        return {} if weight is None and trained[0] == usual else {"weight": int(trained[0])}
    spans, start = [], 0
    for part, is_target in zip(parts, trained, strict=True):
        if part.kind != "text" and not is_target:
            raise refusal("train", f"leaves out a {part.kind} part, which goes with its turn", "Set it on the message")
        end = start + (len(part.value) if part.kind == "text" else 0)
        if not is_target:
            spans.append((start, end))
        start = end
    return {"weight": 1, "untrained": spans}


def _parts(content: Any, role: str, ignored: Collection[str]) -> list[_Part]:
    if role == "tool" and not isinstance(content, str) and not _are_parts(content):
        return [_Part("text", json.dumps(content, ensure_ascii=False, default=str))]
    if isinstance(content, list):
        parts = (_part(part, ignored) for part in content)
        return [part for part in parts if part.kind != "reasoning" or part.kind not in ignored]
    return [_Part("text", as_text(content, 'a message\'s "content"'))]


def _are_parts(content: Any) -> bool:
    """As against a tool's result that happens to be a list."""
    kinds = (*_TEXT_KINDS, "image", "image_url")
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _part(part: Any, ignored: Collection[str]) -> _Part:
    named = tidied(part, ignored) if isinstance(part, dict) else {"text": part}
    kind = tidy(named.get("type") or "text")
    if kind not in (*_TEXT_KINDS, *REASONING, "tool_call"):
        raise RecordError(f"a part of a message has the type {shown(kind)}, and padless trains text. Leave it out")
    check_is_an_example(named)
    value = next((named[name] for name in (kind, "text", "value", "content") if named.get(name) is not None), part)
    if kind == "tool_call":
        return _Part(kind, value, is_switched_on(named))
    kind = "reasoning" if kind in REASONING else "text"
    return _Part(kind, as_text(value, "a part of a message"), is_switched_on(named))


def _detailed(parts: list[_Part], details: Any, ignored: Collection[str]) -> list[_Part]:
    """Cut by Axolotl's `train_detail`: a span includes its end, and text that no span names is not trained."""
    if len(parts) != 1 or parts[0].kind != "text":
        raise refusal("train_detail", "stands beside content that is a list", 'Set "train" on each part')
    text, pieces, done = parts[0].value, [], 0
    try:
        for detail in sorted((tidied(each, ignored) for each in details), key=lambda each: each["begin_offset"]):
            start, end = detail["begin_offset"], detail["end_offset"] + 1
            if not done <= start < min(end, len(text)):
                raise ValueError
            pieces.append(_Part("text", text[done:start], trained=False))
            pieces.append(_Part("text", text[start:end], is_switched_on(detail)))
            done = end
    except (AttributeError, KeyError, TypeError, ValueError):
        remedy = 'Give each span "begin_offset", "end_offset" and "train"'
        raise refusal("train_detail", "is not a list of separate spans of the content", remedy) from None
    pieces.append(_Part("text", text[done:], trained=False))
    return [piece for piece in pieces if piece.value]


def _as_json(value: Any, what: str) -> Any:
    """Parquet and Python have types that JSON lacks, and the text that such a value came from cannot be known."""

    def refuse(item: Any) -> None:
        raise RecordError(f"{what} holds a {type(item).__name__}, which JSON lacks. Store it as a string")

    json.dumps(value, default=refuse)
    return value


def _call(call: Any) -> dict[str, Any]:
    call = tidied(call) if isinstance(call, dict) else {}
    function = tidied(inner) if isinstance(inner := call.get("function", call), dict) else {}
    if not isinstance(function.get("name"), str):
        raise RecordError('a tool call has no "name". Fix it')
    # Templates write arguments as JSON themselves, and would escape a string twice.
    arguments: Any = next(filter(None, map(function.get, _ARGUMENTS)), {})
    what = 'a tool call\'s "arguments"'
    function = function | {"arguments": _as_json(decoded(arguments, what), what)}
    if "function" in call:
        return call | {"function": function}
    own_id = {"id": function.pop("id")} if "id" in function else {}
    return {**own_id, "type": "function", "function": {"name": function["name"], "arguments": function["arguments"]}}
