"""When to stop and when to save, agreed among the ranks between one micro-batch and the next."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from padless.distributed.ranks import Ranks

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
# A cause of stopping is a number, of which the ranks take the largest. A signal's is its own plus this.
_SIGNAL_BASE = 2
_TIME_IS_UP = 1
_REQUESTED = 2


@dataclass
class Stopped(Exception):
    """Raised between two micro-batches, on every rank."""

    cause: str
    step: int = 0  # That of the checkpoint from which the run will go on.


class StopControl:
    def __init__(self, ranks: Ranks, seconds: float | None) -> None:
        self.signal = 0  # One that was caught, here or on another rank. The caller gives it its effect afterwards.
        # These are counts, so that a vote that comes late starts no second save.
        self.saves_wanted = 0
        self.saves_agreed = 0
        self._ranks = ranks
        self._deadline = float("inf") if seconds is None else time.monotonic() + seconds
        self._is_requested = False
        self._is_agreed = False

    def request(self) -> None:
        self._is_requested = True

    def agree_on_requests(self) -> None:
        """Wait for every rank, so that a request made on any of them stops all before the very next micro-batch."""
        self._is_agreed = any(self._ranks.all_gather_object(self._is_requested))

    def check(self) -> None:
        """Raise `Stopped` if a rank wants to stop. It waits for none, so ranks learn of that one micro-batch later."""
        if self._is_agreed:
            raise Stopped("request_stop()")
        cause, self.saves_agreed = self._ranks.vote([self._own_cause(), self.saves_wanted])
        if cause == _TIME_IS_UP:
            raise Stopped("--time-limit")
        if cause == _REQUESTED:
            raise Stopped("request_stop()")
        if cause:
            self.signal = cause - _SIGNAL_BASE
            raise Stopped(signal.Signals(self.signal).name)

    def _own_cause(self) -> int:
        if self.signal:
            return _SIGNAL_BASE + self.signal
        if self._is_requested:
            return _REQUESTED
        return _TIME_IS_UP if time.monotonic() > self._deadline else 0

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Catch the signals that stop a run, and put the host's handlers back afterwards."""
        before: dict[int, Any] = {}

        def note(number: int, _frame: FrameType | None) -> None:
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
