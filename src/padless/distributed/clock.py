"""Where a rank's time goes."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar, get_args

import torch

Part = Literal["data", "forward", "backward", "optimizer", "ranks", "evaluation", "saving", "other"]
PARTS: tuple[Part, ...] = get_args(Part)
Item = TypeVar("Item")


class Clock:
    """Every moment after `start` belongs to one part.

    A GPU works behind the host, so there the marks are events in its queue, which are read once it has passed them.
    Nothing waits for that, and the end of one step may be booked with the next.
    """

    def __init__(self) -> None:
        self._marks: deque[tuple[Part, Any]] = deque()
        self._part: Part = "other"
        self._is_held = self._on_gpu = False
        self.totals: Counter[str] = Counter()

    def start(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks.append((self._part, self._now()))

    def enter(self, part: Part) -> None:
        if not self._is_held:
            self._part = part
            self._mark(part)

    def wait(self) -> None:
        """For other ranks, until `resume` or the next part."""
        if not self._is_held:
            self._mark("ranks")

    def resume(self) -> None:
        self.enter(self._part)

    @contextmanager
    def during(self, part: Part) -> Iterator[None]:
        """All of the block, whatever is entered inside it."""
        before, was_held = self._part, self._is_held
        self.enter(part)
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = was_held
            self.enter(before)

    def fetching(self, items: Iterable[Item]) -> Iterator[Item]:
        self.enter("data")
        for item in items:
            yield item
            self.enter("data")

    def take(self) -> dict[str, float]:
        """The seconds of each part since the last call."""
        self.resume()
        found = dict.fromkeys(map(str, PARTS), 0.0)
        while len(self._marks) > 1 and (not self._on_gpu or self._marks[1][1].query()):
            (part, began), (_, ended) = self._marks.popleft(), self._marks[0]
            found[part] += began.elapsed_time(ended) / 1000 if self._on_gpu else ended - began
        self.totals.update(found)
        return found

    def _mark(self, part: Part) -> None:
        if self._marks:
            self._marks.append((part, self._now()))

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event
