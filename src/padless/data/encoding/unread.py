"""The fields of a record that its chat has not read, and which of them would have changed it."""

import re
from functools import cache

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
OF_THE_TEMPLATE = ("documents", "enable_thinking", "reasoning_effort")
_OF_THE_CALLS = ("tool_calls", "function_call", "loss_mask")
_OF_SOME_TEMPLATES = ("tools", "functions", "function_calls", "tool_responses", "tool_plan", "channel")  # In a message.
OF_THE_REASONING = (*REASONING, "thought", "cot", "complex_cot", "chain_of_thought")
OF_A_CHAT = (*_OF_THE_PROMPT, *_OF_THE_ANSWER, *OF_THE_TEMPLATE, *_OF_THE_CALLS, *OF_THE_REASONING)


def check_unread(messages: list[Message], arguments: Fields, unread: Fields, template: str) -> None:
    """Refuse a chat whose record says more than would be trained. `arguments` are those for the `template`."""
    if any(_ends_in(messages, unread[name]) for name in PREFERRED.intersection(unread)):
        unread = {name: value for name, value in unread.items() if name not in PREFERENCES}  # It is the better side.
    check_is_an_example(unread)
    for name, value in unread.items():
        if _belongs_in_chat(name, value, messages) and not says(messages, value):
            raise refusal(name, "would be left out of the chat", "Put it into a message, by --templates if need be")
        if name in OF_THE_TEMPLATE and name not in arguments:
            raise refusal(name, "would not reach the chat template", 'Put it into "chat_template_kwargs"')
        if name in _OF_THE_CALLS:
            raise refusal(name, "belongs to a message, and it is unclear to which", "Put it into that message")
    message_fields = set().union(*messages)
    for name in sorted(message_fields.intersection(_OF_SOME_TEMPLATES)):
        if template and not _reads(template, name):
            raise refusal(name, "stands in a message, where the chat template does not read it", "Give one that does")


def _belongs_in_chat(name: str, value: object, messages: list[Message]) -> bool:
    if name in OF_THE_REASONING:
        return as_number(value) is None  # Some data sets write "on" or "off" there.
    if name in _OF_THE_ANSWER:
        return messages[-1]["role"] != "assistant"
    return name in _OF_THE_PROMPT


def says(messages: list[Message], value: object) -> bool:
    """Return whether the messages hold all the text in a field's value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return all(says(messages, item) for item in value)
    if not isinstance(value, str):
        return True
    texts = (message.get(name, "") for message in messages for name in ("role", "content", "reasoning_content"))
    return any(value.strip() in text for text in texts)


def _ends_in(messages: list[Message], answer: object) -> bool:
    """Return whether a field's text, or the last of its messages, is the chat's last answer."""
    given = read_messages(answer) if holds_messages(answer) else [{"content": answer}]
    return messages[-1]["role"] == "assistant" and given[-1]["content"] == messages[-1]["content"]


@cache
def _reads(template: str, name: str) -> bool:
    """Return whether the template looks this field up in anything, as in `message.name` or `message["name"]`."""
    return bool(re.search(rf"""\.{name}\b|["']{name}["']""", template))
