"""What each record says: the same for training, for a new vocabulary and for scoring translations."""

from collections.abc import Iterator, Sequence
from typing import Any

from padless.config.options import DataOptions
from padless.encoding.drawn import Draws, Rewriter
from padless.encoding.pairs import Pair, PairShapes
from padless.encoding.shapes import Shapes
from padless.files.inputs import Input
from padless.readers.read import Reader
from padless.readers.record import Record


class Contents:
    """A template or a transform rewrites the record, and then its shape is recognised."""

    def __init__(self, shapes: Shapes | PairShapes, options: DataOptions) -> None:
        self._shapes, self._options = shapes, options
        self._rewrite = Rewriter(options) if options.templates or options.transform else None

    def reader(self) -> Reader:
        if self._rewrite:
            return Reader(self._options, self._rewrite.known)
        return Reader(self._options, self._shapes.known, pairs=isinstance(self._shapes, PairShapes))

    def __call__(self, record: Record) -> tuple[Any, Draws | None]:
        """With the record's draws, if any option uses them."""
        options = self._options
        fields = record.fields(options.max_depth)
        if not (self._rewrite or options.demonstrations or options.hold_out):
            return self._shapes.recognise(fields), None
        draws = Draws(options.draw_seed, record.item or record.line, fields)
        return self._shapes.recognise(self._rewrite(fields, draws) if self._rewrite else fields), draws


def pairs_in(inputs: Sequence[Input], options: DataOptions) -> Iterator[Pair]:
    """Empty ones too."""
    contents = Contents(PairShapes(options), options)
    return filter(None, contents.reader().parsed(inputs, lambda record: contents(record)[0]))
