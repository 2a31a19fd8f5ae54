"""Records that are in memory, as a file in the cache."""

import datetime
import hashlib
import json
import tempfile
from decimal import Decimal
from pathlib import Path
from uuid import UUID

from padless.config.options import ReadOptions
from padless.data.readers import class_names
from padless.data.readers.columns import read_rows
from padless.data.readers.record import EVERY_FIELD
from padless.errors import UserError
from padless.files.inputs import from_python

RECORDS = "records"  # In the cache.
FILE = "data.jsonl"
_DEEPEST = ReadOptions(max_depth=300)  # The run's own limit applies when the file is read.


def as_paths(data: object, cache: Path) -> list[str]:
    """Return the paths that `data` names or, if it holds records, that of a JSONL file with one a line.

    The file's folder is named for its content, so the same records are tokenized once, whoever gives them.
    """
    paths, given = from_python(data)
    if not given:
        return paths
    (cache / RECORDS).mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(prefix=".", dir=cache / RECORDS) as scratch:
        staged = Path(scratch, FILE)
        with staged.open("wb") as file:
            for record in read_rows(given[0].rows, _DEEPEST, EVERY_FIELD):
                fields = record.content if isinstance(record.content, dict) else None  # Refused, with its line, later.
                line = json.dumps(fields, default=_as_json).encode() + b"\n"
                digest.update(line)
                file.write(line)
        if not staged.stat().st_size:
            raise UserError("data holds no record. If it is a generator, it has been used up: give a list.")
        names = class_names.of_rows(given[0].rows)
        if names:
            class_names.save_beside(staged, names)
            digest.update(json.dumps(names).encode())
        folder = cache / RECORDS / digest.hexdigest()[:24]
        try:
            Path(scratch).rename(folder)
        except OSError:
            if not (folder / staged.name).is_file():  # Else an earlier run, or another rank, has written the same.
                raise
    return [str(folder / staged.name)]


def _as_json(value: object) -> object:
    """Any other object, such as an image, must not pass for text, so it becomes a list that names its type."""
    if isinstance(value, datetime.date | datetime.time | Decimal | UUID):
        return str(value)
    return [{"python_object": type(value).__name__}]
