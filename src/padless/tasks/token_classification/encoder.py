"""Words with tags to examples. Each word's first token gets its tag, and no other token does."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from padless.config.options import DataOptions
from padless.data.encoding.characters import has_characters, well_formed
from padless.data.encoding.controls import Controls
from padless.data.encoding.encoder import TYPED_CONTROLS
from padless.data.encoding.example import Example, Kind
from padless.data.encoding.fields import PREFERENCES, Fields, check_is_an_example, shown
from padless.data.encoding.framing import FramedRules
from padless.data.encoding.labels import as_list, find_field, names_of, roots_of
from padless.data.encoding.shapes import Dropped
from padless.data.encoding.tokenizing import END, ID, Tokens
from padless.data.readers.conll import TAG_FIELDS, WORD_FIELDS
from padless.data.readers.record import tidy
from padless.data.store.index import Integers
from padless.errors import RecordError, UserError

NO_TOKEN = "words that have no token, so that their tags are neither trained nor scored"
_OF_OTHER_TASKS = ("shape", "prompt_field", "templates", "demonstrations")


@dataclass(frozen=True)
class Sentence:
    words: list[str]
    tags: list[str] | None


class SentenceShapes:
    """The `LabelParser` of token classification."""

    reads_pairs: ClassVar[bool] = False
    reads_words: ClassVar[bool] = True

    def __init__(self, options: DataOptions, *, needs_tags: bool) -> None:
        self._needs_tags = needs_tags
        self._word_paths = [options.text_field] if options.text_field else list(WORD_FIELDS)
        self._tag_paths = [options.label_field] if options.label_field else list(TAG_FIELDS)
        self.label_fields = roots_of(self._tag_paths)
        self.known = roots_of(self._word_paths) | self.label_fields
        self.found: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()

    def recognise(self, record: Fields) -> Sentence | Dropped:
        if roots_of(self._word_paths).isdisjoint(map(tidy, record)):
            check_is_an_example({tidy(name): value for name, value in record.items() if tidy(name) in PREFERENCES})
            raise RecordError(
                f"has no {shown(self._word_paths[0])} among its fields {shown(list(record))}. Name its words with "
                "--text-field; a label for a whole text needs --task classification"
            )
        word_field, of_words = find_field(record, self._word_paths) or (self._word_paths[0], [])
        words = [_word(item, word_field) for item in _items(of_words, word_field)]
        if not self._needs_tags:
            return Sentence(words, None)

        tag_field, of_tags = find_field(record, self._tag_paths) or (None, [])
        if tag_field is None and words:
            raise RecordError(
                f"has no tags among its fields {shown(list(record))}. Name the one that holds them with --label-field"
            )
        tag_field = tag_field or self._tag_paths[0]
        tags = names_of(_items(of_tags, tag_field), tag_field)
        if len(tags) != len(words):
            raise RecordError(f"its tags number {len(tags):,}, and its words {len(words):,}. Give each word one tag")
        self.found[f"{word_field}/{tag_field}"] += 1
        used = roots_of([word_field, tag_field])
        for name, value in record.items():
            if tidy(name) not in used and value is not of_words and value is not of_tags:  # CoNLL's have two names.
                self.unused[name] += 1
        return Sentence(words, tags) if words else Dropped("empty")


def _items(value: object, field: str) -> Sequence[object]:
    """Return a list's items, or those that white space divides in a text."""
    items = as_list(value)
    if items is not None:
        return items
    if not isinstance(value, str):
        raise RecordError(
            f'its "{field}" is {shown(value)}. Give a list, with an item for each word; a label for a whole text needs '
            "--task classification"
        )
    return value.split()


def _word(item: object, field: str) -> str:
    if not isinstance(item, str):
        raise RecordError(f'its "{field}" holds {shown(item)}, which is no text. Make each word a string')
    return well_formed(item)


class SentenceEncoder:
    """The words are tokenized as one text, with a space between each two, as the model will meet them in use.

    An example's `cuts` are the first tokens of its words, and its `labels` the tags of those words that have any.
    """

    def __init__(self, rules: FramedRules, options: DataOptions, *, needs_tags: bool = True) -> None:
        for name in _OF_OTHER_TASKS:
            if getattr(options, name):
                flag = "--" + name.replace("_", "-")
                raise UserError(
                    f"{flag} would do nothing to words with tags. Name them by --text-field, --label-field."
                )
        self.shapes = SentenceShapes(options, needs_tags=needs_tags)
        self.notes: Counter[str] = Counter()
        self.stops: set[int] = set()
        self._rules = rules
        self._options = options

    @cached_property
    def _controls(self) -> Controls:
        return Controls(self._rules.backend, "", parse_typed=self._options.parse_control_tokens)

    def draft_of(self, content: Sentence) -> Sentence | Dropped:
        least = self._options.min_characters
        if least and not has_characters(" ".join(content.words), least):
            return Dropped("too few characters")
        return content

    def encode(self, drafts: Sequence[Sentence | Dropped]) -> list[Example | Dropped]:
        encoded = iter(self.with_words([draft for draft in drafts if isinstance(draft, Sentence)]))
        return [next(encoded)[0] if isinstance(draft, Sentence) else draft for draft in drafts]

    def with_words(self, sentences: Sequence[Sentence]) -> list[tuple[Example | Dropped, Integers]]:
        """Return each sentence's example, and the numbers of the words that have a token."""
        texts = [" ".join(sentence.words) for sentence in sentences]
        self.notes[TYPED_CONTROLS] += sum(map(self._controls.count_typed, texts))
        return list(map(self._example, sentences, self._controls.tokenize.tokens(texts)))

    def _example(self, sentence: Sentence, tokens: Tokens) -> tuple[Example | Dropped, Integers]:
        body, origins = self._controls.real_ids(tokens[:, ID].astype(np.uint32))
        word_ends = np.cumsum([len(word) + 1 for word in sentence.words]) - 1
        # A token that is only the space before a word belongs to that word.
        words, firsts = np.unique(np.searchsorted(word_ends, tokens[origins, END]), return_index=True)
        opening, closing = self._rules.frame.single
        ids = np.concatenate([opening, body, closing], dtype=np.uint32, casting="unsafe")
        if not len(body):
            return Dropped("empty"), words
        if len(ids) < self._options.min_tokens:
            return Dropped("too few tokens"), words
        self.notes[NO_TOKEN] += len(sentence.words) - len(words)
        firsts += len(opening)
        trained = np.zeros(len(ids), bool)
        trained[firsts] = True
        tags = sentence.tags and [sentence.tags[word] for word in words.tolist()]
        unknown = int(np.count_nonzero(body == self._controls.unknown))
        return Example(Kind.LABELLED, ids, trained, firsts, unknown, labels=tags), words
