"""Where a rank's time goes."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias, TypeVar, get_args

import torch

Part = Literal["data", "forward", "backward", "optimizer", "ranks", "evaluation", "saving", "other"]
PARTS: tuple[Part, ...] = get_args(Part)
Item = TypeVar("Item")
_Moment: TypeAlias = "float | torch.cuda.Event"


class Clock:
    """Every moment after `start` belongs to one part.

    A GPU works behind the host, so there the marks are events in its queue, which are read once it has passed them.
    Nothing waits for that, and the end of one step may be booked with the next.
    """

    def __init__(self) -> None:
        self._marks: deque[tuple[Part, _Moment]] = deque()  # Each part, and when it began.
        self._part: Part = "other"
        self._is_locked = False  # Inside `during`.
        self._on_gpu = False
        self.totals: Counter[str] = Counter()

    def start(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks.append((self._part, self._now()))

    def enter(self, part: Part) -> None:
        """Book the time from now on to this part."""
        if not self._is_locked:
            self._part = part
            self._mark(part)

    def wait(self) -> None:
        """Book the time as waiting for other ranks, until `resume` or the next part."""
        if not self._is_locked:
            self._mark("ranks")

    def resume(self) -> None:
        self.enter(self._part)

    @contextmanager
    def during(self, part: Part) -> Iterator[None]:
        """Book all of the block to this part, whatever is entered inside it."""
        before = self._part
        was_locked = self._is_locked
        self.enter(part)
        self._is_locked = True
        try:
            yield
        finally:
            self._is_locked = was_locked
            self.enter(before)

    def fetching(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the items, and book the wait for each as "data"."""
        self.enter("data")
        for item in items:
            yield item
            self.enter("data")

    def take(self) -> dict[str, float]:
        """Return the seconds of each part since the last call."""
        self.resume()
        seconds = dict.fromkeys(map(str, PARTS), 0.0)
        while len(self._marks) > 1 and _has_passed(self._marks[1][1]):
            part, start = self._marks.popleft()
            _, end = self._marks[0]
            seconds[part] += _seconds_between(start, end)
        self.totals.update(seconds)
        return seconds

    def _mark(self, part: Part) -> None:
        if self._marks:
            self._marks.append((part, self._now()))

    def _now(self) -> _Moment:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def _has_passed(moment: _Moment) -> bool:
    return isinstance(moment, float) or moment.query()


def _seconds_between(start: _Moment, end: _Moment) -> float:
    if isinstance(start, float):
        assert isinstance(end, float)
        return end - start
    assert not isinstance(end, float)
    return start.elapsed_time(end) / 1000
