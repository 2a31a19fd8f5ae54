"""A chat template with its variables, and the plain one for a tokenizer that has none."""

import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from padless.encoding.shapes import Chat
from padless.errors import RecordError, UserError, cause, suggestion

REMEDY = "Change the record, or give another --chat-template"
PLAIN_FORMAT = r"User:\n...\n\nAssistant:\n..."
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
    """Each turn is its role, a colon, a line end and its content. An answer ends as a document does."""
    tokens = {"START": start, "END": end}
    return re.sub("START|END", lambda name: json.dumps(tokens[name[0]], ensure_ascii=False), _PLAIN)


class Template:
    def __init__(self, texts: dict[str, str], tokens: dict[str, Any], arguments: tuple[str, ...] | None) -> None:
        """`texts` holds a tokenizer's templates by name, and `tokens` its special tokens."""
        self.text = "\n".join(texts.values())
        self.eos: Any = tokens.get("eos_token")
        self._texts = {name: _dated(text) for name, text in texts.items()}
        self._variables = dict(tokens)
        for argument in arguments or ():
            name, equals, value = argument.partition("=")
            if not equals or name not in (words := set(re.findall(r"\w+", self.text))):
                hint = suggestion(name, words) if equals else ""
                raise UserError(
                    f"--template-args {argument}: give NAME=VALUE, with a name that the template reads.{hint}"
                )
            self._variables[name] = value
            with suppress(ValueError):
                self._variables[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)

    def render(self, chat: Chat, *, prompt: bool = False) -> str:
        """What `apply_chat_template` gives, through the function that it calls. Documents never need this import."""
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self._texts.get("tool_use" if chat.tools else "default", self._texts.get("default"))
        if template is None:
            raise UserError(f"The tokenizer has the templates {', '.join(self._texts)}. Give one as --chat-template.")
        try:
            variables = self._variables | chat.arguments | {"add_generation_prompt": prompt}
            return render_jinja_template([chat.messages], chat.tools, chat_template=template, **variables)[0][0]
        except TemplateSyntaxError as error:
            raise UserError(f"The chat template, line {error.lineno}: {cause(error)}. Mend the template.") from None
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RecordError(f"the chat template refuses this chat ({cause(error)}). {REMEDY}") from None


def _dated(template: str) -> str:
    """A template that prints today's date would give other ids every day. transformers lets no function be passed."""
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(_DATE.strftime(call[2])), template)
