"""What a store says of itself."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from padless.errors import UserError
from padless.files.atomic import staged_file
from padless.files.urls import is_url
from padless.redaction import public_url

STORE_FORMAT = 2
MANIFEST = "store.json"
DROPPED = "dropped.jsonl"
DUPLICATES = "duplicates.bin"  # A byte for each row of the shards: 1 where an earlier row is the same example.
TOKENIZER = "tokenizer"
SHARDS = "shards"


@dataclass(frozen=True)
class Ledger:
    """Records read = kept + dropped."""

    records_read: int
    records_kept: int
    records_dropped: dict[str, int]
    documents: int
    chats: int
    tokens: int
    targets: int
    unknown_tokens: int
    unknown_share: float
    formats: dict[str, int]  # Files.
    shapes: dict[str, int]  # Records.
    unused_fields: list[str]
    notes: dict[str, int]
    pairs: int = 0
    sequences: int = 0  # More than the records kept, where some make several. An older run.json has none.
    repeats: int = 0  # Kept examples that equal an earlier one. A stream does not count them, nor does format 1.


@dataclass(frozen=True)
class ShardEntry:
    file: str  # From the store's folder. The stores in a cache share their shards.
    size: int
    rows: int
    examples: int  # The rows that are no duplicates.
    first_input: int  # Its `file` column counts from this one of the manifest's `files`.
    repeats: int = 0  # The examples that are duplicates, and were kept.


@dataclass(frozen=True)
class Manifest:
    task: str
    key: dict[str, Any]  # All that decides the store's content, part by part, so that a change can be named.
    digest: str  # Of the examples and any hold-out marks, in order: the same for the same data in any files.
    sources: list[str]  # The paths as given, made absolute.
    start_id: int | None
    end_id: int
    stop_ids: list[int]
    ledger: Ledger
    shards: list[ShardEntry]
    files: list[str]
    masks: dict[str, Any] | None = None  # What `Rules.split_settings` gave.
    format: int = STORE_FORMAT  # That of its shards, so a copy keeps it.

    @property
    def has_checksums(self) -> bool:
        return self.format > 1

    def encoded(self) -> bytes:
        return (json.dumps({"format": self.format, **asdict(self)}, indent=2) + "\n").encode()

    def write(self, folder: Path) -> None:
        with staged_file(folder / MANIFEST) as stream:
            stream.write(self.encoded())


def is_store(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    if not is_store(folder):
        if (folder / SHARDS).is_dir():
            raise UserError(
                f"{folder}: is not a whole store. Run its `padless prepare` again, which goes on from here."
            )
        raise UserError(f"{folder}: is not a store (it has no {MANIFEST}). Make one with `padless prepare`.")
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        version = content["format"]
        if version > STORE_FORMAT:
            raise UserError(f"{folder}: has format {version}, and this padless reads {STORE_FORMAT}. Upgrade padless.")
        if version == 1:  # Each example was one sequence.
            content["ledger"]["sequences"] = content["ledger"]["records_kept"]
            for names in ("sources", "files"):  # A URL could keep a token.
                content[names] = [public_url(name) if is_url(name) else name for name in content[names]]
        shards = [ShardEntry(**entry) for entry in content["shards"]]

        return Manifest(**content | {"ledger": Ledger(**content["ledger"]), "shards": shards})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{folder / MANIFEST}: is damaged, or not padless's. Prepare the data into a new folder."
        ) from None
