"""The values that a task has precomputed for sequences, which are found again by their ids."""

import hashlib
import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.batching.planned_batch import PlannedBatch
from padless.batching.step import Step

PRECOMPUTED_FORMAT = 1
_KEY = "key"
_KEY_BYTES = 16

Rows = NDArray[np.void]  # For each sequence, its key and a float32 under each of the task's names.


def keys_of(batch: PlannedBatch) -> NDArray[np.bytes_]:
    """Return a digest of the ids and targets of each of its sequences. A filler or a trunk has no sequence."""
    assert batch.origin
    host = batch.host
    tokens = np.stack([host.ids, host.labels], axis=1).astype("<i8")
    edges = [0, *host.lengths.cumsum()[: len(batch.origin.examples)].tolist()]
    digests = [hashlib.blake2b(tokens[start:stop].data, digest_size=_KEY_BYTES) for start, stop in pairwise(edges)]
    return np.array([digest.digest() for digest in digests], f"S{_KEY_BYTES}")


def as_rows(keys: NDArray[np.bytes_], values: Mapping[str, NDArray[np.float32]]) -> Rows:
    rows = np.zeros(len(keys), [(_KEY, keys.dtype), *((name, "<f4") for name in values)])
    for name, column in {_KEY: keys, **values}.items():
        rows[name] = column
    return rows


def encoded(chunks: Mapping[str, Rows]) -> bytes:
    """Return an .npz file of these rows, by their chunks' names."""
    file = io.BytesIO()
    arrays: dict[str, Any] = {"format": np.array(PRECOMPUTED_FORMAT), **chunks}
    np.savez(file, **arrays)
    return file.getvalue()


def decoded(content: bytes | None) -> dict[str, Rows]:
    """Return the chunks in such a file. One that is damaged, or of another format, has none: they are made again."""
    try:
        with np.load(io.BytesIO(content or b"")) as file:
            chunks = dict(file)
        return chunks if chunks.pop("format") == PRECOMPUTED_FORMAT else {}
    except (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile):
        return {}


class Precomputed:
    """Without chunks it changes no step."""

    def __init__(self, chunks: Mapping[str, Rows] | None = None) -> None:
        self.chunks = dict(chunks or {})
        self._columns: dict[str, NDArray[Any]] = {}
        if self.chunks:
            rows = np.concatenate(list(self.chunks.values()))
            self._keys, firsts = np.unique(rows[_KEY], return_index=True)  # Copies may differ by rounding.
            names: Sequence[str] = rows.dtype.names or ()
            self._columns = {name: rows[name][firsts] for name in names if name != _KEY}

    def added_to(self, step: Step) -> Step:
        """Return the step with the values among the extras of its sequences."""
        if not self._columns:
            return step
        counterparts = step.counterparts and self.added_to(step.counterparts)
        return replace(step, batches=[self._with_extras(batch) for batch in step.batches], counterparts=counterparts)

    def _with_extras(self, batch: PlannedBatch) -> PlannedBatch:
        keys = keys_of(batch)
        places = np.searchsorted(self._keys, keys)
        assert np.array_equal(self._keys[places], keys)
        extras = {name: column[places] for name, column in self._columns.items()}
        return replace(batch, host=replace(batch.host, extras={**batch.host.extras, **extras}))
