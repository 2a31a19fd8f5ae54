"""Where the assistant's turns lie in a rendered chat, on any template.

Rendering one message at a time does not work: templates drop earlier reasoning, move the system prompt and close the
last turn differently. So the whole chat is rendered once with a mark in each message, and the marks are the anchors.
A turn starts where the generation prompt after the message before it ends, and runs through its stop token.
"""

import os
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from padless.encoding.controls import SECRET
from padless.encoding.shapes import Chat, Message, is_trained
from padless.errors import RecordError, UserError, cause

_MARK = re.compile(rf"{SECRET}(open|close|call)(\d+)x")
_DATE = datetime(2026, 1, 1)
_QUESTION, _ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SAMPLE = Chat([_QUESTION, _ANSWER, _QUESTION, _ANSWER])
_REMEDY = "Change the record, or give another --chat-template"


@dataclass(frozen=True)
class Rendered:
    parts: list[str]  # Untrained and trained text in turn, from untrained to untrained.
    stops: set[str]  # The tokens on which generation should end.


def render(stock: Any, chat: Chat, *, prompt: bool = False) -> str:
    try:
        template = _dated(stock.get_chat_template(tools=chat.tools))
        return stock.apply_chat_template(
            chat.messages, tools=chat.tools, chat_template=template, tokenize=False, add_generation_prompt=prompt
        )
    except TemplateSyntaxError as error:
        raise UserError(f"The chat template, line {error.lineno}: {cause(error)}. Mend the template.") from None
    except Exception as error:  # A template is a program, and may fail in any way.
        raise RecordError(f"the chat template refuses this chat ({cause(error)}). {_REMEDY}") from None


@cache
def _dated(template: str) -> str:
    """A template that prints today's date would give other ids every day. transformers lets no function be passed."""
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(_DATE.strftime(call[2])), template)


class Turns:
    def __init__(self, stock: Any, controls: re.Pattern[str]) -> None:
        self._stock, self._controls = stock, controls

    def split(self, chat: Chat) -> Rendered:
        marked = _marked(chat)
        text = render(self._stock, marked)
        plain = render(self._stock, chat)
        if _MARK.sub("", text) != plain:
            raise RecordError(f"the chat template rewrites the messages, so the answers cannot be found. {_REMEDY}")
        if chat.tools and plain == render(self._stock, Chat(chat.messages)):
            raise RecordError(f"the chat template has no place for tools. {_REMEDY}")

        anchors = [_anchor(text, marked, place) for place in range(len(chat.messages))]
        trained = [place for place, message in enumerate(chat.messages) if is_trained(message)]
        edges, stops = [0], set()
        for place in trained:
            start = self._start(text, marked, place, anchors)
            stop = self._stop(text, marked, place)
            if stop is None and place == len(anchors) - 1:
                text += self._missing_stop(chat)
                stop = list(self._controls.finditer(text, start))[-1]
            if stop is None:
                raise RecordError(f"the chat template ends an answer with no special token to stop on. {_REMEDY}")
            if start < edges[-1] or any(int(mark[2]) != place for mark in _MARK.finditer(text, start, stop.end())):
                raise RecordError(f"the chat template puts another message inside an answer. {_REMEDY}")
            edges += [start, stop.end()]
            # An earlier answer may close with a token that also occurs inside answers (gpt-oss): no stop, that one.
            if place == trained[-1] or chat.messages[place].get("tool_calls"):
                stops.add(stop[0])
        return Rendered([_MARK.sub("", text[a:b]) for a, b in zip(edges, [*edges[1:], len(text)], strict=True)], stops)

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
        longer = _marked(Chat([*chat.messages, reply], chat.tools))
        stop = self._stop(render(self._stock, longer), longer, len(chat.messages) - 1)
        if stop is None and self._stock.eos_token is None:
            raise RecordError(f"neither the chat template nor the tokenizer has a token to stop on. {_REMEDY}")
        return stop[0] if stop else self._stock.eos_token

    @cached_property
    def _closers(self) -> tuple[set[str], bool]:
        """The tokens that end a plain answer, and whether the template writes one after the last."""
        text = render(self._stock, _marked(SAMPLE))
        inner, last = ([control[0] for control in self._controls_after(text, _mark("close", n))] for n in (1, 3))
        usual: set[str] = set()
        for following in (inner, last):
            if following and not usual.intersection(following):
                usual.add(self._stock.eos_token if self._stock.eos_token in following else following[0])
        return usual, bool(last)

    def _controls_after(self, text: str, anchor: str) -> list[re.Match[str]]:
        start = text.find(anchor) + len(anchor)
        limit = next((mark.start() for mark in _MARK.finditer(text, start) if mark[0] != anchor), len(text))
        return list(self._controls.finditer(text, start, limit)) if anchor in text else []

    def _up_to(self, marked: Chat, place: int, *, prompt: bool = False) -> str:
        return render(self._stock, Chat(marked.messages[:place], marked.tools), prompt=prompt)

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
    return Chat([_marked_message(message, place) for place, message in enumerate(chat.messages)], chat.tools)


def _marked_message(message: Message, place: int) -> Message:
    marked, content = dict(message), message["content"]
    # Marks go inside the white space, which templates trim. Templates test whether these two roles have content.
    if content.strip() or message["role"] not in ("assistant", "system"):
        end = len(content.rstrip())
        start = end - len(content.strip())
        opening = _mark("open", place) if message["role"] == "assistant" else ""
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
            raise RecordError(f"the chat template has no place for tool calls. {_REMEDY}")
        after = _MARK.search(text, text.index(call) + len(call))
        return close if after and after[0] == _mark("open", place) else call
    if close in message["content"] and close not in text:
        raise RecordError(f"the chat template leaves out message {place + 1} ({message['role']}). {_REMEDY}")
    return close if close in text else None
