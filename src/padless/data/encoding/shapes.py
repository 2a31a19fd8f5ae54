"""What a record holds: a document, a prompt with its answer, a chat, a logged call, or ready ids."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from padless.config.options import ReadOptions
from padless.data.encoding.calls import as_history, call_fields, check_is_no_prefill, read_call, trace_of
from padless.data.encoding.dotted_paths import value_at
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
    Tool,
    add_call_ids,
    holds_messages,
    is_trained,
    read_messages,
    read_tools,
    with_reasoning,
    with_tool_types,
)
from padless.data.encoding.ready import ID_FIELDS
from padless.data.encoding.unread import OF_A_CHAT, OF_THE_REASONING, OF_THE_TEMPLATE, check_unread, says
from padless.data.readers.batch_files import Line, unjoined
from padless.data.readers.record import tidy, unknown_shape
from padless.errors import RecordError

_SYSTEM = ("system", "system_prompt", "system_message")
_CHAT_FIELDS = (*_SYSTEM, "tools", "functions", "chat_template_kwargs")
_PAIR_FIELDS = ("history", *OF_THE_REASONING, *_CHAT_FIELDS)
_INSTRUCTION_FIELDS = ("input", "context", *_PAIR_FIELDS)
_INSTRUCTIONS = ("instruction", "question")
_CALL = "request/response"


class _Shape(NamedTuple):
    required: tuple[str, ...]  # The fields that make the shape. The last holds what is trained.
    optional: tuple[str, ...]  # The fields that it also reads.


_SHAPES = {
    "text": _Shape(("text",), ()),
    "messages": _Shape(("messages",), _CHAT_FIELDS),
    "sharegpt": _Shape(("conversations",), _CHAT_FIELDS),
    "input_ids": _Shape(("input_ids",), ID_FIELDS),
    "prompt/completion": _Shape(("prompt", "completion"), _PAIR_FIELDS),
    "prompt/response": _Shape(("prompt", "response"), _PAIR_FIELDS),
    "input/output": _Shape(("input", "output"), _PAIR_FIELDS),
    "question/answer": _Shape(("question", "answer"), _INSTRUCTION_FIELDS),
    "alpaca": _Shape(("instruction", "output"), _INSTRUCTION_FIELDS),
    "dolly": _Shape(("instruction", "response"), _INSTRUCTION_FIELDS),
    _CALL: _Shape(("request", "response"), ()),
}


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Tool] | None = None
    arguments: Fields = field(default_factory=dict)  # For the template.
    prompt: int = 0  # So many of the first messages are a prompt, whose answers are only context.
    joinable: bool = False  # A prompt and its completion, which need no template: one is the other's continuation.
    separator: str | None = None  # Between a question and its answer, with no template. None if they came as messages.
    # Of a logged call:
    trace: int = 0  # The key of the calls that continue one another. Never 0.
    alternatives: tuple[Message, ...] = ()  # The other choices, each in place of the last message.
    unfinished: int = 0  # The choices that are left out.


@dataclass(frozen=True)
class Ids:
    """A record that is tokenized already."""

    fields: Fields


@dataclass(frozen=True)
class Dropped:
    """A record that makes no example."""

    reason: str


Written = Document | Chat
Content = Written | Ids | Dropped


class Shapes:
    """The `RecordParser` of documents and chats. Its counters grow until whoever reports them clears them."""

    reads_pairs: ClassVar[bool] = False

    def __init__(self, options: ReadOptions, *, template: str = "", joins_prompts: bool = True) -> None:
        """`template` is the chat template's text. With `joins_prompts`, a prompt and its completion go without it."""
        self._template = template
        self._joins_prompts = joins_prompts
        self._ignored = ignored_names(options.ignore_fields)
        self._paths = [path for path in (options.text_field, options.prompt_field, options.answer_field) if path]
        self._roots = {tidy(path.partition(".")[0]) for path in self._paths}
        self._shapes = _allowed_shapes(options, self._paths)
        self._required = {name: set(shape.required) for name, shape in self._shapes.items() if name != _CALL}
        self._used = {
            name: {*shape.required, *self._roots} | (set(shape.optional) - self._ignored)
            for name, shape in self._shapes.items()
        }

        watched = {*VERDICTS, *MEDIA, *OF_A_CHAT}
        if PREFERENCES.isdisjoint(self._roots):  # Whoever names one side has said what to do with the other.
            watched |= PREFERENCES
        self.known = (watched.union(*self._used.values()) - self._ignored) | self._roots
        self.found: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()

    def recognise(self, record: Fields) -> Content:
        """Return what the record holds. Raise `RecordError` if that is unclear, or if any of it would be lost."""
        fields = tidied({name: value for name, value in record.items() if tidy(name) in self.known})
        for path in self._paths:
            fields[tidy(path)] = value_at(path, record)
        candidates = [shape for shape, required in self._required.items() if fields.keys() >= required]
        # Beside another shape, a request and its response only tell where that came from.
        is_filled = any(not is_blank(fields[self._shapes[shape].required[0]]) for shape in candidates)
        call = call_fields(record, self._ignored) if _CALL in self._shapes and not is_filled else None
        shape = _CALL if call else self._choose_shape(candidates, fields, record)
        used = set(call) if call else self._used[shape]
        self.found[shape] += 1
        self.unused.update(name for name in record if tidy(name) not in used)

        read = {name: value for name, value in fields.items() if name in used}
        content = self._read_call(call) if call else self._read_content(shape, read)
        unread = {name: value for name, value in fields.items() if name not in used and not is_blank(value)}
        if isinstance(content, Chat):
            check_unread(content.messages, content.arguments, unread, self._template)
        elif not isinstance(content, Document):  # A document is whole without its label or its picture.
            check_is_an_example(unread)
        return content

    def _choose_shape(self, candidates: list[str], fields: Fields, record: Fields) -> str:
        if len(candidates) == 1:
            return candidates[0]
        if not candidates:
            batch_line = Line.of(record)
            if batch_line:
                raise unjoined(batch_line)
            check_is_an_example({name: value for name, value in fields.items() if name in PREFERENCES})
            raise RecordError(unknown_shape(list(record)) + _nested_records_hint(record))

        # In a table of several shapes each row has all the columns, and most are empty.
        filled = {}  # Whether each shape's last field holds anything, and whether its first does.
        for shape in candidates:
            required = self._shapes[shape].required
            filled[shape] = (not is_blank(fields[required[-1]]), not is_blank(fields[required[0]]))
        if filled.get("alpaca") == (True, True):
            filled.pop("input/output", None)
        rivals = [shape for shape in filled if all(filled[shape])]
        if len(rivals) > 1:
            first, second = (" and ".join(map(shown, self._shapes[shape].required)) for shape in rivals[:2])
            raise RecordError(
                f"has both {first} and {second}, so it is unclear which to train on. "
                f"Pass --shape {rivals[0]} or --shape {rivals[1]}"
            )
        return max(filled, key=filled.__getitem__)

    def _read_content(self, shape: str, fields: Fields) -> Content:
        required = self._shapes[shape].required
        trained = fields[required[-1]]
        if is_blank(trained):
            return Dropped("empty" if is_blank(fields[required[0]]) else "empty answer")
        if len(required) == 2:
            return self._read_prompt_and_answer(required[0], required[1], fields)
        if required == ("input_ids",):
            return Ids(fields)
        if shape in ("messages", "sharegpt") or (self._paths and holds_messages(trained)):
            messages = self._read_messages(required[0], trained)
            return self._build_chat(messages, fields, sharegpt=required == ("conversations",))
        return Document(as_text(trained, f'"{required[0]}"'))

    def _read_call(self, fields: Fields) -> Chat | Dropped:
        """Return the request's messages as the prompt of the response's."""
        call = read_call(fields)
        if not call.answers:
            return Dropped(call.lost[0])
        request = {name: value for name, value in call.request.items() if name not in self._ignored}
        asked = self._read_messages("request.messages", call.request["messages"])
        if not asked:
            return Dropped("empty")
        check_is_no_prefill(request, asked[-1])
        answers = [answer for answer in self._read_messages("response.message", call.answers) if not _is_silent(answer)]
        if not answers:
            return Dropped("empty answer")
        history = [as_history(message, self._template) for message in asked]
        chat = self._build_chat([*history, answers[0]], request, prompt=len(history))
        if isinstance(chat, Dropped):
            return chat

        # A server hands these to a template that reads them.
        arguments = {
            name: request[name] for name in OF_THE_TEMPLATE if name in self._template and request.get(name) is not None
        }
        used = {"messages", *_CHAT_FIELDS, *arguments}
        self.unused.update(f"request.{name}" for name in call.request if name not in used)
        return replace(
            chat,
            arguments=arguments | chat.arguments,
            trace=trace_of(chat.messages[:-1]),
            alternatives=tuple(answers[1:]),
            unfinished=len(call.lost) + len(call.answers) - len(answers),
        )

    def _read_messages(self, field: str, value: object) -> list[Message]:
        messages = read_messages(value, self._ignored)
        unknown_fields = set().union(*messages) - MESSAGE_FIELDS
        self.unused.update(f"{field}.{name}" for name in sorted(unknown_fields))
        return messages

    def _read_prompt_and_answer(self, prompt_field: str, answer_field: str, fields: Fields) -> Content:
        prompt = fields[prompt_field]
        answer = fields[answer_field]
        main_fields = {prompt_field, answer_field, *self._roots}
        optional = {name: value for name, value in fields.items() if name not in main_fields and not is_blank(value)}
        if holds_messages(prompt) or holds_messages(answer):
            separator = None
        elif prompt_field in _INSTRUCTIONS:
            separator = "\n\n"
        else:
            separator = ""
        if separator == "" and self._joins_prompts and prompt == "" and not optional:
            return Document(as_text(answer, f'"{answer_field}"'))  # Nothing comes before it, so it may be split.

        asked = self._read_prompt(prompt_field, prompt, optional)
        answered = self._read_answer(answer_field, answer)
        if answered and answered[0]["role"] in ("system", "user"):
            asked, answered = _split_after_prompt(answered, asked, prompt_field, answer_field)
        _add_reasoning(answered, optional)

        history = _read_history(optional.get("history", []))
        chat = self._build_chat(history + asked + answered, optional, prompt=0 if history else len(asked))
        if isinstance(chat, Dropped):
            return chat
        joinable = separator == "" and (prompt_field, answer_field) == ("prompt", "completion")
        return replace(chat, separator=separator, joinable=joinable)

    def _read_prompt(self, field: str, prompt: object, optional: Fields) -> list[Message]:
        """Return the prompt's messages, with any "input" and "context" added to the last."""
        if holds_messages(prompt):
            messages = self._read_messages(field, prompt)
        else:
            text = "" if prompt is None else as_text(prompt, f'"{field}"')
            messages = [{"role": "user", "content": text}]
        for name in ("input", "context"):
            if name in optional and messages:
                texts = (messages[-1]["content"], as_text(optional[name], f'"{name}"'))
                messages[-1]["content"] = "\n\n".join(text for text in texts if text.strip())
        return messages

    def _read_answer(self, field: str, answer: object) -> list[Message]:
        if holds_messages(answer):
            return self._read_messages(field, answer)
        text = str(answer) if type(answer) is int else as_text(answer, f'"{field}"')
        return [{"role": "assistant", "content": text}]

    def _build_chat(
        self, messages: list[Message], fields: Fields, *, prompt: int = 0, sharegpt: bool = False
    ) -> Chat | Dropped:
        """Return the messages with the system prompt, the tools and the template's arguments that `fields` hold."""
        if not messages:
            return Dropped("empty")
        for name in _SYSTEM:
            if is_blank(fields.get(name)):
                continue
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": as_text(fields[name], f'"{name}"')}, *messages]
                prompt += 1
            elif messages[0]["content"] != fields[name]:
                raise RecordError(f'has a "{name}" field and a different system message. Keep one')
        if any(is_trained(message) and _is_silent(message) for message in messages[prompt:]):
            return Dropped("empty answer")
        if any(message["role"] == "user" and _is_silent(message) for message in messages[:-1]):
            return Dropped("empty question")

        tools = read_tools(fields.get("tools"), "tools")
        functions = read_tools(fields.get("functions"), "functions")
        if sharegpt or functions:
            add_call_ids(messages)
            tools = with_tool_types(tools + functions)
        arguments = decoded(fields.get("chat_template_kwargs") or {}, '"chat_template_kwargs"')
        if not isinstance(arguments, dict):
            raise RecordError('"chat_template_kwargs" is not an object. Fix it')
        arguments = {name: value for name, value in arguments.items() if tidy(name) not in self._ignored}
        return Chat(messages, tools or None, arguments, prompt)


