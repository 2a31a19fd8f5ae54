"""Finished shards to what a store says of them: its ledger, its dropped records and its digest."""

import hashlib
import heapq
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.config.options import DataOptions
from padless.data.encoding.example import Kind
from padless.data.preparing.batches import MALFORMED, UNUSED_FIELDS_SHOWN, Counts
from padless.data.preparing.duplicates import mark_duplicates
from padless.data.preparing.groups import Group, ShardFiles, Summary
from padless.data.readers.languages import DIRECTION
from padless.data.readers.record import malformed
from padless.data.readers.text import LOOKS_LIKE
from padless.data.store.manifest import DROPPED, DUPLICATES, Ledger, ShardEntry
from padless.data.store.shards import Shard, open_shard
from padless.errors import UserError
from padless.files.atomic import staged_file

_HINTS_BELOW = 100  # Records. Among more, a file that is one document is what was meant.

Finished = Sequence[tuple[Group, ShardFiles, Summary]]


@dataclass(frozen=True)
class StoreContents:
    """The parts of a manifest that follow from the shards."""

    ledger: Ledger
    digest: str
    stop_ids: list[int]
    shards: list[ShardEntry]
    class_names: list[list[str]]


def checked(groups: Sequence[Group], options: DataOptions) -> Finished:
    """Return the groups' shards, if they make a store that the options allow."""
    shards = []
    for group in groups:
        finished = group.finished()
        if finished is None:
            raise UserError(f"{group.folder}: another padless has removed shards from here. Run one at a time.")
        shards += [(group, *shard) for shard in finished]
    for group, shard, summary in shards:
        if options.on_error == "stop" and summary.counts["dropped", MALFORMED]:  # Made with --on-error skip.
            entry = next(entry for entry in _dropped(shard, summary) if entry["reason"] == MALFORMED)
            raise malformed(group.inputs[entry["file"]].name, entry)
    directions = [shape for shape in _part(_counts(shards), "shapes") if shape.startswith(DIRECTION)]
    if len(directions) > 1:
        raise UserError(
            f"{groups[0].inputs[0].name}: holds both {directions[0]} and {directions[1]}, by the order of their keys. "
            "Choose with --source-lang and --target-lang."
        )
    if any(summary.rows for _, _, summary in shards):
        return shards
    dropped = ((group, entry) for group, shard, summary in shards for entry in _dropped(shard, summary))
    first = next(dropped, None)
    if first is None:
        raise UserError(f"{groups[0].inputs[0].name}: is empty. Give a file that holds records.")
    group, entry = first
    reasons = ", ".join(f"{count} {reason}" for reason, count in _part(_counts(shards), "dropped").items())
    raise UserError(
        f"{group.inputs[entry['file']].name}:{entry['line']}: {entry.get('detail', entry['reason'])}. "
        f"No record has a target to train on ({reasons}). Give texts or chats with answers, or filter less."
    )


def sum_up(shards: Finished, folder: Path, options: DataOptions) -> StoreContents:
    """Return what the shards hold. Writes the list of dropped records, and the marks on duplicates, into `folder`."""
    (folder / DUPLICATES).unlink(missing_ok=True)
    digests = (open_shard(shard.rows).column("digest") for _, shard, summary in shards if summary.rows)
    mark_duplicates(digests, sum(summary.rows for _, _, summary in shards), folder / DUPLICATES)

    counts = _counts(shards)
    totals: Counter[str] = Counter()
    digest = hashlib.sha256()
    entries = []
    first_row = 0
    with staged_file(folder / DROPPED) as log:
        for group, shard, summary in shards:
            duplicates: list[dict[str, Any]] = []
            if summary.rows:
                rows = open_shard(shard.rows)
                is_copy = np.fromfile(folder / DUPLICATES, bool, summary.rows, offset=first_row)
                first_row += summary.rows
                kept = ~is_copy if options.deduplicate else np.ones(summary.rows, bool)
                duplicates = _listed_as_duplicates(rows, ~kept)
                counts["dropped", "duplicate"] += len(duplicates)
                digest.update(_identities(rows, kept, with_marks=bool(options.hold_out)))
                totals.update(_totals(rows, kept))
                entry = ShardEntry(
                    file=Path(os.path.relpath(shard.rows, folder)).as_posix(),
                    size=summary.size,
                    rows=summary.rows,
                    examples=int(kept.sum()),
                    first_input=group.first,
                    repeats=int(is_copy[kept].sum()),
                )
                entries.append(entry)
            for record in heapq.merge(_dropped(shard, summary), duplicates, key=itemgetter("file", "line")):
                named = record | {"file": group.inputs[record["file"]].name}
                log.write(json.dumps(named).encode() + b"\n")

    ledger = _ledger(counts, totals, entries)
    class_names = sorted(map(json.loads, _part(counts, "classes")))
    return StoreContents(ledger, digest.hexdigest(), sorted(_part(counts, "stops")), entries, class_names)


