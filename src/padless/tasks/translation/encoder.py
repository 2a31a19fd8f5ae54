"""Records to examples for translation. An example is its source's ids and then its target's, which are trained."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from padless.config.options import DataOptions, ReadOptions
from padless.data.encoding.characters import has_characters, well_formed
from padless.data.encoding.controls import Controls
from padless.data.encoding.dotted_paths import value_at
from padless.data.encoding.encoder import TYPED_CONTROLS
from padless.data.encoding.example import Example, Kind
from padless.data.encoding.fields import (
    MEDIA,
    PREFERENCES,
    VERDICTS,
    Fields,
    as_text,
    check_is_an_example,
    decoded,
    ignored_names,
    is_blank,
    refusal,
    shown,
    tidied,
)
from padless.data.encoding.shapes import Dropped
from padless.data.preparing.contents import Contents
from padless.data.readers.languages import DIRECTION, key_of, language_columns
from padless.data.readers.parallel import side_names
from padless.data.readers.record import tidy
from padless.errors import RecordError
from padless.files.inputs import Input
from padless.tasks.translation.sides import PairRules, Side

# Fields on which a target depends. One that is no side is refused, unless the source holds its text already.
_OF_THE_SOURCE = frozenset({"instruction", "prompt", "input", "context", "history", "system", "system_prompt"})


@dataclass(frozen=True)
class Pair:
    source: str
    target: str


class _Sides(NamedTuple):
    """Where a record holds its pair."""

    shape: str  # As the ledger names it.
    values: list[object]  # The source's and the target's.
    fields: set[str]  # The tidy names of the fields that hold them.


class PairShapes:
    """The `RecordParser` of sentence pairs. Its counters grow until whoever reports them clears them."""

    reads_pairs: ClassVar[bool] = True

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._languages = (options.source_lang, options.target_lang)
        self._paths = [path for path in (options.prompt_field, options.answer_field) if path]
        self._roots = {tidy(path.partition(".")[0]) for path in self._paths}
        self._shapes = side_names(options)
        self._ignored = ignored_names(options.ignore_fields)
        self._refused_fields = (PREFERENCES | VERDICTS | MEDIA) - self._ignored - self._roots
        if not self._roots.isdisjoint(PREFERENCES):  # Whoever names one side has said what to do with the other.
            self._refused_fields -= PREFERENCES
        sides = {name for shape in self._shapes for name in shape}
        self.known = ({"translation", *sides, *self._refused_fields, *_OF_THE_SOURCE} - self._ignored) | self._roots
        self.found: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()

    def recognise(self, record: Fields) -> Pair:
        """Return the record's pair. Raise `RecordError` if it has none, or if the target depends on another field."""
        fields = tidied({name: value for name, value in record.items() if tidy(name) in self.known})
        self._check_is_an_example(fields)
        sides = self._find_sides(record, fields)
        pair = Pair(*map(_side_text, sides.values))
        for name in sorted(_OF_THE_SOURCE.intersection(fields) - sides.fields):
            if not is_blank(fields[name]) and str(fields[name]).strip() not in pair.source:
                remedy = "Put it into the source, by --templates if need be"
                raise refusal(name, "would be left out of the pair", remedy)
        self.found[sides.shape] += 1
        self.unused.update(name for name in record if tidy(name) not in sides.fields)
        return pair

    def _check_is_an_example(self, fields: Fields) -> None:
        check_is_an_example({tidy(name): value for name, value in fields.items() if tidy(name) in self._refused_fields})

    def _find_sides(self, record: Fields, fields: Fields) -> _Sides:
        if self._paths:
            return _Sides("/".join(self._paths), [value_at(path, record) for path in self._paths], self._roots)
        if "translation" in fields:
            texts = decoded(fields["translation"], '"translation"')
            return self._sides_by_language(texts if isinstance(texts, dict) else {}, {"translation"})
        for names in self._shapes:
            if fields.keys() >= set(names):
                return _Sides("/".join(names), [fields[name] for name in names], set(names))
        columns = language_columns((name for name in record if tidy(name) not in self._ignored), self._options)
        if len(columns) < 2:
            raise RecordError(
                f'has neither "translation" nor "source" and "target" among {shown(list(record))}. '
                "Name the two with --prompt-field and --answer-field, or --source-lang and --target-lang"
            )
        return self._sides_by_language({name: record[name] for name in columns}, set(map(tidy, columns)))

    def _sides_by_language(self, texts: Fields, used_fields: set[str]) -> _Sides:
        """Return the texts in the two languages that the flags name or, with no flags, the only two in their order."""
        self._check_is_an_example(texts)
        keys = [key for key in texts if tidy(key) not in self._ignored]
        source, target = (key_of(language, keys) if language else None for language in self._languages)
        if len(keys) == 2 and not any(self._languages):
            source, target = keys
        if source is None or target is None or source == target:
            raise RecordError(
                f"has the languages {shown(keys)}. Choose two with --source-lang and --target-lang, "
                "or with --prompt-field translation.NAME and --answer-field translation.NAME"
            )
        return _Sides(f"{DIRECTION}{source} to {target}", [texts[source], texts[target]], used_fields)


