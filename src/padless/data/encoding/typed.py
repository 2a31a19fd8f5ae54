"""Control tokens that are typed in a chat: text, unless they are an answer's marks for reasoning and tool calls."""

from dataclasses import replace

from padless.data.encoding.controls import Controls
from padless.data.encoding.markup import Markup
from padless.data.encoding.messages import Message
from padless.data.encoding.shapes import Chat


def hidden(chat: Chat, controls: Controls, markup: Markup) -> Chat:
    """Return the chat with those of its control tokens that are text disguised, until `Controls.reveal`."""
    messages = [_hidden_message(message, controls, markup) for message in chat.messages]
    return replace(chat, messages=messages, tools=controls.hide(chat.tools), arguments=controls.hide(chat.arguments))


def _hidden_message(message: Message, controls: Controls, markup: Markup) -> Message:
    content = message["content"]
    disguised = dict(controls.hide(message))
    keep: frozenset[str] = frozenset()
    if message["role"] == "assistant" and disguised["content"] != content:
        keep = markup.answer_tokens
        disguised["content"] = controls.hide(content, keep)
    if "untrained" in message:
        spans = message["untrained"]
        disguised["untrained"] = [[controls.hidden_offset(content, edge, keep) for edge in span] for span in spans]
    return disguised
