"""When to stop and when to save, agreed among the ranks between one pass and the next."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from padless.distributed.ranks import Ranks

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
        self.signal = 0  # One that was caught, here or on another rank. The caller gives it its effect afterwards.
        self._ranks = ranks
        self._deadline = float("inf") if seconds is None else time.monotonic() + seconds

    def __call__(self) -> None:
        """Every rank calls this before each of its passes."""
        ours = self.signal or (_TIME_IS_UP if time.monotonic() > self._deadline else 0)
        stop, self.saves_agreed = self._ranks.vote([ours, self.saves_wanted])
        if stop == _TIME_IS_UP:
            raise Stopped("--time-limit")
        if stop:
            self.signal = stop
            raise Stopped(signal.Signals(stop).name)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the signals that stop a run, and put the host's handlers back afterwards."""
        before: dict[int, Any] = {}

        def note(number: int, _frame: Any) -> None:
            self.signal = number
            if number == signal.SIGINT and self._ranks.size == 1:
                signal.signal(number, before[number])  # A second Ctrl-C does not wait.

        if threading.current_thread() is threading.main_thread():
            handlers = {number: signal.getsignal(number) for number in _SIGNALS}
            # None is a handler that Python did not set, and so could not put back.
            before = {number: handler for number, handler in handlers.items() if handler is not None}
        try:
            for number in before:
                signal.signal(number, note)
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
