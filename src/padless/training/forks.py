"""What a fork takes from its parent beside the checkpoint: its stores, its files and a learned vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from padless.config.commands import TrainConfig
from padless.config.options import DataOptions
from padless.distributed.ranks import Ranks
from padless.errors import UserError, warn
from padless.files.folders import Folder, open_folder
from padless.files.urls import is_url, place_of
from padless.reports.run_files import read_summary
from padless.training.checkpoints import ABOUT_MODEL
from padless.training.data_sources import DataRequest, DataSource, open_data_source
from padless.training.identity import DATA_ORDER_FLAGS, RunIdentity, options_of
from padless.training.resuming import Start
from padless.training.stores import Stores, pinned_tokenizer

_VOCABULARY_FLAGS = ("--vocab-size", "--separate-vocabs", "--pretokenized")
_HELD_OUT_FLAGS = ("--eval-data", "--eval-target")


@dataclass(frozen=True)
class Parent:
    start: Start
    folder: Folder | None  # Of its run, if the checkpoint still lies there.
    pins: dict[str, Any]
    inherited: TrainConfig  # The fork's, with the parent's value for every flag that it does not name.

    @property
    def identity(self) -> RunIdentity:
        return self.start.checkpoint.identity

    def agrees_on(self, flags: tuple[str, ...]) -> bool:
        """Return whether the fork has its parent's value for each of these flags."""
        return self.identity.agrees_on(options_of(self.inherited), flags)


def parent_of(start: Start, inherited: TrainConfig, cache: Path, ranks: Ranks) -> Parent:
    """Return the run that holds the checkpoint. One of format 1 has no pins, so they come from the run's summary."""
    name = str(inherited.from_checkpoint)
    run_name = name.rsplit("/", 2)[0] if is_url(name) else str(start.path.resolve().parent.parent)

    def find_pins() -> dict[str, Any] | None:
        try:
            summary = read_summary(open_folder(run_name, cache))
        except (UserError, OSError):  # Only the checkpoint was named, and nothing else need be readable.
            return None
        if summary and summary["definition"]["inputs"] == start.checkpoint.identity.inputs:
            return summary["stores"]
        return None

    pins = ranks.run_on_rank_zero(find_pins)
    folder = None if pins is None else open_folder(run_name, cache)
    return Parent(start, folder, start.checkpoint.stores or pins or {}, inherited)


def parents_vocabulary(parent: Parent) -> str | None:
    """Return the vocabulary that the parent learned, if the fork would learn the same: its store's or checkpoint's."""
    if not parent.agrees_on(_VOCABULARY_FLAGS):
        return None
    return pinned_tokenizer(parent.folder, parent.pins) or str(parent.start.path / ABOUT_MODEL)


def open_fork_data(request: DataRequest, parent: Parent, new_stores: Stores) -> tuple[Stores, DataSource]:
    """Return the parent's data if the fork can go on in its order, and else what a new run would read."""
    stores, data = _parents_or_own_data(request, parent, new_stores)
    inherited = parent.inherited.plan
    is_same_data = data.digest == parent.identity.inputs["data"]
    is_same_limit = inherited.max_length == parent.identity.options["--max-length"]
    if is_same_data and is_same_limit and parent.identity.fitted and inherited != data.options:
        # It was planned with its own defaults. On the same data, it keeps its parent's order.
        data = open_data_source(replace(request, plan=inherited), stores)
    return stores, data


def _parents_or_own_data(request: DataRequest, parent: Parent, new_stores: Stores) -> tuple[Stores, DataSource]:
    parent_stores = replace(
        new_stores,
        pinned=parent.pins,
        fingerprint=parent.identity.stream_fingerprint,
        keeps_files=parent.agrees_on(_HELD_OUT_FLAGS),
        parent=parent.folder,
        opened={},
        lost={},
    )
    if parent.agrees_on(DATA_ORDER_FLAGS) and _names_its_parents_paths(request, parent):
        try:
            data = open_data_source(request, parent_stores)
        except UserError:
            if not parent_stores.lost:
                raise
        else:
            if data.digest == parent.identity.inputs["data"]:
                return parent_stores, data
    data = open_data_source(request, new_stores)
    if data.digest != parent.identity.inputs["data"]:
        warn(f"the fork reads its data from its start, as it differs from its parent's.{_why_lost(parent_stores)}")
    return new_stores, data


def _names_its_parents_paths(request: DataRequest, parent: Parent) -> bool:
    if request.plan.stream:
        return parent.agrees_on(("--data", "--target"))
    sources: Sequence[DataOptions] = request.sources or [request.data]
    places = {place_of(path) for data in sources for path in data.paths}
    pins = [pin for role, pin in parent.pins.items() if role.startswith("training")]
    return places == {source for pin in pins for source in pin["sources"]}


def _why_lost(stores: Stores) -> str:
    if not stores.lost:
        return ""
    store = next(iter(stores.lost.values()))
    return f" The store {store}, which an earlier padless made, is gone or no longer fits the files and flags."
