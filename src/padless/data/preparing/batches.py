"""A batch of records to rows of a shard: the work of one process, with every record accounted for."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from padless.config.options import DataOptions
from padless.data.encoding.drawn import FEWER, NO_ROOM, Draws, demonstrated, demonstrations
from padless.data.encoding.encoder import Draft
from padless.data.encoding.example import Example
from padless.data.encoding.shapes import Chat, Content, Dropped
from padless.data.encoding.spec import EncodingSpec
from padless.data.encoding.tokenizer import Rules
from padless.data.preparing.contents import Contents
from padless.data.readers.record import Record, malformed
from padless.data.store.shards import to_rows
from padless.errors import RecordError, UserError

MALFORMED = "malformed"
UNUSED_FIELDS_SHOWN = 20

_RECORD_BYTES = 64  # What any record costs, so that a shard of tiny ones is bounded too.

# By part and name: ("dropped", reason), ("formats", format), ("shapes", shape), ("unused", field), ("notes", note),
# ("stops", token id), ("records", "read"), ("classes", the JSON of a list of their names).
Counts = Counter[tuple[str, Any]]

Before = TypeVar("Before")
After = TypeVar("After")


def drained(**counters: Counter[Any]) -> Counts:
    """Return the counters as one, keyed by (keyword, name), and clear them."""
    counts = Counter({(part, name): n for part, counter in counters.items() for name, n in counter.items() if n})
    for counter in counters.values():
        counter.clear()
    return counts


@dataclass
class Batch:
    records: list[tuple[int, Record]] = field(default_factory=list)  # Each with the number of its file.
    names: dict[int, str] = field(default_factory=dict)  # Of those files.
    size: int = 0

    def add(self, file: int, name: str, record: Record) -> None:
        self.records.append((file, record))
        self.names[file] = name
        self.size += record.size + _RECORD_BYTES


@dataclass(frozen=True)
class Encoded:
    rows: pa.RecordBatch | None
    dropped: list[dict[str, Any]]
    counts: Counts
    kept: list[int]  # The place in the batch of each row's record.


class _Stages:
    """Takes a batch's records through one stage after another. One that fails is dropped, or stops everything."""

    def __init__(self, batch: Batch, options: DataOptions) -> None:
        self.faults: dict[int, dict[str, str]] = {}  # By the record's place in the batch.
        self._batch = batch
        # Under a cap a fault may lie beyond the end. If not, it is reported when the shards are summed up.
        self._stops = options.on_error == "stop" and not options.max_tokens

    def apply(self, stage: Callable[[int, Before], After], items: Sequence[Before | Dropped]) -> list[After | Dropped]:
        """Return `stage(place, item)` for each record's item. Those that were dropped before stay as they are."""
        results: list[After | Dropped] = []
        for place, item in enumerate(items):
            try:
                results.append(item if isinstance(item, Dropped) else stage(place, item))
            except UserError as error:
                file, record = self._batch.records[place]
                name = self._batch.names[file]
                if not isinstance(error, RecordError):
                    raise UserError(f"{name}:{record.line}: {error}") from None
                self.faults[place] = {"detail": str(error)}
                if self._stops:
                    raise malformed(name, record.where() | self.faults[place]) from None
                results.append(Dropped(MALFORMED))
        return results


