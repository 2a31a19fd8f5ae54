"""Parquet, Arrow, and the tables and iterables of Python."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import count
from typing import Any, BinaryIO

import pyarrow as pa

from padless.config.options import ReadOptions
from padless.data.readers import class_names, streams
from padless.data.readers.expansion import GuardedArrowFile, decoded_bytes, row_group_bytes
from padless.data.readers.record import MB, Record, Unreadable, tidy, too_deep
from padless.errors import RecordError, UserError, cause

_ROWS = 256  # Turned into Python objects at a time, or fewer if they are large.


def read_columns(file: BinaryIO, parquet: bool, options: ReadOptions, known: Collection[str]) -> Iterator[Record]:
    """Yield a record for each row. Only the `known` columns are read; the others appear by name alone."""
    open_batches = _parquet if parquet else _arrow
    try:
        schema, batches = open_batches(file, options, known)
        names = class_names.of_schema(schema)
        blank = dict.fromkeys(schema.names)
        lines = count(1)
        wanted = [name for name in schema.names if tidy(name) in known]
        types = {name: schema.field(name).type for name in wanted}
        for batch in batches:
            for row in batch.select(wanted).to_pylist():
                row = {name: _typed(value, types[name]) for name, value in row.items()}
                yield _record(next(lines), blank | row, options, known, drop_nulls=False)._replace(class_names=names)
    except (Unreadable, UserError):
        raise
    except Exception as error:  # Arrow's own.
        kind = "Parquet" if parquet else "Arrow"
        raise Unreadable(f"this is not a whole {kind} file ({cause(error)}). Fetch or save it again.") from None


def _rows_at_once(rows: int, size: int) -> int:
    return min(_ROWS, 1 + rows * MB // max(1, size))


def _parquet(
    file: BinaryIO, options: ReadOptions, known: Collection[str]
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    import pyarrow.parquet

    # With a buffer, and nothing read ahead, memory follows the size of a page and not that of a row group.
    table = pyarrow.parquet.ParquetFile(file, buffer_size=MB, pre_buffer=False, page_checksum_verification=True)
    names = [name for name in table.schema_arrow.names if tidy(name) in known] or table.schema_arrow.names[:1]
    leaves = [leaf for leaf, path in enumerate(table.reader.column_paths) if path[0] in names]

    def groups() -> Iterator[tuple[tuple[int, int], int, int]]:
        packed = 0
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            packed += sum(group.column(leaf).total_compressed_size for leaf in range(group.num_columns))
            limit = streams.FREE_EXPANSION + options.max_expansion * packed
            size = row_group_bytes(file, table.metadata, number, leaves, limit)
            yield (number, _rows_at_once(group.num_rows, size)), size, packed

    def batches() -> Iterator[pa.RecordBatch]:
        for number, rows in streams.bounded(groups(), options.max_expansion):
            for batch in table.iter_batches(rows, [number], names, use_threads=False):
                batch.validate(full=True)
                yield batch

    return table.schema_arrow, batches()


def _arrow(file: BinaryIO, options: ReadOptions, known: Collection[str]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    guarded = GuardedArrowFile(file, options.max_expansion)
    reader = pa.ipc.open_stream(guarded) if is_stream else pa.ipc.open_file(guarded)
    names = [name for name in reader.schema.names if tidy(name) in known]

    def sized() -> Iterator[tuple[tuple[pa.RecordBatch, int], int, int]]:
        stored_batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        for batch in stored_batches:
            batch = batch.select(names)
            batch.validate(full=True)
            size = sum(map(decoded_bytes, batch.columns))
            yield (batch, _rows_at_once(batch.num_rows, size)), size, guarded.taken

    def batches() -> Iterator[pa.RecordBatch]:
        for batch, rows in streams.bounded(sized(), options.max_expansion):
            yield from (batch.slice(start, rows) for start in range(0, batch.num_rows, rows))

    return reader.schema, batches()


def _typed(value: Any, kind: pa.DataType) -> Any:
    """Return a cell as JSON, without the nulls by which Arrow gives each struct the fields of all the column's rows."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return {name: _typed(inner, kind.field(name).type) for name, inner in value.items() if inner is not None}
    if pa.types.is_map(kind):
        return {name: _typed(inner, kind.item_type) for name, inner in value}
    if isinstance(value, list) and not pa.types.is_primitive(kind.value_type):
        return [_typed(inner, kind.value_type) for inner in value]
    return json.loads(value) if getattr(kind, "extension_name", None) == "arrow.json" else value


def read_rows(rows: Any, options: ReadOptions, known: Collection[str]) -> Iterator[Record]:
    """Yield a record for each row of an iterable of dicts, a `datasets.Dataset` or a pandas frame."""
    is_frame = hasattr(rows, "itertuples")
    drop_nulls = is_frame or hasattr(rows, "features")  # These may have gained nulls by passing through Arrow.
    names = class_names.of_rows(rows)
    for line, row in enumerate(_frame_rows(rows) if is_frame else rows, 1):
        if isinstance(row, Mapping):
            yield _record(line, row, options, known, drop_nulls=drop_nulls)._replace(class_names=names)
        else:
            fault = f'this record is a {type(row).__name__}, not a dict. Give one such as {{"text": "..."}}'
            yield Record(line, 0, RecordError(fault))


def _frame_rows(frame: Any) -> Iterable[dict[str, Any]]:
    for start in range(0, len(frame), _ROWS):
        part = frame.iloc[start : start + _ROWS].astype(object)
        yield from part.where(part.notna(), None).to_dict("records")


def _record(
    line: int, row: Mapping[Any, Any], options: ReadOptions, known: Collection[str], *, drop_nulls: bool
) -> Record:
    """Return the row as the JSON that a file would hold."""
    size = 0

    def plain(value: Any, depth: int) -> Any:
        nonlocal size
        value = value.tolist() if hasattr(value, "tolist") else value
        size += len(value) if isinstance(value, str) else 4
        if not isinstance(value, Mapping | list | tuple):
            is_missing = (value != value) is not False  # True for NaN, and NA for pandas' NA.
            return None if is_missing else value
        if depth > options.max_depth:
            raise too_deep(options.max_depth)
        if isinstance(value, Mapping):
            return {str(key): plain(v, depth + 1) for key, v in value.items() if v is not None or not drop_nulls}
        if set(map(type, value)) == {int}:
            size += 4 * len(value)
            return list(value)
        return [plain(inner, depth + 1) for inner in value]

    try:
        fields = {str(name): plain(value, 2) if tidy(name) in known else None for name, value in row.items()}
    except RecordError as error:
        return Record(line, size, error)
    return Record(line, size, fields)
