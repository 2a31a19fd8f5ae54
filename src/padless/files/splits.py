"""Test and validation files are kept out of training: those that a run is scored on, and those that are named so."""

import re
from collections.abc import Collection
from itertools import groupby
from typing import TYPE_CHECKING

from padless.errors import UserError, warn
from padless.files.conventions import holds_records, is_paper, left_out, some_names

if TYPE_CHECKING:
    from padless.files.inputs import Input, Use

# The words by which `datasets` tells splits.
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.I)
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?)(?![a-z])", re.I)
_FILLERS = re.compile(r"[-_. \d]")


def without_held_out(files: list["Input"], use: "Use") -> list["Input"]:
    """The files to read. If the run is scored on all of them, it was asked to score what it trains on."""
    by_name: list[Input] = []
    for root, found in groupby(files, key=lambda file: file.name.removesuffix(file.below)):
        splits = _held_out_splits(list(found))
        if splits and use.is_scored:
            raise UserError(
                f"{root.rstrip('/') or '.'}: holds training files beside held-out ones. "
                f"Name those to read, such as {some_names(splits)}."
            )
        by_name += splits
    files = left_out(files, by_name, use, "not read unless named, as they seem to be held out from the training files")

    scored = [file for file in files if _is_among(file, use.held_out)]
    if len(scored) == len(files):
        warn(f"the run is scored on the very files that it trains on: {some_names(scored)}")
        return files
    return left_out(files, scored, use, "left out of training, as the run is scored on them")


def _is_among(file: "Input", identities: Collection[str]) -> bool:
    return any(side.identity in identities for side in (file, file.target) if side)


def _held_out_splits(files: list["Input"]) -> list["Input"]:
    """Those named for a held-out split, if another is named for training.

    Among documents a name may just mention a test, so there it must be a training file's but for that word.
    """
    training = {_without_word(file.below, _TRAINING) for file in files if _TRAINING.search(file.below)}
    if not training:
        return []
    return [
        file
        for file in files
        if _HELD_OUT.search(file.below)
        and not (_TRAINING.search(file.below) or is_paper(file))
        and (holds_records(file) or _without_word(file.below, _HELD_OUT) in training)
    ]


def _without_word(path: str, word: re.Pattern[str]) -> str:
    """The path up to the folder or file that has the word in its name, less the word, digits and punctuation."""
    before, *_, after = word.split(path, maxsplit=1)
    return _FILLERS.sub("", before + after.partition("/")[0])
