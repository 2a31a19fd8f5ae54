"""How data sets are laid out: files that describe them, files that go in pairs, and files that must not be read."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from padless.errors import UserError, warn
from padless.files.urls import is_url

if TYPE_CHECKING:
    from padless.files.inputs import Input

_PAPERS = re.compile(
    r"(readme|licen[cs]e(-[a-z]+)?)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|_success|_(common_)?metadata"
    r"|.*(~|\.(bak|md5|sha\d*|crc|lock|py|sh|ipynb))|(md5|sha\d*)sums(\.txt)?",
    re.I,
)
_OF_RECORDS = re.compile(r"\.(jsonl?|jsonlines|ndjson|csv|tsv|parquet|arrow|feather|idx|tfrecords?)(\.\w+)?$", re.I)
_HELD_OUT = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])", re.I)


def refuse_pickles(names: Iterable[str]) -> None:
    if name := next((name for name in names if name == "meta.bin" or name.endswith("/meta.bin")), None):
        raise UserError(
            f"{name}: is part of CPM's binary store, whose pickles could run code. Give the JSONL it came from."
        )


def by_their_indexes(paths: list[str]) -> Iterator[str]:
    """A Megatron data set may be named by its .idx, its .bin, both, or what they have in common."""
    for path in paths:
        index = path.removesuffix(".bin") + ".idx"
        is_part = path.endswith(".bin")
        if not is_url(path):
            there = Path(index).expanduser()
            is_part = is_part or not Path(path).expanduser().exists()
            is_part = is_part and (there.is_file() or bool(glob.glob(str(there), recursive=True)))  # noqa: PTH207
        if not is_part or index not in paths:
            yield index if is_part else path


def paired(listed: dict[str, "Input"], listing: Callable[[str], dict[str, "Input"]]) -> dict[str, "Input"]:
    refuse_pickles(file.name for file in listed.values())
    for identity, file in list(listed.items()):
        if file.name.endswith(".idx"):
            ((other, tokens),) = listing(file.name.removesuffix(".idx") + ".bin").items()
            stamp = file.stamp and tokens.stamp and f"{file.stamp} {tokens.stamp}"
            listed[identity] = replace(file, size=file.size + tokens.size, stamp=stamp, tokens=tokens)
            listed.pop(other, None)
    return listed


def without_papers(files: list["Input"]) -> list["Input"]:
    """A published data set comes with files that describe it, and `datasets` leaves caches beside its own."""
    if len(files) < 2 or not any(_OF_RECORDS.search(file.name) for file in files):
        return files
    parts = [os.path.split(file.name) for file in files]
    names, saved = set(parts), {}
    for file, (folder, name) in zip(files, parts, strict=True):
        if name == "state.json" and (folder, "dataset_info.json") in names:
            saved[folder] = _saved_files(file)
    for folder, name in parts:
        if name == "dataset_dict.json" and len(splits := [f for f in saved if f.startswith(folder)]) > 1:
            raise UserError(f"{folder or '.'}: holds several splits. Name the one to read: {', '.join(splits)}.")
    if missing := [f"{folder}/{name}" for folder in saved for name in saved[folder] if (folder, name) not in names]:
        raise UserError(f"{missing[0]}: is missing, though state.json lists it. Save or fetch the data set again.")

    kept, papers = [], []
    for file, (folder, name) in zip(files, parts, strict=True):
        if name in saved[folder] if folder in saved else not _PAPERS.fullmatch(name):
            kept.append(file)
        elif folder not in saved:
            papers.append(file.name)
    if papers:
        warn(f"not read unless named, as they seem to describe, check or back up the data: {_some(papers)}")
    if texts := [file.name for file in kept if not _OF_RECORDS.search(file.name)]:
        warn(f"read as well as the files of records beside them: {_some(texts)}")
    shared = len(os.path.commonprefix([file.name for file in kept]).rpartition("/")[0])  # noqa: RUF071
    if any("train" in file.name[shared:] for file in kept) and (
        held := next((file.name for file in kept if _HELD_OUT.search(file.name, shared)), None)
    ):
        warn(f"{held} is read with the training files beside it. To keep it out, name those alone.")
    return kept


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + ", ..." * (len(names) > 3)


def _saved_files(state: "Input") -> list[str]:
    assert state.open
    with state.open() as stream:
        try:
            return [entry["filename"] for entry in json.load(stream)["_data_files"]]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{state.name}: is not as `save_to_disk` writes it. Name the data files instead.") from None
