"""A prepared store, opened for reading."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from padless.store.index import Index, Integers
from padless.store.manifest import read_manifest, shard_name
from padless.store.shards import Shard

OPEN_SHARDS = 4096  # Each is one memory map; Linux allows a process 65,530.


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.blocks = len(self.manifest.shard_examples)
        self._firsts = np.cumsum([0, *self.manifest.shard_examples], dtype=np.int64)
        self._shard = lru_cache(OPEN_SHARDS)(lambda number: Shard(folder / shard_name(number)))

    def index(self, block: int) -> Index:
        return self._shard(block).index(int(self._firsts[block]))

    def tokens(self, examples: Integers, positions: Integers) -> tuple[Integers, NDArray[np.bool_]]:
        """The id and the trained flag at each pair of example and position."""
        ids, trained = np.empty(len(examples), np.int64), np.empty(len(examples), bool)
        shards = np.searchsorted(self._firsts, examples, "right") - 1
        for shard in np.flatnonzero(np.bincount(shards)).tolist():
            inside = shards == shard
            local = examples[inside] - self._firsts[shard]
            ids[inside], trained[inside] = self._shard(shard).tokens(local, positions[inside])
        return ids, trained

    def __iter__(self) -> Iterator[tuple[Integers, NDArray[np.bool_]]]:
        """Every example's ids and trained flags, in input order."""
        for index in map(self.index, range(self.blocks)):
            for example, length in enumerate(index.lengths, index.first):
                yield self.tokens(np.full(length, example), np.arange(length))

    def place(self, example: int) -> str:
        shard = int(np.searchsorted(self._firsts, example, "right")) - 1
        file, line = self._shard(shard).place(example - int(self._firsts[shard]))
        return f"{self.manifest.files[file]}:{line}"
