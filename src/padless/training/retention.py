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
    whole = [step for step in checkpoints.steps_in(folder) if step not in damaged]
    scored = [(s["loss"], s["step"]) for s in state.evaluations if s["step"] in whole and s["loss"] >= 0]
    best = [step for _, step in sorted(scored)[:1]]
    kept = {*whole[-keep_last:], *best, *state.milestones, run.earlier_model}.intersection(whole)
    for name in folder.names(checkpoints.CHECKPOINTS):
        if (ours := re.fullmatch(r"step-(\d+)|\.step-\d+\.removed", name)) and int(ours[1] or 0) not in kept:
            folder.remove(f"{checkpoints.CHECKPOINTS}/{name}", first=checkpoints.MANIFEST)


def check_space(run: RunFolder, options: CheckpointOptions, weights: int, numbers: int, export: Export) -> None:
    """Refuse a disk that cannot hold the least that the run will write. A checkpoint holds so many `numbers`."""
    model = weights * DTYPES[export.dtype].itemsize
    checkpoint = 4 * numbers if options.keep_last else 0
    to_come = max(1, options.keep_last + 1 - len(checkpoints.steps_in(run.folder)))
    least = model + checkpoint
    most = model + checkpoint * to_come
    if run.folder.is_remote:  # Each is only staged on the disk.
        least = most = max(model, checkpoint // run.hosts)
    free = shutil.disk_usage(run.folder.local).free
    sizes = f"{run.folder.local}: has {decimal(free)} free, and the model takes {decimal(model)}"
    sizes += f", and a checkpoint {decimal(checkpoint)}." if checkpoint else "."
    if free < least:
        flag = "--cache-dir" if run.folder.is_remote else "--out"
        remedies = [f"Free {decimal(least - free)} more", f"choose another {flag}"]
        if free >= model:
            remedies.append("pass --keep-last 0 to save no checkpoint")
        raise UserError(f"{sizes} {', or '.join(remedies)}.")
    if free < most:
        remedy = f"Free {decimal(most - free)} more" + (", or lower --keep-last." if options.keep_last > 1 else ".")
        warn(f"{sizes} A new one is written before an old one goes, so saves may fail. {remedy}")
