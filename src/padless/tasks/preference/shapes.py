"""What a record of preference data holds: a chosen and a rejected answer, or one answer with a label.

Each side is rewritten as a record of an ordinary shape, so it is read as it would be for fine-tuning.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import ClassVar

from padless.config.options import DataOptions, ReadOptions, Shape
from padless.data.encoding.fields import (
    PREFERENCES,
    VERDICTS,
    Fields,
    as_number,
    decoded,
    ignored_names,
    is_blank,
    refusal,
    shown,
    tidied,
)
from padless.data.encoding.messages import Message, holds_messages, read_messages
from padless.data.encoding.shapes import Chat, Content, Document, Dropped, Shapes, Written
from padless.data.encoding.unread import says
from padless.data.readers.record import tidy
from padless.errors import RecordError

_SIDES = (
    ("chosen", "rejected"),
    ("text_chosen", "text_rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
    ("messages", "rejected_messages"),
    ("messages", "rejected_response"),
)
_CHATS = ("conversations", "messages")
_INSTRUCTIONS = ("instruction", "question")
_PROMPTS = ("prompt", *_INSTRUCTIONS, *_CHATS, "input")  # The first that is filled is the prompt.
_SIDE_SHAPES: tuple[Shape | None, ...] = ("prompt/completion", "alpaca", "messages", "sharegpt", "text", None)
_TEMPLATE = """--templates '{"prompt": "{a}", "chosen": "{b}", "rejected": "{c}"}'"""
_TRANSCRIPT = re.compile(r"(?s)\s*Human: .*\n\r?\nAssistant:")
_WRITTEN_OUT_ANSWER = re.compile(r'(?s)\s*\{.*"(role|from)"\s*:\s*"(assistant|gpt|function_call)".*\}\s*')
_NEXT_TURN = {"user": re.compile(r"\r?\n\r?\nAssistant: ?"), "assistant": re.compile(r"\r?\n\r?\nHuman: ?")}


@dataclass(frozen=True)
class Judged:
    """A chosen and a rejected side, or a single one. In a chat, only what follows its `prompt` is judged."""

    sides: tuple[Written, ...]
    is_good: bool = True  # Of the first side. A second is the rejected one.
    margin: float = 0.0


class PairShapes:
    """The `RecordParser` of preference data."""

    reads_pairs: ClassVar[bool] = False

    def __init__(self, options: DataOptions, *, template: str, joins_prompts: bool) -> None:
        self._names_one_answer = bool(options.shape or options.text_field or options.prompt_field)
        self.found: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()
        self._keeps_transcripts = options.plain_prompts
        self._readers = {}
        for shape in _SIDE_SHAPES:
            reading = ReadOptions(shape=shape, ignore_fields=options.ignore_fields) if shape else options
            self._readers[shape] = Shapes(reading, template=template, joins_prompts=joins_prompts)
            self._readers[shape].unused = self.unused
        self._ignored = ignored_names(options.ignore_fields)
        self._own = {*PREFERENCES, *VERDICTS, *_PROMPTS, "margin"} - self._ignored
        self.known = self._own | self._readers[None].known

    def recognise(self, record: Fields) -> Judged | Dropped:
        fields = tidied({name: value for name, value in record.items() if tidy(name) in self._own})
        others = {name: value for name, value in record.items() if tidy(name) not in self._own}
        # In a table of several shapes each row has all the columns, and most are empty.
        present = [names for names in _SIDES if fields.keys() >= set(names)]
        filled = [names for names in present if not is_blank(fields[names[1]])]
        verdicts = [name for name in sorted(VERDICTS) if not is_blank(fields.get(name))]
        if len({rejected for _, rejected in filled}) > 1:
            raise RecordError(f"has both {shown(filled[0])} and {shown(filled[-1])}. Keep one pair")
        if filled or (present and not verdicts):
            return self._pair((filled or present)[0], fields, others)
        if verdicts:
            return self._labelled(verdicts[0], fields, others)
        if not VERDICTS.isdisjoint(fields):
            return Dropped("no label")
        raise RecordError(
            f'has neither "chosen" and "rejected" nor a "label" among its fields {shown(list(record))}. Name them '
            f"with {_TEMPLATE} or, for plain chats and documents, give --task causal"
        )

    def _pair(self, names: tuple[str, str], fields: Fields, others: Fields) -> Judged | Dropped:
        if self._names_one_answer:
            raise RecordError(
                "is a pair, and --shape, --text-field and --prompt-field name one answer. Leave them out, and name "
                f"any other fields with {_TEMPLATE}"
            )
        chosen, rejected = (fields.pop(name) for name in names)
        margin = _read_margin(fields.pop("margin", None))
        names_prompt = not fields.keys().isdisjoint(_PROMPTS)
        fields = _with_request_opened({name: value for name, value in fields.items() if not is_blank(value)})
        prompt_name = next((name for name in _PROMPTS if name in fields), None)
        prompt = fields.pop(prompt_name) if prompt_name else None
        self.found["/".join(filter(None, (prompt_name, *names)))] += 1
        if is_blank(chosen) or is_blank(rejected):
            return Dropped("empty answer")
        if names[0] in _CHATS and not holds_messages(rejected):  # It takes the place of the chat's last answer.
            prompt_name = names[0]
            *prompt, chosen = _listed(chosen)

        sides = []
        for answer in (chosen, rejected):
            shape, written = self._as_record(prompt_name or "prompt", prompt, answer)
            side = self._readers[shape].recognise(_overridden(others | fields, written))
            if isinstance(side, Dropped):
                return side
            assert isinstance(side, Chat | Document)
            sides.append(side)
        texts = [side.text for side in sides if isinstance(side, Document)]
        if len(texts) == 1:
            raise RecordError(f"only one of its {shown(names)} is a chat. Write both alike")
        if texts and len({text.split()[0] for text in texts}) > 1:  # Nor do they begin with a prompt.
            if names_prompt:
                return Dropped("empty question")
            self._check_none_is_the_prompt(others)
        return _compared(sides[0], sides[1], margin)

    def _check_none_is_the_prompt(self, others: Fields) -> None:
        for name in others:
            if tidy(name) not in self.known and tidy(name) not in self._ignored:
                raise refusal(name, 'may be the prompt, as it has no "prompt"', f"Name the fields with {_TEMPLATE}")

    def _as_record(self, prompt_name: str, prompt: object, answer: object) -> tuple[Shape, Fields]:
        """Return a shape and its fields, which hold one side with its prompt."""
        if _is_transcript(answer):
            answer = _read_transcript(str(answer))
            prompt = None if _is_transcript(prompt) else prompt
        elif _is_transcript(prompt) and isinstance(answer, str) and not self._keeps_transcripts:
            return "messages", {"messages": _read_transcript(f"{prompt}{answer}")}
        if holds_messages(answer) and read_messages(answer)[0]["role"] in ("system", "developer", "user"):
            asked = [message["content"] for message in read_messages(prompt)] if holds_messages(prompt) else prompt
            if not says(read_messages(answer), asked):
                raise refusal(prompt_name, "is no part of the chats that are compared", "Put it into both")
            return "messages", {"messages": answer}
        if holds_messages(prompt):
            is_message = holds_messages(answer) or _WRITTEN_OUT_ANSWER.fullmatch(str(answer))  # As a table holds one.
            answered = _listed(answer) if is_message else [{"role": "assistant", "content": answer}]
            if prompt_name == "conversations":
                return "sharegpt", {"conversations": _listed(prompt) + answered}
            return "messages", {"messages": _listed(prompt) + answered}
        if prompt is None and not holds_messages(answer):
            return "text", {"text": answer}
        if prompt_name in _INSTRUCTIONS:
            return "alpaca", {"instruction": prompt, "output": answer}
        return "prompt/completion", {"prompt": prompt, "completion": answer}

    def _labelled(self, verdict: str, fields: Fields, others: Fields) -> Judged | Dropped:
        value = fields.pop(verdict)
        reader = self._readers[None]
        if as_number(value) not in (1, 0, -1):
            raise refusal(verdict, f"is {shown(value)}", "Give true for a good answer and false for a bad one")
        side: Content = reader.recognise(others | fields)
        self.found.update(f"{shape}/{verdict}" for shape in reader.found)
        reader.found.clear()
        if isinstance(side, Dropped):
            return side
        if not isinstance(side, Chat) or side.trace:
            raise RecordError(f'has a "{verdict}", but no prompt and answer. For a text, give --task classification')
        return Judged((_last_answer(side),), is_good=as_number(value) == 1)

    def unjudged(self, record: Fields) -> Judged | Dropped:
        """Return a record's one text or answer, read as a side of a pair is. Any verdict on it is left out."""
        fields = {name: value for name, value in tidied(record).items() if name not in (*VERDICTS, *PREFERENCES)}
        shape = None
        answer_name = next((name for name in ("completion", "response", "text") if name in fields), None)
        if answer_name and (_is_transcript(fields[answer_name]) or _is_transcript(fields.get("prompt"))):
            shape, written = self._as_record("prompt", fields.pop("prompt", None), fields.pop(answer_name))
            fields |= written
        side = self._readers[shape].recognise(fields)
        if isinstance(side, Dropped):
            return side
        if not isinstance(side, Chat | Document):
            raise RecordError("holds ids, which do not tell where its answer lies. Give its text or its messages")
        return Judged((_last_answer(side) if isinstance(side, Chat) else side,))


