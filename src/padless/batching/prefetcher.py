"""Steps planned and read by a thread, ahead of the device."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

import torch

from padless.batching.micro_batch import MicroBatch
from padless.batching.step import Step

AHEAD = 8  # Steps and micro-batches.

Item = TypeVar("Item")


class Prefetcher:
    """Yields each step with its micro-batches, all of which must be taken before the next step."""

    def __init__(self, steps: Iterable[Step], before_pass: Callable[[], None] = lambda: None) -> None:
        self._steps, self._before_pass = steps, before_pass

    def __iter__(self) -> Iterator[tuple[Step, Iterator[MicroBatch]]]:
        for step in (items := self._ahead(self._items(), AHEAD)):
            yield step, self._watched(islice(items, len(step)), step.counts)

    def _items(self) -> Iterator[Any]:
        for step in self._steps:
            if step.device.type == "cuda" and step.device.index is not None:
                torch.cuda.set_device(step.device)  # A new thread would pin its memory through the first GPU.
            step.prepare()
            yield step
            yield from step.batches({})  # The ranks may have to agree on the counts, which this thread cannot do.

    def _watched(self, batches: Iterable[MicroBatch], counts: Mapping[str, int]) -> Iterator[MicroBatch]:
        for batch in batches:
            self._before_pass()
            yield replace(batch, counts=counts)

    def _ahead(self, items: Iterator[Item], depth: int) -> Iterator[Item]:
        with ThreadPoolExecutor(1, "padless-feed") as thread:
            queue = deque(thread.submit(next, items, None) for _ in range(depth))
            while (item := queue.popleft().result()) is not None:
                queue.append(thread.submit(next, items, None))
                yield item
