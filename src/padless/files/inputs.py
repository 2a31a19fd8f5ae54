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
    rows: Iterable[object] = ()  # or else these are the records.
    tokens: "Input | None" = None  # The .bin of a Megatron index. `size` is that of both.
    target: "Input | None" = None  # Its translation, line by line. `size` and `stamp` are those of both.
    # The input and output files of batches, among which its requests find their responses. `stamp` is that of all.
    batch: tuple["Input", ...] = field(default=(), repr=False)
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


def from_python(data: object) -> tuple[list[str], list[Input]]:
    """Return the paths that `data` names, and no input. For records, return the name "-" and an input of them."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)], []
    if isinstance(data, Iterator):
        first = list(islice(data, 1))
        items = chain(first, data)
        holds_paths = first and isinstance(first[0], os.PathLike)
        data = sorted(items) if holds_paths else items  # `Path.glob` yields in no fixed order.
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        paths = [os.fspath(item) for item in data]
        if any(map(_is_too_long_for_a_path, paths)):
            raise UserError('data is a list of strings, which are taken for paths. Give texts as {"text": "..."}.')
        return paths, []
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise UserError(
            f"data is a {type(data).__name__}. Give paths, an iterable of dicts, a pandas frame, or one split of a "
            'data set, such as data["train"].'
        )
    return ["-"], [Input("data", "data", rows=data)]


def _is_too_long_for_a_path(text: str) -> bool:
    return not is_url(text) and any(len(name) > 255 for name in text.split("/"))


def expand(paths: Sequence[str], *, targets: Sequence[str] | None = None, use: Use = TRAINING) -> list[Input]:
    """Return the files to read: in the order given, and sorted inside each folder or glob."""
    files = _data_files(paths, use)
    if not use.is_scored:
        note_missing_shards(files, use)
    if targets:
        files = _with_targets(files, _data_files(targets, use))
    return without_held_out(files, use)


def identity_of(name: str | Path) -> str:
    """Return one spelling for all the names of a file or folder."""
    name = os.fspath(name).removeprefix("file://")
    if not is_url(name):
        return str(Path(name).expanduser().resolve())
    scheme, _, path = name.partition("://")
    return f"{_SCHEMES.get(scheme, scheme)}://{path.strip('/')}"


def files_in(paths: Sequence[str]) -> list[Input]:
    """Return all the files that `paths` name, data or not. Whoever reads a path reports if it cannot be listed."""
    files: list[Input] = []
    for path in _spelled_out(paths):
        with suppress(UserError):
            files += _listing(path, ())
    return files


def identities_in(paths: Sequence[str]) -> set[str]:
    """Return the identities of all the files that `paths` name."""
    return {file.identity for file in files_in(paths)}


def _data_files(paths: Sequence[str], use: Use) -> list[Input]:
    listing = partial(_listing, own=tuple(f"{identity_of(folder)}/" for folder in use.own))
    by_identity: dict[str, Input] = {}
    for path in _spelled_out(paths):
        files = data_among(paired(listing(path), listing), use)
        if not files:
            raise UserError(f"{path}: holds no file of data. Name a file, or a folder of them.")
        for file in files:
            if by_identity.setdefault(file.identity, file) is not file:
                raise UserError(f"{file.name}: this file is named twice, which would train it twice. Name it once.")
    return list(by_identity.values())


def _with_targets(sources: list[Input], targets: list[Input]) -> list[Input]:
    if len(sources) != len(targets):
        raise UserError(
            f"There are {len(sources)} source files and {len(targets)} target files. Give one for each, in the same "
            "order."
        )
    pairs = []
    for source, target in zip(sources, targets, strict=True):
        stamp = f"{source.stamp} {target.place} {target.stamp}" if source.stamp and target.stamp else None
        pairs.append(replace(source, size=source.size + target.size, stamp=stamp, target=target))
    return pairs


def _spelled_out(patterns: Sequence[str]) -> Iterator[str]:
    return by_their_indexes([name for pattern in patterns for name in _without_braces(pattern)])


def _without_braces(pattern: str) -> Iterable[str]:
    """Return the names that `part-{00..07}.jsonl` or `{a,b}.csv` stands for, unless a file has that very name."""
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
    """Return about how many names one pair of braces stands for."""
    numbers = re.fullmatch(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?", inside_braces)
    if numbers:
        first, last, step = map(float, numbers.groups("1"))
        return 1 + abs(last - first) / max(1, step)
    letters = re.match(r"(\w)\.\.(\w)", inside_braces)
    if letters:
        return 1 + abs(ord(letters[1]) - ord(letters[2]))
    return 1 + inside_braces.count(",")


def _listing(path: str, own: tuple[str, ...]) -> list[Input]:
    """Return the files that `path` names, but for hidden ones and padless's. The folders in `own` end in a slash."""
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


