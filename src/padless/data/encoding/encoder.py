"""Records to examples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.config.options import DataOptions
from padless.data.encoding.controls import Controls
from padless.data.encoding.example import Example, Kind
from padless.data.encoding.joined import joined
from padless.data.encoding.markup import Markup
from padless.data.encoding.messages import is_trained
from padless.data.encoding.placing import with_reasoning_placed
from padless.data.encoding.prefixes import tokens_of
from padless.data.encoding.ready import POSITIONS, columns_of, ready_ids
from padless.data.encoding.shapes import (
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
from padless.data.encoding.template import Template
from padless.data.encoding.templated import Templated
from padless.data.encoding.tokenizer import Rules
from padless.data.encoding.tokenizing import Tokens
from padless.data.encoding.turns import Text, Turns, weighted
from padless.data.encoding.typed import hidden
from padless.errors import UserError

TYPED_CONTROLS = "control tokens kept as text"
TEMPLATED = "texts that a chat template wrote, whose control tokens are read as tokens"
SEAMS = "trained tokens that begin in the prompt"
PLAIN_CHATS = "chats in the plain format, as the tokenizer has no chat template"
JOINED_PROMPTS = "prompts joined to their answers as they are"
SEPARATED_PROMPTS = "prompts joined to their answers by a blank line"
_HAS_MASKS = "this record comes with masks, which only an encoder can train on. Add --task masked."


@dataclass(frozen=True)
class Draft:
    """A record as the text to tokenize, so that many can be tokenized in one call."""

    kind: Kind
    text: str
    spans: Sequence[tuple[int, int]] = ()  # The trained characters of a chat,
    ends: Sequence[int] = ()  # and where it may be cut.
    framed: bool = True  # Whether it takes a document's first and last tokens.
    later: Sequence["Draft"] = ()  # A chat's other sequences.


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
        self._everything = options.train_on == "all"

    @cached_property
    def _controls(self) -> Controls:
        written = self._template.text + self._template.samples
        return Controls(self._rules.backend, written, parse_typed=self._options.parse_control_tokens)

    @cached_property
    def _markup(self) -> Markup:
        return Markup(self._template, self._controls.pattern)

    @cached_property
    def _templated(self) -> Templated:
        return Templated(self._markup)

    @cached_property
    def _turns(self) -> Turns:
        return Turns(self._markup, self.notes, everything=self._everything)

    def draft_of(self, content: Content) -> Draft | Example | Dropped:
        least = self._options.min_characters
        if least and (texts := texts_of(content)) and not has_characters(" ".join(texts), least):
            return Dropped("too few characters")
        return content if isinstance(content, Dropped) else self._draft(content)

    def _draft(self, content: Written | Ids) -> Draft | Example | Dropped:
        match content:
            case Ids(fields):
                columns = columns_of(fields)
                if len(columns.get(POSITIONS, ())):
                    raise UserError(_HAS_MASKS)
                return self._ready(*ready_ids(columns, self._controls.size))
            case Document(text) if self._templated.is_document(text):
                self._note_templated(text)
                return Draft(Kind.DOCUMENT, self._controls.reveal(well_formed(self._trimmed(text)))[0])
            case Document(text):
                text = self._trimmed(text) if self._options.parse_control_tokens else text
                return self._framed(Draft(Kind.DOCUMENT, well_formed(text)))
            case Chat():
                return self._chat_draft(weighted(content, self._options.train_on))

    def _framed(self, draft: Draft) -> Draft:
        self.notes[TYPED_CONTROLS] += self._controls.count_typed(draft.text)
        self.stops.add(self._rules.end)
        return draft

    def _trimmed(self, text: str) -> str:
        """Without the line end that a file has after a text's own end token."""
        return text.rstrip() if text.rstrip().endswith(self._end_token) else text

    @cached_property
    def _end_token(self) -> str:
        return next(token for token, number in self._controls.vocabulary.items() if number == self._rules.end)

    def _note_templated(self, text: str) -> None:
        self.notes[TEMPLATED] += 1
        self.stops.add(self._rules.end)
        if self._markup.stop and self._markup.stop in text:
            self.stops.add(self._controls.ids[self._markup.stop])

    def _chat_draft(self, chat: Chat) -> Draft | Dropped:
        """Its format follows from its shape and the options alone, so all records of a shape share one."""
        if not self._everything and not any(message.get("weight", is_trained(message)) for message in chat.messages):
            return Dropped("no assistant turn")
        if chat.separator is not None and self._templated.is_prompt(chat.messages[-2]["content"]):
            chat, stop = self._templated.completed(chat)
            self.notes[TEMPLATED] += 1
            self.stops.add(self._controls.ids[stop])
            return self._revealed(joined(chat, self._end_token, everything=self._everything))
        is_joined = self._options.plain_prompts or (chat.joinable and not self._rules.has_template)
        if is_joined and chat.separator is not None:
            self.notes[SEPARATED_PROMPTS if chat.separator else JOINED_PROMPTS] += 1
            self.stops.add(self._rules.end)
            text = joined(hidden(chat, self._controls, self._markup), self._end_token, everything=self._everything)
            return replace(self._revealed(text), framed=True)

        chat = replace(chat, arguments=self._template.checked(chat.arguments))
        chat = with_reasoning_placed(chat, self._markup, self.notes)
        first, *later = map(self._revealed, self._turns.split(hidden(chat, self._controls, self._markup)))
        self.stops.update(self._controls.ids[stop] for stop in self._turns.stops)
        self._turns.stops.clear()
        if not self._rules.has_template:
            self.notes[PLAIN_CHATS] += 1
        return replace(first, later=later)

    def _revealed(self, text: Text) -> Draft:
        """Stand-ins and disguises differ in length from what they replace, so each stretch is revealed apart."""
        changes = 1 + np.flatnonzero(text.trained[1:] != text.trained[:-1])
        edges = sorted({0, *changes.tolist(), *text.ends, len(text.text)})
        stretches = []
        for start, end in pairwise(edges):
            stretch, typed = self._controls.reveal(text.text[start:end])
            stretches.append(stretch)
            self.notes[TYPED_CONTROLS] += typed
        moved = dict(zip(edges, accumulate(map(len, stretches), initial=0), strict=True))
        spans = [(moved[start], moved[end]) for start, end in pairwise(edges) if text.trained[start]]
        ends = [moved[end] for end in text.ends] + [end for _, end in spans[-1:]]
        return Draft(Kind.CHAT, well_formed("".join(stretches)), spans, ends, framed=False)

    def prompt(self, text: str, *, chat: bool) -> list[int]:
        """The ids that an answer to `text`, or the rest of it, would have followed in training."""
        if text != text.encode(errors="replace").decode():
            raise UserError("The prompt is not UTF-8 text. Check the terminal's encoding.")
        opening = [] if chat else self._opening
        if chat:
            question = hidden(Chat([{"role": "user", "content": text}]), self._controls, self._markup)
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
        texts = [each.text for draft in drafts if draft.kind == Kind.CHAT for each in (draft, *draft.later)]
        chats = tokens_of(tokenize, texts)
        return [
            _end_to_end([self._chat(each, next(chats)) for each in (draft, *draft.later)])
            if draft.kind == Kind.CHAT
            else self._document(next(documents))
            for draft in drafts
        ]

    def _unknown(self, ids: NDArray[np.uint32]) -> int:
        """In some vocabularies the unknown token is the end token, and never stands for text."""
        return 0 if self._controls.unknown == self._rules.end else int(np.count_nonzero(ids == self._controls.unknown))

    def _document(self, ids: NDArray[np.uint32]) -> Example | Dropped:
        ids, _ = self._controls.real_ids(ids)
        return self._example(Kind.DOCUMENT, ids, np.ones(len(ids), bool), (), framed=True)

    def _chat(self, draft: Draft, tokens: Tokens) -> Example | Dropped:
        tokens = self._parted(draft, tokens)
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

    def _parted(self, draft: Draft, tokens: Tokens) -> Tokens:
        """A prompt ends in `<think>\\n`, and an empty reasoning begins with `\\n`. Served, those are two tokens."""
        for seam, _ in reversed(draft.spans):
            if not draft.text[seam - 1 : seam + 1].isspace():
                continue
            place = int(np.searchsorted(tokens[:, 2], seam, "right"))
            if not 0 < place < len(tokens) - 1:
                continue
            _, start, end = tokens[place].tolist()
            around, _ = self._controls.real_ids(tokens[[place - 1, place + 1], 0].astype(np.uint32))
            if (
                start < seam
                and draft.text[start:end].isspace()
                and all(map(self._controls.is_control, around.tolist()))
            ):
                before, after = self._controls.tokenize.tokens([draft.text[start:seam], draft.text[seam:end]])
                before[:, 1:] += start
                after[:, 1:] += seam
                tokens = np.concatenate([tokens[:place], before, after, tokens[place + 1 :]])
        return tokens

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
            # Where control tokens are read as tokens, a text may have these already.
            opening = [] if self._is_typed(ids[0], self._rules.start) else self._opening
            closing = [] if self._is_typed(ids[-1], self._rules.end) else [self._rules.end]
            cuts = [cut + len(opening) for cut in cuts if cut < len(ids)]
            ids = np.concatenate([opening, ids, closing], dtype=np.uint32, casting="unsafe")
            trained = np.concatenate([np.zeros(len(opening), bool), trained, np.ones(len(closing), bool)])
            if kind == Kind.CHAT:
                cuts.append(len(ids))
        trained[0] = False
        if not trained.any():
            return Dropped("no target")
        return Example(kind, ids, trained, np.array(cuts, np.int64), unknown)

    def _is_typed(self, number: np.uint32, control: int | None) -> bool:
        return number == control and self._controls.is_control(int(number))


def _end_to_end(sequences: list[Example | Dropped]) -> Example | Dropped:
    """One example of a chat's sequences, less those that have no target."""
    kept = [sequence for sequence in sequences if isinstance(sequence, Example)]
    if len(kept) <= 1:
        return (kept or sequences)[0]
    starts = list(accumulate((len(sequence.ids) for sequence in kept[:-1]), initial=0))
    return Example(
        Kind.CHAT,
        np.concatenate([sequence.ids for sequence in kept]),
        np.concatenate([sequence.trained for sequence in kept]),
        np.concatenate([sequence.cuts + start for sequence, start in zip(kept, starts, strict=True)]),
        sum(sequence.unknown for sequence in kept),
        breaks=tuple(starts[1:]),
    )
