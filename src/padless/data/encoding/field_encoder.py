"""The base for an encoder whose records are a few named fields, such as two texts and a label."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

from padless.config.options import DataOptions
from padless.data.encoding.controls import Controls
from padless.data.encoding.encoder import TYPED_CONTROLS
from padless.data.encoding.example import Example
from padless.data.encoding.fields import Fields, shown, tidied
from padless.data.encoding.shapes import Dropped, has_characters, well_formed
from padless.data.encoding.tokenizer import Rules
from padless.data.readers.record import tidy
from padless.errors import RecordError, UserError


class _FieldParser:
    reads_pairs: ClassVar[bool] = False

    def __init__(self, fields: Sequence[str]) -> None:
        self.known = fields
        self.found: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()

    def recognise(self, record: Fields) -> Fields:
        fields = tidied({name: value for name, value in record.items() if tidy(name) in self.known})
        for name in self.known:
            if fields.get(name) is None:
                raise RecordError(f'has no "{name}" among {shown(list(record))}. Add it')
        self.found["/".join(self.known)] += 1
        self.unused.update(name for name in record if tidy(name) not in self.known)
        return fields


class FieldEncoder(ABC):
    """A subclass names its `fields` and writes `encode_records`."""

    fields: ClassVar[tuple[str, ...]]  # In lower case. Every record must have each.

    def __init__(self, rules: Rules, options: DataOptions) -> None:
        if options.shape or options.text_field or options.prompt_field:
            raise UserError(f"This task reads the fields {', '.join(self.fields)}. Give no flag that names others.")
        self.rules = rules
        self.shapes = _FieldParser(self.fields)
        self.notes: Counter[str] = Counter()
        self.stops: set[int] = set()
        self._options = options

    @abstractmethod
    def encode_records(self, records: list[Fields]) -> list[Example | Dropped]:
        """Return an example, or the reason to drop it, for each record."""

    def check(self, record: Fields) -> Fields:
        """Return the record as `encode_records` takes it. A `RecordError` raised here gets the file and line."""
        return record

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, with no token added. Control tokens that are typed in a text stay text."""
        controls = self._controls
        texts = [well_formed(text) for text in texts]
        self.notes[TYPED_CONTROLS] += sum(map(controls.count_typed, texts))
        return [controls.real_ids(ids)[0].tolist() for ids in controls.tokenize.ids(texts)]

    @cached_property
    def _controls(self) -> Controls:
        return Controls(self.rules.backend, "", parse_typed=self._options.parse_control_tokens)

    def draft_of(self, content: Fields) -> Fields | Dropped:
        text = " ".join(value for value in content.values() if isinstance(value, str))
        if self._options.min_characters and not has_characters(text, self._options.min_characters):
            return Dropped("too few characters")
        return self.check(content)

    def encode(self, drafts: Sequence[Fields | Dropped]) -> list[Example | Dropped]:
        encoded = iter(self.encode_records([draft for draft in drafts if not isinstance(draft, Dropped)]))
        results = []
        for draft in drafts:
            result = draft if isinstance(draft, Dropped) else next(encoded)
            if isinstance(result, Example) and len(result.ids) < self._options.min_tokens:
                result = Dropped("too few tokens")
            results.append(result)
        return results
