"""Records to examples for translation. An example is its source's ids and then its target's, which are trained."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from padless.config.options import DataOptions, ReadOptions
from padless.data.encoding.controls import Controls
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
from padless.data.encoding.shapes import Dropped, has_characters, value_at, well_formed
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


class PairShapes:
    """The counters grow as records are recognised; whoever reports them clears them."""

    reads_pairs: ClassVar[bool] = True

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._languages = (options.source_lang, options.target_lang)
        self._paths = [path for path in (options.prompt_field, options.answer_field) if path]
        self._roots = {tidy(path.partition(".")[0]) for path in self._paths}
        self._shapes = side_names(options)
        self._ignored = ignored_names(options.ignore_fields)
        self._marks = (PREFERENCES | VERDICTS | MEDIA) - self._ignored - self._roots
        if not self._roots.isdisjoint(PREFERENCES):  # Whoever names one side has said what to do with the other.
            self._marks -= PREFERENCES
        sides = {name for shape in self._shapes for name in shape}
        self.known = ({"translation", *sides, *self._marks, *_OF_THE_SOURCE} - self._ignored) | self._roots
        self.found: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()

    def recognise(self, record: Fields) -> Pair:
        named = tidied({name: value for name, value in record.items() if tidy(name) in self.known})
        self._check_marks(named)
        shape, texts, used = self._sides(record, named)
        pair = Pair(*("" if text is None else well_formed(as_text(text, "a side")).strip() for text in texts))
        for name in sorted(_OF_THE_SOURCE.intersection(named) - used):
            if not is_blank(named[name]) and str(named[name]).strip() not in pair.source:
                raise refusal(
                    name, "would be left out of the pair", "Put it into the source, by --templates if need be"
                )
        self.found[shape] += 1
        self.unused.update(name for name in record if tidy(name) not in used)
        return pair

    def _check_marks(self, fields: Fields) -> None:
        check_is_an_example({tidy(name): value for name, value in fields.items() if tidy(name) in self._marks})

    def _sides(self, record: Fields, named: Fields) -> tuple[str, list[Any], set[str]]:
        """The shape's name, the two texts, and the tidy names of the fields that hold them."""
        if self._paths:
            return "/".join(self._paths), [value_at(path, record) for path in self._paths], self._roots
        if "translation" in named:
            return *self._by_language(decoded(named["translation"], '"translation"')), {"translation"}
        for sides in self._shapes:
            if named.keys() >= set(sides):
                return "/".join(sides), [named[side] for side in sides], set(sides)
        columns = language_columns((name for name in record if tidy(name) not in self._ignored), self._options)
        if len(columns) < 2:
            raise RecordError(
                f'has neither "translation" nor "source" and "target" among {shown(list(record))}. '
                "Name the two with --prompt-field and --answer-field, or --source-lang and --target-lang"
            )
        return *self._by_language({name: record[name] for name in columns}), set(map(tidy, columns))

    def _by_language(self, texts: Any) -> tuple[str, list[Any]]:
        """The shape's name and the two texts. Unless told, from the first of two keys to the second."""
        texts = texts if isinstance(texts, dict) else {}
        self._check_marks(texts)
        keys = [key for key in texts if tidy(key) not in self._ignored]
        chosen = [key_of(language, keys) if language else None for language in self._languages]
        if len(keys) == 2 and not any(self._languages):
            chosen = [*keys]
        if None in chosen or chosen[0] == chosen[1]:
            raise RecordError(
                f"has the languages {shown(keys)}. Choose two with --source-lang and --target-lang, "
                "or with --prompt-field translation.NAME and --answer-field translation.NAME"
            )
        return f"{DIRECTION}{chosen[0]} to {chosen[1]}", [texts[key] for key in chosen]


class PairEncoder:
    """It answers the calls that an `Encoder` does."""

    def __init__(self, rules: PairRules, options: DataOptions) -> None:
        self.shapes = PairShapes(options)
        self.notes: Counter[str] = Counter()
        self.stops: set[int] = set()
        self._rules = rules
        self._options = options
        self.sides = (rules.source, rules.target)
        if options.parse_control_tokens:
            source, target = (replace(side, controls={}, added=side.added | side.controls) for side in self.sides)
            self.sides = (source, target)

    @cached_property
    def _controls(self) -> Controls:
        state = json.loads(self._rules.backend)
        for token in state["added_tokens"]:
            token["special"] = token["content"] in self.sides[0].controls
        return Controls(json.dumps(state), "", parse_typed=False)

    def draft_of(self, pair: Pair) -> Pair | Dropped:
        if not (pair.source and pair.target):
            return Dropped("empty")
        is_enough = all(has_characters(text, self._options.min_characters) for text in (pair.source, pair.target))
        return pair if is_enough else Dropped("too few characters")

    def encode(self, drafts: Sequence[Pair | Dropped]) -> list[Example | Dropped]:
        pairs = [draft for draft in drafts if isinstance(draft, Pair)]
        text = "\n".join(f"{pair.source}\n{pair.target}" for pair in pairs)
        self.notes[TYPED_CONTROLS] += sum(text.count(token) for token in self.sides[0].controls)
        sources = self.ids([pair.source for pair in pairs], self.sides[0])
        targets = self.ids([pair.target for pair in pairs], self.sides[1])
        found = map(self._example, sources, targets)
        return [next(found) if isinstance(draft, Pair) else draft for draft in drafts]

    def ids(self, texts: Sequence[str], side: Side) -> list[list[int]]:
        """Without the side's frame."""
        rows = self._piece_ids(texts, side) if side.pieces else self._backend_ids(texts)
        return [side.without_typed_frame(row) for row in rows]

    def _backend_ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._controls.real_ids(ids)[0].tolist() for ids in self._controls.tokenize.ids(texts)]

    def _piece_ids(self, texts: Sequence[str], side: Side) -> list[list[int]]:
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
        unknown = source.count(self.sides[0].unknown) + target.count(self.sides[1].unknown)
        source, target = self.sides[0].framed(source), self.sides[1].framed(target)
        if min(len(source), len(target)) < self._options.min_tokens:
            return Dropped("too few tokens")
        ids = np.array(source + target, np.uint32)
        return Example(Kind.PAIR, ids, np.arange(len(ids)) >= len(source), np.array([len(source)]), unknown)


def pairs_in(inputs: Sequence[Input], options: DataOptions) -> Iterator[Pair]:
    """Yield the pairs of these files, empty ones too."""
    contents = Contents(PairShapes(options), options)
    found = contents.reader().parsed(inputs, lambda record: contents(record)[0])
    return (pair for pair in found if isinstance(pair, Pair))