def _compared(chosen: Written, rejected: Written, margin: float) -> Judged | Dropped:
    """Return the pair, whose answers start at the first turn in which its sides differ."""
    if not isinstance(chosen, Chat) or not isinstance(rejected, Chat):
        return Judged((chosen, rejected), margin=margin)
    prompt = 0
    last = min(len(chosen.messages), len(rejected.messages)) - 1
    while prompt < last and _said(chosen.messages[prompt]) == _said(rejected.messages[prompt]):
        prompt += 1
    if any(side.messages[prompt]["role"] != "assistant" for side in (chosen, rejected)):
        is_one_prompt = _said(chosen.messages[prompt]) == _said(rejected.messages[prompt])
        return Dropped("empty answer" if is_one_prompt else "different prompts")
    return Judged((_judged_from(chosen, prompt), _judged_from(rejected, prompt)), margin=margin)


def _last_answer(chat: Chat) -> Chat:
    """Return the chat with no target up to its user's last turn."""
    questions = [index for index, message in enumerate(chat.messages) if message["role"] == "user"]
    return _judged_from(chat, questions[-1] + 1 if questions else 0)


def _said(message: Message) -> list[object]:
    """Return what tells two turns apart. A score or an id does not."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [message["role"], message["content"], message.get("reasoning_content"), calls]


def _judged_from(chat: Chat, prompt: int) -> Chat:
    """Return the chat with no target in its first `prompt` messages, whatever weights those have."""
    context = [
        {name: value for name, value in message.items() if name not in ("weight", "untrained")}
        for message in chat.messages[:prompt]
    ]
    return replace(chat, messages=context + chat.messages[prompt:], prompt=prompt)


def _read_margin(value: object) -> float:
    margin = 0.0 if is_blank(value) else as_number(value)
    if margin is None or not math.isfinite(margin):
        raise refusal("margin", f"is {shown(value)}", "Give a number")
    return margin


def _with_request_opened(fields: Fields) -> Fields:
    """Return the fields with the messages and tools of OpenAI's `input` among them."""
    request = fields.get("input")
    if isinstance(request, str) and re.match(r'(?s)\s*\{.*"messages"\s*:', request):  # A table holds it as text.
        request = decoded(request, '"input"')
    if not isinstance(request, dict) or holds_messages(request):
        return fields
    request = tidied(request)
    request["input"] = request.pop("messages", None)
    return fields | request


def _overridden(fields: Fields, written: Fields) -> Fields:
    """Return the fields, with the `written` ones in place of any of the same names."""
    return {name: value for name, value in fields.items() if tidy(name) not in written} | written


def _listed(messages: object) -> list[object]:
    listed = decoded(messages, "the text in place of its messages")
    return list(listed) if isinstance(listed, list) else [listed]


def _is_transcript(value: object) -> bool:
    return isinstance(value, str) and bool(_TRANSCRIPT.match(value))


def _read_transcript(text: str) -> list[Message]:
    """Return the turns of Anthropic's `Human:` and `Assistant:`. They alternate, so a repeated name is text."""
    messages = []
    role = "user"
    start = text.index("Human: ") + len("Human: ")
    while header := _NEXT_TURN[role].search(text, start):
        messages.append({"role": role, "content": text[start : header.start()]})
        role = "assistant" if role == "user" else "user"
        start = header.end()
    return [*messages, {"role": role, "content": text[start:]}]