def _holds_padless_output(names: Collection[str]) -> bool:
    """Return whether a folder that holds these names is a store or a run."""
    return MARKER in names or all(name in names for name in _RUN_FILES)


def _lies_in_output(root: str, below: str, is_output: Callable[[str], bool]) -> bool:
    """Return whether any folder from `root` (empty, or ending in a slash) down to the file is a store or a run."""
    folders = below.split("/")[:-1]
    return any(is_output(root + "/".join(folders[:depth])) for depth in range(len(folders) + 1))


def _fixed_part(pattern: str) -> str:
    """Return the folders of a glob that come before its first wildcard, each with its slash."""
    folders = pattern.split("/")[:-1]
    fixed = takewhile(lambda folder: not glob.has_magic(folder), folders)
    return "".join(f"{folder}/" for folder in fixed)


def _local(name: str, own: tuple[str, ...]) -> list[Input]:
    path = Path(name).expanduser()
    if path.is_fifo():
        return [Input(name, place_of(name), open=partial(open, path, "rb"), identity=name)]
    if path.exists():  # A real name may hold brackets, so it is tried before globbing.
        root = os.path.join(path, "")  # noqa: PTH118
        matches = [str(path)]
    else:
        root = _fixed_part(path.as_posix())
        matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
        if not matches:
            siblings = (str(other) for other in path.parent.glob("*"))
            raise UserError(f"{name}: no such file or folder. Check the path.{suggestion(str(path), siblings)}")
        is_output = cache(lambda folder: _holds_padless_output(os.listdir(folder or ".")))  # noqa: PTH208
        matches = [
            match for match in matches if not _lies_in_output(root, Path(match[len(root) :]).as_posix(), is_output)
        ]

    here = Path.cwd()
    by_identity: dict[str, Input] = {}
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
            if by_identity.setdefault(real, entry).place != place:
                raise UserError(
                    f"{file}: is {by_identity[real].name} again, which would train it twice. Remove the link."
                )
    return list(by_identity.values())


def _below(path: str, real: str, own: tuple[str, ...]) -> Iterator[tuple[str, str, os.stat_result]]:
    """Yield the path, real path and status of each file at or below `path`.

    It works on strings, since `Path` would take seconds over 100,000 files.
    """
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
        if _holds_padless_output([name for name, _, _ in listed]):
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
        root = f"{path.rstrip('/')}/"
        matches = {path: system.info(path)}
    else:
        root = _fixed_part(path)
        matches = system.glob(path, detail=True)
    if not matches:
        system.info(path)  # Raises with the reason, which `exists` keeps to itself.

    infos: dict[str, dict[str, Any]] = {}
    names: dict[str, set[str]] = {}  # In each folder that has been listed.
    for match, info in matches.items():
        if info["type"] == "file":
            infos[match] = info
            continue
        inside = system.find(match, detail=True)
        infos.update(sorted(inside.items()))
        for file in inside:
            folder, _, name = file.rpartition("/")
            names.setdefault(folder, set()).add(name)

    @cache
    def is_output(folder: str) -> bool:
        folder = folder.rstrip("/")
        return _holds_padless_output(
            names.get(folder) or [name.rpartition("/")[2] for name in system.ls(folder, detail=False)]
        )

    files = []
    for file, info in infos.items():
        below = file[len(root) :]
        if file.endswith("/") or any(map(is_hidden, below.split("/"))):
            continue
        if not (below and _lies_in_output(root, below, is_output)):
            name = place_of(system.unstrip_protocol(file) if below else url)
            opener = partial(Download, system, file, name, info)
            size = info.get("size") or 0
            files.append(Input(name, name, size, stamp_of(info), opener, identity=identity_of(name), below=below))
    return files
