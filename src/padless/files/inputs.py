"""What the words after --data stand for: files, here or remote, listed without reading them."""

import glob
import json
import os
import re
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from padless.errors import UserError, suggestion, warn
from padless.files.urls import is_url, place_of, reaching, stamp_of

MARKER = ".padless"  # In a folder that padless wrote, which is never data.

_PAPERS = re.compile(
    r"(readme|licen[cs]e(-[a-z]+)?)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|_success|_(common_)?metadata"
    r"|.*(~|\.(bak|md5|sha\d*|crc|lock|py|sh|ipynb))|(md5|sha\d*)sums(\.txt)?",
    re.I,
)
_OF_RECORDS = re.compile(r"\.(jsonl?|jsonlines|ndjson|csv|tsv|parquet|arrow|feather|idx)(\.\w+)?$", re.I)
_HELD_OUT = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])", re.I)


@dataclass(frozen=True, slots=True)
class Input:
    name: str  # As the user would write it.
    place: str  # Absolute, and with no password or query.
    size: int = 0
    stamp: str | None = None  # Changes whenever the content may have. None if nothing tells: such input is always read.
    open: Callable[[], Any] | None = None  # Gives a binary file,
    rows: Iterable[Any] = ()  # or else these are the records.
    tokens: "Input | None" = None  # The .bin of a Megatron index. `size` is that of both.


def from_python(data: Any) -> tuple[list[str], list[Input]]:
    """The paths that `data` names, or else a name for it and its records as an input."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)], []
    if isinstance(data, Iterator):  # Of records or, as from `Path.glob`, of paths, which come in no fixed order.
        data = chain(first := list(islice(data, 1)), data)
        data = sorted(data) if first and isinstance(first[0], os.PathLike) else data
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        if any(len(part) > 255 for item in data if not is_url(path := os.fspath(item)) for part in path.split("/")):
            raise UserError('data is a list of strings, which are taken for paths. Give texts as {"text": "..."}.')
        return list(map(os.fspath, data)), []
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise UserError(
            f"data is a {type(data).__name__}. Give paths, an iterable of dicts, a pandas frame, or one split of a "
            'data set, such as data["train"].'
        )
    return ["-"], [Input("data", "data", rows=data)]


def expand(paths: Sequence[str], own: Collection[Path] = ()) -> list[Input]:
    """In the order given, and sorted inside each folder or glob. Our `own` folders may lie inside one of data."""
    skipped = {str(folder.resolve()) for folder in own}
    found: dict[str, Input] = {}

    def listing(path: str) -> dict[str, Input]:
        return _remote(path) if is_url(path) else _local(path, skipped)

    for path in _by_their_indexes([name for pattern in paths for name in _spelled_out(pattern)]):
        listed = _paired(listing(path), listing)
        if not listed:
            raise UserError(f"{path}: holds no file of data. Name a file, or a folder of them.")
        kept = {id(file) for file in _without_papers(list(listed.values()))}
        for identity, file in listed.items():
            if identity in found:
                raise UserError(f"{file.name}: this file is named twice, which would train it twice. Name it once.")
            if id(file) in kept:
                found[identity] = file
    return list(found.values())


def refuse_pickles(names: Iterable[str]) -> None:
    if name := next((name for name in names if name == "meta.bin" or name.endswith("/meta.bin")), None):
        raise UserError(
            f"{name}: is part of CPM's binary store, whose pickles could run code. Give the JSONL it came from."
        )


def _by_their_indexes(paths: list[str]) -> Iterator[str]:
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


def _paired(listed: dict[str, Input], listing: Callable[[str], dict[str, Input]]) -> dict[str, Input]:
    refuse_pickles(file.name for file in listed.values())
    for identity, file in list(listed.items()):
        if file.name.endswith(".idx"):
            ((other, tokens),) = listing(file.name.removesuffix(".idx") + ".bin").items()
            stamp = file.stamp and tokens.stamp and f"{file.stamp} {tokens.stamp}"
            listed[identity] = replace(file, size=file.size + tokens.size, stamp=stamp, tokens=tokens)
            listed.pop(other, None)
    return listed


def _spelled_out(pattern: str) -> Iterable[str]:
    """`part-{00..07}.jsonl` or `{a,b}.csv`. A real name may hold braces, so it is tried first."""
    if not re.search(r"\{.*(\.\.|,).*\}", pattern) or os.path.lexists(pattern):
        return [pattern]
    try:
        return braceexpand(pattern, escape=False)
    except ValueError:
        raise UserError(f"{pattern}: no such file, and its braces do not pair up. Check the path.") from None


def _local(name: str, skipped: set[str]) -> dict[str, Input]:
    """By real path."""
    if name == "-":
        return {name: Input("standard input", name, open=lambda: nullcontext(sys.stdin.buffer))}
    path = Path(name).expanduser()
    if any(path.resolve().is_relative_to(folder) for folder in skipped):
        raise UserError(f"{name}: lies in a folder that padless writes. Keep the data apart from --out.")
    if path.is_fifo():
        return {name: Input(name, place_of(name), open=partial(open, path, "rb"))}
    # A real name may hold brackets, so it is tried before globbing.
    matches = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    if not matches:
        siblings = (str(other) for other in path.parent.glob("*"))
        raise UserError(f"{name}: no such file or folder. Check the path.{suggestion(str(path), siblings)}")
    here, found = Path.cwd(), dict[str, Input]()
    for match in matches:
        for file, real, status in _below(match, os.path.realpath(match), skipped):
            # The time of the last change of status catches an edit that put the time of modification back.
            stamp = f"{status.st_mtime_ns} {status.st_ctime_ns}"
            place = os.path.join(here, file)  # noqa: PTH118
            entry = Input(file.removeprefix("./"), place, status.st_size, stamp, partial(open, place, "rb"))
            if found.setdefault(real, entry).place != place:
                raise UserError(f"{file}: is {found[real].name} again, which would train it twice. Remove the link.")
    return found


def _below(path: str, real: str, skipped: set[str]) -> Iterator[tuple[str, str, os.stat_result]]:
    """On strings, since `Path` would take seconds over 100,000 files."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except FileNotFoundError:
        status = os.lstat(path)
    if stat.S_ISREG(status.st_mode):
        yield path, real, status
    elif not stat.S_ISDIR(status.st_mode):
        raise UserError(f"{path}: is a pipe, a device or a broken link. Put a regular file in its place.")
    elif real not in skipped and not Path(path, MARKER).exists():
        with os.scandir(path) as entries:
            listed = sorted((entry.name, entry.path, entry.is_symlink()) for entry in entries)
        for name, inner, is_link in listed:
            if not name.startswith(".") and name != "__MACOSX":
                yield from _below(inner, os.path.realpath(inner) if is_link else f"{real}{os.sep}{name}", skipped)


