"""A store in an object store."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from padless.data.store.manifest import DROPPED, DUPLICATES, MANIFEST, SHARDS, TOKENIZER, is_store
from padless.data.store.store import Store
from padless.errors import UserError
from padless.files.folders import Folder, open_folder
from padless.files.inputs import MARKER
from padless.files.urls import is_url


def upload(store: Store, folder: Folder, under: str = "") -> None:
    """Copy the store, its manifest last. Shards are named for their content, so none is sent twice."""
    files = {name: store.folder / name for name in (MARKER, DROPPED, DUPLICATES)}
    files |= {file.relative_to(store.folder).as_posix(): file for file in (store.folder / TOKENIZER).rglob("*")}
    shards = [replace(entry, file=f"{SHARDS}/{PurePosixPath(entry.file).name}") for entry in store.manifest.shards]
    manifest = replace(store.manifest, shards=shards).encoded()
    uploaded = {f"{SHARDS}/{name}" for name in folder.names(under + SHARDS)}
    is_complete = uploaded.issuperset(entry.file for entry in shards)
    if is_complete and json.loads(folder.read(under + MANIFEST) or "{}") == json.loads(manifest):
        return
    folder.remove(under + MANIFEST)
    for local, remote in zip(store.manifest.shards, shards, strict=True):
        if remote.file not in uploaded:
            files[remote.file] = store.folder / local.file
    for name, file in files.items():
        if file.is_file():
            folder.send(file, under + name)
    folder.write(under + MANIFEST, manifest)
    for name in uploaded - {entry.file for entry in shards}:
        folder.remove(under + name)


def store_folder(name: str, cache: Path) -> Path | None:
    """Return where on this host the store of this name lies, finished or not, or None if it names something else."""
    if name.startswith(("http://", "https://")) or (is_url(name) and any(sign in name for sign in "*{")):
        return None
    folder = open_folder(name, cache)
    if folder.is_remote:
        marker = None
        with suppress(UserError):  # One may be allowed to read a file of data, and nothing beside it.
            marker = folder.read(MARKER)
        return None if marker is None else folder.fetch()
    return folder.local if is_store(folder.local) or (folder.local / MARKER).exists() else None
