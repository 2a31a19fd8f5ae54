"""A prepared store, opened for reading."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.example import Kind, Labels
from padless.data.store.checksums import Damaged
from padless.data.store.index import Index, Integers, StoredSequences
from padless.data.store.manifest import DUPLICATES, MANIFEST, Ledger, read_manifest
from padless.data.store.shards import Digests, Shard, open_shard

OPEN_SHARDS = 4096  # Each is one memory map; Linux allows a process 65,530.
# The planner sees blocks and never shards, so a run does not depend on how its records were spread over files.
BLOCK_EXAMPLES = 2**14
CHECKED_AT_ONCE = 2**28  # Bytes. A store up to this size is checked whole as it opens, and a larger one as it is read.
_SPLITTABLE = (Kind.DOCUMENT, Kind.MASKABLE)


def index_of(slices: Sequence[tuple[Shard, slice]], first: int) -> Index:
    """Return the index of these stretches of shards, end to end, whose first example has the number `first`."""

    def column(name: str) -> NDArray[Any]:
        return np.concatenate([shard.column(name, examples) for shard, examples in slices])

    cuts_by_shard = [shard.cuts(examples) for shard, examples in slices]
    cut_counts, cuts, cut_targets = map(np.concatenate, zip(*cuts_by_shard, strict=True))
    breaks_by_shard = [shard.breaks(examples) for shard, examples in slices]
    break_counts, breaks = map(np.concatenate, zip(*breaks_by_shard, strict=True))
    lengths = column("length")
    return Index(
        first=first,
        lengths=lengths,
        splittable=np.isin(column("kind"), _SPLITTABLE),
        cut_offsets=np.append(0, cut_counts.cumsum()),
        cuts=cuts,
        cut_targets=cut_targets,
        breaks=breaks + np.repeat(lengths.cumsum() - lengths, break_counts),
        traces=column("trace"),
    )


class Store:
    """Prepared examples, numbered from 0 in the order of their records. Iterating gives each one's ids and targets."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        shards = self.manifest.shards
        self._firsts = list(accumulate((entry.examples for entry in shards), initial=0))
        self.hold_out: float = self.manifest.key["options"].get("hold_out", 0)
        self._first_rows = list(accumulate((entry.rows for entry in shards), initial=0))
        self._shard = lru_cache(OPEN_SHARDS)(self._open)
        # A scan of the index lets go of each shard, or all of the index would stay in this process's memory.
        self._scanned_shard = lru_cache(2)(self._open)
        self.blocks = -(-len(self) // BLOCK_EXAMPLES)
        self._needs_checks = self.manifest.has_checksums
        if sum(entry.size for entry in shards) <= CHECKED_AT_ONCE:
            for number in range(len(shards)):
                self._open(number).check_all()
                self.duplicates(number)
            self._needs_checks = False

    def _open(self, number: int) -> Shard:
        entry = self.manifest.shards[number]
        dropped = self.duplicates(number) if entry.examples < entry.rows else None
        return open_shard(self.folder / entry.file, dropped, check=self._needs_checks)

    def duplicates(self, number: int) -> NDArray[np.bool_]:
        """Return, for each row of a shard, whether an earlier row of the store is the same example."""
        entry = self.manifest.shards[number]
        file = self.folder / DUPLICATES
        expected = entry.rows - entry.examples + entry.repeats
        if not expected:
            return np.zeros(entry.rows, bool)
        if file.is_file() and file.stat().st_size == self._first_rows[-1]:
            marks = np.fromfile(file, np.uint8, entry.rows, offset=self._first_rows[number])
            if marks.sum() == expected:
                return marks.astype(bool)
        raise Damaged(f"{file}: is missing or damaged. Delete {self.folder / MANIFEST}, and make the store again.")

    @property
    def ledger(self) -> Ledger:
        return self.manifest.ledger

    def __len__(self) -> int:
        return self._firsts[-1]

    def __repr__(self) -> str:
        ledger = self.ledger
        return (
            f"Store({str(self.folder)!r}, task={self.manifest.task}, examples={len(self):,}, "
            f"tokens={ledger.tokens:,}, targets={ledger.targets:,}, dropped={ledger.records_dropped})"
        )

    def __reduce__(self) -> tuple[type["Store"], tuple[Path]]:
        return Store, (self.folder,)

    def __fspath__(self) -> str:
        return str(self.folder)

    def _shard_number(self, example: int) -> int:
        return bisect_right(self._firsts, example) - 1

    def examples_in(self, block: int) -> range:
        return range(block * BLOCK_EXAMPLES, min(len(self), (block + 1) * BLOCK_EXAMPLES))

    def _stretches(self, block: int) -> list[tuple[int, slice]]:
        """Return the number of each shard that holds some of the block, and which of its examples those are."""
        examples = self.examples_in(block)
        numbers = range(self._shard_number(examples[0]), self._shard_number(examples[-1]) + 1)
        stretches = []
        for number in numbers:
            first = self._firsts[number]
            stretches.append((number, slice(max(0, examples.start - first), examples.stop - first)))
        return stretches

    def column(self, name: str, block: int) -> NDArray[Any]:
        return np.concatenate([self._scanned_shard(n).column(name, examples) for n, examples in self._stretches(block)])

    def origins(self, block: int) -> Digests:
        """Return, for each example of the block, 16 bytes that name its file and line, the same in any store."""
        origins = []
        for number, examples in self._stretches(block):
            shard = self._scanned_shard(number)
            first = self.manifest.shards[number].first_input
            files, which = np.unique(shard.column("file", examples), return_inverse=True)
            names = (self.manifest.files[first + file] for file in files.tolist())
            hashes = b"".join(hashlib.blake2b(os.fsencode(name), digest_size=8).digest() for name in names)
            origins.append(np.column_stack([np.frombuffer(hashes, np.int64)[which], shard.column("line", examples)]))
        return np.concatenate(origins).view("S16").ravel()

    def repeats(self, block: int) -> NDArray[np.bool_]:
        """Return, for each example of the block, whether it equals an earlier one."""
        if not self.ledger.repeats:
            return np.zeros(len(self.examples_in(block)), bool)
        return np.concatenate([self.duplicates(n)[examples] for n, examples in self._stretches(block)])

    def index(self, block: int) -> Index:
        slices = [(self._scanned_shard(number), examples) for number, examples in self._stretches(block)]
        return index_of(slices, block * BLOCK_EXAMPLES)

    def longest_whole(self) -> int:
        """Return the length of the longest sequence that cannot be split: of a chat, a group or with ready masks."""
        longest = 0
        for block in range(self.blocks):
            is_whole = np.isin(self.column("kind", block), (Kind.CHAT, Kind.MASKED, Kind.GROUP))
            if is_whole.any():
                longest = max(longest, int(StoredSequences.of(self.index(block)).longest()[is_whole].max()))
        return longest

    def locate(self, example: int) -> tuple[Shard, int]:
        """Return the example's shard, and its number there."""
        number = self._shard_number(example)
        return self._shard(number), example - self._firsts[number]

    def sequences(self, example: int) -> list[tuple[NDArray[np.integer], NDArray[np.bool_]]]:
        """Return the ids of each of the example's sequences, as they lie in the shard, and which are trained."""
        shard, number = self.locate(example)
        _, breaks = shard.breaks(slice(number, number + 1))
        sequences = []
        for start, stop in pairwise([0, *breaks.tolist(), int(shard.column("length", number))]):
            ids, trained = shard.span(number, start, stop - start)
            if trained is None:
                trained = np.ones(len(ids), bool)
                trained[0] = False
            sequences.append((ids, trained))
        return sequences

    def example(self, example: int) -> tuple[Integers, NDArray[np.bool_]]:
        """Return the example's ids, and which are trained. Its sequences lie end to end."""
        ids, trained = zip(*self.sequences(example), strict=True)
        return np.concatenate(ids, dtype=np.int64), np.concatenate(trained)

    def labels(self, example: int) -> Labels | None:
        """Return the example's label, its labels or its words' tags, if the store has any."""
        shard, number = self.locate(example)
        return shard.labels(number) if shard.has_labels else None

    def extras(self, example: int) -> dict[str, float]:
        """Return the numbers that came with the example's record, such as a pair's margin."""
        shard, number = self.locate(example)
        return shard.extras(number)

    def encoded_labels(self) -> Iterator[bytes]:
        """Yield every example's labels as JSON."""
        for number in range(len(self.manifest.shards)):
            yield from self._scanned_shard(number).encoded_labels()

    def __iter__(self) -> Iterator[tuple[Integers, NDArray[np.bool_]]]:
        return map(self.example, range(len(self)))

    def place(self, example: int) -> str:
        """Return the `file:line` of the example's record."""
        first_input = self.manifest.shards[self._shard_number(example)].first_input
        shard, number = self.locate(example)
        file = self.manifest.files[first_input + int(shard.column("file", number))]
        return f"{file}:{shard.column('line', number)}"
