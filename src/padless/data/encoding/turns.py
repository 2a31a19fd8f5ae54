"""A chat as texts with their targets: each assistant turn once, as the model will have to write it when serving."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.marks import REWRITTEN, Renderings, content_span
from padless.data.encoding.markup import Markup
from padless.data.encoding.messages import Message, is_trained
from padless.data.encoding.sequences import ChatSequence, Turn, sequences_of
from padless.data.encoding.shapes import Chat
from padless.data.encoding.template import REMEDY
from padless.errors import RecordError

LOST_REASONING = "reasonings left out, as the template's prompt turns thinking off"
ADDED_REASONING = "reasonings written before their answers, where the template has no place for them"
LOST_CONTENT = "answers that the template shortens"
LOST_TOOLS = "chats whose tools the template calls but does not list"
_NO_TOOLS = "Pass --chat-template plain, or a file with one that has and whose special tokens this tokenizer knows"


@dataclass(frozen=True)
class Text:
    """One sequence of a chat."""

    text: str
    trained: NDArray[np.bool_]  # For each character.
    ends: list[int]  # Of its trained answers, where it may be cut.


def weighted(chat: Chat, train_on: str) -> Chat:
    """Return the chat with a weight of 0 on the answers that --train-on omits, and by default those in its prompt."""
    answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    messages = list(chat.messages)
    for index in answers:
        if train_on == "last" and index != answers[-1]:
            messages[index] = messages[index] | {"weight": 0}
        elif train_on != "all" and index < chat.prompt:
            messages[index] = {"weight": 0} | messages[index]
    return replace(chat, messages=messages)


class Turns:
    """Splits chats into sequences with their targets. `notes` and `stops` grow as it does."""

    def __init__(self, markup: Markup, notes: Counter[str], *, everything: bool) -> None:
        """The answers are trained, or with `everything` all the text. A message's weight overrides either."""
        self.stops: set[str] = set()  # The tokens on which generation should end.
        self._markup = markup
        self._notes = notes
        self._everything = everything

    def split(self, chat: Chat) -> list[Text]:
        """Return the chat's sequences, as few as let each answer follow the prompt that it is served with."""
        chat = replace(chat, messages=[self._without_stop(message) for message in chat.messages])
        renderings = Renderings(self._markup.template, self._markup.tags, chat)
        self._check_messages(renderings)
        indices = [
            index
            for index, message in enumerate(chat.messages)
            if is_trained(message) or (self._everything and message["role"] == "assistant")
        ]
        if chat.tools:
            self._check_tools(renderings, indices)
        sequences = sequences_of(self._markup, renderings, indices)

        # The last sequence runs to the end of the chat if it can. If not, what is left to train gets one of its own.
        whole = ChatSequence(renderings.whole, len(chat.messages), len(renderings.whole))
        remaining = chat.messages[sequences[-1].count :] if sequences else chat.messages
        if sequences and whole.text.startswith(sequences[-1].text):
            sequences[-1] = replace(whole, turns=sequences[-1].turns)
        elif any(message.get("weight", self._everything) for message in remaining):
            sequences.append(whole)
        return [self._text(renderings, sequence, before) for before, sequence in pairwise([ChatSequence(), *sequences])]

    def _without_stop(self, message: Message) -> Message:
        """Return an answer without a typed stop token at its end, since the template adds one."""
        stop = self._markup.stop
        content = message["content"].rstrip()
        if message["role"] == "assistant" and stop and content.endswith(stop):
            return message | {"content": content.removesuffix(stop)}
        return message

    def _check_messages(self, renderings: Renderings) -> None:
        """Refuse a chat of which the template leaves out a message or a call."""
        messages = renderings.chat.messages
        try:
            offsets = renderings.whole_layout.offsets
        except RecordError:
            uses_tools = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
            if uses_tools and "tool" not in self._markup.template.text:
                raise RecordError(f"the chat template has no place for tools. {_NO_TOOLS}") from None
            raise
        for index, message in enumerate(messages):
            written = [(index, f"call{number}") in offsets for number in range(len(message.get("tool_calls", ())))]
            if any(written) and not all(written):
                raise RecordError(
                    f"message {index + 1} has {len(written)} parallel tool calls, and the chat template writes only "
                    f"{sum(written)} a turn. Give each call a turn of its own, or give another --chat-template"
                )
            if not all(written):
                raise RecordError(f"the chat template has no place for tool calls. {_NO_TOOLS}")
            if not written and renderings.has_content(index) and (index, "end") not in offsets:
                raise RecordError(
                    f"the chat template leaves out message {index + 1} ({message['role']}), or its end. {REMEDY}"
                )

    def _check_tools(self, renderings: Renderings, indices: list[int]) -> None:
        """Refuse or note a template that does not list the tools. Some leave that to the system prompt."""
        chat = renderings.chat
        count = max(indices[0], 1) if indices else len(chat.messages)
        without = replace(chat, messages=chat.messages[:count], tools=None)
        if renderings.text(count, prompt=True) != self._markup.template.render(without, prompt=True):
            return
        if not self._markup.writes_calls:
            raise RecordError(f"the chat template has no place for tools. {_NO_TOOLS}")
        self._notes[LOST_TOOLS] += 1

    def _text(self, renderings: Renderings, sequence: ChatSequence, before: ChatSequence) -> Text:
        """Return the sequence's text, with targets in the messages that the sequence `before` it does not hold."""
        messages = renderings.chat.messages
        trained = np.zeros(len(sequence.text), bool)
        weighted_context = [  # The messages other than answers that have a weight of their own.
            index
            for index in range(before.count, sequence.count)
            if "weight" in messages[index] and messages[index]["role"] != "assistant"
        ]
        if self._everything:
            trained[self._history_end(before, sequence, renderings) :] = True
        if weighted_context:
            layout = sequence.layout(renderings)
            for index in weighted_context:
                start, end = content_span(layout, index)
                self._set_targets(trained, sequence.text, messages[index], start, end)
        ends = []
        for index, turn in sorted(sequence.turns.items()):
            self._set_targets(trained, sequence.text, messages[index], turn.start, turn.end)
            if is_trained(messages[index]):
                self._note_answer(messages[index], turn, sequence.text[turn.start : turn.end])
                ends.append(turn.end)
        return Text(sequence.text, trained, ends)

    def _history_end(self, before: ChatSequence, sequence: ChatSequence, renderings: Renderings) -> int:
        """Return where the last answer of the sequence `before` ends in this one, which has it as history."""
        if not before.turns:
            return 0
        layout = sequence.layout(renderings)
        start = max((offset for (index, _), offset in layout.offsets.items() if index < before.count), default=0)
        following = [offset for (index, _), offset in layout.offsets.items() if index >= before.count]
        following += [turn.start for turn in sequence.turns.values()]
        end = min((offset for offset in following if offset >= start), default=len(sequence.text))
        stops = (before.turns[before.count - 1].stop, self._markup.history_stop)
        controls = self._markup.controls.finditer(sequence.text, start, end)
        return next((control.end() for control in controls if control[0] in stops), end)

    def _set_targets(self, trained: NDArray[np.bool_], text: str, message: Message, start: int, end: int) -> None:
        """Set the targets of a message that lies from `start` to `end`."""
        trained[start:end] = message.get("weight", 1)
        if "untrained" not in message:
            return
        for first, last in self._locate_untrained(text[start:end], message):
            # A word's token holds the space before it, which would make that token a target.
            if text.endswith(" ", start, start + first):
                first -= 1
            trained[start + first : start + last] = False

    def _locate_untrained(self, written: str, message: Message) -> list[tuple[int, int]]:
        """Return where the untrained spans of a message's content lie in what is `written` for it."""
        content = message["content"]
        find = written.find if "tool_calls" in message else written.rfind  # Calls follow it, reasoning comes first.
        for form in (content, content.strip()):
            start = find(form)
            if start >= 0:
                trimmed = content.index(form)
                spans = np.clip(np.array(message["untrained"]).reshape(-1, 2) - trimmed, 0, len(form))
                return [(start + first, start + last) for first, last in spans.tolist()]

        # The template lays out the reasoning in its own way, so each stretch is looked for in turn.
        located = []
        done = 0  # In the content.
        end = 0  # In what is written.
        for first, last in message["untrained"]:
            for stretch in (content[done:first], content[first:last]):
                words = stretch.strip()
                if words not in written[end:]:
                    words = words.removeprefix(self._markup.tags.opening.strip()).strip()  # The prompt has it.
                start = written.find(words, end)
                if start < 0:
                    raise RecordError(REWRITTEN)
                end = start + len(words)
            located.append((start, end))
            done = last
        return located

    def _note_answer(self, message: Message, turn: Turn, written: str) -> None:
        tags = self._markup.tags
        self.stops.add(turn.stop)
        if turn.adds_reasoning and tags.closing.strip() not in self._markup.template.text:
            self._notes[ADDED_REASONING] += 1
        if not _contains(written, tags.reasoning_in(message)):
            self._notes[LOST_REASONING] += 1
        if not _contains(written, tags.answer_in(message)):
            self._notes[LOST_CONTENT] += 1


def _contains(text: str, part: str) -> bool:
    """Return whether the text contains the part, white space aside."""
    return part in text or "".join(part.split()) in "".join(text.split())
