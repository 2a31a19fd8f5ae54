"""What a chat template writes around an answer, learned from samples: padless keeps no list of templates."""

import re
from contextlib import suppress
from functools import cached_property

from padless.data.encoding.controls import SECRET
from padless.data.encoding.marks import Renderings
from padless.data.encoding.messages import Message, with_reasoning
from padless.data.encoding.reasoning import tags_of
from padless.data.encoding.shapes import Chat
from padless.data.encoding.template import ANSWER, CALL, QUESTION, REMEDY, RESULT, SAMPLE, Template
from padless.errors import RecordError


class Markup:
    """Answers questions about a template by rendering sample chats. `controls` matches its control tokens."""

    def __init__(self, template: Template, controls: re.Pattern[str]) -> None:
        self.template = template
        self.controls = controls
        self.tags = tags_of(template.text)

    @cached_property
    def answer_tokens(self) -> frozenset[str]:
        """The control tokens for reasoning and tool calls, which a model writes inside an answer."""
        written = self.after(0, [QUESTION, with_reasoning(CALL, "T")])
        tokens = set(self.controls.findall(written)) - self._frame
        if self.writes_calls:
            _, call_stop = self.ended(self.after(1, [QUESTION, CALL], "call0"), is_call=True)
            tokens.discard(call_stop)
        return frozenset(tokens.union(self.controls.findall(self.tags.opening + self.tags.closing)))

    @cached_property
    def writes_calls(self) -> bool:
        return bool(self.after(1, [QUESTION, CALL], "call0"))

    @cached_property
    def history_stop(self) -> str | None:
        """The token that closes an answer when more turns follow."""
        return self._stop_among(self.controls.findall(self.after(1, SAMPLE.messages)))

    @cached_property
    def stop(self) -> str | None:
        """The token that closes a chat's last answer. None if the template leaves that turn open."""
        following = self.controls.findall(self.after(3, SAMPLE.messages))
        return self.history_stop if self.history_stop in following else self._stop_among(following)

    @cached_property
    def writes_text_with_calls(self) -> bool:
        return self._writes(CALL | {"content": SECRET})

    @cached_property
    def has_place_for_reasoning(self) -> bool:
        """Whether it has reasoning tags, or writes a message's reasoning field in an answer or before a call."""
        has_tags = self.tags.closing.strip() in self.template.text
        return has_tags or any(self._writes(with_reasoning(message, SECRET)) for message in (ANSWER, CALL))

    @cached_property
    def prompt_end(self) -> str:
        """What follows a last question: the end of its turn, and the generation prompt."""
        with suppress(RecordError):
            return self.template.render(Chat([QUESTION | {"content": SECRET}]), prompt=True).rpartition(SECRET)[2]
        return ""

    def ended(self, written: str, *, is_call: bool) -> tuple[str, str]:
        """Return a last answer's rendering up to the end of its stop token, and that token."""
        if self.stop is None:
            ending, stop = self._call_opener if is_call else self._opener
            return written + ending, stop
        # A tool call may have a stop of its own.
        stops = [self.stop] if self.stop in written else self.controls.findall(written)
        if not stops:
            raise RecordError(f"the chat template ends an answer with no special token to stop on. {REMEDY}")
        return written[: written.rindex(stops[-1])] + stops[-1], stops[-1]

    @cached_property
    def _opener(self) -> tuple[str, str]:
        return self._next_opener([QUESTION, ANSWER, QUESTION], "end")

    @cached_property
    def _call_opener(self) -> tuple[str, str]:
        return self._next_opener([QUESTION, CALL, RESULT], "call0")

    def _next_opener(self, messages: list[Message], mark: str) -> tuple[str, str]:
        """Return what follows an open turn, through the token that opens the next, and that token, or else EOS."""
        following = self.after(1, messages, mark).removeprefix(self.after(1, messages[:2], mark))
        opener = self.controls.search(following)
        if opener:
            return following[: opener.end()], opener[0]
        if self.template.eos is None:
            raise RecordError(f"neither the chat template nor the tokenizer has a token to stop on. {REMEDY}")
        return self.template.eos, self.template.eos

    def _stop_among(self, controls: list[str]) -> str | None:
        return self.template.eos if self.template.eos in controls else next(iter(controls), None)

    @cached_property
    def _frame(self) -> set[str]:
        """The control tokens that open and close plain turns."""
        texts = [self.after(index, SAMPLE.messages) for index in range(len(SAMPLE.messages))]
        return set(self.controls.findall("".join(texts)))

    def _writes(self, answer: Message) -> bool:
        """Return whether the `SECRET` in a last answer is rendered."""
        with suppress(RecordError):
            return SECRET in self.template.render(Chat([QUESTION, answer]))
        return False

    def before(self, chat: Chat) -> str:
        """Return the text before the first message's content, or "" if the template refuses or omits it."""
        with suppress(RecordError, KeyError):
            layout = Renderings(self.template, self.tags, chat).whole_layout
            return layout.text[: layout.offsets[0, "start"]]
        return ""

    def after(self, index: int, messages: list[Message], mark: str = "end") -> str:
        """Return the text from a message's mark to the next one's content, or "" if the template refuses it."""
        with suppress(RecordError, KeyError):
            layout = Renderings(self.template, self.tags, Chat(messages)).whole_layout
            return layout.text[layout.offsets[index, mark] : layout.offsets.get((index + 1, "start"))]
        return ""
