"""The stores that a run pins, and their copies beside it in an object store."""

import shlex
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from padless.config.options import DataOptions, ModelOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.opening import Pinned, open_data
from padless.data.preparing.prepare import ENCODING_RULES, STORES, demonstrated_within
from padless.data.store.copies import upload
from padless.data.store.manifest import MANIFEST, TOKENIZER, is_store, read_manifest
from padless.data.store.store import Store
from padless.files.folders import Folder
from padless.files.inputs import SCORING, Use
from padless.models.source import is_preset
from padless.planning.data_spec import DataSpec


@dataclass
class Stores:
    """Opens a run's stores by their roles, going back to those that it began with."""

    spec: DataSpec
    tokenizer: Tokenizer
    cache: Path
    training: Use  # What the listing of training files leaves out.
    folder: Folder | None  # The run's.
    pinned: dict[str, Any] = field(default_factory=dict)
    fingerprint: str | None = None  # Of the files that a stream began with.
    keeps_files: bool = True  # False in a fork with other held-out files, which its parent may have trained on.
    parent: Folder | None = None  # The run whose pins a fork has taken, which holds their copies.
    opened: dict[str, Store] = field(default_factory=dict)
    lost: dict[str, str] = field(default_factory=dict)  # The folders of pinned stores that no encoder can make again.

    def open(self, role: str, options: DataOptions, limit: int | None) -> Store:
        """Return the store for a role, such as "training", prepared first if need be.

        Any demonstrations are fitted to `limit`, the run's longest sequence, or to the one that it began with.
        """
        pin = self.pinned.get(role)
        if pin:
            limit = pin["key"]["options"].get("demonstrations_within")
        options = demonstrated_within(options, limit, self.cache)
        pinned = None
        if pin:
            reopen = partial(_reopen, self.parent or self.folder, Path(pin["folder"]), role)
            pinned = Pinned(pin["key"], pin["sources"], reopen, self.keeps_files)
            if pinned.is_outdated:
                self.lost[role] = pin["folder"]
        use = self.training if role.startswith("training") else replace(SCORING, own=self.training.own)
        store = open_data(self.spec, options, self.tokenizer, self.cache, use, pinned)
        if store.manifest.key["rules"] != ENCODING_RULES:  # The outdated store itself was found.
            self.lost.pop(role, None)
        self.opened[role] = store
        return store

    def explain_loss(self, checkpoint: str | None) -> str:
        """Return the message for a run whose data has changed while a store of it is `lost`."""
        store = next(iter(self.lost.values()))
        return (
            f"{self.folder}: began with the store {store}, which an earlier padless made. That store is gone, or its "
            "files have been touched since, and their records now encode otherwise. Give --data that store, or "
            f"{fork_advice(checkpoint)}"
        )

    def pins(self) -> dict[str, Any]:
        """Return, by role, what lets a later command find each opened store without reading the data."""
        return {
            role: {"folder": str(store.folder.absolute()), "key": store.manifest.key, "sources": store.manifest.sources}
            for role, store in self.opened.items()
        }

    def upload(self) -> None:
        """Copy the stores that the run prepared to its remote folder, so that a new machine need not prepare them."""
        assert self.folder
        if not self.folder.is_remote:
            return
        homes = [self.cache / STORES]
        if self.parent:
            homes.append(self.parent.local / STORES)
        for role, store in self.opened.items():
            if any(store.folder.is_relative_to(home) for home in homes):
                upload(store, self.folder, f"{STORES}/{role}/")


def fork_advice(checkpoint: str | None) -> str:
    """Return the remedy for a run that cannot go on from its newest `checkpoint`, if it has one."""
    if not checkpoint:
        return "start anew with another --out"
    return f"fork the run: give another --out and --from-checkpoint {shlex.quote(checkpoint)}"


def learns_vocabulary(spec: DataSpec, model: ModelOptions, data: DataOptions) -> bool:
    """Return whether the run trains a new model that is given no vocabulary, and learns one from its data."""
    return spec.learns_vocabulary and is_preset(model.name) and not (model.tokenizer or data.vocabs)


def pinned_tokenizer(folder: Folder | None, pinned: dict[str, Any]) -> str | None:
    """Return the tokenizer of a store that a run began with, so that a learned vocabulary is not learned again."""
    for role, pin in pinned.items():
        store = _reopen(folder, Path(pin["folder"]), role)
        if store is not None:
            return str(store.folder / TOKENIZER)
    return None


def _reopen(folder: Folder | None, path: Path, role: str) -> Store | None:
    """Return the store at `path` if it is whole, or else its copy in the run's `folder`, or else None."""
    if is_store(path) and all((path / shard.file).is_file() for shard in read_manifest(path).shards):
        return Store(path)
    copy_name = f"{STORES}/{role}"
    return Store(folder.fetch(copy_name)) if folder and MANIFEST in folder.names(copy_name) else None
