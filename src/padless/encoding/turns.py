"""Where the assistant's turns lie in a rendered chat, on any template.

Rendering one message at a time does not work: templates drop earlier reasoning, move the system prompt and close the
last turn differently. So the whole chat is rendered once with a mark in each message, and the marks are the anchors.
A turn starts where the generation prompt after the message before it ends, and runs through its stop token.
"""

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property

from padless.encoding.controls import SECRET
from padless.encoding.messages import Message, is_trained
from padless.encoding.shapes import Chat
from padless.encoding.template import REMEDY, Template
from padless.errors import RecordError

_MARK = re.compile(rf"{SECRET}(open|close|call)(\d+)x")
_QUESTION, _ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SAMPLE = Chat([_QUESTION, _ANSWER, _QUESTION, _ANSWER])
_NO_TOOLS = "Pass --chat-template plain, or a file with one that has and whose special tokens this tokenizer knows"
_INTERLEAVED = f"the chat template puts another message inside an answer. {REMEDY}"


@dataclass(frozen=True)
class Part:
    text: str
    trained: bool
    ends_answer: bool


@dataclass(frozen=True)
class Rendered:
    parts: list[Part]
    stops: set[str]  # The tokens on which generation should end.


class Turns:
    def __init__(self, template: Template, controls: re.Pattern[str]) -> None:
        self._template, self._render, self._controls = template, template.render, controls

    def split(self, chat: Chat, *, everything: bool = False) -> Rendered:
        """The answers are trained, or with `everything` all the text; a message of weight 0 never is."""
        marked = _marked(chat)
        try:
            text, plain = self._render(marked), self._render(chat)
        except RecordError:
            uses_tools = any(message["role"] == "tool" or "tool_calls" in message for message in chat.messages)
            if uses_tools and "tool" not in self._template.text:
                raise RecordError(f"the chat template has no place for tools. {_NO_TOOLS}") from None
            raise
        if _MARK.sub("", text) != plain:
            raise RecordError(f"the chat template rewrites the messages, so the answers cannot be found. {REMEDY}")
        if chat.tools and plain == self._render(replace(chat, tools=None)):
            raise RecordError(f"the chat template has no place for tools. {_NO_TOOLS}")

        anchors = [_anchor(text, marked, place) for place in range(len(chat.messages))]
        last = max((place for place, message in enumerate(chat.messages) if is_trained(message)), default=None)
        spans, stops = [], set()
        for place, message in enumerate(chat.messages):
            if is_trained(message) or (everything and message["role"] == "assistant"):
                start = self._start(text, marked, place, anchors)
                stop = self._stop(text, marked, place)
                if stop is None and place == len(anchors) - 1:
                    text += self._missing_stop(chat)
                    stop = list(self._controls.finditer(text, start))[-1]
                if stop is None:
                    raise RecordError(f"the chat template ends an answer with no special token to stop on. {REMEDY}")
                if any(int(mark[2]) != place for mark in _MARK.finditer(text, start, stop.end())):
                    raise RecordError(_INTERLEAVED)
                spans.append((start, stop.end(), is_trained(message)))
                # An earlier answer may close with a token that also occurs inside answers (gpt-oss): no stop, that one.
                if place == last or message.get("tool_calls"):
                    stops.add(stop[0])
            elif everything and message.get("weight") == 0 and (opening := _mark("open", place)) in text:
                spans.append((text.index(opening), text.index(_mark("close", place)), False))

        parts, done = [], 0
        for start, end, trained in sorted(spans):
            if start < done:
                raise RecordError(_INTERLEAVED)
            parts += [Part(text[done:start], everything, False), Part(text[start:end], trained, trained)]
            done = end
        parts.append(Part(text[done:], everything, False))
        return Rendered([replace(part, text=_MARK.sub("", part.text)) for part in parts], stops)

    def _start(self, text: str, marked: Chat, place: int, anchors: list[str | None]) -> int:
        before = anchors[place - 1] if place else None
        if before is not None:
            return self._agreement(text, before, self._up_to(marked, place, prompt=True))
        if _mark("open", place) not in text:
            raise RecordError("a tool call opens the chat. Put a user's message before it")
        return text.index(_mark("open", place))

    def _stop(self, text: str, marked: Chat, place: int) -> re.Match[str] | None:
        anchor = _anchor(text, marked, place)
        assert anchor is not None
        following = self._controls_after(text, anchor)
        usual, closed = self._closers
        if stop := next((control for control in following if control[0] in usual), None):
            return stop
        # A tool call may have a stop of its own: the turn's last token, or the next opener if turns are left open.
        end = self._agreement(text, anchor, self._up_to(marked, place + 1))
        if closed:
            return next((control for control in reversed(following) if control.end() <= end), None)
        return next((control for control in following if control.start() >= end), None)

    def _missing_stop(self, chat: Chat) -> str:
        """What would follow the last answer of a template that leaves turns open."""
        reply = {"role": "tool", "content": "R"} if chat.messages[-1].get("tool_calls") else _QUESTION
        longer = _marked(replace(chat, messages=[*chat.messages, reply]))
        stop = self._stop(self._render(longer), longer, len(chat.messages) - 1)
        if stop is None and self._template.eos is None:
            raise RecordError(f"neither the chat template nor the tokenizer has a token to stop on. {REMEDY}")
        return stop[0] if stop else self._template.eos

    @cached_property
    def _closers(self) -> tuple[set[str], bool]:
        """The tokens that end a plain answer, and whether the template writes one after the last."""
        text = self._render(_marked(SAMPLE))
        inner, last = ([control[0] for control in self._controls_after(text, _mark("close", n))] for n in (1, 3))
        usual: set[str] = set()
        for following in (inner, last):
            if following and not usual.intersection(following):
                usual.add(self._template.eos if self._template.eos in following else following[0])
        return usual, bool(last)

    def _controls_after(self, text: str, anchor: str) -> list[re.Match[str]]:
        start = text.find(anchor) + len(anchor)
        limit = next((mark.start() for mark in _MARK.finditer(text, start) if mark[0] != anchor), len(text))
        return list(self._controls.finditer(text, start, limit)) if anchor in text else []

    def _up_to(self, marked: Chat, place: int, *, prompt: bool = False) -> str:
        return self._render(replace(marked, messages=marked.messages[:place]), prompt=prompt)

    def _agreement(self, text: str, anchor: str, other: str) -> int:
        """The place in `text` up to which it goes on after `anchor` as `other` does, never inside a control token."""
        start = text.index(anchor) + len(anchor)
        tail = other.partition(anchor)[2]
        end = start + len(os.path.commonprefix([text[start : start + len(tail)], tail]))  # noqa: RUF071
        crossed = next((control for control in self._controls.finditer(text, start) if control.end() > end), None)
        return min(end, crossed.start()) if crossed else end


