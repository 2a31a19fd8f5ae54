"""A chat's messages and tools, in the one form that chat templates read."""

import json
import re
from collections.abc import Mapping
from typing import Any

from padless.errors import RecordError
from padless.readers.record import parse_json, tidy

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLE_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
}
_OTHER_FIELD_NAMES = {"from": "role", "value": "content"}  # ShareGPT's.
_REASONING = ("reasoning_content", "thinking", "reasoning")  # Each is what some template reads.
_SWITCHES = ("train", "training", "loss")  # What other trainers set to false in place of a weight of 0.
_ARGUMENTS = ("arguments", "parameters", "args", "input")
MESSAGE_FIELDS = {"role", "content", "name", "weight", "tool_calls", "tool_call_id", *_REASONING, *_SWITCHES}
_WRITTEN_OUT = re.compile(
    r"""(?s)\s*\[\s*\{.*?["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["'].*\]\s*"""
)
_INNER_DEPTH = 100


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def holds_messages(value: Any) -> bool:
    """Of a field that may hold either text or messages. In a table, a list is written out as text."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_WRITTEN_OUT.fullmatch(value)))


def read_messages(found: Any) -> list[Message]:
    found = decoded(found, "the text in place of its messages")
    if not isinstance(found, list) or not all(isinstance(message, dict) for message in found):
        raise RecordError('its messages are not a list of objects with "role" and "content". Fix it')
    return [_message(message) for message in found]


def read_tools(found: Any) -> list[dict[str, Any]] | None:
    tools = decoded(found or None, '"tools"')
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RecordError('"tools" is not a list of objects. Fix it')
    return _as_json(tools or None, '"tools"')


def from_sharegpt(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
    """Adds what ShareGPT leaves out and some templates need: ids that tie results to calls, and a type on each tool."""
    waiting: list[dict[str, Any]] = []
    for place, message in enumerate(messages):
        for number, call in enumerate(message.get("tool_calls", ())):
            call.setdefault("id", f"c{place:05d}{number:03d}")  # Mistral v0.3 demands nine characters.
        if message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0)["id"])
        waiting = list(message.get("tool_calls", waiting))
    return tools and [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _message(fields: dict[str, Any]) -> Message:
    nulls_first = sorted(tidied(fields).items(), key=lambda field: field[1] is not None)
    named = {_OTHER_FIELD_NAMES.get(name, name): value for name, value in nulls_first}
    if any(named.get(name) in (False, 0) for name in _SWITCHES):
        named["weight"] = 0
    if "role" not in named or not {"content", "tool_calls", "function_call"} & named.keys():
        raise RecordError(f'a message has the fields {shown(list(fields))}. Give it "role" and "content"')
    role = _OTHER_ROLE_NAMES.get(tidy(named["role"]), tidy(named["role"]))
    if role not in _ROLES:
        raise RecordError(f"role {shown(named['role'])} is not one of {', '.join(_ROLES)}. Fix it")
    if named.get("weight") not in (None, 0, 1):
        raise RecordError(f'a message has the "weight" {shown(named["weight"])}. Give 0 or 1')
    message = {name: value for name, value in named.items() if value not in (None, [])}
    if tidy(named["role"]) == "function_call":
        message["tool_calls"] = message.pop("content", None)
    if calls := decoded(message.get("tool_calls") or message.pop("function_call", None), "a tool call"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    else:
        message.pop("tool_calls", None)

    content, reasoning = message.get("content", ""), next(filter(None, map(message.get, _REASONING)), "")
    if role == "tool" and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        parts = [_part(part) for part in content]
        content = "".join(text for text, is_reasoning in parts if not is_reasoning)
        reasoning = reasoning or "".join(text for text, is_reasoning in parts if is_reasoning)
    if reasoning:
        message |= dict.fromkeys(_REASONING, as_text(reasoning, "a message's reasoning"))
    return message | {"role": role, "content": as_text(content, 'a message\'s "content"')}


def _are_parts(content: Any) -> bool:
    """As against a tool's result that happens to be a list."""
    kinds = ("text", "output_text", "image", "image_url")
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _as_json(value: Any, what: str) -> Any:
    """Parquet and Python have types that JSON lacks, and the text that such a value came from cannot be known."""

    def refuse(item: Any) -> None:
        raise RecordError(f"{what} holds a {type(item).__name__}, which JSON lacks. Store it as a string")

    json.dumps(value, default=refuse)
    return value


def _part(part: Any) -> tuple[str, bool]:
    """A part's text, and whether it is reasoning."""
    named = tidied(part) if isinstance(part, dict) else {"text": part}
    is_reasoning = named.get("type") in _REASONING
    text = named.get(named["type"], named.get("text")) if is_reasoning else named.get("text")
    return as_text(part if text is None else text, "a part of a message"), is_reasoning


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


def tidied(fields: Mapping[str, Any]) -> dict[str, Any]:
    named = {tidy(name): value for name, value in fields.items()}
    if len(named) < len(fields):
        raise RecordError(f"two of the fields {shown(list(fields))} differ only in case or spaces. Keep one")
    return named


def shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)[:80]


def as_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise RecordError(f"{what} is {shown(value)}, not text. Make it a string")
    return value


def decoded(value: Any, what: str) -> Any:
    """A list or an object may be stored as a string of JSON, as it must be in CSV."""
    return parse_json(value, _INNER_DEPTH, what) if isinstance(value, str) else value
