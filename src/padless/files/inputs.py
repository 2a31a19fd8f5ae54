"""What the words after --data stand for: files, here or remote, listed without reading them."""

import glob
import math
import os
import re
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from padless.errors import UserError, suggestion, warn
from padless.files.conventions import by_their_indexes, data_among, is_hidden, note_missing_shards, paired
from padless.files.downloads import Download, HttpDownload, retried
from padless.files.splits import without_held_out
from padless.files.urls import is_url, place_of, reaching, stamp_of

MARKER = ".padless"  # In a folder that padless wrote, which is never data.
_RUN_FILES = ("run.json", "run.yaml")  # Nor is a folder that holds both of these.
_MOST_NAMES = 10**6  # That braces may stand for.
_SCHEMES = {"s3a": "s3", "gcs": "gs"}  # Second names.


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
    identity: str = field(default="", repr=False)  # The same however the file is named. It may hold a URL's secrets.
    below: str = ""  # Its path inside the folder or glob that found it. A file that is named itself has none.


@dataclass(frozen=True)
class Use:
    """What files are listed for, which decides those that are left out."""

    is_scored: bool = False  # They are to be scored or translated, not trained on.
    own: tuple[str | Path, ...] = ()  # The folders that padless writes, which may lie inside one of data.
    held_out: frozenset[str] = frozenset()  # The identities of the files that the run is scored on.
    begun_with: frozenset[str] = frozenset()  # The places of the files that a resumed run has read.
    is_quiet: bool = False  # Another listing of the same files gives the notes.

    def note(self, message: str) -> None:
        if not self.is_quiet:
            warn(message)


TRAINING = Use()
SCORING = Use(is_scored=True)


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


def expand(paths: Sequence[str], *, targets: Sequence[str] | None = None, use: Use = TRAINING) -> list[Input]:
    """The files to read: in the order given, and sorted inside each folder or glob."""
    files = _data_files(paths, use)
    if not use.is_scored:
        note_missing_shards(files, use)
    if targets:
        files = _with_targets(files, _data_files(targets, use))
    return without_held_out(files, use)


def identity_of(name: str | Path) -> str:
    """One spelling for all the names of a file or folder."""
    name = os.fspath(name).removeprefix("file://")
    if not is_url(name):
        return str(Path(name).expanduser().resolve())
    scheme, _, path = name.partition("://")
    return f"{_SCHEMES.get(scheme, scheme)}://{path.strip('/')}"


def files_in(paths: Sequence[str]) -> list[Input]:
    """All the files that `paths` name, data or not. A path that cannot be listed is reported by whoever reads it."""
    found: list[Input] = []
    for path in _spelled_out(paths):
        with suppress(UserError):
            found += _listing(path, ())
    return found


def identities_in(paths: Sequence[str]) -> set[str]:
    """Of all the files that `paths` name."""
    return {file.identity for file in files_in(paths)}


def _data_files(paths: Sequence[str], use: Use) -> list[Input]:
    listing = partial(_listing, own=tuple(f"{identity_of(folder)}/" for folder in use.own))
    found: dict[str, Input] = {}
    for path in _spelled_out(paths):
        files = data_among(paired(listing(path), listing), use)
        if not files:
            raise UserError(f"{path}: holds no file of data. Name a file, or a folder of them.")
        for file in files:
            if found.setdefault(file.identity, file) is not file:
                raise UserError(f"{file.name}: this file is named twice, which would train it twice. Name it once.")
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


def _spelled_out(patterns: Sequence[str]) -> Iterator[str]:
    return by_their_indexes([name for pattern in patterns for name in _without_braces(pattern)])


def _without_braces(pattern: str) -> Iterable[str]:
    """`part-{00..07}.jsonl` or `{a,b}.csv`. A real name may hold braces, so it is tried first."""
    if not re.search(r"\{.*(\.\.|,).*\}", pattern) or os.path.lexists(pattern):
        return [pattern]
    # Counted first, because braceexpand holds each range in memory.
    if math.prod(map(_choices, re.findall(r"\{([^{}]*)\}", pattern))) > _MOST_NAMES:
        raise UserError(f"{pattern}: stands for over {_MOST_NAMES:,} files. Check its range, or name their folder.")
    try:
        return braceexpand(pattern, escape=False)
    except ValueError:
        raise UserError(f"{pattern}: no such file, and its braces do not pair up. Check the path.") from None


