"""Records to examples."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.encoding.controls import Controls
from padless.encoding.shapes import Chat, Completion, Document, Dropped, recognise
from padless.encoding.tokenizer import Tokenizer
from padless.encoding.turns import SAMPLE, Turns, render
from padless.errors import RecordError, UserError

TYPED_CONTROLS = "control tokens kept as text"
SEAMS = "trained tokens that begin in the prompt"
LOST_REASONING = "reasonings left out by the template"
LOST_CONTENT = "answers that the template shortens"


class Kind(IntEnum):
    DOCUMENT = 0  # Split when overlong.
    CHAT = 1  # Cut after a whole answer when overlong. A joined prompt and completion is a chat of one turn.


@dataclass(frozen=True)
class Example:
    kind: Kind
    ids: NDArray[np.uint32]
    trained: NDArray[np.bool_]
    cuts: NDArray[np.int64]  # The length up to the end of each trained turn.


@dataclass(frozen=True)
class Draft:
    """A record as the text to tokenize, so that many can be tokenized in one call."""

    kind: Kind
    text: str
    spans: Sequence[tuple[int, int]] = ()  # The trained characters of a chat.
    framed: bool = True  # Whether it takes a document's first and last tokens.


def _squeezed(text: str) -> str:
    return "".join(text.split())


class Encoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        document_end: str | None = None,
        plain_prompts: bool = False,
        parse_control_tokens: bool = False,
    ) -> None:
        self.start, self.end = tokenizer.document_start(), tokenizer.document_end(document_end)
        self.notes: Counter[str] = Counter()
        self.stops: set[int] = set()
        self._stock = stock = tokenizer.stock
        self._prompts_as_chats = bool(stock.chat_template) and not plain_prompts
        template_text = str(stock.chat_template or "")
        with suppress(RecordError):  # The sample shows tokens that the template puts together from parts.
            template_text += render(stock, SAMPLE)
        self._controls = Controls(stock, template_text, parse_typed=parse_control_tokens)
        self._turns = Turns(stock, self._controls.pattern)

    def draft(self, record: dict[str, Any]) -> Draft | Dropped:
        match shape := recognise(record, prompts_as_chats=self._prompts_as_chats):
            case Document(text):
                draft = Draft(Kind.DOCUMENT, text)
            case Completion(prompt, completion):
                draft = Draft(Kind.CHAT, prompt + completion, [(len(prompt), len(prompt + completion))])
            case Chat():
                return self._draft_chat(self._hidden(shape))
            case Dropped():
                return shape
        self.notes[TYPED_CONTROLS] += self._controls.count_typed(draft.text)
        self.stops.add(self.end)
        return draft

    def _hidden(self, chat: Chat) -> Chat:
        if not self._stock.chat_template:
            raise UserError("the tokenizer has no chat template. For chats, give --chat-template FILE.")
        return Chat(self._controls.hide(chat.messages), self._controls.hide(chat.tools))

    def _draft_chat(self, chat: Chat) -> Draft:
        rendered = self._turns.split(chat)
        whole = _squeezed("".join(rendered.parts))
        for message in chat.messages:
            reasoning = next(filter(None, map(message.get, ("reasoning_content", "thinking", "reasoning"))), "")
            self.notes[LOST_REASONING] += _squeezed(str(reasoning)) not in whole
            self.notes[LOST_CONTENT] += message["role"] == "assistant" and _squeezed(message["content"]) not in whole
        parts, typed = zip(*map(self._controls.reveal, rendered.parts), strict=True)
        self.notes[TYPED_CONTROLS] += sum(typed)
        self.stops.update(self._controls.ids[stop] for stop in rendered.stops)
        edges = list(accumulate(map(len, parts)))
        return Draft(Kind.CHAT, "".join(parts), list(zip(edges[:-1:2], edges[1::2], strict=True)), framed=False)

    def prompt(self, text: str, *, chat: bool) -> list[int]:
        """The ids that an answer to `text`, or the rest of it, would have followed in training."""
        if text != text.encode(errors="replace").decode():
            raise UserError("The prompt is not UTF-8 text. Check the terminal's encoding.")
        opening = [] if chat or self.start is None else [self.start]
        if chat:
            question = self._hidden(Chat([{"role": "user", "content": text}]))
            text, _ = self._controls.reveal(render(self._stock, question, prompt=True))
        encoding = self._controls.backend.encode(text, add_special_tokens=False)
        return opening + self._controls.real_ids(encoding.ids)[0].tolist()

    def encode(self, drafts: Sequence[Draft]) -> list[Example | Dropped]:
        backend = self._controls.backend
        tokenize = backend.encode_batch if any(draft.spans for draft in drafts) else backend.encode_batch_fast
        encodings = tokenize([draft.text for draft in drafts], add_special_tokens=False)
        return [self._example(draft, encoding) for draft, encoding in zip(drafts, encodings, strict=True)]

    def _example(self, draft: Draft, encoding: Any) -> Example | Dropped:
        ids, origins = self._controls.real_ids(encoding.ids)
        if not len(ids):
            return Dropped("empty")
        trained = np.full(len(ids), draft.kind == Kind.DOCUMENT)
        cuts = []
        if draft.spans:
            starts, ends = np.array(encoding.offsets)[origins].T
            for start, end in draft.spans:
                # A token that holds any character of the answer is trained, also when it begins in the prompt.
                first, last = int(np.searchsorted(ends, start, "right")), int(np.searchsorted(starts, end))
                if first < last and starts[first] < start:
                    swallowed_space = self._controls.is_control(
                        int(ids[first])
                    )  # By a header that strips to its right.
                    first += swallowed_space
                    self.notes[SEAMS] += not swallowed_space
                trained[first:last] = True
                cuts.append(last)
        if draft.framed:
            opening = [] if self.start is None else [self.start]
            ids = np.concatenate([opening, ids, [self.end]], dtype=np.uint32, casting="unsafe")
            trained = np.concatenate([np.zeros(len(opening), bool), trained, [True]])
            cuts = [len(ids)] * len(cuts)
        trained[0] = False
        return Example(draft.kind, ids, trained, np.array(cuts, np.int64))
