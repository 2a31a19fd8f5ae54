"""Steps planned and read by a thread, ahead of the device."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from padless.loading.batch import MicroBatch
from padless.loading.steps import Step

AHEAD = 8  # Steps and micro-batches.


class Feed:
    """Yields each step with its micro-batches, all of which must be taken before the next step."""

    def __init__(self, steps: Iterable[Step], before_pass: Callable[[], None] = lambda: None) -> None:
        self.waited = 0.0  # Seconds so far.
        self._steps, self._before_pass = steps, before_pass

    def __iter__(self) -> Iterator[tuple[Step, Iterator[MicroBatch]]]:
        items = self._items()
        with ThreadPoolExecutor(1, "padless-feed") as thread:
            queue = deque(thread.submit(next, items, None) for _ in range(AHEAD))

            def take() -> Any:
                began = time.perf_counter()
                item = queue.popleft().result()
                self.waited += time.perf_counter() - began
                queue.append(thread.submit(next, items, None))
                return item

            def batches(count: int) -> Iterator[MicroBatch]:
                for _ in range(count):
                    self._before_pass()
                    yield take()

            while (step := take()) is not None:
                yield step, batches(len(step))

    def _items(self) -> Iterator[Step | MicroBatch]:
        for step in self._steps:
            if step.device.type == "cuda" and step.device.index is not None:
                torch.cuda.set_device(step.device)  # A new thread would pin its memory through the first GPU.
            len(step)  # Deals it here, and not in the thread that trains.
            yield step
            yield from step
