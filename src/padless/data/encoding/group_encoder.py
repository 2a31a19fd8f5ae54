"""The encoder of records that each make several documents or chats, by a function that the user writes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from padless.config.options import DataOptions
from padless.data.encoding.encoder import Draft, Encoder
from padless.data.encoding.example import Example, Kind
from padless.data.encoding.fields import Fields, shown, tidied
from padless.data.encoding.shapes import Dropped
from padless.data.encoding.tokenizer import Rules
from padless.data.readers.record import tidy
from padless.errors import RecordError, UserError

Members = list[Draft | Example | Dropped]
MembersOf = Callable[[Fields], Sequence[Mapping[str, Any]]]


class _FieldParser:
    reads_pairs: ClassVar[bool] = False

    def __init__(self, fields: Sequence[str]) -> None:
        self._names = {tidy(name): name for name in fields}
        self.known = set(self._names)
        self.found: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()

    def recognise(self, record: Fields) -> Fields:
        """Return the wanted fields, under the names by which they were asked for."""
        fields = tidied({name: value for name, value in record.items() if tidy(name) in self.known})
        for name in self._names:
            if fields.get(name) is None:
                raise RecordError(f'has no "{name}" among {shown(list(record))}. Add it')
        self.found["/".join(self._names)] += 1
        self.unused.update(name for name in record if tidy(name) not in self.known)
        return {self._names[name]: value for name, value in fields.items()}


class GroupEncoder:
    """A `RecordEncoder` whose examples have a sequence for each member of a record's group."""

    def __init__(self, rules: Rules, options: DataOptions, fields: Sequence[str], members_of: MembersOf) -> None:
        if options.shape or options.text_field or options.prompt_field:
            raise UserError(f"This task reads the fields {', '.join(fields)}. Give no flag that names others.")
        self._encoder = Encoder(rules, options)
        self._members_of = members_of
        self.shapes = _FieldParser(fields)
        self.notes = self._encoder.notes
        self.stops = self._encoder.stops

    def draft_of(self, content: Fields) -> Members | Dropped:
        encoder = self._encoder
        members = []
        for member in self._members_of(content):
            if not isinstance(member, Mapping):
                raise UserError(f'`sequences` gave {shown(member)}. Return a list of dicts, such as {{"text": "..."}}.')
            members.append(encoder.draft_of(encoder.shapes.recognise(dict(member))))
        return members or Dropped("left out by the task")

    def encode(self, drafts: Sequence[Members | Dropped]) -> list[Example | Dropped]:
        groups = [[draft] if isinstance(draft, Dropped) else draft for draft in drafts]
        encoded = iter(self._encoder.encode([member for group in groups for member in group]))
        return [_joined([next(encoded) for _ in group]) for group in groups]


def single_sequences(members: list[Example | Dropped], if_rewritten: str) -> list[Example] | Dropped:
    """Return the members if each is one sequence, or else the first reason to drop any of them."""
    examples = []
    for member in members:
        if isinstance(member, Dropped):
            return member
        if member.breaks:
            return Dropped(if_rewritten)
        examples.append(member)
    return examples


def _joined(members: list[Example | Dropped]) -> Example | Dropped:
    """Return one example of the members, or the reason to drop any of them."""
    examples = single_sequences(members, "chat of several sequences, as the chat template rewrites its turns")
    if isinstance(examples, Dropped):
        return examples
    ends = np.cumsum([len(example.ids) for example in examples])
    return Example(
        Kind.CHAT if any(example.kind == Kind.CHAT for example in examples) else Kind.GROUP,
        np.concatenate([example.ids for example in examples]),
        np.concatenate([example.trained for example in examples]),
        cuts=ends[-1:],
        unknown=sum(example.unknown for example in examples),
        breaks=tuple(ends[:-1].tolist()),
    )
