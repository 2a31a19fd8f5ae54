"""Where a chat's messages lie in its rendering, on any template: it is rendered with a mark in each."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from padless.data.encoding.controls import SECRET
from padless.data.encoding.messages import Message
from padless.data.encoding.reasoning import ReasoningTags
from padless.data.encoding.shapes import Chat
from padless.data.encoding.template import REMEDY, Template
from padless.errors import RecordError

REWRITTEN = f"the chat template rewrites the messages, so the targets cannot be found. {REMEDY}"
_MARK = re.compile(rf"{SECRET}m(\d+)(start|end|call\d+)x")


@dataclass(frozen=True)
class MessageLayout:
    """A rendered chat, and where each message lies in it."""

    text: str
    # By a message's index and `start`, `end` (of its content) or `call0`, `call1`... (the end of that call's name).
    offsets: dict[tuple[int, str], int]


class Renderings:
    """The renderings of a chat's first messages. Those for its last turn are needed again, and are cached."""

    def __init__(self, template: Template, tags: ReasoningTags, chat: Chat) -> None:
        self.chat = chat
        self._template = template
        self._tags = tags
        self._cache: dict[tuple[int, bool, bool], str] = {}

    @cached_property
    def _marked(self) -> list[Message]:
        return [_with_marks(message, index, self._tags) for index, message in enumerate(self.chat.messages)]

    def text(self, count: int, *, prompt: bool = False) -> str:
        """Return the first `count` messages, with the generation prompt after them if `prompt` is set."""
        return self._render(count, prompt=prompt, marked=False)

    def layout(self, count: int, *, prompt: bool = False) -> MessageLayout:
        """Return what `text` does, with offsets. It differs if the template looks at the very ends of a content."""
        return _read_marks(self._render(count, prompt=prompt, marked=True))

    @property
    def whole(self) -> str:
        return self.text(len(self.chat.messages))

    @property
    def whole_layout(self) -> MessageLayout:
        return self.layout(len(self.chat.messages))

    def _render(self, count: int, *, prompt: bool, marked: bool) -> str:
        if (count, prompt, marked) in self._cache:
            return self._cache[count, prompt, marked]
        messages = self._marked if marked else self.chat.messages
        text = self._template.render(replace(self.chat, messages=messages[:count]), prompt=prompt)
        if count >= len(messages) - 1:
            self._cache[count, prompt, marked] = text
        return text

    def has_content(self, index: int) -> bool:
        """Return whether the message has a `start` and an `end` to be found."""
        return self._marked[index]["content"] != self.chat.messages[index]["content"]

    def ending_with(self, index: int, message: Message) -> "Renderings":
        """Return the renderings of the messages before `index`, followed by this one."""
        messages = [*self.chat.messages[:index], message]
        return Renderings(self._template, self._tags, replace(self.chat, messages=messages))


def _mark(index: int, name: str) -> str:
    return f"{SECRET}m{index}{name}x"


def _with_marks(message: Message, index: int, tags: ReasoningTags) -> Message:
    marked = dict(message)
    content = message["content"]
    answer = tags.answer_in(message)
    # Marks go inside the white space, which templates trim. Templates test whether these two roles have content.
    if answer.strip() or message["role"] not in ("assistant", "system"):
        end = len(content.rstrip())
        start = end - len(answer.strip())
        marked["content"] = (
            content[:start] + _mark(index, "start") + content[start:end] + _mark(index, "end") + content[end:]
        )
    if "tool_calls" in message:
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"name": call["function"]["name"] + _mark(index, f"call{number}")}}
            for number, call in enumerate(message["tool_calls"])
        ]
    return marked


def _read_marks(marked: str) -> MessageLayout:
    """Return a rendering without its marks, and where they were."""
    offsets: dict[tuple[int, str], int] = {}
    removed = 0
    for mark in _MARK.finditer(marked):
        offsets.setdefault((int(mark[1]), mark[2]), mark.start() - removed)  # A result may repeat its call's name.
        removed += len(mark[0])
    return MessageLayout(_MARK.sub("", marked), offsets)


def content_span(layout: MessageLayout, index: int) -> tuple[int, int]:
    """Return where a message's content starts and ends, or an empty span if it has none."""
    if (index, "end") not in layout.offsets:
        return 0, 0
    if (index, "start") not in layout.offsets:
        raise RecordError(REWRITTEN)
    return layout.offsets[index, "start"], layout.offsets[index, "end"]
