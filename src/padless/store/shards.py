"""A shard: one immutable Arrow file of examples, read through a memory map."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from padless.encoding.encoder import Example, Kind
from padless.errors import UserError, cause
from padless.store.index import Index, Integers


def write_shard(file: Path, examples: Sequence[Example], places: Sequence[tuple[int, int]], vocabulary: int) -> None:
    """`places` holds each example's file number and line."""
    files, lines = zip(*places, strict=True)
    columns = {
        "ids": _ragged([example.ids for example in examples], np.uint16 if vocabulary <= 2**16 else np.uint32),
        "trained": _ragged([example.trained for example in examples], np.bool_),
        "cuts": _ragged([example.cuts for example in examples], np.int64),
        "cut_targets": _ragged([_cut_targets(example) for example in examples], np.int64),
        "kind": pa.array([int(example.kind) for example in examples], pa.uint8()),
        "file": pa.array(files, pa.uint32()),
        "line": pa.array(lines, pa.int64()),
    }
    batch = pa.record_batch(columns)
    with file.open("wb") as stream, pa.ipc.new_file(stream, batch.schema) as writer:
        writer.write_batch(batch)


def _cut_targets(example: Example) -> Integers:
    return example.trained.cumsum()[example.cuts - 1] if len(example.cuts) else example.cuts


def _ragged(rows: Sequence[NDArray[Any]], dtype: type) -> Any:
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    return pa.LargeListArray.from_arrays(offsets, np.concatenate(rows, dtype=dtype, casting="unsafe"))


class Shard:
    def __init__(self, file: Path) -> None:
        try:
            with pa.memory_map(str(file)) as mapped:  # The arrays keep the map alive; the descriptor is closed.
                self._columns = pa.ipc.open_file(mapped).get_batch(0)
        except (OSError, pa.ArrowInvalid) as error:
            why = cause(error)
            raise UserError(f"{file}: is missing or damaged ({why}). Delete the store and prepare it again.") from None
        self._offsets = self._columns["ids"].offsets.to_numpy()
        self._ids = self._columns["ids"].values.to_numpy()
        self._trained_bits = np.frombuffer(self._columns["trained"].values.buffers()[1], np.uint8)

    def index(self, first: int) -> Index:
        return Index(
            first=first,
            lengths=np.diff(self._offsets),
            splittable=self._columns["kind"].to_numpy() == Kind.DOCUMENT,
            cut_offsets=self._columns["cuts"].offsets.to_numpy(),
            cuts=self._columns["cuts"].values.to_numpy(),
            cut_targets=self._columns["cut_targets"].values.to_numpy(),
        )

    def tokens(self, examples: Integers, positions: Integers) -> tuple[NDArray[Any], NDArray[Any]]:
        """The id and the trained flag at each pair of example and position."""
        at = self._offsets[examples] + positions
        return self._ids[at], self._trained_bits[at >> 3] >> (at & 7) & 1

    def place(self, example: int) -> tuple[int, int]:
        return self._columns["file"][example].as_py(), self._columns["line"][example].as_py()
