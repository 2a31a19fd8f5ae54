"""An answer's reasoning, which a record holds in a field or between tags at the start of the content."""

import re
from dataclasses import dataclass

from padless.data.encoding.fields import REASONING
from padless.data.encoding.messages import Message


@dataclass(frozen=True)
class ReasoningTags:
    """What a template writes before and after reasoning, white space included."""

    opening: str
    closing: str

    def answer_in(self, message: Message) -> str:
        """Return the message's content, less any reasoning that is written in it."""
        if message["role"] != "assistant" or "reasoning_content" in message:
            return message["content"]
        return message["content"].rpartition(self.closing.strip())[2]

    def reasoning_in(self, message: Message) -> str:
        """Return the message's reasoning without its tags, or "" if it has none."""
        if "reasoning_content" in message:
            return message["reasoning_content"].strip()
        inline = message["content"].rpartition(self.closing.strip())[0]
        return inline.strip().removeprefix(self.opening.strip()).strip()

    def without_reasoning(self, message: Message) -> Message:
        others = {name: value for name, value in message.items() if name not in REASONING}
        answer = self.answer_in(message)
        return others if answer == message["content"] else others | {"content": answer.lstrip()}

    def begun_in(self, prompt: str) -> str:
        """Return the end of a generation prompt that opens the reasoning, or closes it at once. It may be empty."""
        header = prompt
        for tag in (self.closing.strip(), self.opening.strip()):
            if header.rstrip().endswith(tag):
                header = header.rstrip().removesuffix(tag)
        return prompt[len(header) :]

    def continued(self, begun: str, message: Message, answer: str) -> str:
        """Return what a model writes after `begun`, given the rendering of its `answer` without reasoning."""
        opening = re.escape(self.opening.strip())
        closing = re.escape(self.closing.strip())
        answer = re.sub(rf"\A\s*({opening}\s*)?{closing}\s*", "", answer)
        if self.closing.strip() in begun:
            return answer
        inline = message["content"].removesuffix(self.answer_in(message).lstrip())
        if inline.strip():  # It keeps the spelling that it has in the record.
            reasoning = inline.lstrip().removeprefix(self.opening.strip()).lstrip()
        elif begun == self.opening.strip():  # A template with no line end after one tag has none before the other.
            reasoning = self.reasoning_in(message) + self.closing.strip()
        else:
            reasoning = self.reasoning_in(message) + self.closing
        if not begun:
            reasoning = self.opening + reasoning
        return reasoning + answer


THINK = ReasoningTags("<think>\n", "\n</think>\n\n")
_IN_USE = (
    THINK,
    ReasoningTags("<|channel>thought\n", "\n<channel|>"),
    ReasoningTags("[THINK]", "[/THINK]"),
)


def tags_of(template: str) -> ReasoningTags:
    """Return the tags that the template names, or else the usual ones, for where it does not write them itself."""
    return next((tags for tags in _IN_USE if tags.closing.strip() in template), THINK)
