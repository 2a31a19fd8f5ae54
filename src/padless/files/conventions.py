"""How data sets are laid out: files that describe them, files that go in pairs, and files that must not be read."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from padless.errors import UserError
from padless.files.urls import is_url

if TYPE_CHECKING:
    from padless.files.inputs import Input, Use

RECORDS_SUFFIX = re.compile(
    r"\.(jsonl?|jsonlines|ndjson|csv|tsv|conllu?|parquet|arrow|feather|idx|tfrecords?|mindrecord\d*)(\.\w+)?$", re.I
)
_PLAIN = re.compile(r"(\.txt(\.\w+)?|(^|/)[^./]+)$", re.I)  # Text, or a shard with no suffix.
_SHARD = re.compile(r"(.*\.mindrecord)\d+")
# Beside data, these describe or make it. In a folder of source code or of Markdown, they are the data.
_DESCRIPTIONS = re.compile(
    r"(readme|licen[cs]e(-[a-z]+)?)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json"
    r"|.*\.(py|sh|ipynb|ya?ml|toml|cfg|ini|cff|log|png|jpe?g)",
    re.I,
)
# What editors, file managers, downloads and Spark leave behind.
_LEFTOVERS = re.compile(
    r"desktop\.ini|(eh)?thumbs\.db|icon\r|(md5|sha\d*)sums(\.txt)?|#.*#|~\$.*|.*(~|:zone\.identifier|\$folder\$)"
    r"|_success|_(common_)?metadata|_(started|committed)_\w+"
    r"|.*\.(bak|orig|swp|tmp|partial|crdownload|incomplete|pyc|md5|sha\d*|crc|lock)",
    re.I,
)
_WORKING_FOLDER = re.compile(r"(^|/)(_temporary|_spark_metadata|__pycache__|\$RECYCLE\.BIN)/")
# These tables keep the files of their older versions, and only a log tells which are current.
_TABLE_LOGS = {
    "a Delta": re.compile(r"(^|/)_delta_log/"),
    "a Hudi": re.compile(r"(^|/)\.hoodie/"),
    "an Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json$"),
}


def is_hidden(name: str) -> bool:
    """Return whether a file or folder is skipped without a note. Hudi's log is listed, so that it can be refused."""
    return name == "__MACOSX" or (name.startswith(".") and name != ".hoodie")


def holds_records(file: "Input") -> bool:
    return bool(RECORDS_SUFFIX.search(file.name))


def describes_data(file: "Input") -> bool:
    return bool(_DESCRIPTIONS.fullmatch(file.below.rpartition("/")[2]))


def refuse_pickles(names: Iterable[str]) -> None:
    for name in names:
        if name == "meta.bin" or name.endswith("/meta.bin"):
            raise UserError(
                f"{name}: is part of CPM's binary store, whose pickles could run code. Give the JSONL it came from."
            )


def by_their_indexes(paths: list[str]) -> Iterator[str]:
    """Yield the paths, with each Megatron data set named once, by its .idx, and without MindRecord's .db indexes.

    A Megatron data set may be given as its .idx, its .bin, both, or their common prefix.
    """
    named = set(paths)
    for path in paths:
        if path.endswith(".db") and path.removesuffix(".db") in named:
            continue
        index = path.removesuffix(".bin") + ".idx"
        if not _stands_for_index(path, index):
            yield path
        elif index not in named:
            yield index


def _stands_for_index(path: str, index: str) -> bool:
    if is_url(path):
        return path.endswith(".bin")
    if not path.endswith(".bin") and Path(path).expanduser().exists():
        return False
    pattern = Path(index).expanduser()
    return pattern.is_file() or bool(glob.glob(str(pattern), recursive=True))  # noqa: PTH207


def paired(files: list["Input"], listing: Callable[[str], list["Input"]]) -> list["Input"]:
    """Return the files, with each Megatron .bin folded into its .idx, and without MindRecord's indexes."""
    refuse_pickles(file.name for file in files)
    by_identity = {file.identity: file for file in files}
    names = {file.name for file in files}
    for file in files:
        if file.name.endswith(".db") and file.name.removesuffix(".db") in names:
            del by_identity[file.identity]
        elif file.name.endswith(".idx"):
            (tokens,) = listing(file.name.removesuffix(".idx") + ".bin")
            stamp = file.stamp and tokens.stamp and f"{file.stamp} {tokens.stamp}"
            by_identity[file.identity] = replace(file, size=file.size + tokens.size, stamp=stamp, tokens=tokens)
            by_identity.pop(tokens.identity, None)
    return list(by_identity.values())


