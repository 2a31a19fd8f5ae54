"""The note that a rank leaves for the run's next start, when its memory runs out where it cannot tell the others."""

import json
from dataclasses import dataclass
from typing import Any

from padless.errors import warn
from padless.files.folders import Folder

NAME = "out-of-memory.json"


@dataclass(frozen=True)
class MemoryNote:
    folder: Folder
    circumstances: dict[str, Any]  # What else decides the memory. A note that was left under others is ignored.

    def leave(self, failed_tokens: int) -> None:
        """Record a size of micro-batch that did not fit. Any rank may call this alone."""
        self.folder.write(NAME, json.dumps({"micro_tokens": failed_tokens, **self.circumstances}).encode())

    def heed(self, micro_tokens: int, *, is_measured: bool) -> int:
        """Return the size to train with, and say if it is smaller. One that was chosen below the failed size stands."""
        failed_tokens = self._failed_tokens()
        if not failed_tokens or micro_tokens <= failed_tokens // 2:
            return micro_tokens
        if micro_tokens < failed_tokens and not is_measured:
            return micro_tokens
        warn(
            f"memory ran out in an earlier start, so this one takes --micro-tokens {failed_tokens // 2}. "
            f"To try {micro_tokens} again, delete {self.folder}/{NAME}."
        )
        return failed_tokens // 2

    def _failed_tokens(self) -> int | None:
        try:
            note = json.loads(self.folder.read(NAME) or b"{}")
            failed_tokens = int(note["micro_tokens"])
        except (ValueError, KeyError, TypeError):
            return None
        applies = failed_tokens > 1 and note == {"micro_tokens": failed_tokens, **self.circumstances}
        return failed_tokens if applies else None
