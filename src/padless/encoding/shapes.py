"""What a record holds: a document, a prompt with its completion, or a chat."""

import json
from dataclasses import dataclass
from typing import Any

from padless.errors import RecordError

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLE_NAMES = {"human": "user", "gpt": "assistant", "function": "tool"}


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Dropped:
    """A well-formed record with nothing to learn from."""

    reason: str


def recognise(record: dict[str, Any], *, prompts_as_chats: bool) -> Document | Completion | Chat | Dropped:
    named = _tidy(record)
    shapes = [name for name in ("text", "messages", "completion") if name in named]
    if not shapes:
        found = ", ".join(json.dumps(name) for name in record) or "none"
        raise RecordError(f'no "text", "messages", or "prompt" and "completion" among its fields ({found}). Rename one')
    filled = [name for name in shapes if named[name] not in (None, "", [])]
    if len(filled) > 1:
        raise RecordError(f'has both "{filled[0]}" and "{filled[1]}", so it is unclear which to train on. Keep one')
    if not filled:
        return Dropped("empty")
    if filled == ["text"]:
        text = _text(named["text"], '"text"')
        return Document(text) if text.strip() else Dropped("empty")
    if filled == ["messages"]:
        return _chat(_messages(named["messages"]), named)

    prompt, completion = named.get("prompt"), named["completion"]
    if prompt is None:
        raise RecordError('has a "completion" but no "prompt". Add one')
    if not prompts_as_chats and not isinstance(prompt, list) and not isinstance(completion, list):
        if named.get("system") or named.get("tools"):
            raise RecordError('has "system" or "tools", which only a chat template can place. Put them in the prompt')
        prompt, completion = _text(prompt, '"prompt"'), _text(completion, '"completion"')
        return Completion(prompt, completion) if completion.strip() else Dropped("empty answer")
    asked = _messages(prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}])
    answer = _messages(completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}])
    return _chat([{**message, "weight": 0} for message in asked] + answer, named)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _chat(messages: list[Message], named: dict[str, Any]) -> Chat | Dropped:
    if system := named.get("system"):
        opening = {"role": "system", "content": _text(system, '"system"')}
        if messages[0]["role"] != "system":
            messages = [opening, *messages]
        elif messages[0]["content"] != system:
            raise RecordError('has a "system" field and a different system message. Keep one')
    if not any(map(is_trained, messages)):
        return Dropped("no assistant turn")
    if any(m["role"] == "assistant" and not m["content"].strip() and not m.get("tool_calls") for m in messages):
        return Dropped("empty answer")
    tools = _decoded(named.get("tools") or None, '"tools"')
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RecordError('"tools" is not a list of objects. Fix it')
    return Chat(messages, tools or None)


def _messages(found: Any) -> list[Message]:
    if not isinstance(found, list) or not all(isinstance(message, dict) for message in found):
        raise RecordError('its messages are not a list of objects with "role" and "content". Fix it')
    return [_message(_tidy(message)) for message in found]


def _message(named: dict[str, Any]) -> Message:
    if "role" not in named or not {"content", "tool_calls", "function_call"} & named.keys():
        raise RecordError(f'a message has the fields {json.dumps(list(named))}. Give it "role" and "content"')
    role = str(named["role"]).strip().lower()
    role = _OTHER_ROLE_NAMES.get(role, role)
    if role not in _ROLES:
        raise RecordError(f"role {json.dumps(named['role'])} is not one of {', '.join(_ROLES)}. Fix it")
    if named.get("weight") not in (None, 0, 1):
        raise RecordError(f'a message has the "weight" {json.dumps(named["weight"])}. Give 0 or 1')
    message = {name: value for name, value in named.items() if value not in (None, [])}
    content = message.get("content", "")
    if isinstance(content, list):
        parts = (part.get("text", part) if isinstance(part, dict) else part for part in content)
        content = "".join(_text(part, "a part of a message") for part in parts)
    if calls := message.get("tool_calls") or message.pop("function_call", None):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {"role": role, "content": _text(content, 'a message\'s "content"')}


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError('a tool call has no "name". Fix it')
    # Templates write arguments as JSON themselves, and would escape a string twice.
    function = function | {"arguments": _decoded(function.get("arguments") or {}, 'a tool call\'s "arguments"')}
    return call | {"function": function} if "function" in call else {"type": "function", "function": function}


def _tidy(fields: dict[str, Any]) -> dict[str, Any]:
    tidy = {name.strip().lower(): value for name, value in fields.items()}
    if len(tidy) < len(fields):
        raise RecordError(f"two of the fields {json.dumps(list(fields))} differ only in case or spaces. Keep one")
    return tidy


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise RecordError(f"{what} is {json.dumps(value)[:60]}, not text. Make it a string")
    return value


def _decoded(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise RecordError(f"{what} is a string that does not hold JSON. Fix it") from None
