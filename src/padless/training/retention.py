"""Which checkpoints are kept, and whether the disk can hold them."""

import re
import shutil
from collections.abc import Collection

from padless.config.options import CheckpointOptions
from padless.errors import UserError, warn
from padless.files.folders import Folder
from padless.models.devices import DTYPES
from padless.models.export import Export
from padless.training import checkpoints
from padless.training.folder import RunFolder
from padless.training.loop import Progress


def prune(folder: Folder, keep_last: int, progress: Progress, damaged: Collection[int]) -> None:
    """Keep the newest, the best and the milestones. Damaged and unfinished ones go too."""
    whole = [step for step in checkpoints.steps_in(folder) if step not in damaged]
    scored = [(s["loss"], s["step"]) for s in progress.evaluations if s["step"] in whole and s["loss"] >= 0]
    kept = {*whole[-keep_last:], *progress.milestones, *(step for _, step in sorted(scored)[:1])}.intersection(whole)
    for name in folder.names(checkpoints.CHECKPOINTS):
        if (ours := re.fullmatch(r"step-(\d+)|\.step-\d+\.removed", name)) and int(ours[1] or 0) not in kept:
            folder.remove(f"{checkpoints.CHECKPOINTS}/{name}", first=checkpoints.MANIFEST)


def check_space(run: RunFolder, options: CheckpointOptions, weights: int, numbers: int, export: Export) -> None:
    """Refuse a disk that cannot hold the least that the run will write. A checkpoint holds so many `numbers`."""
    there = len(checkpoints.steps_in(run.folder))
    model, one = weights * DTYPES[export.dtype].itemsize, 4 * numbers * bool(options.keep_last)
    least, most = model + one, model + one * max(1, options.keep_last + 1 - there)
    if run.folder.is_remote:  # Each is only staged on the disk.
        least = most = max(model, one // run.hosts)
    if (free := shutil.disk_usage(run.folder.local).free) < most:
        sizes = f"{run.folder.local}: has {free / 1e9:.1f} GB free; a checkpoint takes {one / 1e9:.1f} GB"
        sizes += f" and the model {model / 1e9:.1f}."
        if free < least:
            flag = "--cache-dir" if run.folder.is_remote else "--out"
            raise UserError(f"{sizes} Make room, choose another {flag}, or pass --keep-last 0 to save no checkpoint.")
        warn(f"{sizes} A new one is written before an old one goes, so saves may fail. Lower --keep-last.")
