"""Read, encode and write: files to the shards of a store, with every record accounted for."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from padless.encoding.encoder import Draft, Encoder, Example, Kind
from padless.encoding.shapes import Dropped
from padless.errors import RecordError, UserError
from padless.readers import jsonl
from padless.store.manifest import DROPPED, Ledger, shard_name
from padless.store.shards import write_shard

SHARD_BYTES = 64 * 2**20
BATCH_BYTES = 2**20  # Of input in one call of the tokenizer, which spreads it over the cores.


@dataclass(frozen=True)
class _Outcome:
    file: int
    line: int
    size: int
    result: Draft | Example | Dropped
    detail: str | None = None


def write_shards(
    folder: Path, files: list[Path], encoder: Encoder, *, vocabulary: int, skip_errors: bool
) -> tuple[list[int], Ledger]:
    """Returns the number of examples in each shard, and the ledger."""
    shard_examples: list[int] = []
    dropped: Counter[str] = Counter()
    kinds: Counter[Kind] = Counter()
    read = tokens = targets = 0
    first_drop = ""
    with (folder / DROPPED).open("w", encoding="utf-8") as log:
        for outcomes in _runs(_encoded(_drafts(files, encoder, skip_errors), encoder), SHARD_BYTES):
            read += len(outcomes)
            examples, places = [], []
            for outcome in outcomes:
                if isinstance(result := outcome.result, Example):
                    examples.append(result)
                    places.append((outcome.file, outcome.line))
                elif isinstance(result, Dropped):
                    dropped[result.reason] += 1
                    entry = {"file": str(files[outcome.file]), "line": outcome.line, "reason": result.reason}
                    log.write(json.dumps(entry | ({"detail": outcome.detail} if outcome.detail else {})) + "\n")
                    first_drop = first_drop or f"{entry['file']}:{outcome.line}: {outcome.detail or result.reason}"
            if examples:
                write_shard(folder / shard_name(len(shard_examples)), examples, places, vocabulary)
                shard_examples.append(len(examples))
                kinds.update(example.kind for example in examples)
                tokens += sum(len(example.ids) for example in examples)
                targets += sum(int(example.trained.sum()) for example in examples)
    if not read:
        raise UserError(f"{', '.join(map(str, files[:3]))}: is empty. Give a file with a JSON object on each line.")
    if not targets:
        reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
        raise UserError(
            f"{first_drop}. No record has a target to train on ({reasons}). Give texts, or chats with answers."
        )
    notes = dict(+encoder.notes)
    ledger = Ledger(read, kinds.total(), dict(dropped), kinds[Kind.DOCUMENT], kinds[Kind.CHAT], tokens, targets, notes)
    return shard_examples, ledger


def _drafts(files: list[Path], encoder: Encoder, skip_errors: bool) -> Iterator[_Outcome]:
    for number, file in enumerate(files):
        for record in jsonl.read(file):
            place = (number, record.line, len(record.content))
            try:
                yield _Outcome(*place, encoder.draft(record.fields()))
            except RecordError as error:
                if not skip_errors:
                    raise UserError(f"{file}:{record.line}: {error}, or pass --on-error skip.") from None
                yield _Outcome(*place, Dropped("malformed"), str(error))
            except UserError as error:
                raise UserError(f"{file}:{record.line}: {error}") from None


def _encoded(drafts: Iterable[_Outcome], encoder: Encoder) -> Iterator[_Outcome]:
    for batch in _runs(drafts, BATCH_BYTES):
        examples = iter(encoder.encode([item.result for item in batch if isinstance(item.result, Draft)]))
        for item in batch:
            yield _Outcome(item.file, item.line, item.size, next(examples)) if isinstance(item.result, Draft) else item


def _runs(outcomes: Iterable[_Outcome], limit: int) -> Iterator[list[_Outcome]]:
    """Consecutive records, about `limit` bytes of input at a time."""
    run, size = [], 0
    for outcome in outcomes:
        run.append(outcome)
        size += outcome.size
        if size >= limit:
            yield run
            run, size = [], 0
    if run:
        yield run
