"""What a record holds: a document, a prompt with its answer, a chat, or ready ids."""

import re
import string
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from padless.config.options import ReadOptions
from padless.encoding.messages import (
    MESSAGE_FIELDS,
    Message,
    as_text,
    decoded,
    from_sharegpt,
    holds_messages,
    read_messages,
    read_tools,
    shown,
    tidied,
)
from padless.encoding.ready import MASK_FIELDS
from padless.errors import RecordError
from padless.readers.record import tidy, unknown_shape

_CHAT_FIELDS = ("system", "tools", "chat_template_kwargs")
_INSTRUCTION_FIELDS = ("input", "context", "history", *_CHAT_FIELDS)
# For each shape: the fields that make it, the last of which holds what is trained, and those that it also reads.
_SHAPES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "text": (("text",), ()),
    "messages": (("messages",), _CHAT_FIELDS),
    "sharegpt": (("conversations",), _CHAT_FIELDS),
    "input_ids": (
        ("input_ids",),
        ("labels", "attention_mask", "completion_mask", "assistant_masks", "seq_lengths", *MASK_FIELDS),
    ),
    "prompt/completion": (("prompt", "completion"), _CHAT_FIELDS),
    "prompt/response": (("prompt", "response"), _CHAT_FIELDS),
    "input/output": (("input", "output"), _CHAT_FIELDS),
    "question/answer": (("question", "answer"), _INSTRUCTION_FIELDS),
    "alpaca": (("instruction", "output"), _INSTRUCTION_FIELDS),
    "dolly": (("instruction", "response"), _INSTRUCTION_FIELDS),
}
_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]+")


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # For the template.
    prompt: int = 0  # So many of the first messages are a prompt, whose answers are only context.
    joinable: bool = False  # A prompt and its completion, which need no template: one is the other's continuation.


@dataclass(frozen=True)
class Ids:
    fields: dict[str, Any]


@dataclass(frozen=True)
class Dropped:
    """A record that makes no example."""

    reason: str


Written = Document | Chat
Content = Written | Ids | Dropped


class Shapes:
    """The counters grow as records are recognised; whoever reports them clears them."""

    def __init__(self, options: ReadOptions) -> None:
        self._shapes = {name: fields for name, fields in _SHAPES.items() if options.shape in (None, name)}
        self._paths = tuple(filter(None, (options.text_field, options.prompt_field, options.answer_field)))
        if self._paths:
            self._shapes = {"/".join(self._paths): (tuple(map(tidy, self._paths)), _CHAT_FIELDS)}
        self._needed = {shape: set(own) for shape, (own, _) in self._shapes.items()}
        self._used = {
            shape: {*own, *extras, *(tidy(name.partition(".")[0]) for name in own)}
            for shape, (own, extras) in self._shapes.items()
        }
        self.known = set[str]().union(*self._used.values())
        self.found: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()

    def recognise(self, record: dict[str, Any]) -> Content:
        named = tidied({name: value for name, value in record.items() if tidy(name) in self.known})
        named |= {tidy(path): value_at(path, record) for path in self._paths}
        shape = self._choose(named, record)
        own, used = self._shapes[shape][0], self._used[shape]
        self.found[shape] += 1
        self.unused.update(name for name in record if tidy(name) not in used)
        named = {name: value for name, value in named.items() if name in used}

        if _is_blank(trained := named[own[-1]]):
            return Dropped("empty" if _is_blank(named[own[0]]) else "empty answer")
        if len(own) == 2:
            return _pair(named[own[0]], trained, named, own)
        if own == ("input_ids",):
            return Ids(named)
        if shape in ("messages", "sharegpt") or (self._paths and holds_messages(trained)):
            messages = read_messages(trained)
            self.unused.update(f"{own[0]}.{name}" for name in sorted(set().union(*messages) - MESSAGE_FIELDS))
            return _chat(messages, named, sharegpt=own == ("conversations",))
        return Document(as_text(trained, f'"{own[0]}"'))

    def _choose(self, named: dict[str, Any], record: dict[str, Any]) -> str:
        present = {shape: self._shapes[shape][0] for shape, needed in self._needed.items() if named.keys() >= needed}
        if len(present) == 1:
            return next(iter(present))
        if not present:
            inner = next((k for k, v in record.items() if isinstance(v, list) and v and isinstance(v[0], dict)), None)
            hint = f". If {shown(inner)} holds the records, save that list by itself" if inner else ""
            raise RecordError(unknown_shape(list(record)) + hint)
        # In a table of several shapes each row has all the columns, and most are empty.
        filled = {
            shape: (not _is_blank(named[own[-1]]), not _is_blank(named[own[0]])) for shape, own in present.items()
        }
        if filled.get("alpaca") == (True, True):
            filled.pop("input/output", None)
        rivals = [shape for shape in filled if all(filled[shape])]
        if len(rivals) > 1:
            first, second = (" and ".join(map(shown, present[shape])) for shape in rivals[:2])
            raise RecordError(
                f"has both {first} and {second}, so it is unclear which to train on. "
                f"Pass --shape {rivals[0]} or --shape {rivals[1]}"
            )
        return max(filled, key=filled.__getitem__)


