"""Which checkpoints are kept, and whether the disk can hold them."""

import re
import shutil
from collections.abc import Collection

from rich.filesize import decimal

from padless.config.options import CheckpointOptions
from padless.errors import UserError, warn
from padless.models.devices import DTYPES
from padless.models.export import Export
from padless.training import checkpoints
from padless.training.folder import RunFolder
from padless.training.state import TrainerState


def prune(run: RunFolder, keep_last: int, state: TrainerState, damaged: Collection[int]) -> None:
    """Keep the newest, the best, the milestones and that of an earlier model. Damaged and unfinished ones go too."""
    folder = run.folder
    intact = [step for step in checkpoints.steps_in(folder) if step not in damaged]
    wanted = {*intact[-keep_last:], *state.milestones, run.earlier_model, _best_step(state, intact)}
    kept = wanted.intersection(intact)
    for name in folder.names(checkpoints.CHECKPOINTS):
        match = re.fullmatch(r"step-(\d+)", name)
        is_unwanted = match and int(match[1]) not in kept
        is_half_removed = re.fullmatch(r"\.step-\d+\.removed", name)
        if is_unwanted or is_half_removed:
            folder.remove(f"{checkpoints.CHECKPOINTS}/{name}", first=checkpoints.MANIFEST)


def _best_step(state: TrainerState, steps: Collection[int]) -> int | None:
    """Return the first of these steps with the lowest held-out loss, or None if none was evaluated."""
    scored = []
    for evaluation in state.evaluations:
        if evaluation["step"] in steps and evaluation["loss"] >= 0:  # False for NaN.
            scored.append((evaluation["loss"], evaluation["step"]))
    return min(scored)[1] if scored else None


def check_space(run: RunFolder, options: CheckpointOptions, weights: int, numbers: int, export: Export) -> None:
    """Refuse a disk that cannot hold the least that the run will write.

    The saved model has so many `weights`, and a checkpoint so many fp32 `numbers`.
    """
    model_bytes = weights * DTYPES[export.dtype].itemsize
    checkpoint_bytes = 4 * numbers if options.keep_last else 0
    checkpoints_to_come = max(1, options.keep_last + 1 - len(checkpoints.steps_in(run.folder)))
    least = model_bytes + checkpoint_bytes
    most = model_bytes + checkpoint_bytes * checkpoints_to_come
    if run.folder.is_remote:  # Each is only staged on the disk.
        least = most = max(model_bytes, checkpoint_bytes // run.hosts)

    free = shutil.disk_usage(run.folder.local).free
    sizes = f"{run.folder.local}: has {decimal(free)} free, and the model takes {decimal(model_bytes)}"
    if checkpoint_bytes:
        sizes += f", and a checkpoint {decimal(checkpoint_bytes)}"
    if free < least:
        flag = "--cache-dir" if run.folder.is_remote else "--out"
        remedies = [f"Free {decimal(least - free)} more", f"choose another {flag}"]
        if free >= model_bytes:
            remedies.append("pass --keep-last 0 to save no checkpoint")
        raise UserError(f"{sizes}. {', or '.join(remedies)}.")
    if free < most:
        remedy = f"Free {decimal(most - free)} more"
        if options.keep_last > 1:
            remedy += ", or lower --keep-last"
        warn(f"{sizes}. A new one is written before an old one goes, so saves may fail. {remedy}.")
