"""A chat's answers in as few sequences as will do: one joins a sequence if its served text begins with all of that.

To learn this, each answer needs the chat rendered up to it, which takes quadratic time. So in a long chat an answer is
rendered only if none of its sequence had the same kinds of message around it; else it is found by the marks.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from padless.data.encoding.answers import Answer, served_answer
from padless.data.encoding.marks import REWRITTEN, MessageLayout, Renderings
from padless.data.encoding.markup import Markup
from padless.data.encoding.messages import Message
from padless.errors import RecordError

_LONG_CHAT = 24  # In messages.


@dataclass(frozen=True)
class Turn:
    """Where an answer lies in its sequence."""

    start: int
    end: int
    stop: str
    adds_reasoning: bool = False


@dataclass
class Sequence:
    text: str = ""
    count: int = 0  # The messages in it.
    rendered: int = 0  # So many of its first characters are the template's own.
    turns: dict[int, Turn] = field(default_factory=dict)  # By their places in the chat.

    def add(self, answer: Answer) -> bool:
        """Whether the answer's served text goes on from this sequence, which then becomes that text."""
        text = answer.prompt + answer.written
        if not text.startswith(self.text):
            return False
        self.text = text
        self.count = answer.place + 1
        self.rendered = len(answer.prompt)
        self.turns[answer.place] = Turn(len(answer.prompt), len(text), answer.stop, answer.adds_reasoning)
        return True

    def layout(self, chat: Renderings) -> MessageLayout:
        """Where the messages before its last answer lie."""
        layout = chat.layout(self.count)
        if not layout.text.startswith(self.text[: self.rendered]):
            layout = chat.layout(self.count - 1, prompt=True)
        if not layout.text.startswith(self.text[: self.rendered]):
            raise RecordError(REWRITTEN)
        return layout


def sequences_of(markup: Markup, chat: Renderings, places: list[int]) -> list[Sequence]:
    """The sequences that hold the answers at these places, each once and in order."""
    if len(chat.chat.messages) > _LONG_CHAT:
        try:
            return _by_likeness(markup, chat, places)
        except (LookupError, RecordError):
            pass  # Like answers are not rendered alike. If the record is at fault, that shows again below.
    sequences: list[Sequence] = []
    for place in places:
        answer = served_answer(markup, chat, place)
        if not sequences or not sequences[-1].add(answer):
            sequences.append(Sequence())
            sequences[-1].add(answer)
    return sequences


def _by_likeness(markup: Markup, chat: Renderings, places: list[int]) -> list[Sequence]:
    """The same as rendering each answer gives, or a `LookupError`."""
    kinds = [_kind(markup, message) for message in chat.chat.messages]
    sequences: list[Sequence] = []
    seen: dict[Hashable, int] = {}  # An answer that went on with this sequence, by the kinds of message around it.
    skipped: dict[int, int] = {}  # For each answer that was not rendered, one like it that was.
    for before, place in zip([0, *places], places, strict=False):
        surroundings = (*kinds[before - 1 : before + 1], frozenset(kinds[before:place]), *kinds[place - 1 : place + 2])
        if surroundings in seen and place != places[-1]:
            skipped[place] = seen[surroundings]
            continue
        answer = served_answer(markup, chat, place)
        if sequences and sequences[-1].add(answer):
            seen[surroundings] = place
            continue
        if before in skipped:
            del skipped[before]
            if not sequences[-1].add(served_answer(markup, chat, before)):
                raise LookupError
        if skipped:
            _find_skipped(sequences[-1], chat, skipped)
        seen.clear()
        skipped.clear()
        sequences.append(Sequence())
        sequences[-1].add(answer)
    if skipped:
        _find_skipped(sequences[-1], chat, skipped)
    return sequences


def _kind(markup: Markup, message: Message) -> Hashable:
    """What templates branch on."""
    content = message["content"]
    padding = (content[:1].isspace(), content[-1:].isspace())
    has_inline_reasoning = markup.tags.closing.strip() in content
    return message["role"], frozenset(message), bool(content.strip()), padding, has_inline_reasoning


def _find_skipped(sequence: Sequence, chat: Renderings, skipped: dict[int, int]) -> None:
    """Each has the header of the answer like it, and the same stop before the next message."""
    offsets = sequence.layout(chat).offsets
    text = sequence.text

    def found_like(place: int, model: int) -> Turn:
        known = sequence.turns[model]
        header = text[offsets[model - 1, "end"] : known.start]
        start = offsets[place - 1, "end"] + len(header)
        stop = text.rfind(known.stop, start, offsets[place + 1, "start"])
        if stop < 0 or not text.endswith(header, 0, start):
            raise LookupError
        return Turn(start, stop + len(known.stop), known.stop)

    if any(found_like(model, model) != sequence.turns[model] for model in set(skipped.values())):
        raise LookupError
    sequence.turns |= {place: found_like(place, model) for place, model in skipped.items()}
