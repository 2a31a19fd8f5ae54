"""The files that a run must not train on: those that it is scored on, and those that it writes."""

from pathlib import Path

from padless.config.commands import TrainConfig
from padless.data.store.copies import store_folder
from padless.data.store.manifest import is_store, read_manifest
from padless.data.store.store import Store
from padless.errors import UserError
from padless.files.inputs import Use, identities_in, identity_of
from padless.files.paths import cache_folder


def training_use(config: TrainConfig) -> Use:
    """Return what the listing of a run's training files must leave out."""
    cache = cache_folder(config.machine.cache_dir)
    held_out: set[str] = set()
    for files in config.eval.sets("").values():
        for path in (*(files["paths"] or ()), *(files["target"] or ())):
            held_out |= _files_of(path, cache)
    return Use(own=(config.out,) if config.out else (), held_out=frozenset(held_out))


def _files_of(path: str, cache: Path) -> set[str]:
    """Return the identities of the files at a path. A store stands for the files that it was made from."""
    store = store_folder(path, cache)
    if store and is_store(store):
        return set(map(identity_of, read_manifest(store).files))
    return identities_in([path])


def check_apart(store: Store, use: Use) -> None:
    """Refuse a store that was made from a held-out file among others, since that file cannot be left out."""
    files = store.manifest.files if use.held_out else []
    scored = [file for file in files if identity_of(file) in use.held_out]
    if 0 < len(scored) < len(files):
        raise UserError(
            f"{store.folder}: was prepared from {scored[0]} too, on which the run is scored. Prepare it again from "
            "the other files."
        )
