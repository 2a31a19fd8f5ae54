"""An input to its records, by the reader that its name or its first bytes call for."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeVar

from padless.config.options import ReadOptions
from padless.data.readers import (
    batch_files,
    class_names,
    columns,
    conll,
    in_memory,
    json_text,
    megatron,
    mindrecord,
    parallel,
    streams,
    tabbed,
    tables,
    text,
    tfrecord,
)
from padless.data.readers.decoding import BYTE_ORDER_MARK, TextFile
from padless.data.readers.languages import WithLanguages
from padless.data.readers.record import Record, Unreadable, check_size, malformed, tidy
from padless.errors import RecordError, UserError, cause
from padless.files.inputs import Input

_SUFFIX = re.compile(r"\.(\w+?)(?:(?<=mindrecord)\d+)?(\.(gz|gzip|zst|zstd|bz2|xz))?$")
_BY_SUFFIX = {
    **dict.fromkeys(("json", "jsonl", "ndjson", "jsonlines"), "json"),
    **dict.fromkeys(("txt", "text", "md"), "text"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    **dict.fromkeys(("tfrecord", "tfrecords"), "tfrecord"),
    **dict.fromkeys(("conll", "conllu", "iob", "iob2", "bio"), "conll"),
    "mindrecord": "mindrecord",
    **{name: name for name in ("csv", "tsv", "parquet")},
}
_BY_MAGIC = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_NOT_DATA = {
    rb"PK\x03\x04": "is a ZIP archive, a workbook or a Word file. Unpack it, or save it as CSV or text.",
    rb"(?s).{257}ustar(\x0000|  \x00)": "is a tar archive. Unpack it, and name its folder.",
    rb"%PDF-\d": "is a PDF. Extract its text first.",
    rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07": "is a 7-Zip or RAR archive. Unpack it, and name its folder.",
    rb"\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY": "is packed with LZ4 or Snappy. Unpack it, or pack it with gzip or zstd.",
    rb"SQLite format 3\0": "is an SQLite database. Export it as CSV; of MindRecord, name the file beside this index.",
    rb"\x93NUMPY|\x89HDF\r\n|Obj\x01|\xd0\xcf\x11\xe0": (
        "is a NumPy, HDF5, Avro or old Office file. Save its records as JSONL, CSV or Parquet."
    ),
    rb"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
}
JSON_AS_TEXT = "text files that begin like JSON records"
_RECORDS_TRIED = 10  # For one that is not malformed, to tell a batch's file by.

Parsed = TypeVar("Parsed")


class Reader:
    """Reads inputs of any format. `formats` and `notes` grow as files are read; whoever reports them clears them."""

    def __init__(
        self,
        options: ReadOptions,
        known: Collection[str],
        *,
        pairs: bool = False,
        words: bool = False,
        label_fields: Collection[str] = (),
    ) -> None:
        """`known` holds the fields to look for. Where a data set names the classes of `label_fields`, so do records.

        With `pairs`, each line of text or TSV is a source and its target. With `words`, it is a word with its tags.
        """
        self._words = words
        self._label_fields = label_fields
        self._options = options
        self._pairs = pairs
        self._known = WithLanguages(known, options) if pairs else known
        self._join: batch_files.Join | None = None
        self.formats: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()

    def records(self, source: Input, *, as_lines: bool = False) -> Iterator[Record]:
        """Yield an input's records. With `as_lines`, each line of text is a record's content, a blank one too."""
        if source.target and not as_lines:
            sources = self.records(source, as_lines=True)
            targets = self.records(source.target, as_lines=True)
            yield from parallel.aligned(sources, targets, (source.name, source.target.name))
        elif source.batch:
            if self._join is None:
                uncounted = Reader(self._options, self._known)
                self._join = batch_files.Join(source.batch, uncounted.records, self._options.max_depth)
            yield from self._join.joined(source, self._own_records(source, as_lines))
        else:
            yield from self._own_records(source, as_lines)

    def _own_records(self, source: Input, as_lines: bool) -> Iterator[Record]:
        line = 0
        is_from_memory = self._label_fields and source.name.endswith(in_memory.FILE)
        saved_names = class_names.saved_beside(Path(source.name)) if is_from_memory else None
        try:
            with ExitStack() as stack:
                for record in self._records(source, stack, as_lines):
                    line = record.line
                    check_size(record.size, line, self._options)
                    names = record.class_names or saved_names
                    if names:
                        wanted = {field: names[field] for field in names if tidy(field) in self._label_fields}
                        record = record._replace(class_names=wanted)
                    yield record
        except Unreadable as error:
            if error.line:
                raise UserError(f"{source.name}:{error.line}: {error}") from None
            if line:
                raise UserError(f"{source.name}: after line {line}, {error}") from None
            raise UserError(f"{source.name}: {error}") from None

    def parsed(self, inputs: Iterable[Input], parse: Callable[[Record], Parsed]) -> Iterator[Parsed | None]:
        """Yield what `parse` makes of each record, and None for a malformed one that is skipped."""
        for file in inputs:
            for record in self.records(file):
                try:
                    yield parse(record)
                except RecordError as error:
                    if self._options.on_error == "stop":
                        raise malformed(file.name, {**record.where(), "detail": error}) from None
                    yield None

    def _records(self, source: Input, stack: ExitStack, as_lines: bool) -> Iterator[Record]:
        """Open the input on `stack`, and return the records of the reader for its format."""
        options = self._options
        if source.open is None:
            return columns.read_rows(source.rows, options, self._known)
        try:
            file = stack.enter_context(source.open())
        except OSError as error:
            raise Unreadable(f"cannot be opened ({cause(error)}). Check the path and its permissions.") from None
        if source.tokens and source.tokens.open:
            self.formats["Megatron"] += 1
            tokens = stack.enter_context(source.tokens.open())
            index_size = source.size - source.tokens.size
            return megatron.read_megatron(file, index_size, tokens, source.tokens.size)

        head, chunks, compressed = streams.unpacked(file, options.max_expansion)
        for pattern, refusal in _NOT_DATA.items():
            if re.match(pattern, head):
                raise Unreadable(refusal)
        if as_lines:
            self.formats["text"] += 1
            lines = TextFile(chunks, options).lines()
            return (Record(number, len(line), line.removeprefix(BYTE_ORDER_MARK)) for number, line in lines)

        suffix = _SUFFIX.search(source.name.lower())
        by_magic = next((name for magic, name in _BY_MAGIC.items() if head.startswith(magic)), None)
        by_suffix = _BY_SUFFIX.get(suffix[1]) if suffix else None
        kind = by_magic or options.format or by_suffix
        if kind == "tfrecord" or tfrecord.is_tfrecord(head):
            self.formats["TFRecord"] += 1
            return tfrecord.read_tfrecord(streams.ChunkFile(chunks), options)
        if mindrecord.is_mindrecord(head):
            self.formats["MindRecord"] += 1
            return mindrecord.read_mindrecord(streams.ChunkFile(chunks), options, self._known)
        if kind == "mindrecord":
            raise Unreadable("has no MindRecord header. Write it again, unencrypted, and end with `commit()`.")
        if kind in ("parquet", "arrow"):
            self.formats[kind] += 1
            if compressed or not _rewound(file):
                file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                file.writelines(chunks)
                file.seek(0)
            return columns.read_columns(file, kind == "parquet", options, self._known)
        is_nameless = source.stamp is None and not suffix
        return self._text_records(TextFile(chunks, options), kind, is_nameless=is_nameless)

    def _text_records(self, file: TextFile, kind: str | None, *, is_nameless: bool) -> Iterator[Record]:
        options = self._options
        looks_like_json = bool(json_text.OPENS_RECORDS.match(file.start))
        if kind == "jsonl" or (kind is None and looks_like_json):
            kind = "json"
        elif kind is None:
            if file.start and is_nameless:
                raise Unreadable("has no name to tell its format, and is not JSON. Pass --format text, csv or tsv.")
            kind = "text"
        if self._words and (kind == "text" or (kind == "tsv" and not conll.is_table(file.start, self._known))):
            kind = "conll"
        self.formats[kind] += 1
        if kind == "conll":
            return conll.read_conll(file, options, self.notes)
        if kind == "json":
            return json_text.read_json(file, options, self._known)
        if self._pairs and (kind == "text" or (kind == "tsv" and "\t" in file.start)):
            return tabbed.read_pairs(file.lines(), options, self.notes)
        if kind == "text":
            if looks_like_json and not options.format:
                self.notes[JSON_AS_TEXT] += 1
            return text.documents(file, options, self.notes)
        return tables.read_table(file, options, self._known, self.notes)


def with_batches_tied(files: list[Input], options: ReadOptions) -> list[Input]:
    """Return the files, with the inputs and outputs of batches tied together, unless flags name the fields to read."""
    if options.text_field or options.prompt_field or options.target:
        return files
    return batch_files.tied(files, lambda file: _batch_side(file, options))


def _batch_side(source: Input, options: ReadOptions) -> str | None:
    """Return whether a file begins with a batch's requests or its responses. One that cannot be read says so later."""
    suffix = _SUFFIX.search(source.name.lower())
    kind = options.format or (_BY_SUFFIX.get(suffix[1]) if suffix else None)
    if not source.open or not source.stamp or source.tokens or kind not in ("json", "jsonl", None):
        return None
    with suppress(OSError, Unreadable), source.open() as stream:
        _, chunks, _ = streams.unpacked(stream, options.max_expansion)
        file = TextFile(chunks, options)
        if kind is None and not json_text.OPENS_RECORDS.match(file.start):
            return None
        for record in islice(json_text.read_json(file, options, ()), _RECORDS_TRIED):
            with suppress(RecordError):
                line = batch_files.Line.of(record.fields(options.max_depth))
                return line.side if line else None
    return None


def _rewound(file: BinaryIO) -> bool:
    """Seek to the file's start, and return whether that was possible."""
    try:
        file.seek(0)
    except (OSError, ValueError):  # A pipe, or an HTTP response.
        return False
    return True
