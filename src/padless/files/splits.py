"""Test and validation files are kept out of training: those that a run is scored on, and those that are named so."""

import re
from collections.abc import Collection
from itertools import groupby
from typing import TYPE_CHECKING

from padless.errors import UserError
from padless.files.conventions import RECORDS_SUFFIX, describes_data, left_out, some_names

if TYPE_CHECKING:
    from padless.files.inputs import Input, Use

# The words by which `datasets` tells splits.
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.I)
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?)(?![a-z])", re.I)
# What else may differ between the names of two splits: the format, shard numbers and punctuation.
_FILLERS = re.compile(
    rf"{RECORDS_SUFFIX.pattern}|\.txt(\.\w+)?$|-of-\d+(-[0-9a-f]{{8,}})?|(part|shard|chunk)[-_]?\d|[-_. \d]", re.I
)


def without_held_out(files: list["Input"], use: "Use") -> list["Input"]:
    """Return the files that are not held out. If the run is scored on all of them, all are kept, with a note."""
    by_name: list[Input] = []
    doubtful: set[str] = set()
    for root, group in groupby(files, key=lambda file: file.name.removesuffix(file.below)):
        candidates = [file for file in group if not describes_data(file)]
        training = {name for file in candidates for name in _names_without(_TRAINING, file.below)}
        splits = [file for file in candidates if not training.isdisjoint(_names_without(_HELD_OUT, file.below))]
        if splits and use.is_scored:
            raise UserError(
                f"{root.rstrip('/') or '.'}: holds training files beside held-out ones. "
                f"Name those to read, such as {some_names(splits)}."
            )
        by_name += splits
        if training:
            doubtful.update(file.identity for file in candidates if _sounds_held_out(file.below))
    files = left_out(files, by_name, use, "not read unless named, as they seem to be held out from the training files")

    scored = [file for file in files if _is_among(file, use.held_out)]
    if len(scored) == len(files):
        use.note(f"the run is scored on the very files that it trains on: {some_names(scored)}")
        return files
    files = left_out(files, scored, use, "left out of training, as the run is scored on them")
    mixed = [file for file in files if file.identity in doubtful]
    if mixed:
        use.note(f"read with the training files beside them; to keep them apart, name each: {some_names(mixed)}")
    return files


def _is_among(file: "Input", identities: Collection[str]) -> bool:
    return any(side.identity in identities for side in (file, file.target) if side)


def _names_without(word: re.Pattern[str], path: str) -> list[tuple[str, str]]:
    """Return, for each match of the word in the path, the folder above it and the rest of the name that holds it.

    So `a/train-01/b.txt` and `a/test.jsonl` give the same, as two splits of one data set do.
    """
    names = []
    for match in word.finditer(path):
        folder, _, before = path[: match.start()].rpartition("/")
        after = path[match.end() :].partition("/")[0]
        names.append((folder, _FILLERS.sub("", before + after).lower()))
    return names


def _sounds_held_out(path: str) -> bool:
    """Return whether the innermost part of the path that has a split's word has none for training."""
    for name in reversed(path.split("/")):
        if _TRAINING.search(name):
            return False
        if _HELD_OUT.search(name):
            return True
    return False