def _side_text(value: object) -> str:
    if value is None:
        return ""
    return well_formed(as_text(value, "a side")).strip()


class PairEncoder:
    """The `RecordEncoder` of the translation task."""

    def __init__(self, rules: PairRules, options: DataOptions) -> None:
        self.shapes = PairShapes(options)
        self.notes: Counter[str] = Counter()
        self.stops: set[int] = set()
        self._rules = rules
        self._options = options
        self.source = rules.source
        self.target = rules.target
        if options.parse_control_tokens:
            self.source = self.source.parsing_controls()
            self.target = self.target.parsing_controls()

    @cached_property
    def _controls(self) -> Controls:
        state = json.loads(self._rules.backend)
        for token in state["added_tokens"]:
            token["special"] = token["content"] in self.source.controls
        return Controls(json.dumps(state), "", parse_typed=False)

    def draft_of(self, pair: Pair) -> Pair | Dropped:
        if not (pair.source and pair.target):
            return Dropped("empty")
        is_enough = all(has_characters(text, self._options.min_characters) for text in (pair.source, pair.target))
        return pair if is_enough else Dropped("too few characters")

    def encode(self, drafts: Sequence[Pair | Dropped]) -> list[Example | Dropped]:
        pairs = [draft for draft in drafts if isinstance(draft, Pair)]
        text = "\n".join(f"{pair.source}\n{pair.target}" for pair in pairs)
        self.notes[TYPED_CONTROLS] += sum(text.count(token) for token in self.source.controls)
        sources = self.ids([pair.source for pair in pairs], self.source)
        targets = self.ids([pair.target for pair in pairs], self.target)
        examples = map(self._example, sources, targets)
        return [next(examples) if isinstance(draft, Pair) else draft for draft in drafts]

    def ids(self, texts: Sequence[str], side: Side) -> list[list[int]]:
        """Return the ids of each text, without the tokens that the side puts around it."""
        rows = self._sentencepiece_ids(texts, side) if side.pieces else self._backend_ids(texts)
        return [side.without_typed_frame(row) for row in rows]

    def _backend_ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._controls.real_ids(ids)[0].tolist() for ids in self._controls.tokenize.ids(texts)]

    def _sentencepiece_ids(self, texts: Sequence[str], side: Side) -> list[list[int]]:
        splits = [side.whole_tokens.split(text) for text in texts]  # Text and whole tokens, in turn.
        stretches = [stretch for split in splits for stretch in split[::2]]
        pieces = iter(side.processor.encode(stretches, out_type=str, num_threads=1))
        rows = []
        for split in splits:
            row = [side.ids.get(piece, side.unknown) for piece in next(pieces)]
            for token in split[1::2]:
                row.append(side.added[token] if token in side.added else side.ids[token])
                row += [side.ids.get(piece, side.unknown) for piece in next(pieces)]
            rows.append(row)
        return rows

    def _example(self, source: list[int], target: list[int]) -> Example | Dropped:
        shorter, longer = sorted((len(source), len(target)))
        if not shorter:
            return Dropped("empty")
        if self._options.max_ratio and longer > self._options.max_ratio * shorter:
            return Dropped("past the length ratio")
        unknown = source.count(self.source.unknown) + target.count(self.target.unknown)
        source = self.source.framed(source)
        target = self.target.framed(target)
        if min(len(source), len(target)) < self._options.min_tokens:
            return Dropped("too few tokens")
        ids = np.array(source + target, np.uint32)
        is_target = np.arange(len(ids)) >= len(source)
        return Example(Kind.PAIR, ids, is_target, cuts=np.array([len(source)]), unknown=unknown)


def pairs_in(inputs: Sequence[Input], options: DataOptions) -> Iterator[Pair]:
    """Yield the pairs of these files, empty ones too."""
    contents = Contents(PairShapes(options), options)
    parsed = contents.reader().parsed(inputs, lambda record: contents(record)[0])
    return (pair for pair in parsed if isinstance(pair, Pair))
