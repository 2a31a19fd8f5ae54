"""Turns documents, chats and ready ids into examples for a causal language model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from padless.config.options import DataOptions
from padless.data.encoding.characters import has_characters, well_formed
from padless.data.encoding.controls import Controls
from padless.data.encoding.example import Example, Kind
from padless.data.encoding.joined import joined
from padless.data.encoding.markup import Markup
from padless.data.encoding.messages import is_trained
from padless.data.encoding.placing import with_reasoning_placed
from padless.data.encoding.prefixes import tokens_of
from padless.data.encoding.ready import POSITIONS, columns_of, ready_ids
from padless.data.encoding.shapes import Chat, Content, Document, Dropped, Ids, Shapes, Written, texts_of
from padless.data.encoding.template import Template
from padless.data.encoding.templated import Templated
from padless.data.encoding.tokenizer import Rules
from padless.data.encoding.tokenizing import END, ID, OFFSETS, START, Tokens
from padless.data.encoding.turns import Text, Turns, weighted
from padless.data.encoding.typed import hidden
from padless.errors import UserError

TYPED_CONTROLS = "control tokens kept as text"
TEMPLATED = "texts that a chat template wrote, whose control tokens are read as tokens"
SEAMS = "trained tokens that begin in the prompt"
PLAIN_CHATS = "chats in the plain format, as the tokenizer has no chat template"
JOINED_PROMPTS = "prompts joined to their answers as they are"
SEPARATED_PROMPTS = "prompts joined to their answers by a blank line"
COMPARED = "pairs of a chosen and a rejected answer"
LABELLED_CHATS = "chats with a label, each read whole as the chat template writes it"
UNFINISHED = "choices left out of calls that have others, as they are cut off or empty"
_HAS_MASKS = "this record comes with masks, which only an encoder can train on. Add --task masked."


@dataclass(frozen=True)
class Draft:
    """A record as the text to tokenize, so that many can be tokenized in one call."""

    kind: Kind
    text: str
    spans: Sequence[tuple[int, int]] = ()  # The (start, end) of each run of trained characters in a chat.
    ends: Sequence[int] = ()  # The character offsets at which an overlong chat may be cut.
    framed: bool = True  # Whether it takes a document's start and end tokens.
    later: Sequence["Draft"] = ()  # A chat's other sequences.
    trace: int = 0


class Encoder:
    """The `RecordEncoder` of the causal task. `notes` and `stops` grow until whoever reports them clears them."""

    def __init__(self, rules: Rules, options: DataOptions) -> None:
        joins_prompts = options.plain_prompts or not rules.has_template
        self.shapes = Shapes(options, template="".join(rules.templates.values()), joins_prompts=joins_prompts)
        self.notes: Counter[str] = Counter()
        self.stops: set[int] = set()
        self._rules = rules
        self._options = options
        self._start_ids = [] if rules.start is None else [rules.start]
        self._template = Template(rules.templates, rules.special_tokens, options.template_args)
        self._trains_all_text = options.train_on == "all"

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
        return Turns(self._markup, self.notes, everything=self._trains_all_text)

    def draft_of(self, content: Content) -> Draft | Example | Dropped:
        """Return the text to tokenize, the example if the record holds ids, or the reason to drop the record."""
        if isinstance(content, Dropped):
            return content
        if self._options.min_characters:
            texts = texts_of(content)
            if texts and not has_characters(" ".join(texts), self._options.min_characters):
                return Dropped("too few characters")
        return self._draft(content)

    def _draft(self, content: Written | Ids) -> Draft | Example | Dropped:
        match content:
            case Ids(fields):
                columns = columns_of(fields)
                if len(columns.get(POSITIONS, ())):
                    raise UserError(_HAS_MASKS)
                ids, trained, breaks = ready_ids(columns, self._controls.size)
                return self._example_from_ids(ids, trained, breaks)
            case Document(text) if self._templated.is_document(text):
                self._note_templated(text)
                text, _ = self._controls.reveal(well_formed(self._trim_after_end_token(text)))
                return Draft(Kind.DOCUMENT, text)
            case Document(text):
                if self._options.parse_control_tokens:
                    text = self._trim_after_end_token(text)
                return self._document_draft(Kind.DOCUMENT, text)
            case Chat() if content.trace:
                return self._call_draft(content)
            case Chat():
                return self._chat_draft(weighted(content, self._options.train_on))

    def _document_draft(self, kind: Kind, text: str) -> Draft:
        draft = Draft(kind, well_formed(text))
        self.notes[TYPED_CONTROLS] += self._controls.count_typed(text)
        self.stops.add(self._rules.end)
        return draft

    def _trim_after_end_token(self, text: str) -> str:
        """Return the text without the line end that a file has after the text's own end token."""
        trimmed = text.rstrip()
        return trimmed if trimmed.endswith(self._end_token) else text

    @cached_property
    def _end_token(self) -> str:
        return next(token for token, number in self._controls.vocabulary.items() if number == self._rules.end)

    def _note_templated(self, text: str) -> None:
        self.notes[TEMPLATED] += 1
        self.stops.add(self._rules.end)
        if self._markup.stop and self._markup.stop in text:
            self.stops.add(self._controls.ids[self._markup.stop])

    def _chat_draft(self, chat: Chat) -> Draft | Dropped:
        """Choose a format from the record's shape and the options alone, so that all records of a shape share one."""
        has_target = self._trains_all_text or any(
            message.get("weight", is_trained(message)) for message in chat.messages
        )
        if not has_target:
            return Dropped("no assistant turn")
        if chat.separator is not None:
            if self._templated.is_prompt(chat.messages[-2]["content"]):
                return self._pretemplated_draft(chat)
            if self._options.plain_prompts or (chat.joinable and not self._rules.has_template):
                return self._joined_draft(chat)
        return self._rendered_draft(chat)

    def _call_draft(self, call: Chat) -> Draft:
        """Return the draft of a logged call, with a sequence for each choice of its response."""
        sequences: list[Draft] = []
        for answer in (call.messages[-1], *call.alternatives):
            chat = replace(call, messages=[*call.messages[:-1], answer])
            draft = self._rendered_draft(weighted(chat, self._options.train_on))
            sequences += [replace(draft, later=()), *draft.later]
        self.notes[UNFINISHED] += call.unfinished
        return replace(sequences[0], later=sequences[1:], trace=call.trace)

    def _pretemplated_draft(self, chat: Chat) -> Draft:
        """Return the draft of a prompt that has been through the chat template already, and its answer."""
        chat, stop = self._templated.completed(chat)
        self.notes[TEMPLATED] += 1
        self.stops.add(self._controls.ids[stop])
        return self._revealed(joined(chat, self._end_token, everything=self._trains_all_text))

    def _joined_draft(self, chat: Chat) -> Draft:
        """Return the draft of a prompt and its answer as one document, with no chat template."""
        self.notes[SEPARATED_PROMPTS if chat.separator else JOINED_PROMPTS] += 1
        self.stops.add(self._rules.end)
        chat = hidden(chat, self._controls, self._markup)
        text = joined(chat, self._end_token, everything=self._trains_all_text)
        return replace(self._revealed(text), framed=True)

    def _rendered_draft(self, chat: Chat) -> Draft:
        """Return the draft of a chat as its template renders it, which may take several sequences."""
        chat = replace(chat, arguments=self._template.checked(chat.arguments))
        chat = with_reasoning_placed(chat, self._markup, self.notes)
        chat = hidden(chat, self._controls, self._markup)
        drafts = [self._revealed(text) for text in self._turns.split(chat)]
        self.stops.update(self._controls.ids[stop] for stop in self._turns.stops)
        self._turns.stops.clear()
        if not self._rules.has_template:
            self.notes[PLAIN_CHATS] += 1
        return replace(drafts[0], later=drafts[1:])

    def _revealed(self, text: Text) -> Draft:
        """Return the draft of a rendered sequence, with its control tokens in the form that the tokenizer takes."""
        # Stand-ins and disguises differ in length from what they replace, so each stretch is revealed apart.
        changes = 1 + np.flatnonzero(text.trained[1:] != text.trained[:-1])
        edges = sorted({0, *changes.tolist(), *text.ends, len(text.text)})
        stretches = []
        for start, end in pairwise(edges):
            stretch, typed_count = self._controls.reveal(text.text[start:end])
            stretches.append(stretch)
            self.notes[TYPED_CONTROLS] += typed_count

        new_offset = dict(zip(edges, accumulate(map(len, stretches), initial=0), strict=True))
        spans = [(new_offset[start], new_offset[end]) for start, end in pairwise(edges) if text.trained[start]]
        ends = [new_offset[end] for end in text.ends]
        if spans:
            ends.append(spans[-1][1])
        return Draft(Kind.CHAT, well_formed("".join(stretches)), spans, ends, framed=False)

    def prompt(self, text: str, *, chat: bool) -> list[int]:
        """Return the ids that an answer to `text`, or its continuation, would have followed in training."""
        if text != text.encode(errors="replace").decode():
            raise UserError("The prompt is not UTF-8 text. Check the terminal's encoding.")
        if chat:
            question = hidden(Chat([{"role": "user", "content": text}]), self._controls, self._markup)
            text, _ = self._controls.reveal(self._template.render(question, prompt=True))
        (tokens,) = self._controls.tokenize.tokens([text])
        ids, _ = self._controls.real_ids(tokens[:, ID].astype(np.uint32))
        return ids.tolist() if chat else self._start_ids + ids.tolist()

    def encode(self, drafts: Sequence[Draft | Example | Dropped]) -> list[Example | Dropped]:
        """Return an example, or the reason to drop it, for each result of `draft_of`."""
        encoded = iter(self._encode_drafts([draft for draft in drafts if isinstance(draft, Draft)]))
        results = []
        for draft in drafts:
            result = next(encoded) if isinstance(draft, Draft) else draft
            if isinstance(result, Example) and len(result.ids) < self._options.min_tokens:
                result = Dropped("too few tokens")
            results.append(result)
        return results

    def _encode_drafts(self, drafts: Sequence[Draft]) -> list[Example | Dropped]:
        document_texts = []
        chat_texts = []
        for draft in drafts:
            if draft.kind == Kind.CHAT:
                chat_texts += [sequence.text for sequence in (draft, *draft.later)]
            else:
                document_texts.append(draft.text)
        document_ids = iter(self._controls.tokenize.ids(document_texts))
        chat_tokens = tokens_of(self._controls.tokenize, chat_texts)

        results = []
        for draft in drafts:
            if draft.kind == Kind.CHAT:
                sequences = [self._chat_example(sequence, next(chat_tokens)) for sequence in (draft, *draft.later)]
                results.append(_concatenate(sequences, draft.trace))
            else:
                results.append(self._document_example(next(document_ids)))
        return results

    def _count_unknown(self, ids: NDArray[np.uint32]) -> int:
        if self._controls.unknown == self._rules.end:  # In such a vocabulary it never stands for text.
            return 0
        return int(np.count_nonzero(ids == self._controls.unknown))

    def _document_example(self, ids: NDArray[np.uint32]) -> Example | Dropped:
        ids, _ = self._controls.real_ids(ids)
        return self._example(Kind.DOCUMENT, ids, np.ones(len(ids), bool), (), framed=True)

    def _chat_example(self, draft: Draft, tokens: Tokens) -> Example | Dropped:
        tokens = self._split_white_space_at_answers(draft, tokens)
        ids, origins = self._controls.real_ids(tokens[:, ID].astype(np.uint32))
        starts = tokens[origins, START]
        ends = tokens[origins, END]
        trained = np.zeros(len(ids), bool)
        for start, end in draft.spans:
            # A token that holds any character of the answer is trained, also when it begins in the prompt.
            first = int(np.searchsorted(ends, start, "right"))
            last = int(np.searchsorted(starts, end))
            if first < last and starts[first] < start and not trained[first]:
                # A header's control token that strips to its right swallows the answer's leading space.
                is_header = self._controls.is_control(int(ids[first]))
                self.notes[SEAMS] += 0 if is_header else 1
                if is_header:
                    first += 1
            trained[first:last] = True
        cuts = np.unique(np.searchsorted(starts, draft.ends))
        return self._example(Kind.CHAT, ids, trained, cuts, framed=draft.framed)

    def _split_white_space_at_answers(self, draft: Draft, tokens: Tokens) -> Tokens:
        """Return the tokens, with any white space that spans a prompt's end, between control tokens, split there.

        A prompt ends in `<think>\\n`, and an empty reasoning begins with `\\n`. When served, those are two tokens.
        """
        for seam, _ in reversed(draft.spans):
            if not draft.text[seam - 1 : seam + 1].isspace():
                continue
            index = int(np.searchsorted(tokens[:, END], seam, "right"))
            if not 0 < index < len(tokens) - 1:
                continue
            _, start, end = tokens[index].tolist()
            if start >= seam or not draft.text[start:end].isspace():
                continue
            neighbors, _ = self._controls.real_ids(tokens[[index - 1, index + 1], ID].astype(np.uint32))
            if all(map(self._controls.is_control, neighbors.tolist())):
                before, after = self._controls.tokenize.tokens([draft.text[start:seam], draft.text[seam:end]])
                before[:, OFFSETS] += start
                after[:, OFFSETS] += seam
                tokens = np.concatenate([tokens[:index], before, after, tokens[index + 1 :]])
        return tokens

    def _example_from_ids(
        self, ids: NDArray[np.uint32], trained: NDArray[np.bool_], breaks: tuple[int, ...]
    ) -> Example | Dropped:
        """Return a document if every token that can be a target is one, and otherwise a chat."""
        self.stops.add(self._rules.end)
        if np.count_nonzero(trained[1:]) == len(ids) - 1 - len(breaks):
            example = self._example(Kind.DOCUMENT, ids, trained, (), framed=False)
        else:
            cuts = 2 + np.flatnonzero(trained[1:] & ~np.append(trained[2:], False))  # After each run of targets.
            example = self._example(Kind.CHAT, ids, trained, cuts, framed=False)
        return replace(example, breaks=breaks) if isinstance(example, Example) else example

    def _example(
        self,
        kind: Kind,
        ids: NDArray[np.uint32],
        trained: NDArray[np.bool_],
        cuts: Sequence[int] | NDArray[np.intp],
        *,
        framed: bool,
    ) -> Example | Dropped:
        if not len(ids):
            return Dropped("empty")
        unknown = self._count_unknown(ids)
        if framed:
            # Where control tokens are read as tokens, a text may have these already.
            opening = [] if self._is_typed(ids[0], self._rules.start) else self._start_ids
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
        """Return whether the text itself holds this start or end token."""
        return number == control and self._controls.is_control(int(number))


def _concatenate(sequences: list[Example | Dropped], trace: int) -> Example | Dropped:
    """Return one example of a chat's sequences, less those that have no target."""
    kept = [sequence for sequence in sequences if isinstance(sequence, Example)]
    if not kept:
        return sequences[0]
    if len(kept) == 1:
        return replace(kept[0], trace=trace) if trace else kept[0]
    starts = list(accumulate((len(sequence.ids) for sequence in kept[:-1]), initial=0))
    return Example(
        Kind.CHAT,
        np.concatenate([sequence.ids for sequence in kept]),
        np.concatenate([sequence.trained for sequence in kept]),
        np.concatenate([sequence.cuts + start for sequence, start in zip(kept, starts, strict=True)]),
        sum(sequence.unknown for sequence in kept),
        breaks=tuple(starts[1:]),
        trace=trace,
    )
