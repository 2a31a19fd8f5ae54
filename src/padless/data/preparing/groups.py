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

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from padless.config.options import DataOptions
from padless.data.preparing.batches import Counts, Encoded
from padless.data.store.checksums import Damaged
from padless.data.store.shards import open_shard, write_shard
from padless.files.atomic import write_text
from padless.files.inputs import Input

SHARD_BYTES = 64 * 2**20  # Of input.
SHARD_FILE = re.compile(r"\.?([0-9a-f]{24})-\d+\.[a-z.]+")
_OPENING_BYTES = 2**10  # What opening a file costs.


def digest(value: object) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def transform_digest(options: DataOptions) -> str | None:
    """Return a digest of the content of the --transform file, or None if there is none."""
    if not options.transform:
        return None
    return digest(Path(options.transform).expanduser().read_bytes().hex())


class _StoredSummary(TypedDict):
    rows: int
    size: int
    last: bool
    counts: list[tuple[tuple[str, Any], int]]  # Each is ((part, name), number).


_SUMMARY_TYPE = TypeAdapter(_StoredSummary)


@dataclass(frozen=True)
class Summary:
    """Written after the shard's other files, so it says that they are whole."""

    rows: int
    size: int
    last: bool  # Of its group.
    counts: Counts

    def to_json(self) -> _StoredSummary:
        return {"rows": self.rows, "size": self.size, "last": self.last, "counts": list(self.counts.items())}

    @staticmethod
    def from_json(stored: _StoredSummary) -> "Summary":
        counts = Counter(dict(stored["counts"]))
        return Summary(rows=stored["rows"], size=stored["size"], last=stored["last"], counts=counts)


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
    def summary_file(self) -> Path:
        return self.stem.with_suffix(".json")

    @property
    def lock(self) -> Path:
        return self.stem.with_suffix(".lock")

    def write(self, parts: Sequence[Encoded], *, last: bool) -> None:
        rows = [part.rows for part in parts if part.rows is not None]
        size = 0
        if rows:
            write_shard(self.rows, rows)
            size = self.rows.stat().st_size
        dropped = [entry for part in parts for entry in part.dropped]
        if dropped:
            write_text(self.dropped, "".join(json.dumps(entry) + "\n" for entry in dropped))
        counts: Counts = Counter()
        for part in parts:
            counts.update(part.counts)
        summary = Summary(rows=sum(map(len, rows)), size=size, last=last, counts=counts)
        write_text(self.summary_file, json.dumps(summary.to_json()))

    def summary(self) -> Summary | None:
        """Return the shard's summary, or None unless all of its files are whole."""
        try:
            content = json.loads(self.summary_file.read_bytes())
            summary = Summary.from_json(_SUMMARY_TYPE.validate_python(content))
            if any(part == "dropped" for part, _ in summary.counts) and not self.dropped.exists():
                return None
            if summary.rows and self.rows.stat().st_size != summary.size:
                return None
        except (FileNotFoundError, ValueError, TypeError):
            return None
        return summary

    def is_damaged(self) -> bool:
        """Return whether its rows are there, and are not as they were written."""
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
        """Return its shards up to the first that was never finished."""
        return takewhile(lambda shard: shard.summary_file.exists(), map(self.shard, count()))

    def finished(self) -> list[tuple[ShardFiles, Summary]] | None:
        """Return all its shards with their summaries, or None while one is missing."""
        shards = []
        for shard in map(self.shard, count()):
            summary = shard.summary()
            if summary is None:
                return None
            shards.append((shard, summary))
            if summary.last:
                break
        return shards


def make_groups(inputs: Sequence[Input], settings: object, folder: Path, *, as_one: bool = False) -> list[Group]:
    """Return the inputs in groups, each named for its files and for `settings`, a JSON value."""
    groups = []
    first = 0
    for files in [inputs] if as_one else _consecutive_groups(inputs):
        # An input with no stamp, such as a pipe, is never taken for one that was read before.
        stamps = [(file.place, file.size, file.stamp or secrets.token_hex()) for file in files]
        name = digest([settings, stamps])[:24]
        groups.append(Group(folder, name, first, files, digest(stamps)))
        first += len(files)
    return groups


def _consecutive_groups(inputs: Sequence[Input]) -> Iterator[list[Input]]:
    """A group ends after a file whose name draws low, not at a count, so a new file moves no later group's edges."""
    files: list[Input] = []
    total = 0
    for file in inputs:
        size = file.size + _OPENING_BYTES if file.stamp else SHARD_BYTES
        if files and total + size > SHARD_BYTES:
            yield files
            files = []
            total = 0
        files.append(file)
        total += size
        uniform = int(digest(file.place)[:8], 16) / 2**32
        if uniform < 3 * size / SHARD_BYTES:
            yield files
            files = []
            total = 0
    if files:
        yield files