def _allowed_shapes(options: ReadOptions, paths: list[str]) -> dict[str, _Shape]:
    """Return the one shape that flags such as --text-field describe, the one that --shape names, or all."""
    if not paths:
        return {name: shape for name, shape in _SHAPES.items() if options.shape in (None, name)}
    required = tuple(map(tidy, paths))
    optional: tuple[str, ...]
    if options.text_field:
        optional = _CHAT_FIELDS
    elif required[0] in _INSTRUCTIONS:
        optional = _INSTRUCTION_FIELDS
    else:
        optional = _PAIR_FIELDS
    return {"/".join(paths): _Shape(required, optional)}


def _nested_records_hint(record: Fields) -> str:
    for name, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return f". If {shown(name)} holds the records, save that list by itself" if name else ""
    return ""


def _add_reasoning(answered: list[Message], fields: Fields) -> None:
    """Give the last answer the reasoning that the record holds in a field of its own."""
    for name in OF_THE_REASONING:
        if name not in fields or as_number(fields[name]) is not None:  # Some data sets write "on" or "off" there.
            continue
        if not answered or says(answered, fields[name]):
            continue
        if "reasoning_content" in answered[-1]:
            raise refusal(name, "differs from the reasoning that the answer has", "Keep one")
        answered[-1] = with_reasoning(answered[-1], as_text(fields[name], f'"{name}"'))


def _is_silent(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _read_history(value: object) -> list[Message]:
    history = decoded(value, '"history"')
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise RecordError('"history" is not a list of [question, answer] pairs. Fix it')
    messages = []
    for question, answer in history:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return read_messages(messages)


def _split_after_prompt(
    whole: list[Message], asked: list[Message], prompt_field: str, answer_field: str
) -> tuple[list[Message], list[Message]]:
    """Return the prompt and the answer of an answer field that holds the whole chat, with `asked` in it."""
    whole_turns = [(message["role"], message["content"].strip()) for message in whole]
    asked_turns = [(message["role"], message["content"].strip()) for message in asked]
    for end in range(len(asked), len(whole) + 1):
        if whole_turns[end - len(asked) : end] == asked_turns:
            return whole[:end], whole[end:]
    raise RecordError(
        f'its "{answer_field}" is a whole chat, and "{prompt_field}" is not part of it. '
        f"Pass --text-field {answer_field}"
    )


def texts_of(content: Content) -> list[str]:
    """Return a document's text, or the content of each of a chat's messages."""
    if isinstance(content, Chat):
        return [message["content"] for message in content.messages]
    return [content.text] if isinstance(content, Document) else []
