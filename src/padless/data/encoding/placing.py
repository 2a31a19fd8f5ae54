"""An answer's reasoning, moved to where the chat template looks for it: a field of the message, or its content."""

from collections import Counter
from dataclasses import replace

from padless.data.encoding.markup import Markup
from padless.data.encoding.messages import Message, with_reasoning
from padless.data.encoding.reasoning import THINK
from padless.data.encoding.shapes import Chat
from padless.data.encoding.turns import ADDED_REASONING
from padless.errors import RecordError

_OPENING = THINK.opening.strip()
_CLOSING = THINK.closing.strip()


def with_reasoning_placed(chat: Chat, markup: Markup, notes: Counter[str]) -> Chat:
    """Return the chat with reasoning as the template's clients send it. One that knows `<think>` needs no change."""
    if _OPENING in markup.template.text or _CLOSING in markup.template.text:
        return chat
    messages = list(chat.messages)
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if "reasoning_content" not in message:
            has_block = message["content"].lstrip().startswith(_OPENING) and _CLOSING in message["content"]
            if has_block and markup.has_place_for_reasoning:
                messages[index] = _move_to_field(message)
        elif not markup.has_place_for_reasoning and ("tool_calls" not in message or markup.writes_text_with_calls):
            messages[index] = _move_to_content(message)
            notes[ADDED_REASONING] += 1
    return replace(chat, messages=messages)


def _move_to_field(message: Message) -> Message:
    block, _, answer = message["content"].partition(_CLOSING)
    reasoning = block.strip().removeprefix(_OPENING).strip()
    moved = _with_content(message, answer.lstrip())
    if any(start < 0 for start, _ in moved.get("untrained", ())):
        raise RecordError(
            "it leaves a part of its <think> block untrained, and this chat template takes reasoning whole. "
            'Set "train" on the message, or take the block out'
        )
    return with_reasoning(moved, reasoning) if reasoning else moved


def _move_to_content(message: Message) -> Message:
    block = THINK.opening + THINK.reasoning_in(message) + THINK.closing
    content = block + message["content"] if message["content"] else block.rstrip()
    return _with_content(THINK.without_reasoning(message), content)


def _with_content(message: Message, content: str) -> Message:
    """Return the message with a content that ends as its own does, and its untrained spans moved to match."""
    moved = message | {"content": content}
    if "untrained" in message:
        shift = len(content) - len(message["content"])
        moved["untrained"] = [(start + shift, end + shift) for start, end in message["untrained"]]
    return moved
