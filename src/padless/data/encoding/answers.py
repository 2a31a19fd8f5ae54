"""One assistant turn as it is served: the prompt that the model is given, and what it must then write."""

import os
from dataclasses import dataclass

from padless.data.encoding.marks import REWRITTEN, Renderings
from padless.data.encoding.markup import Markup
from padless.errors import RecordError

_DISTINCTIVE_LENGTH = 32  # A text of so many characters is not among a template's own words by chance.


@dataclass(frozen=True)
class Answer:
    index: int  # Among the chat's messages.
    prompt: str  # The messages before it, and the generation prompt.
    written: str  # Up to the end of its stop token.
    stop: str
    adds_reasoning: bool = False  # Which the template's own rendering of this turn lacks.


def served_answer(markup: Markup, chat: Renderings, index: int) -> Answer:
    """Return the turn at `index`, as the template writes a last turn, unless that does not go on from the prompt."""
    tags = markup.tags
    message = chat.chat.messages[index]
    prompt = chat.text(index, prompt=True) if index else _opening(chat)
    begun = tags.begun_in(prompt)
    header = prompt.removesuffix(begun)
    rendered = _after_header(markup, chat, index, header)
    is_call = "tool_calls" in message
    written = rendered.removeprefix(begun)
    if rendered.startswith(begun) and _holds_reasoning(markup, chat, index, written):
        written, stop = markup.ended(written, is_call=is_call)
        return Answer(index, prompt, written, stop)

    bare = tags.without_reasoning(message)
    if bare != message:
        rendered = _after_header(markup, chat.ending_with(index, bare), index, header)
    written, stop = markup.ended(tags.continued(begun, message, rendered), is_call=is_call)
    return Answer(index, prompt, written, stop, adds_reasoning=not begun)


def _opening(chat: Renderings) -> str:
    """Return what comes before an answer that opens the chat. Templates render no prompt for no messages."""
    layout = chat.layout(1)
    if (0, "start") not in layout.offsets:
        raise RecordError("a tool call opens the chat. Put a user's message before it")
    return layout.text[: layout.offsets[0, "start"]]


def _after_header(markup: Markup, chat: Renderings, index: int, header: str) -> str:
    """Return the rendering of the turn at `index` as the last one, from where the prompt's `header` ends."""
    text = chat.text(index + 1)
    if text.startswith(header):
        return text[len(header) :]

    # This turn changes how earlier ones are rendered, so the two texts are compared from the last of those onwards.
    asked = chat.layout(index, prompt=True)
    answered = chat.layout(index + 1)
    mark = next((mark for mark in reversed(asked.offsets) if mark in answered.offsets), None)
    if mark is None or answered.text != text or not asked.text.startswith(header):
        raise RecordError(REWRITTEN)
    following = text[answered.offsets[mark] :]
    shared = len(os.path.commonprefix([header[asked.offsets[mark] :], following]))  # noqa: RUF071
    if (index, "start") in answered.offsets:
        shared = min(shared, answered.offsets[index, "start"] - answered.offsets[mark])
    for control in markup.controls.finditer(following):
        if control.start() < shared < control.end():
            return following[control.start() :]
    return following[shared:]


def _holds_reasoning(markup: Markup, chat: Renderings, index: int, rendered: str) -> bool:
    """Return whether the turn's reasoning, if it has any, is `rendered` as its reasoning."""
    tags = markup.tags
    message = chat.chat.messages[index]
    reasoning = tags.reasoning_in(message)
    if "reasoning_content" not in message:
        # A template may drop what is between the tags, or take it for the answer and put an empty reasoning first.
        closing = tags.closing.strip()
        return closing not in message["content"] or 0 < rendered.count(closing) <= message["content"].count(closing)
    if not reasoning:
        return True
    if len(reasoning) >= _DISTINCTIVE_LENGTH and reasoning in rendered and reasoning not in message["content"]:
        return True
    bare = tags.without_reasoning(message)
    return not chat.ending_with(index, bare).whole.endswith(rendered)
