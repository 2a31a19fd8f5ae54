"""A chat template with its variables, and the plain one for a tokenizer that has none."""

import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from types import FrameType
from typing import TYPE_CHECKING, Any

import jinja2
import jinja2.nodes

from padless.data.encoding.fields import refusal
from padless.data.encoding.messages import Message
from padless.data.encoding.shapes import Chat
from padless.errors import RecordError, UserError, cause, suggestion

if TYPE_CHECKING:
    from _typeshed import TraceFunction

REMEDY = "Change the record, or give another --chat-template"
PLAIN_FORMAT = r"User:\n...\n\nAssistant:\n..."

QUESTION: Message = {"role": "user", "content": "Q"}
ANSWER: Message = {"role": "assistant", "content": "A"}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "sample001", "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}],
}
RESULT: Message = {"role": "tool", "content": "R", "tool_call_id": "sample001"}
SAMPLE = Chat([QUESTION, ANSWER, QUESTION, ANSWER])
SYSTEM: Message = {"role": "system", "content": "S"}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "D", "parameters": {"type": "object"}}}]
_TOOL_SAMPLE = Chat([SYSTEM, QUESTION, CALL, RESULT], TOOLS)

_MOST_LINES = 200_000  # On one sample. No template in TRL runs 1,000.
_MOST_CHARACTERS = 1_000_000
_ENDLESS = "The chat template runs on and on over a chat of four short messages. Mend it, or give --chat-template."
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' own, which Jinja lacks.
_DATE = datetime(2026, 1, 1)
_PLAIN = r"""{{- START }}
{%- if tools %}{{ 'Tools:\n' }}{{ tools | tojson }}{{ '\n\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize }}{{ ':\n' }}
    {%- if message.reasoning_content %}{{ 'Reasoning: ' + message.reasoning_content + '\n\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first }}Call: {{ call.function | tojson }}
    {%- endfor %}
    {{- END if message.role == 'assistant' }}{{ '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}
"""


def plain_template(start: str, end: str) -> str:
    """Return a template in which each turn is its role, a colon, a line end and its content, and answers `end`."""
    tokens = {"START": start, "END": end}
    return re.sub("START|END", lambda name: json.dumps(tokens[name[0]], ensure_ascii=False), _PLAIN)


