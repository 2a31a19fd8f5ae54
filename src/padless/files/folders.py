"""A folder on a disk or in an object store, behind one set of calls. Names inside it are written with slashes."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from padless.errors import UserError
from padless.files.atomic import locked, staged_file, write_text
from padless.files.urls import is_url, place_of, reaching, stamp_of

RETRY_SECONDS = (1, 2, 4, 8)  # On top of the driver's own, quicker retries.


class Folder:
    """On a disk, where a file written under `local` is already in its place."""

    is_remote = False

    def __init__(self, local: Path, shown: str) -> None:
        self.local = local
        self._shown = shown.rstrip("/") or shown

    def __str__(self) -> str:
        return self._shown

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if there is no such file."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return (self.local / name).read_bytes()
        return None

    def head(self, name: str, length: int) -> bytes:
        """Return a file's first bytes."""
        with (self.local / name).open("rb") as stream:
            return stream.read(length)

    def size(self, name: str) -> int:
        return (self.local / name).stat().st_size

    def write(self, name: str, content: bytes) -> None:
        """Write a file, all of it or nothing."""
        with staged_file(self.local / name) as stream:
            stream.write(content)

    def names(self, inside: str = "") -> list[str]:
        """Return the names in a folder. A file gives its own name, as it does in fsspec."""
        path = self.local / inside
        if path.is_dir():
            return [entry.name for entry in path.iterdir()]
        return [path.name] if path.exists() else []

    def remove(self, name: str, *, first: str | None = None) -> None:
        """Remove a file or folder.

        A half-removed folder never looks whole: on a disk it is renamed beforehand, and elsewhere it loses `first`.
        """
        path = self.local / name
        hidden = path.with_name(f".{path.name}.removed")
        shutil.rmtree(hidden, ignore_errors=True)
        if path.is_dir():
            shutil.rmtree(path.rename(hidden))
        path.unlink(missing_ok=True)

    def send(self, file: Path, name: str) -> None:
        """Upload a file that was written under `local`."""

    def fetch(self, name: str = "") -> Path:
        """Return the path on this host of a file or folder."""
        return self.local / name

    def forget(self, name: str) -> None:
        """Drop this host's copy."""

    @contextmanager
    def writing(self, name: str, *, last: str) -> Iterator[Path]:
        """Yield a path at which to make a folder, whose file `last` tells that it is whole."""
        path = self.local / name
        yield path
        for file in sorted(filter(Path.is_file, path.rglob("*")), key=lambda file: file == path / last):
            self.send(file, file.relative_to(self.local).as_posix())
        self.forget(name)


class RemoteFolder(Folder):
    """What the URL holds is the truth. `local` is a cache, shared by the processes of a host."""

    is_remote = True

    def __init__(self, url: str, cache: Path) -> None:
        import fsspec

        key = hashlib.sha256(place_of(url).rstrip("/").encode()).hexdigest()[:24]
        super().__init__(cache / "remote" / key, place_of(url))
        with reaching(url, "opened"):
            self._system, root = fsspec.core.url_to_fs(url)
        self._root = root.rstrip("/")

    def _call(self, verb: str, name: str, act: Callable[[str], Any], *, may_lack: bool = False) -> Any:
        """Return `act` of the name's full path, with retries. With `may_lack`, a missing file gives None."""
        path = f"{self._root}/{name}".rstrip("/")
        with reaching(f"{self}/{name}".rstrip("/"), verb):
            for pause in (*RETRY_SECONDS, None):
                try:
                    self._system.invalidate_cache()
                    if verb == "written" and not self._system.async_impl:  # In an object store, it would make a bucket.
                        self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
                    return act(path)
                except Exception as error:
                    if isinstance(error, FileNotFoundError) and may_lack:
                        return None
                    if pause is None or isinstance(error, FileNotFoundError | PermissionError):
                        raise
                    time.sleep(pause)

    def read(self, name: str) -> bytes | None:
        return self._call("fetched", name, self._system.cat_file, may_lack=True)

    def head(self, name: str, length: int) -> bytes:
        return self._call("fetched", name, lambda path: self._system.cat_file(path, start=0, end=length))

    def size(self, name: str) -> int:
        return self._call("fetched", name, self._system.size)

    def write(self, name: str, content: bytes) -> None:
        self._call("written", name, lambda path: self._system.pipe_file(path, content))

    def names(self, inside: str = "") -> list[str]:
        paths = self._call("listed", inside, lambda path: self._system.ls(path, detail=False), may_lack=True)
        names = [path.rpartition("/")[2] for path in paths or ()]
        return [name for name in names if name]

    def remove(self, name: str, *, first: str | None = None) -> None:
        if first:
            self._call("removed", f"{name}/{first}", self._remove_tree, may_lack=True)
        self._call("removed", name, self._remove_tree, may_lack=True)

    def _remove_tree(self, path: str) -> None:
        """Remove file by file, because fsspec's `rm` takes a name such as `run[1]` for a pattern."""
        for name, info in sorted(self._system.find(path, withdirs=True, detail=True).items(), reverse=True):
            with suppress(FileNotFoundError):
                if info.get("type") != "directory":
                    self._system.rm_file(name)
                elif not self._system.async_impl:  # An object store's folder goes with its last file.
                    self._system.rmdir(name)

    def send(self, file: Path, name: str) -> None:
        self._call("written", name, lambda path: self._system.put_file(str(file), path))

    def forget(self, name: str) -> None:
        path = self.local / name
        shutil.rmtree(path, ignore_errors=True)  # Another host may be at it too.
        with suppress(OSError):
            path.unlink()

    def fetch(self, name: str = "") -> Path:
        """Return the path of this host's copy. Only what has changed is downloaded, by one process of the host."""
        listed = self._call("fetched", name, lambda path: self._system.find(path, detail=True))
        if self._root in listed:  # The URL is a single file.
            name = str(self).rpartition("/")[2]
            files = {name: (self._root, stamp_of(listed[self._root]))}
        else:
            start = len(self._root) + 1
            files = {path[start:]: (path, stamp_of(info)) for path, info in listed.items() if path[-1] != "/"}
        if not files or any(".." in file.split("/") or file.startswith("/") for file in files):
            raise UserError(f"{self}/{name}: holds no files, or some that no disk could. Check the address.")
        with locked(self.local.with_suffix(".lock"), wait=True):
            record = self.local.with_suffix(".json")
            stamps = {}
            with suppress(FileNotFoundError, ValueError):  # Without it, all is fetched again.
                stamps = json.loads(record.read_bytes())

            def download(file: str) -> None:
                path, stamp = files[file]
                target = self.local / file
                if stamp is None or stamps.get(file) != stamp or not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    self._call("fetched", "", lambda _: self._system.get_file(path, f"{target}.partial"))
                    Path(f"{target}.partial").replace(target)

            for stale in filter(Path.is_file, list((self.local / name).rglob("*"))):
                if stale.relative_to(self.local).as_posix() not in files:
                    stale.unlink()
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(download, files))
            write_text(record, json.dumps(stamps | {file: stamp for file, (_, stamp) in files.items()}))
        return self.local / name


def open_folder(name: str, cache: Path) -> Folder:
    """Return the folder at a path or URL. A remote one keeps its copies under `cache`."""
    path = name.removeprefix("file://")
    return RemoteFolder(name, cache) if is_url(path) else Folder(Path(path).expanduser(), name)


def fetched(name: str, cache: Path) -> str:
    """Return the path of a URL's copy on this host. Any other name stays as it is."""
    return str(open_folder(name, cache).fetch()) if is_url(name) else name
