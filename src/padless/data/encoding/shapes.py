"""What a record holds: a document, a prompt with its answer, a chat, or ready ids."""

import re
import string
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from padless.config.options import ReadOptions
from padless.data.encoding.fields import (
    MEDIA,
    PREFERENCES,
    VERDICTS,
    Fields,
    as_number,
    as_text,
    check_is_an_example,
    decoded,
    ignored_names,
    is_blank,
    refusal,
    shown,
    tidied,
)
from padless.data.encoding.messages import (
    MESSAGE_FIELDS,
    Message,
    from_bare_functions,
    holds_messages,
    is_trained,
    read_messages,
    read_tools,
    with_reasoning,
)
from padless.data.encoding.ready import ID_FIELDS
from padless.data.encoding.unread import OF_A_CHAT, OF_THE_REASONING, check_unread, says
from padless.data.readers.record import tidy, unknown_shape
from padless.errors import RecordError

_SYSTEM = ("system", "system_prompt", "system_message")
_CHAT_FIELDS = (*_SYSTEM, "tools", "functions", "chat_template_kwargs")
_PAIR_FIELDS = ("history", *OF_THE_REASONING, *_CHAT_FIELDS)
_INSTRUCTION_FIELDS = ("input", "context", *_PAIR_FIELDS)
_INSTRUCTIONS = ("instruction", "question")
# For each shape: the fields that make it, the last of which holds what is trained, and those that it also reads.
_SHAPES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "text": (("text",), ()),
    "messages": (("messages",), _CHAT_FIELDS),
    "sharegpt": (("conversations",), _CHAT_FIELDS),
    "input_ids": (("input_ids",), ID_FIELDS),
    "prompt/completion": (("prompt", "completion"), _PAIR_FIELDS),
    "prompt/response": (("prompt", "response"), _PAIR_FIELDS),
    "input/output": (("input", "output"), _PAIR_FIELDS),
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
    separator: str | None = None  # Between a question and its answer, with no template. None if they came as messages.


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

    reads_pairs: ClassVar[bool] = False

    def __init__(self, options: ReadOptions, *, template: str = "", joins_prompts: bool = True) -> None:
        """`template` is the chat template's text. With `joins_prompts`, a prompt and its completion go without it."""
        self._template, self._joins_prompts = template, joins_prompts
        self._ignored = ignored_names(options.ignore_fields)
        self._shapes = {name: fields for name, fields in _SHAPES.items() if options.shape in (None, name)}
        self._paths = tuple(filter(None, (options.text_field, options.prompt_field, options.answer_field)))
        if self._paths:
            own = tuple(map(tidy, self._paths))
            extras = _INSTRUCTION_FIELDS if own[0] in _INSTRUCTIONS else _PAIR_FIELDS
            self._shapes = {"/".join(self._paths): (own, _CHAT_FIELDS if options.text_field else extras)}
        self._needed = {shape: set(own) for shape, (own, _) in self._shapes.items()}
        self._roots = {tidy(path.partition(".")[0]) for path in self._paths}
        self._used = {
            shape: {*own, *self._roots} | (set(extras) - self._ignored) for shape, (own, extras) in self._shapes.items()
        }
        # Whoever names one side of a comparison has said what to do with the other.
        comparing = PREFERENCES if PREFERENCES.isdisjoint(self._roots) else ()
        watched = {*comparing, *VERDICTS, *MEDIA, *OF_A_CHAT}
        self.known = (watched.union(*self._used.values()) - self._ignored) | self._roots
        self.found: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()

    def recognise(self, record: dict[str, Any]) -> Content:
        named = tidied({name: value for name, value in record.items() if tidy(name) in self.known})
        named |= {tidy(path): value_at(path, record) for path in self._paths}
        shape = self._choose(named, record)
        used = self._used[shape]
        self.found[shape] += 1
        self.unused.update(name for name in record if tidy(name) not in used)
        content = self._content(shape, {name: value for name, value in named.items() if name in used})
        unused = {name: value for name, value in named.items() if name not in used and not is_blank(value)}
        if isinstance(content, Chat):
            check_unread(content.messages, content.arguments, unused, self._template)
        elif not isinstance(content, Document):  # A document is whole without its label or its picture.
            check_is_an_example(unused)
        return content

    def _content(self, shape: str, named: Fields) -> Content:
        own = self._shapes[shape][0]
        if is_blank(trained := named[own[-1]]):
            return Dropped("empty" if is_blank(named[own[0]]) else "empty answer")
        if len(own) == 2:
            return self._pair(own, named)
        if own == ("input_ids",):
            return Ids(named)
        if shape in ("messages", "sharegpt") or (self._paths and holds_messages(trained)):
            return self._chat(self._messages(own[0], trained), named, sharegpt=own == ("conversations",))
        return Document(as_text(trained, f'"{own[0]}"'))

    def _messages(self, field: str, found: Any) -> list[Message]:
        messages = read_messages(found, self._ignored)
        self.unused.update(f"{field}.{name}" for name in sorted(set().union(*messages) - MESSAGE_FIELDS))
        return messages

    def _pair(self, own: tuple[str, ...], named: Fields) -> Content:
        prompt, answer = named[own[0]], named[own[1]]
        others = {name: value for name, value in named.items() if name not in own and not is_blank(value)}
        others = {name: value for name, value in others.items() if name not in self._roots}
        separator: str | None = "\n\n" if own[0] in _INSTRUCTIONS else ""
        if holds_messages(prompt) or holds_messages(answer):
            separator = None
        if separator == "" and self._joins_prompts and prompt == "" and not others:
            return Document(as_text(answer, f'"{own[1]}"'))  # Nothing comes before it, so it may be split.

        if holds_messages(prompt):
            asked = self._messages(own[0], prompt)
        else:
            asked = [{"role": "user", "content": "" if prompt is None else as_text(prompt, f'"{own[0]}"')}]
        for name in ("input", "context"):
            if name in others and asked:
                texts = (asked[-1]["content"], as_text(others[name], f'"{name}"'))
                asked[-1]["content"] = "\n\n".join(filter(str.strip, texts))
        if holds_messages(answer):
            answered = self._messages(own[1], answer)
        else:
            text = str(answer) if type(answer) is int else as_text(answer, f'"{own[1]}"')
            answered = [{"role": "assistant", "content": text}]
        if answered and answered[0]["role"] in ("system", "user"):
            asked, answered = _parted(answered, asked, own)
        for name in OF_THE_REASONING:
            is_text = name in others and as_number(others[name]) is None  # Some data sets write "on" or "off" there.
            if is_text and answered and not says(answered, others[name]):
                if "reasoning_content" in answered[-1]:
                    raise refusal(name, "differs from the reasoning that the answer has", "Keep one")
                answered[-1] = with_reasoning(answered[-1], as_text(others[name], f'"{name}"'))

        earlier = _history(others.get("history", []))
        chat = self._chat(earlier + asked + answered, others, prompt=0 if earlier else len(asked))
        if not isinstance(chat, Chat):
            return chat
        return replace(chat, separator=separator, joinable=separator == "" and own == ("prompt", "completion"))

    def _chat(self, messages: list[Message], named: Fields, *, prompt: int = 0, sharegpt: bool = False) -> Content:
        if not messages:
            return Dropped("empty")
        for name in (name for name in _SYSTEM if not is_blank(named.get(name))):
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": as_text(named[name], f'"{name}"')}, *messages]
                prompt += 1
            elif messages[0]["content"] != named[name]:
                raise RecordError(f'has a "{name}" field and a different system message. Keep one')
        if any(is_trained(message) and _is_silent(message) for message in messages[prompt:]):
            return Dropped("empty answer")
        if any(message["role"] == "user" and _is_silent(message) for message in messages[:-1]):
            return Dropped("empty question")
        tools = read_tools(named.get("tools"), "tools")
        functions = read_tools(named.get("functions"), "functions")
        if sharegpt or functions:
            tools = from_bare_functions(messages, [*(tools or ()), *(functions or ())] or None)
        arguments = decoded(named.get("chat_template_kwargs") or {}, '"chat_template_kwargs"')
        if not isinstance(arguments, dict):
            raise RecordError('"chat_template_kwargs" is not an object. Fix it')
        arguments = {name: value for name, value in arguments.items() if tidy(name) not in self._ignored}
        return Chat(messages, tools, arguments, prompt)

    def _choose(self, named: dict[str, Any], record: dict[str, Any]) -> str:
        present = {shape: self._shapes[shape][0] for shape, needed in self._needed.items() if named.keys() >= needed}
        if len(present) == 1:
            return next(iter(present))
        if not present:
            check_is_an_example({name: value for name, value in named.items() if name in PREFERENCES})
            inner = next((k for k, v in record.items() if isinstance(v, list) and v and isinstance(v[0], dict)), None)
            hint = f". If {shown(inner)} holds the records, save that list by itself" if inner else ""
            raise RecordError(unknown_shape(list(record)) + hint)
        # In a table of several shapes each row has all the columns, and most are empty.
        filled = {shape: (not is_blank(named[own[-1]]), not is_blank(named[own[0]])) for shape, own in present.items()}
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
        if is_blank(value) or is_blank(value := decoded(value, shown(".".join(steps[:place])))):
            return None
        fields = {str(n): item for n, item in enumerate(value)} if isinstance(value, list) else value
        names = list(fields) if isinstance(fields, dict) else []
        if (name := next((n for n in (step, *names) if n in names and tidy(n) == tidy(step)), None)) is None:
            raise RecordError(
                f"has no field {shown(path)}; {shown(step)} is not among {shown(names)}. Name one that is"
            )
        value = fields[name]
    return value


def _is_silent(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _history(found: Any) -> list[Message]:
    history = decoded(found, '"history"')
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise RecordError('"history" is not a list of [question, answer] pairs. Fix it')
    roles = ("user", "assistant")
    return read_messages([{"role": r, "content": c} for turn in history for r, c in zip(roles, turn, strict=True)])


def _parted(whole: list[Message], asked: list[Message], own: tuple[str, ...]) -> tuple[list[Message], list[Message]]:
    """The prompt and the answer of an answer field that holds the whole chat, with `asked` in it."""
    said = [(message["role"], message["content"].strip()) for message in whole]
    wanted = [(message["role"], message["content"].strip()) for message in asked]
    for end in range(len(wanted), len(said) + 1):
        if said[end - len(wanted) : end] == wanted:
            return whole[:end], whole[end:]
    raise RecordError(f'its "{own[1]}" is a whole chat, and "{own[0]}" is not part of it. Pass --text-field {own[1]}')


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
