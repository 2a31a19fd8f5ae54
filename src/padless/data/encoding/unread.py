"""The fields of a record that its chat has not read, and which of them would have changed it."""

import re
from functools import cache
from typing import Any

from padless.data.encoding.fields import (
    PREFERENCES,
    PREFERRED,
    REASONING,
    Fields,
    as_number,
    check_is_an_example,
    refusal,
)
from padless.data.encoding.messages import Message, holds_messages, read_messages

_OF_THE_PROMPT = ("instruction", "input", "context", "contexts", "passage", "choices", "options", "history")
_OF_THE_ANSWER = ("response", "completion", "output", "answer")  # Beside a chat that ends in a question.
_OF_THE_TEMPLATE = ("documents", "enable_thinking", "reasoning_effort")
_OF_THE_CALLS = ("tool_calls", "function_call", "loss_mask")
_OF_SOME_TEMPLATES = ("tools", "functions", "function_calls", "tool_responses", "tool_plan", "channel")  # In a message.
OF_THE_REASONING = (*REASONING, "thought", "cot", "complex_cot", "chain_of_thought")
OF_A_CHAT = (*_OF_THE_PROMPT, *_OF_THE_ANSWER, *_OF_THE_TEMPLATE, *_OF_THE_CALLS, *OF_THE_REASONING)


def check_unread(messages: list[Message], arguments: Fields, unread: Fields, template: str) -> None:
    """Refuse a chat whose record says more than would be trained. `arguments` are those for the `template`."""
    if any(_ends_in(messages, unread[name]) for name in PREFERRED.intersection(unread)):
        unread = {name: value for name, value in unread.items() if name not in PREFERENCES}  # It is the better side.
    check_is_an_example(unread)
    for name, value in unread.items():
        is_missing = name in _OF_THE_PROMPT or (name in OF_THE_REASONING and as_number(value) is None)
        is_missing = is_missing or (name in _OF_THE_ANSWER and messages[-1]["role"] != "assistant")
        if is_missing and not says(messages, value):
            raise refusal(name, "would be left out of the chat", "Put it into a message, by --templates if need be")
        if name in _OF_THE_TEMPLATE and name not in arguments:
            raise refusal(name, "would not reach the chat template", 'Put it into "chat_template_kwargs"')
        if name in _OF_THE_CALLS:
            raise refusal(name, "belongs to a message, and it is unclear to which", "Put it into that message")
    for name in sorted(set(_OF_SOME_TEMPLATES).intersection(set().union(*messages))):
        if template and not _reads(template, name):
            raise refusal(name, "stands in a message, where the chat template does not read it", "Give one that does")


def says(messages: list[Message], value: Any) -> bool:
    """Whether the messages hold all the text in a field's value."""
    if isinstance(value, dict | list):
        return all(says(messages, inner) for inner in (value.values() if isinstance(value, dict) else value))
    texts = (message.get(name, "") for message in messages for name in ("role", "content", "reasoning_content"))
    return not isinstance(value, str) or any(value.strip() in text for text in texts)


def _ends_in(messages: list[Message], answer: Any) -> bool:
    """Whether a field's text, or the last of its messages, is the chat's last answer."""
    theirs = read_messages(answer) if holds_messages(answer) else [{"content": answer}]
    return messages[-1]["role"] == "assistant" and theirs[-1]["content"] == messages[-1]["content"]


@cache
def _reads(template: str, name: str) -> bool:
    """Whether the template looks this field up in anything, as in `message.name` or `message["name"]`."""
    return bool(re.search(rf"""\.{name}\b|["']{name}["']""", template))
