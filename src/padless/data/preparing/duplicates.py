"""Exact duplicates among any number of examples, found in bounded memory."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from padless.data.store.shards import Digests

SORTED_AT_ONCE = 2**21


def mark_duplicates(shards: Iterable[Digests], total: int, file: Path) -> None:
    """Write a byte for each example: 1 if an earlier one has its digest. Digests are sorted a part at a time."""
    parts = -(-total // SORTED_AT_ONCE)
    first = 0
    with tempfile.TemporaryDirectory(prefix=".", dir=file.parent) as scratch:
        with file.open("wb") as zeros:  # Written out, as a full disk under a memory map would end the process.
            for digests in shards:
                zeros.write(bytes(len(digests)))
                numbers = np.arange(first, first + len(digests), dtype=np.uint64)
                first += len(digests)
                rows = np.column_stack([digests.view(np.uint64).reshape(-1, 2), numbers])  # [examples, 3]
                owners = (rows[:, 0] % parts).astype(np.intp)
                edges = np.bincount(owners, minlength=parts).cumsum()[:-1]
                for part, part_rows in enumerate(np.split(rows[owners.argsort(kind="stable")], edges)):
                    with Path(scratch, str(part)).open("ab") as stream:
                        stream.write(part_rows.tobytes())
        marks = np.memmap(file, bool, "r+")
        for part in range(parts):
            rows = np.fromfile(Path(scratch, str(part)), np.uint64).reshape(-1, 3)
            rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]  # Stable, so the first of equals stays first.
            equals_previous = (rows[1:, :2] == rows[:-1, :2]).all(axis=1)
            marks[rows[1:, 2][equals_previous]] = True
        marks.flush()
