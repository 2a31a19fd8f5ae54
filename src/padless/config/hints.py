"""What to tell someone who gives an option that padless does not have."""

import difflib
from collections.abc import Iterable

from padless.config.other_trainers import ADVICE_BY_NAME, Spelling, advice_for
from padless.config.tree import Leaf

# Only a slip of a letter or two: `max_steps` is near enough to `save_steps` for difflib's usual cutoff.
_MIN_SIMILARITY = 0.8


def hint_for(word: str, options: Iterable[Leaf], spelling: Spelling, section: str | None = None) -> str:
    """Return a space and a sentence about a mistyped option or another trainer's, or "" if none is near.

    `section` is the YAML section under which the word stood, if any.
    """
    options = list(options)
    name = word.lower().strip("-").replace("-", "_")
    if section and f"{section}_{name}" in ADVICE_BY_NAME:  # Such as `r` under `lora`.
        name = f"{section}_{name}"
    advice = advice_for(name, options, spelling)
    if advice:
        return f" {advice}"

    by_name = {leaf.path[-1]: leaf for leaf in options} | {leaf.keyword: leaf for leaf in options}
    by_name |= {leaf.path[-1]: leaf for leaf in options if leaf.path[0] == section}
    for near in difflib.get_close_matches(name, [*by_name, *ADVICE_BY_NAME], cutoff=_MIN_SIMILARITY):
        if near in by_name:
            return f" Did you mean {_name_of(by_name[near], spelling, section)}?"
        advice = advice_for(near, options, spelling)
        if advice:
            return f" It is like {near} of other trainers. {advice}"
    return ""


def _name_of(leaf: Leaf, spelling: Spelling, section: str | None) -> str:
    if spelling == "flag":
        return leaf.flag
    return leaf.key if section else leaf.keyword
