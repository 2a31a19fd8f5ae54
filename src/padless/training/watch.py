"""When to stop and when to save, agreed among the ranks between one pass and the next."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from padless.training.ranks import Ranks

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_TIME_IS_UP = 1  # Below every number in _SIGNALS.


@dataclass
class Stopped(Exception):
    """Raised between two passes, and then yielded as a run's last event."""

    cause: str
    step: int = 0  # That of the checkpoint from which the run will go on.


class Watch:
    def __init__(self, ranks: Ranks, seconds: float | None) -> None:
        self.saves_wanted = self.saves_agreed = 0  # Counts, so that a vote which comes late starts no second save.
        self._ranks, self._signal = ranks, 0
        self._deadline = float("inf") if seconds is None else time.monotonic() + seconds

    def __call__(self) -> None:
        """Every rank calls this before each of its passes."""
        ours = self._signal or _TIME_IS_UP * (time.monotonic() > self._deadline)
        stop, self.saves_agreed = self._ranks.vote([ours, self.saves_wanted])
        if stop:
            raise Stopped("--time-limit" if stop == _TIME_IS_UP else signal.Signals(stop).name)

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, _frame: Any) -> None:
            self._signal = number
            if number == signal.SIGINT and self._ranks.size == 1:
                signal.signal(number, signal.SIG_DFL)  # A second Ctrl-C does not wait.

        ours = _SIGNALS if threading.current_thread() is threading.main_thread() else []
        before = {number: signal.signal(number, note) for number in ours}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
