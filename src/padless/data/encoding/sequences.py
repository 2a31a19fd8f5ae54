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
class ChatSequence:
    """The text of a chat up to an answer, and the answers that are trained in it."""

    text: str = ""
    count: int = 0  # The messages in it.
    rendered: int = 0  # So many of its first characters are the template's own.
    turns: dict[int, Turn] = field(default_factory=dict)  # By their indices in the chat.

    def add(self, answer: Answer) -> bool:
        """Grow to the answer's served text, if that goes on from this sequence, and return whether it does."""
        text = answer.prompt + answer.written
        if not text.startswith(self.text):
            return False
        self.text = text
        self.count = answer.index + 1
        self.rendered = len(answer.prompt)
        self.turns[answer.index] = Turn(len(answer.prompt), len(text), answer.stop, answer.adds_reasoning)
        return True

    def layout(self, chat: Renderings) -> MessageLayout:
        """Return where the messages before its last answer lie."""
        layout = chat.layout(self.count)
        if not layout.text.startswith(self.text[: self.rendered]):
            layout = chat.layout(self.count - 1, prompt=True)
        if not layout.text.startswith(self.text[: self.rendered]):
            raise RecordError(REWRITTEN)
        return layout


def sequences_of(markup: Markup, chat: Renderings, indices: list[int]) -> list[ChatSequence]:
    """Return the sequences that hold the answers at these indices, each once and in order."""
    if len(chat.chat.messages) > _LONG_CHAT:
        try:
            return _sequences_by_likeness(markup, chat, indices)
        except (LookupError, RecordError):
            pass  # Like answers are not rendered alike. If the record is at fault, that shows again below.
    sequences: list[ChatSequence] = []
    for index in indices:
        answer = served_answer(markup, chat, index)
        if not sequences or not sequences[-1].add(answer):
            sequences.append(ChatSequence())
            sequences[-1].add(answer)
    return sequences


def _sequences_by_likeness(markup: Markup, chat: Renderings, indices: list[int]) -> list[ChatSequence]:
    """Return the same as rendering each answer would, or raise `LookupError`."""
    kinds = [_kind(markup, message) for message in chat.chat.messages]
    sequences: list[ChatSequence] = []
    seen: dict[Hashable, int] = {}  # An answer that went on with this sequence, by the kinds of message around it.
    skipped: dict[int, int] = {}  # For each answer that was not rendered, its twin, one like it that was.
    for previous, index in zip([0, *indices], indices, strict=False):
        surroundings = (
            *kinds[previous - 1 : previous + 1],
            frozenset(kinds[previous:index]),
            *kinds[index - 1 : index + 2],
        )
        if surroundings in seen and index != indices[-1]:
            skipped[index] = seen[surroundings]
            continue
        answer = served_answer(markup, chat, index)
        if sequences and sequences[-1].add(answer):
            seen[surroundings] = index
            continue
        if previous in skipped:
            del skipped[previous]
            if not sequences[-1].add(served_answer(markup, chat, previous)):
                raise LookupError
        if skipped:
            _locate_skipped(sequences[-1], chat, skipped)
        seen.clear()
        skipped.clear()
        sequences.append(ChatSequence())
        sequences[-1].add(answer)
    if skipped:
        _locate_skipped(sequences[-1], chat, skipped)
    return sequences


def _kind(markup: Markup, message: Message) -> Hashable:
    """Return all of a message that templates branch on."""
    content = message["content"]
    padding = (content[:1].isspace(), content[-1:].isspace())
    has_inline_reasoning = markup.tags.closing.strip() in content
    return message["role"], frozenset(message), bool(content.strip()), padding, has_inline_reasoning


def _locate_skipped(sequence: ChatSequence, chat: Renderings, skipped: dict[int, int]) -> None:
    """Add the turns that were not rendered. Each has its twin's header, and its stop before the next message."""
    offsets = sequence.layout(chat).offsets
    text = sequence.text

    def locate_like(index: int, twin: int) -> Turn:
        known = sequence.turns[twin]
        header = text[offsets[twin - 1, "end"] : known.start]
        start = offsets[index - 1, "end"] + len(header)
        stop = text.rfind(known.stop, start, offsets[index + 1, "start"])
        if stop < 0 or not text.endswith(header, 0, start):
            raise LookupError
        return Turn(start, stop + len(known.stop), known.stop)

    if any(locate_like(twin, twin) != sequence.turns[twin] for twin in set(skipped.values())):
        raise LookupError
    sequence.turns |= {index: locate_like(index, twin) for index, twin in skipped.items()}