def _listed_as_duplicates(rows: Shard, which: NDArray[np.bool_]) -> list[dict[str, Any]]:
    files = rows.column("file", which).tolist()
    lines = rows.column("line", which).tolist()
    return [{"file": file, "line": line, "reason": "duplicate"} for file, line in zip(files, lines, strict=True)]


def _identities(rows: Shard, kept: NDArray[np.bool_], *, with_marks: bool) -> bytes:
    """Return the digests of the kept examples, end to end. `with_marks`, each is followed by its hold-out mark."""
    identities = rows.column("digest", kept)[:, None].view(np.uint8).copy()
    identities[:, :8] ^= rows.column("trace", kept)[:, None].view(np.uint8)  # Traces decide the steps too.
    if with_marks:
        identities = np.column_stack([identities, rows.column("held", kept)])
    return identities.tobytes()


def _totals(rows: Shard, kept: NDArray[np.bool_]) -> dict[str, int]:
    kinds = rows.column("kind", kept)
    break_counts, _ = rows.breaks()
    return {
        "tokens": int(rows.column("length", kept).sum()),
        "targets": int(rows.column("targets", kept).sum()),
        "unknown": int(rows.column("unknown", kept).sum()),
        "chats": int((kinds == Kind.CHAT).sum()),
        "pairs": int((kinds == Kind.PAIR).sum()),
        "groups": int(np.isin(kinds, (Kind.GROUP, Kind.LABELLED)).sum()),
        "breaks": int(break_counts[kept].sum()),
    }


def _ledger(counts: Counts, totals: Counter[str], entries: Sequence[ShardEntry]) -> Ledger:
    examples = sum(entry.examples for entry in entries)
    needless = LOOKS_LIKE.values() if examples >= _HINTS_BELOW else ()
    return Ledger(
        records_read=counts["records", "read"],
        records_kept=examples,
        records_dropped=_part(counts, "dropped"),
        documents=examples - totals["chats"] - totals["pairs"] - totals["groups"],
        pairs=totals["pairs"],
        chats=totals["chats"],
        repeats=sum(entry.repeats for entry in entries),
        sequences=examples + totals["breaks"],
        tokens=totals["tokens"],
        targets=totals["targets"],
        unknown_tokens=totals["unknown"],
        unknown_share=totals["unknown"] / totals["tokens"],
        formats=_part(counts, "formats"),
        shapes=_part(counts, "shapes"),
        unused_fields=list(_part(counts, "unused"))[:UNUSED_FIELDS_SHOWN],
        notes={note: count for note, count in _part(counts, "notes").items() if note not in needless},
    )


def _counts(shards: Finished) -> Counts:
    counts: Counts = Counter()
    for _, _, summary in shards:
        counts.update(summary.counts)
    return counts


def _part(counts: Counts, wanted: str) -> dict[Any, int]:
    """Return the counts of one part by their names, the most frequent first."""
    named = ((name, count) for (part, name), count in counts.items() if part == wanted and count)
    return dict(sorted(named, key=lambda pair: (-pair[1], pair[0])))


def _dropped(shard: ShardFiles, summary: Summary) -> Iterator[dict[str, Any]]:
    if _part(summary.counts, "dropped"):
        with shard.dropped.open("rb") as lines:
            yield from map(json.loads, lines)
