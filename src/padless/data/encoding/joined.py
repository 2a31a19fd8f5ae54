"""Prompts and their answers as one text, with no chat template."""

import numpy as np

from padless.data.encoding.messages import is_trained
from padless.data.encoding.shapes import Chat
from padless.data.encoding.turns import Text
from padless.errors import RecordError

BLANK_LINE = "\n\n"


def joined(chat: Chat, end_token: str, *, everything: bool) -> Text:
    """Return the text up to the last answer's end, which a document's end token is to follow.

    A system prompt, reasoning and an untrained answer are each followed by a blank line, and an earlier answer that is
    trained by `end_token`.
    """
    if chat.tools or chat.arguments or any("tool_calls" in message for message in chat.messages):
        raise RecordError(
            "its tools or template arguments have no place where prompts are joined to their answers. Leave out "
            "--plain-prompts, and give a tokenizer that has no chat template one, such as --chat-template plain"
        )
    texts = []
    trained = []
    ends = []
    for index, message in enumerate(chat.messages):
        is_last = index == len(chat.messages) - 1
        text = message["content"]
        if "reasoning_content" in message:
            text = message["reasoning_content"] + BLANK_LINE + text
        if message["role"] == "user":
            text += chat.separator or ""
        elif not is_last:
            text += end_token if is_trained(message) else BLANK_LINE
        texts.append(text)
        trained.append(bool(message.get("weight", everything or is_trained(message))))
        if is_trained(message) and not is_last:
            ends.append(sum(map(len, texts)))
    return Text("".join(texts), np.repeat(trained, [len(text) for text in texts]), ends)