def parsed_arguments(words: Iterable[str]) -> dict[str, Any]:
    """Return the value of each NAME=VALUE: as JSON reads it, or else as text."""
    values: dict[str, Any] = {}
    for word in words:
        name, _, value = word.partition("=")
        values[name] = value
        with suppress(ValueError):
            values[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return values


class Template:
    """Renders chats as `apply_chat_template` does, with no tokenizer, and with the same text on every day."""

    def __init__(self, texts: dict[str, str], tokens: dict[str, Any], arguments: tuple[str, ...] | None) -> None:
        """`texts` holds a tokenizer's templates by name, and `tokens` its special tokens."""
        self.text = "\n".join(texts.values())
        self.bos: str = tokens.get("bos_token", "")
        self.eos: str | None = tokens.get("eos_token")
        self._texts = {name: _with_fixed_date(text) for name, text in texts.items()}
        for argument in arguments or ():
            name, equals, _ = argument.partition("=")
            if not equals or name not in self._variable_names:
                hint = suggestion(name, self._variable_names) if equals else ""
                raise UserError(
                    f"--template-args {argument}: give NAME=VALUE, with a name that the template reads.{hint}"
                )
        self._variables = tokens | parsed_arguments(arguments or ())
        self.samples = self._samples()  # They show tokens that the template puts together from parts.

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return a record's arguments, less those that are null. Refuse one that the template does not read."""
        given = {name: value for name, value in arguments.items() if value is not None}
        for name in given:
            if name not in self._variable_names:
                remedy = f"Correct it.{suggestion(name, self._variable_names)} Or give another --chat-template"
                raise refusal(name, 'in "chat_template_kwargs" is not read by the chat template', remedy)
        return given

    def render(self, chat: Chat, *, prompt: bool = False) -> str:
        """Return the chat's text, with the arguments of tool calls in the form that the template takes."""
        if any("tool_calls" in message for message in chat.messages) and self._takes_written_arguments:
            chat = _with_written_arguments(chat)
        return self._render(chat, prompt=prompt)

    def _render(self, chat: Chat, *, prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # Here, because it takes seconds.

        template = self._texts.get("tool_use" if chat.tools else "default", self._texts.get("default"))
        if template is None:
            raise UserError(f"The tokenizer has the templates {', '.join(self._texts)}. Give one as --chat-template.")
        try:
            variables = self._variables | chat.arguments | {"add_generation_prompt": prompt}
            return render_jinja_template([chat.messages], chat.tools, chat_template=template, **variables)[0][0]
        except jinja2.TemplateSyntaxError as error:
            raise _syntax_error(error) from None
        except UserError:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RecordError(f"the chat template refuses this chat ({cause(error)}). {REMEDY}") from None

    @cached_property
    def _takes_written_arguments(self) -> bool:
        """Whether it needs a call's arguments as a string of JSON: it fails on an object, or prints it as Python."""
        sample = Chat([QUESTION, CALL])
        with suppress(RecordError):
            if repr(CALL["tool_calls"][0]["function"]["arguments"]) not in self._render(sample):
                return False
        with suppress(RecordError):
            self._render(_with_written_arguments(sample))
            return True
        return False

    @cached_property
    def _variable_names(self) -> set[str]:
        """The variables that it reads."""
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        try:
            trees = [environment.parse(_GENERATION_TAG.sub("", text)) for text in self._texts.values()]
        except jinja2.TemplateSyntaxError as error:
            raise _syntax_error(error) from None
        return {node.name for tree in trees for node in tree.find_all(jinja2.nodes.Name) if node.ctx == "load"}

    def _samples(self) -> str:
        """Return a few short chats as one text. Refuse a template that runs on and on over these."""
        from transformers.utils.chat_template_utils import render_jinja_template

        for template in self._texts.values():
            with suppress(Exception):  # It shows again below. This only compiles, which is slow under `_bounded`.
                render_jinja_template([], chat_template=template)
        texts = []
        for sample, prompt in ((SAMPLE, False), (_TOOL_SAMPLE, True)):
            with suppress(RecordError), _bounded():
                texts.append(self._render(sample, prompt=prompt))
        if sum(map(len, texts)) > _MOST_CHARACTERS:
            raise UserError(_ENDLESS)
        return "".join(texts)


@contextmanager
def _bounded() -> Iterator[None]:
    """Stop any template that runs too many lines. Jinja's sandbox bounds one `range`, and not loops within loops."""
    lines = itertools.count()

    def trace(frame: FrameType, _event: str, _argument: object) -> "TraceFunction | None":
        if frame.f_code.co_filename != "<template>":
            return None
        if next(lines) > _MOST_LINES:
            raise UserError(_ENDLESS)
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


def _syntax_error(error: jinja2.TemplateSyntaxError) -> UserError:
    return UserError(f"The chat template, line {error.lineno}: {cause(error)}. Mend the template.")


def _with_written_arguments(chat: Chat) -> Chat:
    """Return the chat with each tool call's arguments as a string of JSON."""

    def written(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {"type": "function"} | call | {"function": call["function"] | {"arguments": arguments}}

    messages = []
    for message in chat.messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [written(call) for call in message["tool_calls"]]}
        messages.append(message)
    return replace(chat, messages=messages)


def _with_fixed_date(template: str) -> str:
    """Return the template with a fixed date in place of today's, which would give other ids every day."""
    # transformers lets no function be passed in place of `strftime_now`.
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(_DATE.strftime(call[2])), template)
