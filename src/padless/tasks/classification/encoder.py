"""Labelled texts, pairs of texts and chats to examples, with the ids that the stock tokenizer gives them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import ClassVar

import numpy as np

from padless.config.options import DataOptions
from padless.data.encoding.characters import has_characters, well_formed
from padless.data.encoding.encoder import LABELLED_CHATS, PLAIN_CHATS, TYPED_CONTROLS, Encoder
from padless.data.encoding.example import Example, Kind, Labels
from padless.data.encoding.fields import Fields, as_text, is_blank, shown, tidied
from padless.data.encoding.framing import FramedRules
from padless.data.encoding.labels import as_list, find_field, name_of, names_of, roots_of
from padless.data.encoding.placing import with_reasoning_placed
from padless.data.encoding.shapes import Chat, Document, Dropped, Shapes, texts_of
from padless.data.encoding.typed import hidden
from padless.data.readers.conll import WORD_FIELDS
from padless.data.readers.record import tidy
from padless.errors import RecordError, UserError

_LABEL_FIELDS = ("label", "labels")
# The first that a record has is taken. What is left goes to the shapes of documents and chats.
_TEXT_FIELDS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence",),
)


@dataclass(frozen=True)
class Labelled:
    content: tuple[str, ...] | Chat  # One text or two, or a chat.
    labels: Labels | None


class LabelledShapes:
    """The `LabelParser` of classification."""

    reads_pairs: ClassVar[bool] = False
    reads_words: ClassVar[bool] = False

    def __init__(self, rules: FramedRules, options: DataOptions, *, needs_label: bool) -> None:
        self._needs_label = needs_label
        self._has_template = rules.has_template
        self._paths = [options.label_field] if options.label_field else list(_LABEL_FIELDS)
        self._text_fields = () if options.shape or options.text_field or options.prompt_field else _TEXT_FIELDS
        self._shapes = Shapes(options, template="".join(rules.templates.values()), joins_prompts=False)
        self.label_fields = roots_of(self._paths)
        self.known = self._shapes.known.union(self.label_fields, *self._text_fields)
        self.found = self._shapes.found
        self.unused = self._shapes.unused

    def recognise(self, record: Fields) -> Labelled | Dropped:
        label = find_field(record, self._paths) if self._needs_label else None
        names = {*map(tidy, record)}
        if "text" not in names and not names.isdisjoint(WORD_FIELDS):
            raise UserError("this record is a list of words. To train on their tags, give --task token-classification.")
        if names <= self._label_names:
            raise RecordError(f'has no text among its fields {shown(list(record))}. Give it a "text"')
        # A path may lead into the field that also holds the text.
        content = self._content({name: value for name, value in record.items() if tidy(name) not in self._label_names})
        if isinstance(content, Dropped):
            return content
        if not self._needs_label:
            return Labelled(content, None)
        if label is None:
            raise self._no_label(record)
        field, value = label
        items = as_list(value)
        return Labelled(content, name_of(value, field) if items is None else names_of(items, field))

    @property
    def _label_names(self) -> set[str]:
        return {*map(tidy, self._paths), *_LABEL_FIELDS}

    def _no_label(self, record: Fields) -> RecordError:
        if not self.label_fields.isdisjoint(map(tidy, record)):
            return RecordError(f"its {shown(self._paths[0])} is empty. Give it a label")
        return RecordError(
            f"has no {shown(self._paths[0])} among its fields {shown(list(record))}. Name the one that holds the label "
            "with --label-field"
        )

    def _content(self, record: Fields) -> tuple[str, ...] | Chat | Dropped:
        fields = tidied({name: value for name, value in record.items() if tidy(name) in self.known})
        for names in self._text_fields:
            if fields.keys() >= set(names) and ("text" in names or "text" not in fields):
                self.found["/".join(names)] += 1
                self.unused.update(name for name in record if tidy(name) not in names)
                if any(is_blank(fields[name]) for name in names):
                    return Dropped("empty")
                return tuple(as_text(fields[name], f'"{name}"') for name in names)
        content = self._shapes.recognise(record)
        if isinstance(content, Document):
            return (content.text,)
        if isinstance(content, Chat):
            is_pair = content.separator is not None and len(content.messages) == 2 and not self._has_template
            return tuple(texts_of(content)) if is_pair else content
        if isinstance(content, Dropped):
            return content
        raise RecordError('this record holds ids, and a classifier is trained on text. Give it a "text"')


@dataclass(frozen=True)
class Texts:
    """What is tokenized of a record, and the ids that go before, between and after."""

    texts: list[str]
    frame: list[list[int]] | None  # None for a chat, whose template frames it.
    labels: Labels | None


class ClassificationEncoder(Encoder):
    """An example's `cuts` are where each of its texts begins and ends. A chat has one, after any start token."""

    def __init__(self, rules: FramedRules, options: DataOptions, *, needs_label: bool = True) -> None:
        super().__init__(rules, options)
        if options.demonstrations:
            raise UserError("--demonstrations would do nothing: a classifier reads each record alone. Leave it out.")
        self.shapes = LabelledShapes(rules, options, needs_label=needs_label)  # type: ignore[assignment]
        self._frame = rules.frame

    def draft_of(self, record: Labelled) -> Texts | Dropped:  # type: ignore[override]
        content = record.content
        texts = texts_of(content) if isinstance(content, Chat) else [*map(well_formed, content)]
        least = self._options.min_characters
        if least and not has_characters(" ".join(texts), least):
            return Dropped("too few characters")
        if isinstance(content, Chat):
            return Texts([self._rendered(content)], None, record.labels)
        self.notes[TYPED_CONTROLS] += sum(map(self._controls.count_typed, texts))
        return Texts(texts, self._frame.single if len(texts) == 1 else self._frame.pair, record.labels)

    def _rendered(self, chat: Chat) -> str:
        chat = replace(chat, arguments=self._template.checked(chat.arguments))
        chat = with_reasoning_placed(chat, self._markup, self.notes)
        text, typed = self._controls.reveal(self._template.render(hidden(chat, self._controls, self._markup)))
        self.notes[TYPED_CONTROLS] += typed
        self.notes[LABELLED_CHATS] += 1
        if not self._rules.has_template:
            self.notes[PLAIN_CHATS] += 1
        return well_formed(text)

    def encode(self, drafts: Sequence[Texts | Dropped]) -> list[Example | Dropped]:  # type: ignore[override]
        texts = [text for draft in drafts if isinstance(draft, Texts) for text in draft.texts]
        encoded = (self._controls.real_ids(ids)[0].tolist() for ids in self._controls.tokenize.ids(texts))
        results: list[Example | Dropped] = []
        for draft in drafts:
            if isinstance(draft, Texts):
                results.append(self._labelled_example(draft, [next(encoded) for _ in draft.texts]))
            else:
                results.append(draft)
        return results

    def _labelled_example(self, draft: Texts, texts: list[list[int]]) -> Example | Dropped:
        if not any(texts):
            return Dropped("empty")
        if draft.frame is None:
            parts = texts
            cuts = [1 if texts[0][0] == self._rules.start else 0]
        else:
            parts = [draft.frame[0]]
            for text, following in zip(texts, draft.frame[1:], strict=True):
                parts += [text, following]
            cuts = list(accumulate(map(len, parts[:-1])))
        ids = np.array([token for part in parts for token in part], np.uint32)
        if len(ids) < self._options.min_tokens:
            return Dropped("too few tokens")
        trained = np.zeros(len(ids), bool)
        kind = Kind.CHAT if draft.frame is None else Kind.LABELLED
        return Example(kind, ids, trained, np.array(cuts), self._count_unknown(ids), labels=draft.labels)