def value_at(path: str, record: dict[str, Any]) -> Any:
    """The value at a dotted path. A field whose own name holds the dots comes first."""
    if whole := [value for name, value in record.items() if tidy(name) == tidy(path)]:
        return whole[0]
    value: Any = record
    for place, step in enumerate(steps := path.split(".")):
        if _is_blank(value) or _is_blank(value := decoded(value, shown(".".join(steps[:place])))):
            return None
        fields = {str(n): item for n, item in enumerate(value)} if isinstance(value, list) else value
        names = list(fields) if isinstance(fields, dict) else []
        if (name := next((n for n in (step, *names) if n in names and tidy(n) == tidy(step)), None)) is None:
            raise RecordError(
                f"has no field {shown(path)}; {shown(step)} is not among {shown(names)}. Name one that is"
            )
        value = fields[name]
    return value


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, list) and not value)


def _pair(prompt: Any, answer: Any, named: dict[str, Any], own: tuple[str, ...]) -> Content:
    is_instruction = own[0] in ("instruction", "question")
    is_prompt_chat, is_answer_chat = holds_messages(prompt), holds_messages(answer)
    if is_prompt_chat:
        asked = read_messages(prompt)
    else:
        parts = [(own[0], prompt), *((name, named.get(name)) for name in ("input", "context") if is_instruction)]
        texts = [as_text(text, f'"{name}"') for name, text in parts if text is not None]
        text = "\n\n".join(filter(str.strip, texts)) if is_instruction else "".join(texts)
        asked = [{"role": "user", "content": text}]
    if is_answer_chat:
        answered = read_messages(answer)
    else:
        text = str(answer) if type(answer) is int else as_text(answer, f'"{own[1]}"')
        answered = [{"role": "assistant", "content": text}]

    history = decoded(named.get("history") or [], '"history"')
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise RecordError('"history" is not a list of [question, answer] pairs. Fix it')
    roles = ("user", "assistant")
    earlier = read_messages([{"role": r, "content": c} for turn in history for r, c in zip(roles, turn, strict=True)])
    joinable = not (is_instruction or is_prompt_chat or is_answer_chat)
    return _chat(earlier + asked + answered, named, prompt=0 if earlier else len(asked), joinable=joinable)


def _chat(
    messages: list[Message], named: dict[str, Any], *, prompt: int = 0, joinable: bool = False, sharegpt: bool = False
) -> Content:
    if not messages:
        return Dropped("empty")
    if not _is_blank(system := named.get("system")):
        if messages[0]["role"] != "system":
            messages, prompt = [{"role": "system", "content": as_text(system, '"system"')}, *messages], prompt + 1
        elif messages[0]["content"] != system:
            raise RecordError('has a "system" field and a different system message. Keep one')
    if any(m["role"] == "assistant" and not m["content"].strip() and not m.get("tool_calls") for m in messages):
        return Dropped("empty answer")
    tools = read_tools(named.get("tools"))
    arguments = decoded(named.get("chat_template_kwargs") or {}, '"chat_template_kwargs"')
    if not isinstance(arguments, dict):
        raise RecordError('"chat_template_kwargs" is not an object. Fix it')
    tools = from_sharegpt(messages, tools) if sharegpt else tools
    return Chat(messages, tools, arguments, prompt, joinable and len(messages) == 2 and not tools)


def texts_of(content: Content) -> list[str]:
    if isinstance(content, Chat):
        return [message["content"] for message in content.messages]
    return [content.text] if isinstance(content, Document) else []


def well_formed(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(text[error.start]):04x}"
        raise RecordError(f"{half} is half of a character (a lone surrogate). Remove it") from None
    return text


def has_characters(text: str, least: int) -> bool:
    """As CoreNet measures: lower-cased, without ASCII punctuation, trimmed, and each run of white space as one."""
    for end in (8 * least, len(text)):  # The beginning of a long text settles it.
        if len(" ".join(_PUNCTUATION.sub("", text[:end].lower()).split())) >= least:
            return True
    return False
