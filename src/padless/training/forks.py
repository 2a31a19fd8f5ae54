"""What a fork takes from its parent beside the checkpoint: its stores, its files and a learnt vocabulary."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from padless.config.commands import TrainConfig
from padless.config.options import ModelOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.distributed.ranks import Ranks
from padless.errors import UserError, warn
from padless.files.folders import Folder, open_folder
from padless.files.urls import is_url, place_of
from padless.reports.run_files import read_summary
from padless.training.checkpoints import ABOUT_MODEL
from padless.training.data_sources import Stored, Streamed, supply
from padless.training.identity import OF_THE_ORDER, RunIdentity, options_of
from padless.training.resuming import Start
from padless.training.stores import Stores, learns_vocabulary, with_pinned_vocabulary

_OF_THE_VOCABULARY = ("--vocab-size", "--separate-vocabs", "--pretokenized")
_OF_THE_HELD_OUT_FILES = ("--eval-data", "--eval-target")


@dataclass(frozen=True)
class Parent:
    start: Start
    folder: Folder | None  # Of its run, if the checkpoint still lies there.
    pins: dict[str, Any]
    inherited: TrainConfig  # The fork's, with the parent's value for every flag that it does not name.

    @property
    def definition(self) -> RunIdentity:
        return self.start.about.definition

    def agrees_on(self, flags: tuple[str, ...]) -> bool:
        """Whether the fork has its parent's value for each of these flags."""
        return self.definition.agrees_on(options_of(self.inherited), flags)


def parent_of(start: Start, inherited: TrainConfig, cache: Path, ranks: Ranks) -> Parent:
    """Find the run above the checkpoint. One of format 1 has no pins, so they come from that run's summary."""
    name = str(inherited.from_checkpoint)
    above = name.rsplit("/", 2)[0] if is_url(name) else str(start.path.resolve().parent.parent)

    def find_pins() -> dict[str, Any] | None:
        try:
            summary = read_summary(open_folder(above, cache))
        except (UserError, OSError):  # Only the checkpoint was named, and nothing else need be readable.
            return None
        is_its_run = summary and summary["definition"]["inputs"] == start.about.definition.inputs
        return summary["stores"] if summary and is_its_run else None

    pins = ranks.run_on_rank_zero(find_pins)
    folder = None if pins is None else open_folder(above, cache)
    return Parent(start, folder, start.about.stores or pins or {}, inherited)


def with_parents_vocabulary(config: TrainConfig, parent: Parent) -> ModelOptions:
    """Return the model's options, with the vocabulary that the parent learnt: its store's, or else the checkpoint's."""
    if not learns_vocabulary(config) or not parent.agrees_on(_OF_THE_VOCABULARY):
        return config.model
    model = with_pinned_vocabulary(config, parent.folder, parent.pins)
    return replace(model, tokenizer=model.tokenizer or str(parent.start.path / ABOUT_MODEL))


def supply_fork(
    config: TrainConfig, parent: Parent, tokenizer: Tokenizer, folder: Folder, positions: int | None
) -> tuple[Stores, Stored | Streamed]:
    """Return the parent's data if the fork can go on in its order, and else what a new run would read."""
    anew = Stores(config, tokenizer, folder, {})
    theirs = replace(
        anew,
        pinned=parent.pins,
        fingerprint=parent.definition.stream_fingerprint,
        keeps_files=parent.agrees_on(_OF_THE_HELD_OUT_FILES),
        parent=parent.folder,
        opened={},
        lost={},
    )
    if parent.agrees_on(OF_THE_ORDER) and _names_its_parents_paths(config, parent):
        try:
            data = supply(config, theirs, positions)
        except UserError:
            if not theirs.lost:
                raise
        else:
            if data.digest == parent.definition.inputs["data"]:
                return theirs, data
    data = supply(config, anew, positions)
    if data.digest != parent.definition.inputs["data"]:
        warn(f"the fork reads its data from its start, as it differs from its parent's.{_why_lost(theirs)}")
    return anew, data


def _names_its_parents_paths(config: TrainConfig, parent: Parent) -> bool:
    if config.plan.stream:
        return parent.agrees_on(("--data", "--target"))
    ours = {place_of(path) for data in config.sources or [config.data] for path in data.paths}
    pins = [pin for role, pin in parent.pins.items() if role.startswith("training")]
    return ours == {source for pin in pins for source in pin["sources"]}


def _why_lost(stores: Stores) -> str:
    if not stores.lost:
        return ""
    store = next(iter(stores.lost.values()))
    return f" The store {store}, which an earlier padless made, is gone or no longer fits the files and flags."
