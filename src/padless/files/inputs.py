"""What the words after --data stand for: files, here or remote, listed without reading them."""

import glob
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

from padless.errors import UserError, suggestion
from padless.files.conventions import by_their_indexes, paired, without_papers
from padless.files.urls import is_url, place_of, reaching, stamp_of

MARKER = ".padless"  # In a folder that padless wrote, which is never data.


@dataclass(frozen=True, slots=True)
class Input:
    name: str  # As the user would write it.
    place: str  # Absolute, and with no password or query.
    size: int = 0
    stamp: str | None = None  # Changes whenever the content may have. None if nothing tells: such input is always read.
    open: Callable[[], Any] | None = None  # Gives a binary file,
    rows: Iterable[Any] = ()  # or else these are the records.
    tokens: "Input | None" = None  # The .bin of a Megatron index. `size` is that of both.
    target: "Input | None" = None  # Its translation, line by line. `size` and `stamp` are those of both.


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


def expand(paths: Sequence[str], own: Collection[Path] = (), targets: Sequence[str] | None = None) -> list[Input]:
    """In the order given, and sorted inside each folder or glob. Our `own` folders may lie inside one of data."""
    if targets:
        return _with_targets(expand(paths, own), expand(targets, own))
    skipped = {str(folder.resolve()) for folder in own}
    found: dict[str, Input] = {}

    def listing(path: str) -> dict[str, Input]:
        return _remote(path) if is_url(path) else _local(path, skipped)

    for path in by_their_indexes([name for pattern in paths for name in _spelled_out(pattern)]):
        listed = paired(listing(path), listing)
        if not listed:
            raise UserError(f"{path}: holds no file of data. Name a file, or a folder of them.")
        kept = {id(file) for file in without_papers(list(listed.values()))}
        for identity, file in listed.items():
            if identity in found:
                raise UserError(f"{file.name}: this file is named twice, which would train it twice. Name it once.")
            if id(file) in kept:
                found[identity] = file
    return list(found.values())


def _with_targets(sources: list[Input], targets: list[Input]) -> list[Input]:
    if len(sources) != len(targets):
        raise UserError(
            f"There are {len(sources)} source files and {len(targets)} target files. Give one for each, in the same "
            "order."
        )
    return [
        replace(
            one,
            size=one.size + other.size,
            stamp=one.stamp and other.stamp and f"{one.stamp} {other.place} {other.stamp}",
            target=other,
        )
        for one, other in zip(sources, targets, strict=True)
    ]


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
