"""The note that a run leaves for its next start, when its memory runs out and its ranks cannot go on."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from padless.config.options import CheckpointingMode
from padless.errors import UserError, warn
from padless.files.folders import Folder

NAME = "out-of-memory.json"
_FORMAT = 1


@dataclass(frozen=True)
class MemoryNote:
    folder: Folder
    circumstances: dict[str, Any]  # What else decides the memory. A note that was left under others is ignored.

    def leave(self, micro_tokens: int, checkpointing: CheckpointingMode | None) -> None:
        """Record the settings to try next. A failure is ignored, as the run has a better error to end with."""
        with suppress(UserError, OSError):
            self.folder.write(NAME, json.dumps(self._content(micro_tokens, checkpointing == "full")).encode())

    def checkpointing(self, chosen: CheckpointingMode | None) -> CheckpointingMode | None:
        """Return how to checkpoint activations, and say if that is more than was chosen."""
        _, is_full = self._read()
        if not is_full or chosen == "full":
            return chosen
        self._say("--activation-checkpointing", "without")
        return "full"

    def micro_tokens(self, chosen: int, *, is_measured: bool) -> int:
        """Return the size to train with, and say if it is smaller. One that was given below the failed size stands."""
        noted, _ = self._read()
        if not noted or chosen <= noted or (chosen < 2 * noted and not is_measured):
            return chosen
        self._say(f"--micro-tokens {noted}", str(chosen))
        return noted

    def _say(self, flag: str, before: str) -> None:
        warn(
            f"memory ran out in an earlier start, so this one takes {flag}. "
            f"To try {before} again, delete {self.folder}/{NAME}."
        )

    def _content(self, micro_tokens: int, is_full: bool) -> dict[str, Any]:
        return {"format": _FORMAT, "micro_tokens": micro_tokens, "full_checkpointing": is_full, **self.circumstances}

    def _read(self) -> tuple[int | None, bool]:
        """Return the size of micro-batch and whether checkpointing is full, of a note that applies."""
        with suppress(ValueError, KeyError, TypeError):
            note = json.loads(self.folder.read(NAME) or b"{}")
            settings = int(note["micro_tokens"]), bool(note["full_checkpointing"])
            if settings[0] > 0 and note == self._content(*settings):
                return settings
        return None, False
