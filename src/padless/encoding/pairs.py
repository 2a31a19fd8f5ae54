"""Records to examples for translation. An example is its source's ids and then its target's, which are trained."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from padless.config.options import DataOptions, ReadOptions
from padless.encoding.controls import Controls
from padless.encoding.encoder import TYPED_CONTROLS
from padless.encoding.example import Example, Kind
from padless.encoding.fields import as_text, decoded, shown, tidied
from padless.encoding.languages import key_of
from padless.encoding.shapes import Dropped, has_characters, value_at, well_formed
from padless.encoding.sides import Side
from padless.encoding.tokenizer import Rules
from padless.errors import RecordError
from padless.readers.parallel import SIDES, language_columns
from padless.readers.record import tidy

DIRECTION = "translation from "  # How the ledger's name for a shape begins, where a record holds its languages.


@dataclass(frozen=True)
class Pair:
    source: str
    target: str


class PairShapes:
    """The counters grow as records are recognised; whoever reports them clears them."""

    def __init__(self, options: ReadOptions) -> None:
        self._languages = (options.source_lang, options.target_lang)
        self._paths = [path for path in (options.prompt_field, options.answer_field) if path]
        self._shapes = [*SIDES, ("prompt", "completion"), ("input", "output")]
        self._shapes += [(tidy(options.source_lang), tidy(options.target_lang))] * all(self._languages)
        self.known = {"translation", *(name for shape in self._shapes for name in shape)}
        self.known |= {tidy(path.partition(".")[0]) for path in self._paths}
        self.found: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()

    def recognise(self, record: dict[str, Any]) -> Pair:
        named = tidied({name: value for name, value in record.items() if tidy(name) in self.known})
        if self._paths:
            shape, texts = "/".join(self._paths), [value_at(path, record) for path in self._paths]
        elif "translation" in named:
            shape, texts = self._by_language(decoded(named["translation"], '"translation"'))
        elif sides := next((sides for sides in self._shapes if named.keys() >= {*sides}), None):
            shape, texts = "/".join(sides), [named[side] for side in sides]
        elif len(language_columns(record)) > 1:
            named |= {tidy(name): record[name] for name in language_columns(record)}
            shape, texts = self._by_language({name: record[name] for name in language_columns(record)})
        else:
            raise RecordError(
                f'has neither "translation" nor "source" and "target" among {shown(list(record))}. '
                "Name the two with --prompt-field and --answer-field"
            )
        self.found[shape] += 1
        self.unused.update(name for name in record if tidy(name) not in self.known and tidy(name) not in named)
        return Pair(*("" if text is None else well_formed(as_text(text, "a side")).strip() for text in texts))

    def _by_language(self, texts: Any) -> tuple[str, list[Any]]:
        """The shape's name and the two texts. Unless told, from the first of two keys to the second."""
        keys = list(texts) if isinstance(texts, dict) else []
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

    def __init__(self, rules: Rules, options: DataOptions) -> None:
        assert rules.sides
        self.shapes = PairShapes(options)
        self.notes: Counter[str] = Counter()
        self.stops: set[int] = set()
        self._rules = rules
        self._options = options
        self.sides = rules.sides
        if options.parse_control_tokens:
            source, target = (replace(side, controls={}, added=side.added | side.controls) for side in rules.sides)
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
