"""A prepared store, opened for reading."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.encoding.example import Kind
from padless.errors import UserError
from padless.store.index import Index, Integers
from padless.store.manifest import DUPLICATES, Ledger, ShardEntry, read_manifest
from padless.store.shards import Shard

OPEN_SHARDS = 4096  # Each is one memory map; Linux allows a process 65,530.
# The planner sees blocks and never shards, so a run does not depend on how its records were spread over files.
BLOCK_EXAMPLES = 2**14
_SPLITTABLE = (Kind.DOCUMENT, Kind.MASKABLE)


def _open_shard(folder: Path, entry: ShardEntry, first_row: int) -> Shard:
    if entry.examples == entry.rows:
        return Shard(folder / entry.file)
    duplicates = np.fromfile(folder / DUPLICATES, bool, entry.rows, offset=first_row)
    if entry.rows - duplicates.sum() != entry.examples:
        raise UserError(f"{folder / DUPLICATES}: is damaged. Delete the store and prepare it again.")
    return Shard(folder / entry.file, duplicates)


def index_of(slices: Sequence[tuple[Shard, slice]], first: int, *, marked: bool = False) -> Index:
    def column(name: str) -> NDArray[Any]:
        return np.concatenate([shard.column(name, examples) for shard, examples in slices])

    counts, cuts, targets = map(np.concatenate, zip(*(shard.cuts(examples) for shard, examples in slices), strict=True))
    offsets = np.append(0, counts.cumsum())
    held = column("held") > 0 if marked else None
    lengths = column("length")
    counts, breaks = map(np.concatenate, zip(*(shard.breaks(examples) for shard, examples in slices), strict=True))
    breaks += np.repeat(lengths.cumsum() - lengths, counts)
    return Index(first, lengths, np.isin(column("kind"), _SPLITTABLE), offsets, cuts, targets, held, breaks)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        shards = self.manifest.shards
        self._firsts = list(accumulate((entry.examples for entry in shards), initial=0))
        self.hold_out: float = self.manifest.key["options"].get("hold_out", 0)
        first_rows = list(accumulate((entry.rows for entry in shards), initial=0))

        def opened(number: int) -> Shard:
            return _open_shard(folder, shards[number], first_rows[number])

        # A pass over the index lets go of each shard, or all of the index would stay in this process's memory.
        self._shard, self._passing = lru_cache(OPEN_SHARDS)(opened), lru_cache(2)(opened)
        self.blocks = -(-len(self) // BLOCK_EXAMPLES)

    @property
    def ledger(self) -> Ledger:
        return self.manifest.ledger

    def __len__(self) -> int:
        return self._firsts[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder,)

    def __fspath__(self) -> str:
        return str(self.folder)

    def _holder(self, example: int) -> int:
        return bisect_right(self._firsts, example) - 1

    def _slices(self, block: int) -> list[tuple[Shard, slice]]:
        start, stop = block * BLOCK_EXAMPLES, min(len(self), (block + 1) * BLOCK_EXAMPLES)
        numbers = range(self._holder(start), self._holder(stop - 1) + 1)
        return [(self._passing(n), slice(max(0, start - self._firsts[n]), stop - self._firsts[n])) for n in numbers]

    def column(self, name: str, block: int) -> NDArray[Any]:
        return np.concatenate([shard.column(name, examples) for shard, examples in self._slices(block)])

    def index(self, block: int) -> Index:
        return index_of(self._slices(block), block * BLOCK_EXAMPLES, marked=bool(self.hold_out))

    def locate(self, example: int) -> tuple[Shard, int]:
        """Its shard, and its number there."""
        number = self._holder(example)
        return self._shard(number), example - self._firsts[number]

    def sequences(self, example: int) -> list[tuple[NDArray[np.integer], NDArray[np.bool_]]]:
        """The ids of each of its sequences, as they lie in the shard, and which are trained."""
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
        """Its ids, and which are trained. Its sequences lie end to end."""
        ids, trained = zip(*self.sequences(example), strict=True)
        return np.concatenate(ids, dtype=np.int64), np.concatenate(trained)

    def __iter__(self) -> Iterator[tuple[Integers, NDArray[np.bool_]]]:
        return map(self.example, range(len(self)))

    def place(self, example: int) -> str:
        number = self._holder(example)
        file, line = (self._shard(number).column(name, example - self._firsts[number]) for name in ("file", "line"))
        return f"{self.manifest.files[self.manifest.shards[number].first_input + int(file)]}:{line}"
