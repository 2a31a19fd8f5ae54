"""A store as Parquet, for other trainers."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Integers
from padless.files.atomic import staged_file
from padless.planning.account import Data
from padless.planning.host_batch import read_spans
from padless.planning.plan import Plan, RowPlan
from padless.planning.sequences import Sequences, places_in_runs

GROUP_TOKENS = 2**23


def write_parquet(data: Data, file: Path, row_length: int | None) -> int:
    """Write a row for each sequence or, with `row_length`, packed rows of at most that length. Return the count."""
    if row_length:
        plan: Plan = RowPlan(data.selection, row_length, max(1, GROUP_TOKENS // row_length), None, drop_last=False)
    else:
        plan = Plan(data.selection, max(GROUP_TOKENS, data.selection.longest), None)
    tables = _tables(data, map(plan.step, range(plan.epoch_steps)))
    written = 0
    first = next(tables)
    with staged_file(file) as stream, pyarrow.parquet.ParquetWriter(stream, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
            written += len(table)
    return written


def _tables(data: Data, steps: Iterator[Sequences]) -> Iterator[pa.Table]:
    """Yield a table for each step. Its labels are not shifted, as transformers expects."""
    for sequences in steps:
        ids, trained = read_spans(data.store, sequences, data.store.manifest.start_id)
        rows = np.arange(len(sequences)) if sequences.rows is None else sequences.rows
        edges = np.append(np.unique(rows, return_index=True)[1], len(sequences))
        token_edges = np.append(0, sequences.sizes.cumsum())[edges]
        columns = {
            "input_ids": _lists(token_edges, ids),
            "labels": _lists(token_edges, np.where(trained, ids, NO_LABEL)),
        }
        if sequences.rows is not None:
            columns["position_ids"] = _lists(token_edges, places_in_runs(sequences.sizes))
            columns["seq_lengths"] = _lists(edges, sequences.sizes)
        yield pa.table(columns)


def _lists(edges: Integers, values: Integers) -> pa.Array:
    return pa.ListArray.from_arrays(edges.astype(np.int32), values.astype(np.int32))
