"""What a fork takes from its parent beside the checkpoint: its stores, its files and a learnt vocabulary."""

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
from padless.training.identity import OF_THE_ORDER, RunIdentity, options_of
from padless.training.resuming import Start
from padless.training.stores import Stores, pinned_tokenizer

_OF_THE_VOCABULARY = ("--vocab-size", "--separate-vocabs", "--pretokenized")
_OF_THE_HELD_OUT_FILES = ("--eval-data", "--eval-target")


@dataclass(frozen=True)
class Parent:
    start: Start
    folder: Folder | None  # Of its run, if the checkpoint still lies there.
    pins: dict[str, Any]
    inherited: TrainConfig  # The fork's, with the parent's value for every flag that it does not name.

    @property
    def identity(self) -> RunIdentity:
        return self.start.about.identity

    def agrees_on(self, flags: tuple[str, ...]) -> bool:
        """Whether the fork has its parent's value for each of these flags."""
        return self.identity.agrees_on(options_of(self.inherited), flags)


def parent_of(start: Start, inherited: TrainConfig, cache: Path, ranks: Ranks) -> Parent:
    """Find the run above the checkpoint. One of format 1 has no pins, so they come from that run's summary."""
    name = str(inherited.from_checkpoint)
    above = name.rsplit("/", 2)[0] if is_url(name) else str(start.path.resolve().parent.parent)

    def find_pins() -> dict[str, Any] | None:
        try:
            summary = read_summary(open_folder(above, cache))
        except (UserError, OSError):  # Only the checkpoint was named, and nothing else need be readable.
            return None
        is_its_run = summary and summary["definition"]["inputs"] == start.about.identity.inputs
        return summary["stores"] if summary and is_its_run else None

    pins = ranks.run_on_rank_zero(find_pins)
    folder = None if pins is None else open_folder(above, cache)
    return Parent(start, folder, start.about.stores or pins or {}, inherited)


def parents_vocabulary(parent: Parent) -> str | None:
    """Return the vocabulary that the parent learnt, if the fork would learn the same: its store's or checkpoint's."""
    if not parent.agrees_on(_OF_THE_VOCABULARY):
        return None
    return pinned_tokenizer(parent.folder, parent.pins) or str(parent.start.path / ABOUT_MODEL)


def open_fork_data(request: DataRequest, parent: Parent, anew: Stores) -> tuple[Stores, DataSource]:
    """Return the parent's data if the fork can go on in its order, and else what a new run would read."""
    stores, data = _parents_or_own_data(request, parent, anew)
    inherited = parent.inherited.plan
    is_same_data = data.digest == parent.identity.inputs["data"]
    is_same_limit = inherited.max_length == parent.identity.options["--max-length"]
    if is_same_data and is_same_limit and parent.identity.fitted and inherited != data.options:
        # It was planned with its own defaults. On the same data, it keeps its parent's order.
        data = open_data_source(replace(request, plan=inherited), stores)
    return stores, data


def _parents_or_own_data(request: DataRequest, parent: Parent, anew: Stores) -> tuple[Stores, DataSource]:
    theirs = replace(
        anew,
        pinned=parent.pins,
        fingerprint=parent.identity.stream_fingerprint,
        keeps_files=parent.agrees_on(_OF_THE_HELD_OUT_FILES),
        parent=parent.folder,
        opened={},
        lost={},
    )
    if parent.agrees_on(OF_THE_ORDER) and _names_its_parents_paths(request, parent):
        try:
            data = open_data_source(request, theirs)
        except UserError:
            if not theirs.lost:
                raise
        else:
            if data.digest == parent.identity.inputs["data"]:
                return theirs, data
    data = open_data_source(request, anew)
    if data.digest != parent.identity.inputs["data"]:
        warn(f"the fork reads its data from its start, as it differs from its parent's.{_why_lost(theirs)}")
    return anew, data


def _names_its_parents_paths(request: DataRequest, parent: Parent) -> bool:
    if request.plan.stream:
        return parent.agrees_on(("--data", "--target"))
    sources: Sequence[DataOptions] = request.sources or [request.data]
    ours = {place_of(path) for data in sources for path in data.paths}
    pins = [pin for role, pin in parent.pins.items() if role.startswith("training")]
    return ours == {source for pin in pins for source in pin["sources"]}


def _why_lost(stores: Stores) -> str:
    if not stores.lost:
        return ""
    store = next(iter(stores.lost.values()))
    return f" The store {store}, which an earlier padless made, is gone or no longer fits the files and flags."