def _choices(inside_braces: str) -> float:
    numbers = re.fullmatch(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?", inside_braces)
    if numbers:
        first, last, step = map(float, numbers.groups("1"))
        return 1 + abs(last - first) / max(1, step)
    letters = re.match(r"(\w)\.\.(\w)", inside_braces)
    return 1 + (abs(ord(letters[1]) - ord(letters[2])) if letters else inside_braces.count(","))


def _listing(path: str, own: tuple[str, ...]) -> list[Input]:
    """Every file that `path` names, but for hidden ones and those in padless's folders. `own` each end in a slash."""
    if path == "-":
        return [Input("standard input", path, open=lambda: nullcontext(sys.stdin.buffer), identity=path)]
    if f"{identity_of(path)}/".startswith(own):
        raise UserError(f"{path}: lies in a folder that padless writes. Keep the data apart from --out.")
    if path.startswith(("http://", "https://")):
        return [_on_the_web(path)]
    if not is_url(path):
        files = _local(path, own)
    else:
        with reaching(path, "fetched"):
            files = _remote(path)
    return [file for file in files if not file.identity.startswith(own)]


def _is_ours(names: Collection[str]) -> bool:
    """Whether a folder that holds these names is a store or a run."""
    return MARKER in names or all(name in names for name in _RUN_FILES)


def _lies_in_ours(root: str, below: str, is_ours: Callable[[str], bool]) -> bool:
    """Whether any folder from `root`, which is empty or ends in a slash, down to the file is a store or a run."""
    folders = below.split("/")[:-1]
    return any(is_ours(root + "/".join(folders[:depth])) for depth in range(len(folders) + 1))


def _fixed_part(pattern: str) -> str:
    """The folders of a glob that come before its first wildcard, each with its slash."""
    return "".join(f"{part}/" for part in takewhile(lambda part: not glob.has_magic(part), pattern.split("/")[:-1]))


def _local(name: str, own: tuple[str, ...]) -> list[Input]:
    path = Path(name).expanduser()
    if path.is_fifo():
        return [Input(name, place_of(name), open=partial(open, path, "rb"), identity=name)]
    if path.exists():  # A real name may hold brackets, so it is tried before globbing.
        root, matches = os.path.join(path, ""), [str(path)]  # noqa: PTH118
    else:
        root, matches = _fixed_part(path.as_posix()), sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
        if not matches:
            siblings = (str(other) for other in path.parent.glob("*"))
            raise UserError(f"{name}: no such file or folder. Check the path.{suggestion(str(path), siblings)}")
        is_ours = cache(lambda folder: _is_ours(os.listdir(folder or ".")))  # noqa: PTH208
        matches = [match for match in matches if not _lies_in_ours(root, Path(match[len(root) :]).as_posix(), is_ours)]

    here, found = Path.cwd(), dict[str, Input]()
    for match in matches:
        for file, real, status in _below(match, os.path.realpath(match), own):
            place = os.path.join(here, file)  # noqa: PTH118
            entry = Input(
                name=file.removeprefix("./"),
                place=place,
                size=status.st_size,
                # The time of the last change of status catches an edit that put the time of modification back.
                stamp=f"{status.st_mtime_ns} {status.st_ctime_ns}",
                open=partial(open, place, "rb"),
                identity=real,
                below=file[len(root) :].replace(os.sep, "/"),
            )
            if found.setdefault(real, entry).place != place:
                raise UserError(f"{file}: is {found[real].name} again, which would train it twice. Remove the link.")
    return list(found.values())


def _below(path: str, real: str, own: tuple[str, ...]) -> Iterator[tuple[str, str, os.stat_result]]:
    """On strings, since `Path` would take seconds over 100,000 files."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except FileNotFoundError:
        status = os.lstat(path)
    if stat.S_ISREG(status.st_mode):
        yield path, real, status
    elif not stat.S_ISDIR(status.st_mode):
        raise UserError(f"{path}: is a pipe, a device or a broken link. Put a regular file in its place.")
    elif f"{real}/" not in own:
        with os.scandir(path) as entries:
            listed = sorted((entry.name, entry.path, entry.is_symlink()) for entry in entries)
        if _is_ours([name for name, _, _ in listed]):
            return
        for name, inner, is_link in listed:
            if not is_hidden(name):
                yield from _below(inner, os.path.realpath(inner) if is_link else f"{real}{os.sep}{name}", own)


def _on_the_web(url: str) -> Input:
    import aiohttp
    import fsspec

    # aiohttp would end a request after five minutes.
    session = {"timeout": aiohttp.ClientTimeout(sock_connect=60, sock_read=300), "trust_env": True}
    with reaching(url, "fetched"):
        system = fsspec.filesystem(url.partition(":")[0], client_kwargs=session, encoded="%" in url)
    name = place_of(url)
    info = retried(name, partial(system.info, url), was_reached=False)
    opener = partial(HttpDownload, system, url, name, info)
    return Input(name, name, info.get("size") or 0, stamp_of(info), opener, identity=identity_of(url))


def _remote(url: str) -> list[Input]:
    import fsspec

    system, path = fsspec.core.url_to_fs(url)
    system.invalidate_cache()
    if system.exists(path):
        root, matches = f"{path.rstrip('/')}/", {path: system.info(path)}
    else:
        root, matches = _fixed_part(path), system.glob(path, detail=True)
    if not matches:
        system.info(path)  # Raises with the reason, which `exists` keeps to itself.

    infos: dict[str, dict[str, Any]] = {}
    names: dict[str, set[str]] = {}  # In each folder that has been listed.
    for match, info in matches.items():
        inside = {} if info["type"] == "file" else system.find(match, detail=True)
        infos |= {match: info} if info["type"] == "file" else dict(sorted(inside.items()))
        for file in inside:
            folder, _, name = file.rpartition("/")
            names.setdefault(folder, set()).add(name)

    @cache
    def is_ours(folder: str) -> bool:
        folder = folder.rstrip("/")
        return _is_ours(names.get(folder) or [name.rpartition("/")[2] for name in system.ls(folder, detail=False)])

    files = []
    for file, info in infos.items():
        below = file[len(root) :]
        if file.endswith("/") or any(map(is_hidden, below.split("/"))):
            continue
        if not (below and _lies_in_ours(root, below, is_ours)):
            name = place_of(system.unstrip_protocol(file) if below else url)
            opener = partial(Download, system, file, name, info)
            size = info.get("size") or 0
            files.append(Input(name, name, size, stamp_of(info), opener, identity=identity_of(name), below=below))
    return files
