"""The input and output files of OpenAI's Batch API, joined by `custom_id` into a call for each request."""

import hashlib
import json
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from padless.data.readers.record import FAILED, NO_RESPONSE, Record, tidy
from padless.errors import RecordError, UserError, cause
from padless.files.inputs import Input
from padless.files.urls import is_url

REQUEST = "request"
RESPONSE = "response"
NO_REQUEST = "no request"
DUPLICATE_ID = "duplicate custom_id"
_FILES_TRIED = 4  # At each end of the list. Opening every file of a large corpus would take minutes.
_TABLE = """CREATE TABLE lines (
    id TEXT, side TEXT, failed INTEGER, file INTEGER, number INTEGER, line INTEGER, digest BLOB, response TEXT
)"""


class Line(NamedTuple):
    """A line of a batch's input or output."""

    custom_id: str
    side: str  # REQUEST or RESPONSE.
    fields: dict[str, Any]  # Those that it gives to its call.
    has_failed: bool = False

    @staticmethod
    def of(record: dict[str, Any]) -> "Line | None":
        """Return None for a record of anything else."""
        fields = {tidy(name): value for name, value in record.items()}
        if fields.get("custom_id") is None or "request" in fields:
            return None
        custom_id = json.dumps(str(fields["custom_id"]))
        if "body" in fields:
            is_request = "response" not in fields and (isinstance(fields["body"], dict) or "method" in fields)
            return Line(custom_id, REQUEST, {"request": fields["body"]}) if is_request else None
        response = fields.get("response")
        error = fields.get("error")
        if not error and not isinstance(response, dict):
            return None
        status = response.get("status_code") if isinstance(response, dict) else None
        has_failed = bool(error) or status not in (None, 200, "200")
        return Line(custom_id, RESPONSE, {"response": response, "error": error}, has_failed)


def unjoined(line: Line) -> UserError:
    """Return the error for a line whose other side was not found."""
    own, other, lacking = ("input", "output", "answers") if line.side == REQUEST else ("output", "input", "questions")
    return UserError(
        f"this is a batch's {own}, which has no {lacking}. Name its {other} file too: both as JSONL files of their "
        'own, before any other data. Of URLs, one must have "batch" in it.'
    )


def tied(files: list[Input], side_of: Callable[[Input], str | None]) -> list[Input]:
    """Return the files, with those of batches tied to each other if both sides are there."""
    # A rerun fetches nothing of other data. OpenAI names each output file `batch_...`.
    likely = [file for file in files if not is_url(file.name) or "batch" in file.name.lower()]
    ends = likely if len(likely) <= 2 * _FILES_TRIED else likely[:_FILES_TRIED] + likely[-_FILES_TRIED:]
    if len(files) < 2 or not any(map(side_of, ends)):
        return files
    sides = [side_of(file) for file in files]
    if not {REQUEST, RESPONSE}.issubset(sides):
        return files
    batch = tuple(file for file, side in zip(files, sides, strict=True) if side)
    stamps = [(file.place, file.size, file.stamp) for file in batch]
    stamp = hashlib.sha256(json.dumps(stamps).encode()).hexdigest()  # A change to one may change the records of all.
    return [replace(file, stamp=stamp, batch=batch) if side else file for file, side in zip(files, sides, strict=True)]


class _Stored(NamedTuple):
    file: int
    number: int  # Of the record in its file.
    line: int
    response: str  # As JSON. A request has none.


class Join:
    """The lines of some batches by their ids. They lie in a temporary database, so memory stays bounded."""

    def __init__(self, files: Sequence[Input], read: Callable[[Input], Iterable[Record]], max_depth: int) -> None:
        self._files = files
        self._numbers = {file.place: number for number, file in enumerate(files)}
        self._max_depth = max_depth
        self._database = sqlite3.connect("", check_same_thread=False)  # No name: a file that goes when it is closed.
        weakref.finalize(self, self._database.close)
        try:
            self._database.execute(_TABLE)
            self._database.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?)", self._rows(read))
            self._database.execute("CREATE INDEX by_id ON lines (id, side, failed, file, number)")
            self._database.execute("CREATE INDEX by_content ON lines (id, side, failed, digest)")
            self._database.commit()
        except sqlite3.OperationalError as error:
            raise UserError(
                f"{files[0].name}: cannot be joined in the temporary folder ({cause(error)}). Set TMPDIR to one with "
                "room for the batch's output."
            ) from None

    def _rows(self, read: Callable[[Input], Iterable[Record]]) -> Iterator[tuple[object, ...]]:
        for file_number, file in enumerate(self._files):
            for number, record in enumerate(read(file)):
                line = self._line(record)
                if line:
                    digest = hashlib.blake2b(json.dumps(line.fields, sort_keys=True).encode(), digest_size=16).digest()
                    response = json.dumps(line.fields) if line.side == RESPONSE else ""
                    yield line.custom_id, line.side, line.has_failed, file_number, number, record.line, digest, response

    def _line(self, record: Record) -> Line | None:
        try:
            return Line.of(record.fields(self._max_depth))
        except RecordError:  # It is raised again where the record is encoded.
            return None

    def joined(self, file: Input, records: Iterable[Record]) -> Iterator[Record]:
        """Yield a file's records: each request with its response, and each response that joins none as dropped."""
        for number, record in enumerate(records):
            line = self._line(record)
            if line is None:
                yield record
                continue
            request = self._first(line.custom_id, REQUEST)
            response = self._first(line.custom_id, RESPONSE)
            first = request if line.side == REQUEST else response
            is_first = first is not None and (first.file, first.number) == (self._numbers[file.place], number)
            if line.side == REQUEST:
                yield self._call(record, line, response, is_first=is_first)
            elif request is None:
                yield record._replace(dropped=NO_REQUEST)
            elif not is_first:
                yield record._replace(dropped=FAILED if line.has_failed else DUPLICATE_ID)

    def _call(self, record: Record, request: Line, response: _Stored | None, *, is_first: bool) -> Record:
        for side in (REQUEST, RESPONSE):
            places = self._rivals(request.custom_id, side)
            if places:
                error = RecordError(
                    f"the custom_id {request.custom_id[:80]} has different {side}s at {places[0]} and {places[1]}, so "
                    "it is unclear which belong together. Make each batch a source of a mixture, remove one of the two"
                )
                return record._replace(content=error)
        if not is_first:
            return record._replace(dropped=DUPLICATE_ID)
        if response is None:
            return record._replace(dropped=NO_RESPONSE)
        return record._replace(
            size=record.size + len(response.response),
            content=request.fields | json.loads(response.response),
            response=f"{self._files[response.file].name}:{response.line}",
        )

    def _first(self, custom_id: str, side: str) -> _Stored | None:
        """Return the first line with this id. A response that has not failed comes before any that has."""
        row = self._database.execute(
            "SELECT file, number, line, response FROM lines WHERE id = ? AND side = ? "
            "ORDER BY failed, file, number LIMIT 1",
            (custom_id, side),
        ).fetchone()
        return _Stored(*row) if row else None

    def _rivals(self, custom_id: str, side: str) -> list[str]:
        """Return the places of two lines with this id that differ, if any do. Failures do not count."""
        query = (
            "SELECT digest, file, line FROM lines WHERE id = ? AND side = ? AND failed = 0 ORDER BY digest {} LIMIT 1"
        )
        low, high = (
            self._database.execute(query.format(order), (custom_id, side)).fetchone() for order in ("ASC", "DESC")
        )
        if low is None or low[0] == high[0]:
            return []
        return [f"{self._files[file].name}:{line}" for file, line in sorted([low[1:], high[1:]])]