def _mark(kind: str, place: int) -> str:
    return f"{SECRET}{kind}{place}x"


def _marked(chat: Chat) -> Chat:
    return replace(chat, messages=[_marked_message(message, place) for place, message in enumerate(chat.messages)])


def _marked_message(message: Message, place: int) -> Message:
    marked, content = dict(message), message["content"]
    # Marks go inside the white space, which templates trim. Templates test whether these two roles have content.
    if content.strip() or message["role"] not in ("assistant", "system"):
        end = len(content.rstrip())
        start = end - len(content.strip())
        opening = _mark("open", place) if message["role"] == "assistant" or message.get("weight") == 0 else ""
        marked["content"] = content[:start] + opening + content[start:end] + _mark("close", place) + content[end:]
    if message.get("tool_calls"):
        *earlier, call = message["tool_calls"]
        function = call["function"] | {"name": call["function"]["name"] + _mark("call", place)}
        marked["tool_calls"] = [*earlier, call | {"function": function}]
    return marked


def _anchor(text: str, marked: Chat, place: int) -> str | None:
    """The last mark of a message. None for an empty system message, which has none."""
    message, close = marked.messages[place], _mark("close", place)
    if message.get("tool_calls"):
        if (call := _mark("call", place)) not in text:
            raise RecordError(f"the chat template has no place for tool calls. {_NO_TOOLS}")
        after = _MARK.search(text, text.index(call) + len(call))
        return close if after and after[0] == _mark("open", place) else call
    if close in message["content"] and close not in text:
        raise RecordError(f"the chat template leaves out message {place + 1} ({message['role']}). {REMEDY}")
    return close if close in text else None