def _remote(url: str) -> dict[str, Input]:
    import fsspec

    shown, scheme = place_of(url), url.partition(":")[0]
    with reaching(url, "fetched"):
        if scheme in ("http", "https"):
            import aiohttp

            # One request for the whole file, as not every server gives ranges. aiohttp would end it after five minutes.
            session = {"timeout": aiohttp.ClientTimeout(sock_connect=60, sock_read=300), "trust_env": True}
            system = fsspec.filesystem(scheme, client_kwargs=session, encoded="%" in url)
            return {url: _remote_file(shown, system.info(url), partial(system.open, url, block_size=0))}
        system, path = fsspec.core.url_to_fs(url)
        system.invalidate_cache()
        found = {}
        for root, about in (
            {path: system.info(path)} if system.exists(path) else system.glob(path, detail=True)
        ).items():
            for file, info in sorted(
                ({root: about} if about["type"] == "file" else system.find(root, detail=True)).items()
            ):
                if "/." not in file[len(root) :] and not file.endswith("/"):
                    name = shown if file == path else place_of(system.unstrip_protocol(file))
                    found[name] = _remote_file(name, info, partial(system.open, file))
        if not found:
            system.info(path)  # Raises with the reason, which `exists` keeps to itself.
        return found


def _remote_file(name: str, info: dict[str, Any], opener: Callable[[], Any]) -> Input:
    return Input(name, name, info.get("size") or 0, stamp_of(info), opener)


def _without_papers(files: list[Input]) -> list[Input]:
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


def _saved_files(state: Input) -> list[str]:
    assert state.open
    with state.open() as stream:
        try:
            return [entry["filename"] for entry in json.load(stream)["_data_files"]]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{state.name}: is not as `save_to_disk` writes it. Name the data files instead.") from None