def data_among(files: list["Input"], use: "Use") -> list["Input"]:
    """Return those files of one folder or glob that hold data. The others are listed in a note."""
    _refuse_versioned_tables(files)
    files = _without_caches(files, use)
    why = "not read unless named, as they seem to be leftovers, checksums or backups"
    files = left_out(files, _leftovers_among(files), use, why)

    descriptions = [file for file in files if describes_data(file)]
    others = [file for file in files if not describes_data(file)]
    has_records = any(map(holds_records, others))
    if has_records or len(descriptions) <= sum(bool(_PLAIN.search(file.below)) for file in others):
        files = left_out(files, descriptions, use, "not read unless named, as they seem to describe or make the data")
    texts = [file for file in others if not holds_records(file)]
    if has_records and texts:
        use.note(f"read as well as the files of records beside them: {some_names(texts)}")
    return files


def note_missing_shards(files: list["Input"], use: "Use") -> None:
    """Note a MindRecord set of which only some shards are named. MindSpore, unlike padless, would read them all."""
    names = {file.name for file in files}
    sets = {_SHARD.sub(r"\1", file.name): file for file in reversed(files) if _SHARD.fullmatch(file.name)}
    for file in sets.values():
        folder, slash, name = file.name.rpartition("/")
        shards = _shard_names(file)
        missing = [shard for shard in shards if folder + slash + shard not in names]
        if missing and name in shards:
            use.note(
                f"{file.name}: is one of {len(shards)} shards, of which {len(missing)} are not read, such as "
                f"{missing[0]}. Name them all, or their folder."
            )


def _shard_names(file: "Input") -> list[str]:
    """Return the shards that a MindRecord's header lists. A damaged header gives none, and its reader reports it."""
    assert file.open
    with suppress(OSError, ValueError, LookupError, TypeError), file.open() as stream:
        size = int.from_bytes(stream.read(8), "little")
        return list(json.loads(stream.read(min(size, file.size)))["shard_addresses"])
    return []


def left_out(files: list["Input"], unwanted: list["Input"], use: "Use", why: str) -> list["Input"]:
    """Return `files` without the `unwanted`, which a note lists. A resumed run keeps those that it began with."""
    unwanted = [file for file in unwanted if file.place not in use.begun_with]
    if unwanted:
        use.note(f"{why}: {some_names(unwanted)}")
    identities = {file.identity for file in unwanted}
    return [file for file in files if file.identity not in identities]


def some_names(files: list["Input"]) -> str:
    """Return the first few names, for a message."""
    names = ", ".join(file.name for file in files[:5])
    return f"{names} and {len(files) - 5:,} more" if len(files) > 5 else names


def _leftovers_among(files: list["Input"]) -> list["Input"]:
    """Return the leftovers. Among files of records, as in Arrow and Spark, any name that begins with `_` is one."""
    data = [file for file in files if not (_is_leftover(file) or _has_underscore(file) or describes_data(file))]
    is_table = sum(map(holds_records, data)) > len(data) / 2
    return [file for file in files if _is_leftover(file) or (is_table and _has_underscore(file))]


def _is_leftover(file: "Input") -> bool:
    return bool(_LEFTOVERS.fullmatch(file.below.rpartition("/")[2]) or _WORKING_FOLDER.search(file.below))


def _has_underscore(file: "Input") -> bool:
    return "/_" in f"/{file.below}"


def _refuse_versioned_tables(files: list["Input"]) -> None:
    for kind, log in _TABLE_LOGS.items():
        for file in files:
            match = log.search(file.below)
            if match:
                table = file.name.removesuffix(file.below[match.start() :]).rstrip("/") or "."
                raise UserError(
                    f"{table}: is {kind} table, whose files may hold rows that were since changed or deleted. "
                    "Export its current rows as Parquet or JSONL, and name those."
                )


def _without_caches(files: list["Input"], use: "Use") -> list["Input"]:
    """Return the files, but of a folder that `datasets` saved only those that its state.json lists."""
    parts = [os.path.split(file.name) for file in files]
    names = set(parts)
    saved: dict[str, list[str]] = {}  # The data files of each saved folder.
    unscored = []
    for file, (folder, name) in zip(files, parts, strict=True):
        if name == "state.json" and (folder, "dataset_info.json") in names:
            saved[folder] = _saved_files(file)
            if file.identity not in use.held_out:
                unscored.append(folder)
    for folder, name in parts:
        if name != "dataset_dict.json":
            continue
        splits = [split for split in unscored if split.startswith(folder)]
        if len(splits) > 1:
            raise UserError(f"{folder or '.'}: holds several splits. Name the one to read: {', '.join(splits)}.")
    missing = [f"{folder}/{name}" for folder in saved for name in saved[folder] if (folder, name) not in names]
    if missing:
        raise UserError(f"{missing[0]}: is missing, though state.json lists it. Save or fetch the data set again.")
    return [
        file for file, (folder, name) in zip(files, parts, strict=True) if folder not in saved or name in saved[folder]
    ]


def _saved_files(state: "Input") -> list[str]:
    assert state.open
    with state.open() as stream:
        try:
            return [entry["filename"] for entry in json.load(stream)["_data_files"]]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{state.name}: is not as `save_to_disk` writes it. Name the data files instead.") from None
