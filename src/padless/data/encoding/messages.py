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
Tool = dict[str, Any]  # A function's name, description and JSON schema.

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
    value: Any  # A string, but for a tool call, which is JSON.
    trained: bool | None = None  # None: as its message is.


def is_trained(message: Message) -> bool:
    """Return whether the message is an answer that no weight has switched off."""
    return message["role"] == "assistant" and message.get("weight") != 0


def holds_messages(value: object) -> bool:
    """Return whether a field holds messages, and not text. In a table, a list of them is written out as text."""
    if isinstance(value, dict):
        return not {"role", "from"}.isdisjoint(map(tidy, value))
    if isinstance(value, str):
        return bool(_WRITTEN_OUT.fullmatch(value))
    return isinstance(value, list)


def read_messages(value: object, ignored: Collection[str] = ()) -> list[Message]:
    """Return the messages in a field, which holds a list of them, a single one, or either as a string of JSON."""
    messages = decoded(value, "the text in place of its messages")
    if isinstance(messages, dict) and holds_messages(messages):
        messages = [messages]
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise RecordError('its messages are not a list of objects with "role" and "content". Fix it')
    return [_read_message(message, ignored) for message in messages]


def read_tools(value: object, field: str) -> list[Tool]:
    """Return the tools in a field, which may be empty."""
    tools = decoded(value or None, f'"{field}"')
    if not tools:
        return []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RecordError(f'"{field}" is not a list of objects. Fix it')
    _check_is_json(tools, f'"{field}"')
    return tools


def add_call_ids(messages: list[Message]) -> None:
    """Tie results to calls by ids, which ShareGPT and OpenAI's `functions` leave out, and some templates need."""
    unanswered: list[Fields] = []
    for index, message in enumerate(messages):
        for number, call in enumerate(message.get("tool_calls", ())):
            call.setdefault("id", f"c{index:05d}{number:03d}")  # Mistral v0.3 demands nine characters.
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0)["id"])
        if "tool_calls" in message:
            unanswered = list(message["tool_calls"])


def with_tool_types(tools: list[Tool]) -> list[Tool]:
    """Return the tools with each bare function wrapped, as templates expect."""
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Return the message with this reasoning under every name that some template reads."""
    return message | dict.fromkeys(REASONING, reasoning)


def _read_message(written: Fields, ignored: Collection[str]) -> Message:
    # Of two fields that come to have one name, the later wins, and that should be the one that holds something.
    blanks_first = sorted(tidied(written, ignored).items(), key=lambda field: field[1] not in (None, "", []))
    fields = {_OTHER_FIELD_NAMES.get(name, name): value for name, value in blanks_first}
    if "role" not in fields or not {"content", "tool_calls"} & fields.keys():
        raise RecordError(f'a message has the fields {shown(list(written))}. Give it "role" and "content"')
    written_role = tidy(fields["role"])
    role = _OTHER_ROLE_NAMES.get(written_role, written_role)
    if role not in _ROLES:
        raise RecordError(f"role {shown(fields['role'])} is not one of {', '.join(_ROLES)}. Fix it")
    check_is_an_example(fields)
    weight = is_switched_on(fields)

    message = {name: value for name, value in fields.items() if value not in (None, []) and name not in SWITCHES}
    if written_role == "function_call":
        message["tool_calls"] = message.pop("content", None)
    parts = _read_parts(message.get("content", ""), role, ignored)
    if "train_detail" in message:
        details = decoded(message.pop("train_detail"), '"train_detail"')
        parts = _split_by_train_detail(parts, details, ignored)
    message["role"] = role
    message["content"] = "".join(part.value for part in parts if part.kind == "text")

    calls = _read_calls(message.pop("tool_calls", None), parts)
    if calls:
        message["tool_calls"] = calls
    reasoning = _find_reasoning(message, parts)
    if reasoning:
        message = with_reasoning(message, reasoning)
    message.pop("untrained", None)
    return message | _target_fields(parts, weight, default=role == "assistant")


def _read_calls(value: object, parts: list[_Part]) -> list[Fields]:
    """Return the calls in a message's "tool_calls", and then those among its parts."""
    calls = decoded(value or [], "a tool call") or []
    if not isinstance(calls, list):
        calls = [calls]
    calls = calls + [decoded(part.value, "a tool call") for part in parts if part.kind == "tool_call"]
    return [_read_call(call) for call in calls]


def _find_reasoning(message: Message, parts: list[_Part]) -> str:
    for name in REASONING:
        if message.get(name):
            return as_text(message[name], "a message's reasoning")
    return "".join(part.value for part in parts if part.kind == "reasoning")


