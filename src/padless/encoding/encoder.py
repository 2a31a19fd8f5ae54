"""Records to examples."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.config.options import DataOptions
from padless.encoding.controls import Controls
from padless.encoding.example import Example, Kind
from padless.encoding.messages import is_trained
from padless.encoding.ready import POSITIONS, columns_of, ready_ids
from padless.encoding.shapes import (
    Chat,
    Content,
    Document,
    Dropped,
    Ids,
    Shapes,
    Written,
    has_characters,
    texts_of,
    well_formed,
)
from padless.encoding.template import Template
from padless.encoding.tokenizer import Rules
from padless.encoding.tokenizing import Tokens
from padless.encoding.turns import SAMPLE, Turns
from padless.errors import RecordError, UserError

TYPED_CONTROLS = "control tokens kept as text"
SEAMS = "trained tokens that begin in the prompt"
LOST_REASONING = "reasonings left out by the template"
LOST_CONTENT = "answers that the template shortens"
EMPTY_QUESTIONS = "user turns with no text"
PLAIN_CHATS = "chats in the plain format, as the tokenizer has no chat template"


@dataclass(frozen=True)
class Draft:
    """A record as the text to tokenize, so that many can be tokenized in one call."""

    kind: Kind
    text: str
    spans: Sequence[tuple[int, int]] = ()  # The trained characters of a chat,
    ends: Sequence[int] = ()  # and where it may be cut.
    framed: bool = True  # Whether it takes a document's first and last tokens.


def _squeezed(text: str) -> str:
    return "".join(text.split())


class Encoder:
    """`notes` and `stops` grow as records are encoded; whoever reports them clears them."""

    def __init__(self, rules: Rules, options: DataOptions) -> None:
        joins_prompts = options.plain_prompts or not rules.has_template
        self.shapes = Shapes(options, template="".join(rules.templates.values()), joins_prompts=joins_prompts)
        self.notes: Counter[str] = Counter()
        self.stops: set[int] = set()
        self._rules, self._options = rules, options
        self._opening = [] if rules.start is None else [rules.start]
        self._template = Template(rules.templates, rules.special_tokens, options.template_args)
        self._template_text = self._template.text
        with suppress(RecordError):  # The sample shows tokens that the template puts together from parts.
            self._template_text += self._template.render(SAMPLE)

    @cached_property
    def _controls(self) -> Controls:
        return Controls(self._rules.backend, self._template_text, parse_typed=self._options.parse_control_tokens)

    @cached_property
    def _turns(self) -> Turns:
        return Turns(self._template, self._controls.pattern)

    def draft_of(self, content: Content) -> Draft | Example | Dropped:
        least = self._options.min_characters
        if least and (texts := texts_of(content)) and not has_characters(" ".join(texts), least):
            return Dropped("too few characters")
        return content if isinstance(content, Dropped) else self._draft(content)

    def _draft(self, content: Written | Ids) -> Draft | Example | Dropped:
        match content:
            case Ids(fields) if fields.get(POSITIONS):
                raise UserError("this record comes with masks, which only an encoder can train on. Add --task masked.")
            case Ids(fields):
                return self._ready(*ready_ids(columns_of(fields), self._controls.size))
            case Document(text):
                draft: Draft | Dropped = self._framed(Draft(Kind.DOCUMENT, text))
            case Chat() if self._options.plain_prompts or (content.joinable and not self._rules.has_template):
                draft = self._joined(content)
            case Chat():
                draft = self._templated(content)
        if isinstance(draft, Draft):
            well_formed(draft.text)
        return draft

    def _framed(self, draft: Draft) -> Draft:
        self.notes[TYPED_CONTROLS] += self._controls.count_typed(draft.text)
        self.stops.add(self._rules.end)
        return draft

    def _joined(self, chat: Chat) -> Draft | Dropped:
        if chat.prompt != 1 or len(chat.messages) != 2 or chat.tools or chat.messages[1].keys() != {"role", "content"}:
            return self._templated(chat)  # Only a template can place a system prompt, tools or more turns.
        prompt, answer = texts_of(chat)
        prompt += "" if chat.joinable else "\n\n"
        start = 0 if self._options.train_on == "all" else len(prompt)
        return self._framed(Draft(Kind.CHAT, prompt + answer, [(start, len(prompt) + len(answer))]))

    def _templated(self, chat: Chat) -> Draft | Dropped:
        everything = self._options.train_on == "all"
        answers = {place for place, message in enumerate(chat.messages) if message["role"] == "assistant"}
        first = {"all": 0, "answers": chat.prompt, "last": max([chat.prompt, *answers])}[self._options.train_on]
        messages = [m | {"weight": 0} if n < first and n in answers else m for n, m in enumerate(chat.messages)]
        if not everything and not any(map(is_trained, messages)):
            return Dropped("no assistant turn")
        chat = self._hidden(replace(chat, messages=messages))
        rendered = self._turns.split(chat, everything=everything)

        whole = _squeezed("".join(part.text for part in rendered.parts))
        for message in chat.messages:
            self.notes[LOST_REASONING] += _squeezed(message.get("reasoning_content", "")) not in whole
            self.notes[LOST_CONTENT] += message["role"] == "assistant" and _squeezed(message["content"]) not in whole
            self.notes[EMPTY_QUESTIONS] += message["role"] == "user" and not message["content"].strip()
        texts, typed = zip(*(self._controls.reveal(part.text) for part in rendered.parts), strict=True)
        self.notes.update({TYPED_CONTROLS: sum(typed), PLAIN_CHATS: int(not self._rules.has_template)})
        self.stops.update(self._controls.ids[stop] for stop in rendered.stops)
        placed = list(zip(rendered.parts, texts, accumulate(map(len, texts)), strict=True))
        spans = [(end - len(text), end) for part, text, end in placed if part.trained and text]
        ends = [end for part, _, end in placed if part.ends_answer] + [placed[-1][2]] * everything
        return Draft(Kind.CHAT, "".join(texts), spans, ends, framed=False)

    def _hidden(self, chat: Chat) -> Chat:
        hide = self._controls.hide
        return replace(chat, messages=hide(chat.messages), tools=hide(chat.tools), arguments=hide(chat.arguments))

    def prompt(self, text: str, *, chat: bool) -> list[int]:
        """The ids that an answer to `text`, or the rest of it, would have followed in training."""
        if text != text.encode(errors="replace").decode():
            raise UserError("The prompt is not UTF-8 text. Check the terminal's encoding.")
        opening = [] if chat else self._opening
        if chat:
            question = self._hidden(Chat([{"role": "user", "content": text}]))
            text, _ = self._controls.reveal(self._template.render(question, prompt=True))
        (tokens,) = self._controls.tokenize.tokens([text])
        return opening + self._controls.real_ids(tokens[:, 0].astype(np.uint32))[0].tolist()

    def encode(self, drafts: Sequence[Draft | Example | Dropped]) -> list[Example | Dropped]:
        encoded = iter(self._encoded([draft for draft in drafts if isinstance(draft, Draft)]))
        results = (next(encoded) if isinstance(draft, Draft) else draft for draft in drafts)
        least = self._options.min_tokens
        return [
            Dropped("too few tokens") if isinstance(one, Example) and len(one.ids) < least else one for one in results
        ]

    def _encoded(self, drafts: Sequence[Draft]) -> list[Example | Dropped]:
        tokenize = self._controls.tokenize
        documents = iter(tokenize.ids([draft.text for draft in drafts if draft.kind == Kind.DOCUMENT]))
        chats = iter(tokenize.tokens([draft.text for draft in drafts if draft.kind == Kind.CHAT]))
        return [self._chat(d, next(chats)) if d.kind == Kind.CHAT else self._document(next(documents)) for d in drafts]

    def _unknown(self, ids: NDArray[np.uint32]) -> int:
        """In some vocabularies the unknown token is the end token, and never stands for text."""
        return 0 if self._controls.unknown == self._rules.end else int(np.count_nonzero(ids == self._controls.unknown))

    def _document(self, ids: NDArray[np.uint32]) -> Example | Dropped:
        ids, _ = self._controls.real_ids(ids)
        return self._example(Kind.DOCUMENT, ids, np.ones(len(ids), bool), (), framed=True)

    def _chat(self, draft: Draft, tokens: Tokens) -> Example | Dropped:
        ids, origins = self._controls.real_ids(tokens[:, 0].astype(np.uint32))
        starts, ends = tokens[origins, 1:].T
        trained = np.zeros(len(ids), bool)
        for start, end in draft.spans:
            # A token that holds any character of the answer is trained, also when it begins in the prompt.
            first, last = int(np.searchsorted(ends, start, "right")), int(np.searchsorted(starts, end))
            if first < last and starts[first] < start and not trained[first]:
                swallowed_space = self._controls.is_control(int(ids[first]))  # By a header that strips to its right.
                first += swallowed_space
                self.notes[SEAMS] += not swallowed_space
            trained[first:last] = True
        cuts = np.unique(np.searchsorted(starts, draft.ends))
        return self._example(Kind.CHAT, ids, trained, cuts, framed=draft.framed)

    def _ready(self, ids: NDArray[np.uint32], trained: NDArray[np.bool_], breaks: tuple[int, ...]) -> Example | Dropped:
        self.stops.add(self._rules.end)
        if np.count_nonzero(trained[1:]) == len(ids) - 1 - len(breaks):
            example = self._example(Kind.DOCUMENT, ids, trained, (), framed=False)
        else:
            cuts = 2 + np.flatnonzero(trained[1:] & ~np.append(trained[2:], False))  # After each run of targets.
            example = self._example(Kind.CHAT, ids, trained, cuts, framed=False)
        return replace(example, breaks=breaks) if isinstance(example, Example) else example

    def _example(
        self, kind: Kind, ids: NDArray[np.uint32], trained: NDArray[np.bool_], cuts: Any, *, framed: bool
    ) -> Example | Dropped:
        if not len(ids):
            return Dropped("empty")
        unknown = self._unknown(ids)
        if framed:
            ids = np.concatenate([self._opening, ids, [self._rules.end]], dtype=np.uint32, casting="unsafe")
            trained = np.concatenate([np.zeros(len(self._opening), bool), trained, [True]])
            cuts = [len(ids)] * (kind == Kind.CHAT)
        trained[0] = False
        if not trained.any():
            return Dropped("no target")
        return Example(kind, ids, trained, np.array(cuts, np.int64), unknown)
