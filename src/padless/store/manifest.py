"""What a store says of itself."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from padless.errors import UserError

STORE_FORMAT = 1
MANIFEST = "store.json"
DROPPED = "dropped.jsonl"
TOKENIZER = "tokenizer"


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
    notes: dict[str, int]


@dataclass(frozen=True)
class Manifest:
    task: str
    key: dict[str, Any]  # All that decides the store's content, part by part, so that a change can be named.
    sources: list[str]  # The paths as given, made absolute.
    files: list[str]
    shard_examples: list[int]
    start_id: int | None
    end_id: int
    stop_ids: list[int]
    ledger: Ledger

    def write(self, folder: Path) -> None:
        content = {"format": STORE_FORMAT, **asdict(self)}
        (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def is_store(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def shard_name(number: int) -> str:
    return f"shard-{number:05d}.arrow"


def read_manifest(folder: Path) -> Manifest:
    if not is_store(folder):
        raise UserError(f"{folder}: is not a store (it has no {MANIFEST}). Make one with `padless prepare`.")
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if (version := content.pop("format")) != STORE_FORMAT:
            raise UserError(f"{folder}: has format {version}, and this padless reads {STORE_FORMAT}. Upgrade padless.")
        return Manifest(**content | {"ledger": Ledger(**content["ledger"])})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{folder / MANIFEST}: is damaged, or not padless's. Prepare the data into a new folder."
        ) from None