def _target_fields(parts: list[_Part], weight: bool | None, *, default: bool) -> Fields:
    """Return a message's `weight` and `untrained`, where they differ from the `default` of its role."""
    inherited = default if weight is None else weight
    trained = [inherited if part.trained is None else part.trained for part in parts] or [inherited]
    if len(set(trained)) == 1:
        if weight is None and trained[0] == default:
            return {}
        return {"weight": int(trained[0])}

    untrained = []
    start = 0
    for part, is_target in zip(parts, trained, strict=True):
        if part.kind == "text":
            end = start + len(part.value)
            if not is_target:
                untrained.append((start, end))
            start = end
        elif not is_target:
            raise refusal("train", f"leaves out a {part.kind} part, which goes with its turn", "Set it on the message")
    return {"weight": 1, "untrained": untrained}


def _read_parts(content: object, role: str, ignored: Collection[str]) -> list[_Part]:
    if role == "tool" and not isinstance(content, str) and not _are_parts(content):
        return [_Part("text", json.dumps(content, ensure_ascii=False, default=str))]
    if isinstance(content, list):
        parts = (_read_part(part, ignored) for part in content)
        return [part for part in parts if part.kind != "reasoning" or part.kind not in ignored]
    return [_Part("text", as_text(content, 'a message\'s "content"'))]


def _are_parts(content: object) -> bool:
    """Return whether the content is a list of parts, as against a tool's result that happens to be a list."""
    kinds = (*_TEXT_KINDS, "image", "image_url")
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _read_part(part: object, ignored: Collection[str]) -> _Part:
    fields = tidied(part, ignored) if isinstance(part, dict) else {"text": part}
    kind = tidy(fields.get("type") or "text")
    if kind not in (*_TEXT_KINDS, *REASONING, "tool_call"):
        raise RecordError(f"a part of a message has the type {shown(kind)}, and padless trains text. Leave it out")
    check_is_an_example(fields)
    values = [fields[name] for name in (kind, "text", "value", "content") if fields.get(name) is not None]
    value = values[0] if values else part
    if kind == "tool_call":
        return _Part(kind, value, is_switched_on(fields))
    kind = "reasoning" if kind in REASONING else "text"
    return _Part(kind, as_text(value, "a part of a message"), is_switched_on(fields))


def _split_by_train_detail(parts: list[_Part], details: Any, ignored: Collection[str]) -> list[_Part]:
    """Return the text cut by Axolotl's `train_detail`: a span includes its end, and text in no span is not trained."""
    if len(parts) != 1 or parts[0].kind != "text":
        raise refusal("train_detail", "stands beside content that is a list", 'Set "train" on each part')
    text = parts[0].value
    split = []
    done = 0
    try:
        spans = [tidied(detail, ignored) for detail in details]
        for span in sorted(spans, key=lambda span: span["begin_offset"]):
            start = span["begin_offset"]
            end = span["end_offset"] + 1
            if not done <= start < min(end, len(text)):
                raise ValueError
            split.append(_Part("text", text[done:start], trained=False))
            split.append(_Part("text", text[start:end], is_switched_on(span)))
            done = end
    except (AttributeError, KeyError, TypeError, ValueError):
        remedy = 'Give each span "begin_offset", "end_offset" and "train"'
        raise refusal("train_detail", "is not a list of separate spans of the content", remedy) from None
    split.append(_Part("text", text[done:], trained=False))
    return [part for part in split if part.value]


def _check_is_json(value: object, what: str) -> None:
    """Refuse the types of Parquet and Python that JSON lacks: the text that such a value came from cannot be known."""

    def refuse(item: object) -> None:
        raise RecordError(f"{what} holds a {type(item).__name__}, which JSON lacks. Store it as a string")

    json.dumps(value, default=refuse)


def _read_call(written: object) -> Fields:
    """Return a tool call in OpenAI's form, with its arguments as an object."""
    call = tidied(written) if isinstance(written, dict) else {}
    written_function = call.get("function", call)
    function = tidied(written_function) if isinstance(written_function, dict) else {}
    if not isinstance(function.get("name"), str):
        raise RecordError('a tool call has no "name". Fix it')

    # Templates write arguments as JSON themselves, and would escape a string twice.
    given = [function[name] for name in _ARGUMENTS if function.get(name)]
    what = 'a tool call\'s "arguments"'
    arguments = decoded(given[0], what) if given else {}
    _check_is_json(arguments, what)

    if "function" in call:
        return call | {"function": function | {"arguments": arguments}}
    call_id = {"id": function["id"]} if "id" in function else {}
    return {**call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
