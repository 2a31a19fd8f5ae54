"""How far Parquet and Arrow will grow, told before they do: by decompression, and by dictionaries of long values."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import pyarrow as pa

from padless.data.readers import streams
from padless.data.readers.record import MB

if TYPE_CHECKING:
    from pyarrow.parquet import ColumnChunkMetaData, FileMetaData

_FRAME_MAGICS = (0xFD2FB528, 0x184D2204)  # zstd's and LZ4's.
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_INDEX_BYTES = 4  # At most, for a value that is in its column's dictionary.


class GuardedArrowFile:
    """An Arrow file that refuses to hand over buffers which would expand too far. pyarrow itself has no such limit."""

    def __init__(self, file: BinaryIO, max_expansion: int) -> None:
        self._file = file
        self._max_expansion = max_expansion
        self._expanded = 0
        self.taken = 0  # Bytes read so far.
        # The rest of what pyarrow asks of a file.
        self.closed = False
        self.seek = file.seek
        self.tell = file.tell

    def read(self, size: int = -1) -> bytes:
        content = self._file.read(size)
        self.taken += len(content)
        # Each compressed buffer is aligned to 8 bytes, and is its expanded size followed by one frame.
        words = np.frombuffer(content, "<i8", len(content) // 8)
        magics = words.view("<u4")[2::2]
        sizes = words[:-1][np.isin(magics, _FRAME_MAGICS)]
        self._expanded += int(sizes[(sizes > 0) & (sizes < 2**40)].sum())  # Any other is a chance match.
        if self._expanded > max(streams.FREE_EXPANSION, self._max_expansion * self.taken):
            raise streams.too_expansive(self._max_expansion)
        return content


def decoded_bytes(array: pa.Array | pa.ChunkedArray) -> int:
    """Return the size of an Arrow array once each use of a dictionary's value is a copy of it."""
    kind = array.type
    if isinstance(array, pa.ChunkedArray):
        return sum(map(decoded_bytes, array.chunks))
    if isinstance(array, pa.ExtensionArray):
        return decoded_bytes(array.storage)
    if pa.types.is_struct(kind):
        return sum(map(decoded_bytes, array.flatten()))
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return decoded_bytes(array.values)
    if pa.types.is_dictionary(kind) and kind.value_type in _TEXTS:
        import pyarrow.compute

        lengths = pyarrow.compute.binary_length(array.dictionary)
        return pyarrow.compute.sum(lengths.take(array.indices)).as_py() or 0
    return array.nbytes


def row_group_bytes(file: BinaryIO, metadata: "FileMetaData", number: int, columns: Sequence[int], limit: int) -> int:
    """Return the size of these leaf columns of a Parquet row group, once decoded, or any size past `limit`.

    A number counts as a byte at least.
    """
    import pyarrow.parquet

    size = 0
    for column in columns:
        chunk = metadata.row_group(number).column(column)
        stored = max(chunk.total_uncompressed_size, chunk.num_values)
        if stored > limit:
            size += stored
        elif "DELTA_BYTE_ARRAY" in chunk.encodings:  # Each value may repeat the one before, so only decoding tells.
            reader = pyarrow.parquet.ParquetFile(file, metadata=metadata, buffer_size=MB, pre_buffer=False).reader
            rows = 1 + streams.FREE_EXPANSION // max(1, stored)
            batches = reader.iter_batches(rows, [number], column_indices=[column], use_threads=False)
            size += _sum_up_to((batch.nbytes for batch in batches), limit)
        elif _may_multiply(chunk):
            reader = pyarrow.parquet.ParquetFile(file, metadata=metadata, read_dictionary=[chunk.path_in_schema]).reader
            table = reader.read_row_group(number, column_indices=[column], use_threads=False)
            size += max(stored, decoded_bytes(table.column(0)))
        else:
            size += stored
    return size


def _sum_up_to(sizes: Iterable[int], limit: int) -> int:
    """Return their sum, or the first partial sum that is past the limit."""
    total = 0
    for size in sizes:
        total += size
        if total > limit:
            break
    return total


def _may_multiply(chunk: "ColumnChunkMetaData") -> bool:
    """Return whether a column's texts are mostly indices into a dictionary, and enough to pass the free size."""
    if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
        return False
    dictionary = chunk.data_page_offset - chunk.dictionary_page_offset
    is_indexed = chunk.total_compressed_size - dictionary <= dictionary + _INDEX_BYTES * chunk.num_values
    return is_indexed and chunk.num_values * chunk.total_uncompressed_size > streams.FREE_EXPANSION
