"""Documents and prompts that the chat template wrote before padless read them. It is not applied again."""

import re
from dataclasses import replace
from functools import cached_property

from padless.data.encoding.markup import Markup
from padless.data.encoding.shapes import Chat
from padless.data.encoding.template import ANSWER, QUESTION, SAMPLE, SYSTEM, TOOLS
from padless.errors import RecordError

_FIRST_WORD = re.compile(r"\S+\n?")


class Templated:
    """Recognizes text that the template has written, by its role headers."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._bos = markup.template.bos

    def is_document(self, text: str) -> bool:
        """Return whether it opens with one of the template's role headers, and has a control token further on."""
        opening = self._opening.match(text)
        return opening is not None and bool(self._markup.controls.search(text, opening.end()))

    def is_prompt(self, text: str) -> bool:
        """Return whether it opens with one of the template's role headers, and ends in its generation prompt."""
        return bool(self._opening.match(text)) and self._bare(text).endswith(self._bare(self._markup.prompt_end))

    def completed(self, chat: Chat) -> tuple[Chat, str]:
        """Return such a prompt and its answer, with BOS and the stop token where they lack them, and the stop."""
        *context, prompt, answer = chat.messages
        if context or chat.tools or chat.arguments or "reasoning_content" in answer:
            raise RecordError(
                "its prompt has been through the chat template already, so has no place for its system prompt, "
                "history, tools, reasoning or template arguments. Leave those out, or give the bare question"
            )
        if self._markup.template.samples.startswith(self._bos):
            prompt = prompt | {"content": self._bos + prompt["content"].removeprefix(self._bos)}
        written, stop = self._ended(answer["content"])
        return replace(chat, messages=[prompt, answer | {"content": written}], separator=""), stop

    def _ended(self, answer: str) -> tuple[str, str]:
        """Return the answer through its stop token, and that token."""
        ending, stop = self._ending
        text = answer.rstrip()
        controls = self._markup.controls.findall(text)
        if controls and text.endswith(controls[-1]) and controls[-1] not in self._markup.answer_tokens:
            return text, stop if stop in controls else controls[-1]
        return answer + ending, stop

    @cached_property
    def _ending(self) -> tuple[str, str]:
        return self._markup.ended(self._markup.after(1, [QUESTION, ANSWER]), is_call=False)

    def _bare(self, prompt: str) -> str:
        """Return the prompt without white space, and without the reasoning tags that it may end in."""
        return "".join(prompt.removesuffix(self._markup.tags.begun_in(prompt)).split())

    @cached_property
    def _opening(self) -> re.Pattern[str]:
        """BOS or none, then a header: the first word of a chat or of a later question, such as `<|im_start|>user`."""
        markup = self._markup
        chats = (Chat([QUESTION]), Chat([SYSTEM, QUESTION]), Chat([QUESTION], TOOLS))
        openings = [markup.before(chat) for chat in chats]
        texts = [text.removeprefix(self._bos) for text in openings]
        if markup.history_stop:
            _, _, later_header = markup.after(1, SAMPLE.messages).partition(markup.history_stop)
            texts.append(later_header)
        words = filter(None, map(_FIRST_WORD.search, texts))
        header = "|".join(re.escape(word[0]) for word in words) or "(?!)"
        bos = re.escape(self._bos)
        if self._bos and self._bos in openings:  # A system prompt has no header, as under DeepSeek's templates.
            return re.compile(rf"(?s)({bos}.*?|\s*)({header})")
        return re.compile(rf"({bos})?\s*({header})")
