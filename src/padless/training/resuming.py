"""The run that a folder already holds, and the checkpoint from which it goes on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from padless.config.options import OptimizerOptions
from padless.distributed.ranks import Ranks
from padless.errors import UserError, warn
from padless.files.folders import Folder
from padless.optim.schedules import learning_rate
from padless.reports.run_files import MODEL, SUMMARY
from padless.training import checkpoints
from padless.training.checkpoint_format import Checkpoint
from padless.training.folder import RunFolder
from padless.training.identity import RunIdentity
from padless.training.saved_models import damaged_files, models_in


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run goes on from."""

    checkpoint: Checkpoint
    path: Path
    is_own: bool  # False for that of a fork's parent.
    damaged: Sequence[int] = ()  # The steps of later checkpoints, which are damaged.


@dataclass(frozen=True)
class Earlier:
    """The run that the folder holds."""

    identity: RunIdentity
    stores: dict[str, Any]  # Its pins.
    saved: list[int]  # The steps of its checkpoints, rising.
    is_finished: bool
    start: Start | None = None  # If it had to be read already.
    summary_format: int | None = None

    def newest_checkpoint(self, folder: Folder) -> str | None:
        return f"{folder}/{checkpoints.name_of(self.saved[-1])}" if self.saved else None


def earlier_run(run: RunFolder, ranks: Ranks) -> Earlier | None:
    """Return the run that the folder holds. One with neither a model nor a checkpoint counts as None, and gives way."""
    folder = run.folder
    summary = run.earlier
    models = ranks.run_on_rank_zero(lambda: models_in(folder))
    saved = ranks.run_on_rank_zero(lambda: checkpoints.steps_in(folder))
    if not models and not saved:
        return None
    if not summary:
        _check_repairable(folder, saved, models, f"{folder}/{SUMMARY}: is missing or damaged")
        start = newest_whole(folder, saved, ranks)
        return Earlier(start.checkpoint.identity, start.checkpoint.stores, saved, is_finished=False, start=start)
    is_finished = MODEL in models and not summary["earlier_model"]
    if not is_finished and not saved:
        raise _without_checkpoint(folder, models, f"{folder}: holds a model, but has not finished")
    damaged = ranks.run_on_rank_zero(lambda: _damaged_model_files(folder, models)) if is_finished else []
    if damaged:
        _check_repairable(folder, saved, models, f"{folder}/{damaged[0]}: is missing or damaged")
    identity = RunIdentity.from_json(summary["definition"])
    return Earlier(
        identity, summary["stores"], saved, is_finished and not damaged, summary_format=summary["padless_run"]
    )


def _damaged_model_files(folder: Folder, models: list[str]) -> list[str]:
    return [f"{model}/{name}" for model in models for name in damaged_files(folder, model)]


def _check_repairable(folder: Folder, saved: list[int], models: list[str], fault: str) -> None:
    if not saved:
        raise _without_checkpoint(folder, models, fault)
    warn(f"{fault}. It is written again, from the newest checkpoint.")


def _without_checkpoint(folder: Folder, models: list[str], fault: str) -> UserError:
    paths = " and ".join(f"{folder}/{model}" for model in models)
    return UserError(
        f"{fault}, and the run has no checkpoint to go on from. To train again, move {paths} away, or choose another "
        "--out."
    )


def why_not_so_long(steps: int, earlier: Earlier, optimizer: OptimizerOptions) -> str | None:
    """Return what keeps the run from taking this length, or None if each learning rate so far would be the same."""
    if steps == earlier.identity.steps:
        return None
    if not earlier.saved:
        return "it kept no checkpoint"
    newest = earlier.saved[-1]
    if steps < newest:
        return f"it has reached step {newest}"
    is_same_so_far = learning_rate(newest, optimizer, steps) == learning_rate(newest, optimizer, earlier.identity.steps)
    return None if is_same_so_far else "its learning rate has begun to decay"


def newest_whole(folder: Folder, saved: list[int], ranks: Ranks) -> Start:
    """Return the newest checkpoint that is not damaged, and name those that are."""
    for step in reversed(saved):
        try:
            about, path = checkpoints.read(folder, checkpoints.name_of(step), ranks)
        except checkpoints.Damaged as damage:
            if step == saved[0]:
                remedy = f"Restore it, or delete {folder}/{checkpoints.CHECKPOINTS} to start over."
                raise UserError(f"{damage} No earlier one is left. {remedy}") from None
            warn(f"{damage} The one before it is used.")
        else:
            return Start(about, path, is_own=True, damaged=[later for later in saved if later > step])
    raise AssertionError
