"""What a store says of itself, the keys of store.json, and how each of its formats is read."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired

from pydantic import TypeAdapter
from typing_extensions import TypedDict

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


class StoredLedger(TypedDict):
    """As in store.json, in run.json and in the output of --json."""

    records_read: int
    records_kept: int
    records_dropped: dict[str, int]
    documents: int
    chats: int
    tokens: int
    targets: int
    unknown_tokens: int
    unknown_share: float
    formats: dict[str, int]
    shapes: dict[str, int]
    unused_fields: list[str]
    notes: dict[str, int]
    pairs: NotRequired[int]
    sequences: NotRequired[int]
    repeats: NotRequired[int]


class _StoredShard(TypedDict):
    file: str
    size: int
    rows: int
    examples: int
    first_input: int
    repeats: NotRequired[int]


class _StoredManifest(TypedDict):
    format: int
    task: str
    key: dict[str, Any]
    digest: str
    sources: list[str]
    start_id: int | None
    end_id: int
    stop_ids: list[int]
    ledger: StoredLedger
    shards: list[_StoredShard]
    files: list[str]
    masks: NotRequired[dict[str, Any] | None]
    class_names: NotRequired[list[list[str]]]


_MANIFEST_TYPE = TypeAdapter(_StoredManifest)


@dataclass(frozen=True)
class Ledger:
    """Records read = kept + dropped."""

    records_read: int
    records_kept: int
    records_dropped: dict[str, int]  # By reason.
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
    sequences: int = 0  # More than the records kept, where some make several. A run.json of format 1 has none.
    repeats: int = 0  # Kept examples that equal an earlier one. A stream does not count them, nor does format 1.

    def to_json(self) -> StoredLedger:
        return {
            "records_read": self.records_read,
            "records_kept": self.records_kept,
            "records_dropped": dict(self.records_dropped),
            "documents": self.documents,
            "chats": self.chats,
            "tokens": self.tokens,
            "targets": self.targets,
            "unknown_tokens": self.unknown_tokens,
            "unknown_share": self.unknown_share,
            "formats": dict(self.formats),
            "shapes": dict(self.shapes),
            "unused_fields": list(self.unused_fields),
            "notes": dict(self.notes),
            "pairs": self.pairs,
            "sequences": self.sequences,
            "repeats": self.repeats,
        }

    @staticmethod
    def from_json(stored: StoredLedger) -> "Ledger":
        return Ledger(
            records_read=stored["records_read"],
            records_kept=stored["records_kept"],
            records_dropped=stored["records_dropped"],
            documents=stored["documents"],
            chats=stored["chats"],
            tokens=stored["tokens"],
            targets=stored["targets"],
            unknown_tokens=stored["unknown_tokens"],
            unknown_share=stored["unknown_share"],
            formats=stored["formats"],
            shapes=stored["shapes"],
            unused_fields=stored["unused_fields"],
            notes=stored["notes"],
            pairs=stored.get("pairs", 0),
            sequences=stored.get("sequences", 0),
            repeats=stored.get("repeats", 0),
        )


@dataclass(frozen=True)
class ShardEntry:
    file: str  # From the store's folder. The stores in a cache share their shards.
    size: int
    rows: int
    examples: int  # The rows that are no duplicates.
    first_input: int  # Its `file` column counts from this one of the manifest's `files`.
    repeats: int = 0  # The examples that are duplicates, and were kept.

    def to_json(self) -> _StoredShard:
        return {
            "file": self.file,
            "size": self.size,
            "rows": self.rows,
            "examples": self.examples,
            "first_input": self.first_input,
            "repeats": self.repeats,
        }

    @staticmethod
    def from_json(stored: _StoredShard) -> "ShardEntry":
        return ShardEntry(
            file=stored["file"],
            size=stored["size"],
            rows=stored["rows"],
            examples=stored["examples"],
            first_input=stored["first_input"],
            repeats=stored.get("repeats", 0),
        )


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
    class_names: list[list[str]] = field(default_factory=list)  # Each list that its files declare for the labels.

    @property
    def has_checksums(self) -> bool:
        return self.format > 1

    def to_json(self) -> _StoredManifest:
        stored: _StoredManifest = {
            "format": self.format,
            "task": self.task,
            "key": self.key,
            "digest": self.digest,
            "sources": self.sources,
            "start_id": self.start_id,
            "end_id": self.end_id,
            "stop_ids": self.stop_ids,
            "ledger": self.ledger.to_json(),
            "shards": [entry.to_json() for entry in self.shards],
            "files": self.files,
            "masks": self.masks,
        }
        if self.class_names:
            stored["class_names"] = self.class_names
        return stored

    @staticmethod
    def from_json(stored: _StoredManifest) -> "Manifest":
        return Manifest(
            task=stored["task"],
            key=stored["key"],
            digest=stored["digest"],
            sources=stored["sources"],
            start_id=stored["start_id"],
            end_id=stored["end_id"],
            stop_ids=stored["stop_ids"],
            ledger=Ledger.from_json(stored["ledger"]),
            shards=[ShardEntry.from_json(entry) for entry in stored["shards"]],
            files=stored["files"],
            masks=stored.get("masks"),
            format=stored["format"],
            class_names=stored.get("class_names", []),
        )

    def encoded(self) -> bytes:
        """Return the content of store.json."""
        return (json.dumps(self.to_json(), indent=2) + "\n").encode()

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
    return decode_manifest((folder / MANIFEST).read_bytes(), str(folder))


def decode_manifest(encoded: bytes, folder: str) -> Manifest:
    """Return the manifest in a store.json of any format up to today's. `folder` names the store in errors."""
    try:
        content = json.loads(encoded)
        version = content["format"]
        if version > STORE_FORMAT:
            raise UserError(f"{folder}: has format {version}, and this padless reads {STORE_FORMAT}. Upgrade padless.")
        if version == 1:
            content = _from_format_1(content)
        return Manifest.from_json(_MANIFEST_TYPE.validate_python(content))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{folder}/{MANIFEST}: is damaged, or not padless's. Prepare the data into a new folder."
        ) from None


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """In format 1 each example is one sequence, and a URL may hold a token."""
    ledger = content["ledger"]
    return content | {
        "ledger": ledger | {"sequences": ledger["records_kept"]},
        "sources": _without_tokens(content["sources"]),
        "files": _without_tokens(content["files"]),
    }


def _without_tokens(names: list[str]) -> list[str]:
    return [public_url(name) if is_url(name) else name for name in names]