class BatchEncoder:
    """Called with a batch, it returns the batch's rows. It is pickled to the worker processes."""

    def __init__(self, spec: EncodingSpec, rules: Rules, options: DataOptions, vocabulary: int) -> None:
        options = replace(options, text_unit=options.text_unit or spec.text_unit)
        self._encoder = spec.encoder(rules, options)
        self._options = options
        self._vocabulary = vocabulary
        self.contents = Contents(self._encoder.shapes, options, spec.number_fields)

    def __call__(self, batch: Batch) -> Encoded:
        stages = _Stages(batch, self._options)
        numbers: dict[int, dict[str, float]] = {}
        results = self._encoder.encode(self._drafts(batch, stages, numbers))
        examples = []
        places = []
        dropped: list[dict[str, Any]] = []
        kept = []
        for place, ((file, record), result) in enumerate(zip(batch.records, results, strict=True)):
            if isinstance(result, Example):
                examples.append(replace(result, extras=numbers[place]) if numbers[place] else result)
                places.append((file, record.line, self.contents.is_held_out(record)))
                kept.append(place)
            else:
                fault = stages.faults.get(place, {})
                dropped.append({"file": file, **record.where(), "reason": result.reason, **fault})
        counts = self._counted(Counter(entry["reason"] for entry in dropped))
        counts["records", "read"] = len(batch.records)
        declared = {file: record.class_names for file, record in batch.records if record.class_names}
        counts.update(("classes", json.dumps(names)) for of_file in declared.values() for names in of_file.values())
        rows = to_rows(examples, places, self._vocabulary) if examples else None
        return Encoded(rows, dropped, counts, kept)

    def _drafts(self, batch: Batch, stages: _Stages, numbers: dict[int, dict[str, float]]) -> Sequence[object]:
        """Return each record as the encoder's draft, or as `Dropped`. Enter its `numbers` under its place."""
        encoder = self._encoder
        records = [record for _, record in batch.records]
        draws: dict[int, Draws] = {}

        def content_of(place: int, record: Record) -> Content:
            content, record_draws = self.contents(record)
            if record_draws:
                draws[place] = record_draws
            if not isinstance(content, Dropped):
                numbers[place] = self.contents.numbers(record)
            return content

        contents = stages.apply(content_of, records)
        drafts = stages.apply(lambda _, content: encoder.draft_of(content), contents)
        weights = self._options.demonstrations
        if not weights:
            return drafts

        # A record that is filtered out, held out or at fault must be no other's demonstration.
        if self._options.min_tokens:
            drafts = encoder.encode(drafts)
        encoder.notes.clear()
        pool = []
        for record, content, draft in zip(records, contents, drafts, strict=True):
            if isinstance(content, Chat) and not isinstance(draft, Dropped) and not self.contents.is_held_out(record):
                pool.append(content)

        def with_demonstrations(place: int, content: Content) -> Draft | Example | Dropped:
            if not isinstance(content, Chat):
                raise UserError("--demonstrations needs prompts with answers, and this record has none. Leave it out.")
            if content.trace:
                raise UserError("--demonstrations would put other chats into this logged call. Leave it out.")
            if isinstance(drafts[place], Dropped):
                return drafts[place]
            shots, is_whole = demonstrations(content, draws[place], pool, weights)
            if not is_whole:
                encoder.notes[FEWER] += 1
            return self._fitted(content, shots)

        return stages.apply(with_demonstrations, contents)

    def _fitted(self, query: Chat, shots: list[Chat]) -> Draft | Example | Dropped:
        """Return the query after as many demonstrations as leave it whole within --demonstrations-within."""
        encoder = self._encoder
        limit = self._options.demonstrations_within
        if limit is None:
            return encoder.draft_of(demonstrated(query, shots))
        notes = encoder.notes.copy()
        for count in range(len(shots), -1, -1):
            encoder.notes.clear()  # Only the last attempt counts.
            (example,) = encoder.encode([encoder.draft_of(demonstrated(query, shots[:count]))])
            if isinstance(example, Dropped) or np.diff([0, *example.breaks, len(example.ids)]).max() <= limit:
                break
        encoder.notes.update(notes)
        if count < len(shots):
            encoder.notes[NO_ROOM] += 1
        return example

    def _counted(self, reasons: Counter[str]) -> Counts:
        """Return what the encoder has counted since the last batch."""
        encoder = self._encoder
        unused = Counter(dict(encoder.shapes.unused.most_common(UNUSED_FIELDS_SHOWN)))
        stops = Counter(sorted(encoder.stops))
        encoder.shapes.unused.clear()
        encoder.stops.clear()
        return drained(dropped=reasons, shapes=encoder.shapes.found, unused=unused, notes=encoder.notes, stops=stops)
