"""A batch of records to rows of a shard: the work of one process, with every record accounted for."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from padless.config.options import DataOptions
from padless.encoding.encoder import Draft, Encoder, Example
from padless.encoding.shapes import Dropped
from padless.encoding.tokenizer import Rules
from padless.errors import RecordError, UserError
from padless.readers.record import Record
from padless.store.shards import to_rows

MALFORMED = "malformed"
UNUSED_FIELDS_SHOWN = 20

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


@dataclass(frozen=True)
class Encoded:
    rows: Any | None
    dropped: list[dict[str, Any]]
    counts: Counts


def malformed(name: str, entry: dict[str, Any]) -> UserError:
    item = f"record {entry['record']}: " if "record" in entry else ""
    return UserError(f"{name}:{entry['line']}: {item}{entry['detail']}, or pass --on-error skip.")


class BatchEncoder:
    def __init__(self, rules: Rules, options: DataOptions, vocabulary: int) -> None:
        self.encoder, self._options, self._vocabulary = Encoder(rules, options), options, vocabulary

    def __call__(self, batch: Batch) -> Encoded:
        encoder, faults = self.encoder, {}
        drafts: list[Draft | Example | Dropped] = []
        for place, (file, record) in enumerate(batch.records):
            try:
                drafts.append(encoder.draft(record.fields(self._options.max_depth)))
            except RecordError as error:
                faults[place] = {"detail": str(error)}
                if self._options.on_error == "stop":
                    raise malformed(batch.names[file], record.where() | faults[place]) from None
                drafts.append(Dropped(MALFORMED))
            except UserError as error:
                raise UserError(f"{batch.names[file]}:{record.line}: {error}") from None

        examples, places, dropped = [], [], []
        for place, ((file, record), result) in enumerate(zip(batch.records, encoder.encode(drafts), strict=True)):
            if isinstance(result, Example):
                examples.append(result)
                places.append((file, record.line))
            else:
                dropped.append({"file": file, **record.where(), "reason": result.reason, **faults.get(place, {})})
        unused = Counter(dict(encoder.shapes.unused.most_common(UNUSED_FIELDS_SHOWN)))
        reasons, stops = Counter(entry["reason"] for entry in dropped), Counter(sorted(encoder.stops))
        encoder.shapes.unused.clear()
        encoder.stops.clear()
        counts = drained(dropped=reasons, shapes=encoder.shapes.found, unused=unused, notes=encoder.notes, stops=stops)
        counts["records", "read"] = len(batch.records)
        return Encoded(to_rows(examples, places, self._vocabulary) if examples else None, dropped, counts)
