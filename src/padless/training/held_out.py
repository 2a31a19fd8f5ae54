"""The held-out sets that --eval-data names."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from padless.config.options import DataOptions, HeldOutOptions, SourceOptions
from padless.data.store.copies import store_folder
from padless.data.store.store import Store
from padless.errors import naming
from padless.planning.account import select
from padless.planning.data_spec import DataSpec
from padless.tasks.task import HeldOutSet
from padless.training.stores import Stores

HELD_OUT = "held-out"  # The name of a set that was given none.


@dataclass(frozen=True)
class OpenedSet:
    store: Store
    files: DataOptions | None  # None if it was given as a store.


def open_sets(
    held_out: HeldOutOptions,
    sources: Sequence[SourceOptions],
    usual: DataOptions,
    stores: Stores,
    limit: int | None,
) -> dict[str, OpenedSet]:
    """Return each set's store, by name. A set is encoded as the source of its name is, or else by `usual` options."""
    source_options: dict[str, DataOptions] = {source.name: source for source in sources}
    sets = {}
    for name, files in held_out.sets(HELD_OUT).items():
        changes: dict[str, Any] = {**files, "max_tokens": None, "hold_out": 0, "max_ratio": None}
        options = replace(source_options.get(name, usual), **changes)
        if name not in (*source_options, HELD_OUT):  # Another kind of data, which those templates do not fit.
            options = replace(options, templates=None, transform=None, demonstrations=None)
        with naming_set(name):
            store = stores.open(f"held-out/{name}", options, limit)
        is_store = store_folder(options.paths[0], stores.cache)
        sets[name] = OpenedSet(store, None if is_store else options)
    return sets


def split_sets(sets: Mapping[str, OpenedSet], spec: DataSpec, max_length: int) -> dict[str, HeldOutSet]:
    split = {}
    for name, opened in sets.items():
        with naming_set(name):
            split[name] = HeldOutSet(select(opened.store, spec.store_splitter(opened.store, max_length)), opened.files)
    return split


def naming_set(name: str) -> AbstractContextManager[None]:
    return naming(f"--eval-data {name}") if name != HELD_OUT else nullcontext()
