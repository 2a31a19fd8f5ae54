"""Inputs in groups, each of which makes shards of its own. A shard is named for all that decides it."""

import hashlib
import json
import re
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from padless.config.options import DataOptions
from padless.data.preparing.batches import Counts, Encoded
from padless.data.store.checksums import Damaged
from padless.data.store.shards import open_shard, write_shard
from padless.files.atomic import write_text
from padless.files.inputs import Input

SHARD_BYTES = 64 * 2**20  # Of input.
SHARD_FILE = re.compile(r"\.?([0-9a-f]{24})-\d+\.[a-z.]+")
_OPENING_BYTES = 2**10  # What opening a file costs.


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def transform_digest(options: DataOptions) -> str | None:
    return digest(Path(options.transform).expanduser().read_bytes().hex()) if options.transform else None


@dataclass(frozen=True)
class Summary:
    """Written after the shard's other files, so it says that they are whole."""

    rows: int
    size: int
    last: bool  # Of its group.
    counts: Counts


@dataclass(frozen=True)
class ShardFiles:
    stem: Path

    @property
    def rows(self) -> Path:
        return self.stem.with_suffix(".arrow")

    @property
    def dropped(self) -> Path:
        return self.stem.with_suffix(".dropped.jsonl")

    @property
    def lock(self) -> Path:
        return self.stem.with_suffix(".lock")

    def write(self, parts: Sequence[Encoded], *, last: bool) -> None:
        if rows := [part.rows for part in parts if part.rows is not None]:
            write_shard(self.rows, rows)
        if dropped := "".join(json.dumps(entry) + "\n" for part in parts for entry in part.dropped):
            write_text(self.dropped, dropped)
        counts: Counts = Counter()
        for part in parts:
            counts.update(part.counts)
        summary = {"rows": sum(map(len, rows)), "size": self.rows.stat().st_size if rows else 0, "last": last}
        write_text(self.stem.with_suffix(".json"), json.dumps(summary | {"counts": list(counts.items())}))

    def summary(self) -> Summary | None:
        """None unless the shard is whole."""
        try:
            found = json.loads(self.stem.with_suffix(".json").read_bytes())
            summary = Summary(**found | {"counts": Counter({tuple(name): n for name, n in found["counts"]})})
            if any(part == "dropped" for part, _ in summary.counts):
                self.dropped.stat()
            return summary if not summary.rows or self.rows.stat().st_size == summary.size else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def is_damaged(self) -> bool:
        """Whether its rows are there, and are not as they were written."""
        try:
            open_shard(self.rows).check_all()
        except Damaged:
            return self.rows.exists()
        return False


@dataclass(frozen=True)
class Group:
    """Many small files, or one large one."""

    folder: Path
    name: str
    first: int  # The first input's number among all.
    inputs: Sequence[Input]
    stamps: str  # A digest of the inputs' places and versions.

    def shard(self, number: int) -> ShardFiles:
        return ShardFiles(self.folder / f"{self.name}-{number:05d}")

    def written(self) -> Iterator[ShardFiles]:
        """Its shards up to the first that was never finished."""
        return takewhile(lambda shard: shard.stem.with_suffix(".json").exists(), map(self.shard, count()))

    def finished(self) -> list[tuple[ShardFiles, Summary]] | None:
        found = []
        for shard in map(self.shard, count()):
            if (summary := shard.summary()) is None:
                return None
            found.append((shard, summary))
            if summary.last:
                break
        return found


def make_groups(inputs: Sequence[Input], settings: Any, folder: Path, *, as_one: bool = False) -> list[Group]:
    groups, first = [], 0
    for run in [inputs] if as_one else _runs(inputs):
        stamps = [(file.place, file.size, file.stamp or secrets.token_hex()) for file in run]
        groups.append(Group(folder, digest([settings, stamps])[:24], first, run, digest(stamps)))
        first += len(run)
    return groups


def _runs(inputs: Sequence[Input]) -> Iterator[list[Input]]:
    """A group ends after a file whose name draws low, not at a count, so a new file moves no later group's edges."""
    run: list[Input] = []
    total = 0
    for file in inputs:
        size = file.size + _OPENING_BYTES if file.stamp else SHARD_BYTES
        if run and total + size > SHARD_BYTES:
            yield run
            run, total = [], 0
        run.append(file)
        total += size
        if int(digest(file.place)[:8], 16) / 2**32 < 3 * size / SHARD_BYTES:
            yield run
            run, total = [], 0
    if run:
        yield run
