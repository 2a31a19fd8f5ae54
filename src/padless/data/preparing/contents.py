"""What each record says: the same for training, for a new vocabulary and for scoring translations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from padless.config.options import DataOptions
from padless.data.encoding.drawn import Draws, Rewriter
from padless.data.encoding.fields import (
    RECORD_SWITCHES,
    VERDICTS,
    as_number,
    ignored_names,
    is_blank,
    is_switched_on,
    shown,
    tidied,
)
from padless.data.encoding.shapes import Dropped
from padless.data.encoding.spec import LabelParser, RecordParser
from padless.data.readers.read import Reader
from padless.data.readers.record import Record, tidy
from padless.errors import RecordError

_LARGEST_NUMBER = float(np.finfo(np.float32).max)  # A loss gets them in fp32.


class Contents:
    """A template or a transform rewrites the record, and then its shape is recognised."""

    def __init__(self, shapes: RecordParser, options: DataOptions, number_fields: Sequence[str] = ()) -> None:
        self._shapes = shapes
        self._numbers = {tidy(name): name for name in number_fields}
        self._options = options
        self._rewrite = Rewriter(options) if options.templates or options.transform else None
        ignored = ignored_names(options.ignore_fields).union(self._numbers)
        as_text = self._rewrite.known if self._rewrite else shapes.known
        self._as_text = as_text
        self._labels = shapes if isinstance(shapes, LabelParser) else None
        self._switches = {name for name in RECORD_SWITCHES - ignored if name not in as_text}
        verdicts = (VERDICTS - ignored).union(self._labels.label_fields if self._labels else ())
        self._verdicts = {name for name in verdicts if name not in as_text}  # To pass a template by.

    def reader(self) -> Reader:
        """Return a reader that skips every column that is not needed."""
        if self._options.transform and self._rewrite:
            return Reader(self._options, self._rewrite.known)
        if self._rewrite:
            known = {*self._rewrite.known, *self._switches, *self._verdicts, *self._numbers}
        else:
            known = {*self._shapes.known, *self._switches, *self._numbers}
        if self._labels:
            return Reader(self._options, known, label_fields=self._labels.label_fields, words=self._labels.reads_words)
        return Reader(self._options, known, pairs=self._shapes.reads_pairs and not self._rewrite)

    def __call__(self, record: Record) -> tuple[Any, Draws | None]:
        """Return the record's content, and its draws if any option uses them."""
        if record.dropped:
            return Dropped(record.dropped), None
        options = self._options
        fields = record.fields(options.max_depth)
        switches = {tidy(name): value for name, value in fields.items() if tidy(name) in self._switches}
        if switches and is_switched_on(switches) is False:
            return Dropped("weight 0"), None
        draws = None
        if self._rewrite or options.demonstrations:
            draws = Draws(options.draw_seed, record.item or record.line, fields)
        if switches:
            fields = {name: value for name, value in fields.items() if tidy(name) not in switches}
        if self._rewrite and draws:
            verdicts = {name: value for name, value in fields.items() if tidy(name) in self._verdicts}
            fields = self._rewrite(fields, draws) | verdicts
        if self._numbers:
            fields = {name: value for name, value in fields.items() if tidy(name) not in self._numbers}
        return self._shapes.recognise(fields), draws

    def numbers(self, record: Record) -> dict[str, float]:
        """Return the value of each of the number fields, as the record has it before any rewriting."""
        if not self._numbers:
            return {}
        fields = record.fields(self._options.max_depth)
        values = tidied({name: value for name, value in fields.items() if tidy(name) in self._numbers})
        numbers = {}
        for key, name in self._numbers.items():
            if is_blank(values.get(key)):
                raise RecordError(f'has no number as "{name}" among {shown(list(fields))}. Give every record one')
            number = as_number(values[key])
            if number is None or not abs(number) <= _LARGEST_NUMBER:
                raise RecordError(f'its "{name}" is {shown(values[key])}. Give a finite number, such as 0.5')
            numbers[name] = number
        return numbers

    def is_held_out(self, record: Record) -> bool:
        """Return whether it is drawn for the hold-out. Only the fields that are read count, so copies draw alike."""
        options = self._options
        if not options.hold_out:
            return False
        fields = {
            name: value.tolist() if isinstance(value, np.ndarray) else value
            for name, value in sorted(record.fields(options.max_depth).items())
            if tidy(name) in self._as_text
        }
        return Draws(options.draw_seed, None, fields).uniform("hold-out") < options.hold_out
