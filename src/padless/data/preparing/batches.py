"""A batch of records to rows of a shard: the work of one process, with every record accounted for."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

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
# ("stops", token id), ("records", "read").
Counts = Counter[tuple[str, Any]]


def drained(**counters: Counter[Any]) -> Counts:
    """The counters as one, which leaves them empty."""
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
    rows: Any | None
    dropped: list[dict[str, Any]]
    counts: Counts
    kept: list[int]  # The place in the batch of each row's record.


class BatchEncoder:
    def __init__(self, spec: EncodingSpec, rules: Rules, options: DataOptions, vocabulary: int) -> None:
        options = replace(options, text_unit=options.text_unit or spec.text_unit)
        self._encoder = spec.encoder(rules, options)
        self._options, self._vocabulary = options, vocabulary
        self.contents = Contents(self._encoder.shapes, options)

    def __call__(self, batch: Batch) -> Encoded:
        options, encoder = self._options, self._encoder
        faults: dict[int, dict[str, str]] = {}
        draws: dict[int, Draws] = {}

        def each(stage: Callable[[int, Any], Any], items: list[Any]) -> list[Any]:
            """A record that fails a stage is dropped, or stops everything."""
            for place, (file, record) in enumerate(batch.records):
                try:
                    items[place] = items[place] if isinstance(items[place], Dropped) else stage(place, items[place])
                except RecordError as error:
                    faults[place], items[place] = {"detail": str(error)}, Dropped(MALFORMED)
                    # Under a cap it may lie beyond the end. If not, it is reported when the shards are summed up.
                    if options.on_error == "stop" and not options.max_tokens:
                        raise malformed(batch.names[file], record.where() | faults[place]) from None
                except UserError as error:
                    raise UserError(f"{batch.names[file]}:{record.line}: {error}") from None
            return items

        def recognised(place: int, record: Record) -> Content:
            content, drawn = self.contents(record)
            if drawn:
                draws[place] = drawn
            return content

        def is_held(place: int) -> bool:
            return self.contents.is_held_out(batch.records[place][1])

        def with_demonstrations(place: int, content: Content) -> Draft | Example | Dropped:
            if not isinstance(content, Chat):
                raise UserError("--demonstrations needs prompts with answers, and this record has none. Leave it out.")
            if isinstance(alone[place], Dropped):
                return alone[place]
            shots, is_whole = demonstrations(content, draws[place], pool, options.demonstrations or ())
            encoder.notes[FEWER] += not is_whole
            return self._fitted(content, shots)

        drafts: list[Any] = [record for _, record in batch.records]
        if options.demonstrations:
            # A record that is filtered out, or at fault, must be no other's demonstration.
            contents = each(recognised, drafts)
            alone = each(lambda _, content: encoder.draft_of(content), list(contents))
            alone = encoder.encode(alone) if options.min_tokens else alone
            encoder.notes.clear()
            usable = (n for n, draft in enumerate(alone) if not isinstance(draft, Dropped))
            pool = [contents[n] for n in usable if not is_held(n)]
            drafts = each(with_demonstrations, contents)
        else:
            drafts = each(lambda _, content: encoder.draft_of(content), each(recognised, drafts))

        examples = []
        places = []
        dropped: list[dict[str, Any]] = []
        kept = []
        for place, ((file, record), result) in enumerate(zip(batch.records, encoder.encode(drafts), strict=True)):
            if isinstance(result, Example):
                examples.append(result)
                places.append((file, record.line, is_held(place)))
                kept.append(place)
            else:
                dropped.append({"file": file, **record.where(), "reason": result.reason, **faults.get(place, {})})
        counts = self._counted(Counter(entry["reason"] for entry in dropped))
        counts["records", "read"] = len(batch.records)
        return Encoded(to_rows(examples, places, self._vocabulary) if examples else None, dropped, counts, kept)

    def _fitted(self, query: Chat, shots: list[Chat]) -> Draft | Example | Dropped:
        """The query after as many of its demonstrations as leave it whole within --demonstrations-within."""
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
        encoder.notes[NO_ROOM] += count < len(shots)
        return example

    def _counted(self, reasons: Counter[str]) -> Counts:
        """What the encoder has counted since the last batch."""
        encoder = self._encoder
        unused = Counter(dict(encoder.shapes.unused.most_common(UNUSED_FIELDS_SHOWN)))
        stops = Counter(sorted(encoder.stops))
        encoder.shapes.unused.clear()
        encoder.stops.clear()
        return drained(dropped=reasons, shapes=encoder.shapes.found, unused=unused, notes=encoder.notes, stops=stops)
