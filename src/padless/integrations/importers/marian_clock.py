"""Marian's amounts of training, such as 100Ku (updates), 1Gt (target tokens) or 2e (epochs), as steps."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from padless.config.options import DataOptions
from padless.files.inputs import expand
from padless.integrations.importers.settings import Settings
from padless.tasks.translation.encoder import pairs_in

_AMOUNT = re.compile(r"(?P<number>\d+(\.\d+)?(e\+?\d+)?)(?P<multiple>[kKMGT]?)(?P<unit>[ute]?)")
_MULTIPLES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


@dataclass
class Clock:
    """Converts amounts to steps. `flags` are padless's for the training files and the step's size."""

    given: Settings
    flags: dict[str, Any]
    step_tokens: int

    def amount(self, key: str, word: object) -> tuple[int, str]:
        """Return the number, and its unit: u, t, e or none."""
        match = _AMOUNT.fullmatch(str(word).strip())
        if not match:
            raise self.given.bad(key, "a number of updates, or one such as 100Ku, 1Gt or 30e")
        return round(self.given.as_number(key, match["number"]) * _MULTIPLES[match["multiple"]]), match["unit"]

    def steps(self, key: str, default: int = 0) -> int:
        return self.as_steps(key, self.given.text(key, str(default)), default)

    def as_steps(self, key: str, word: object, default: int = 0) -> int:
        number, unit = self.amount(key, word)
        if unit == "t":
            return math.ceil(number / self.step_tokens)
        if unit != "e" or not number:
            return number
        if not self._epoch:
            self.given.lose(
                f"{key} {word}", f"the training files are not here to be counted, so it is {default:,} steps"
            )
            return default
        return number * self._epoch

    @cached_property
    def _epoch(self) -> int | None:
        """The steps in an epoch, by a count of the training files, or None if they are not here."""
        sources = (self.flags.get("source") or self.flags.get("data") or "",)
        targets = (self.flags["target"],) if "target" in self.flags else None
        if not all(Path(name).is_file() for name in (*sources, *(targets or ()))):
            return None
        options = DataOptions(paths=sources, target=targets, format=self.flags.get("format"), literal_quotes=True)
        pairs = 0
        tokens = 0
        for pair in pairs_in(expand(sources, targets=targets), options):
            lengths = [len(side.split()) + 1 for side in (pair.source, pair.target)]
            if min(lengths) > 1 and max(lengths) <= self.flags["max_length"]:
                pairs += 1
                tokens += lengths[1]
        examples = self.flags.get("step_examples")
        steps = math.ceil(pairs / examples if examples else tokens / self.step_tokens)
        self.given.notes.append(f"an epoch is taken to be {steps:,} steps, by the training files' lines and words.")
        return steps
