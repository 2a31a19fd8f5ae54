"""Where a rank's time goes."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias, TypeVar, get_args

import torch

Part = Literal["data", "first_pass", "forward", "backward", "optimizer", "ranks", "evaluation", "saving", "other"]
PARTS: tuple[Part, ...] = get_args(Part)
Item = TypeVar("Item")
Moment: TypeAlias = "float | torch.cuda.Event"


class Clock:
    """Every moment after `start` belongs to one part.

    A GPU works behind the host, so there the marks are events in its queue, which are read once it has passed them.
    """

    def __init__(self) -> None:
        self._marks: deque[tuple[Part, Moment]] = deque()  # Each part, and when it began.
        self._part: Part = "other"
        self._is_locked = False  # Inside `during`.
        self._on_gpu = False
        self.totals: Counter[str] = Counter()
        self.host_seconds = dict.fromkeys(PARTS, 0.0)  # Inside `during`, even before `start`. Any thread may ask.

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
        began = time.perf_counter()
        try:
            yield
        finally:
            self.host_seconds[part] += time.perf_counter() - began
            self._is_locked = was_locked
            self.enter(before)

    def fetching(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the items, and book the wait for each as "data"."""
        self.enter("data")
        for item in items:
            yield item
            self.enter("data")

    def lap(self) -> Moment:
        """Return a mark at this moment, up to which `take` can book the time."""
        self.resume()
        return self._marks[-1][1]

    def take(self, until: Moment, reader_waited: float = 0.0) -> dict[str, float]:
        """Return the seconds of each part from the last call's `lap` to this one, which the device must have passed.

        As long as the thread that reads the data has waited for other ranks, waiting for it was waiting for them.
        """
        seconds = dict.fromkeys(map(str, PARTS), 0.0)
        while self._marks[0][1] is not until:
            part, start = self._marks.popleft()
            _, end = self._marks[0]
            seconds[part] += seconds_between(start, end)
        for_ranks = min(seconds["data"], reader_waited)
        seconds["data"] -= for_ranks
        seconds["ranks"] += for_ranks
        self.totals.update(seconds)
        return seconds

    def _mark(self, part: Part) -> None:
        if self._marks:
            self._marks.append((part, self._now()))

    def _now(self) -> Moment:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def wait_for(moment: Moment) -> None:
    """Wait until the device has passed this mark, and not for what is queued behind it."""
    if not isinstance(moment, float):
        moment.synchronize()


def seconds_between(start: Moment, end: Moment) -> float:
    if isinstance(start, float):
        assert isinstance(end, float)
        return end - start
    assert not isinstance(end, float)
    return start.elapsed_time(end) / 1000
