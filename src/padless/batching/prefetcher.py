"""Steps that a thread plans, reads and copies to the device, ahead of the thread that trains."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

import torch

from padless.batching.micro_batch import MicroBatch
from padless.batching.step import Step

_DEPTH = 8  # Steps and micro-batches.
Item = TypeVar("Item")
StepBatches = tuple[Step, Iterator[MicroBatch]]  # All of the micro-batches must be taken before the next step.


def prefetch_steps(steps: Iterable[Step]) -> Generator[StepBatches]:
    """Yield each step with its micro-batches."""
    items = prefetch(_steps_and_batches(steps), _DEPTH)
    for step in items:
        yield step, islice(items, len(step))


def prefetch_batches(step: Step) -> Iterator[MicroBatch]:
    """Yield the micro-batches of a step that has been read."""
    for _, micro_batches in prefetch_steps([step]):
        yield from micro_batches


def prefetch(items: Iterator[Item], depth: int) -> Iterator[Item]:
    """Yield the same items, of which a thread makes up to `depth` ahead."""
    with ThreadPoolExecutor(1, "padless-prefetch") as thread:
        queue = deque(thread.submit(next, items, None) for _ in range(depth))
        while True:
            item = queue.popleft().result()
            if item is None:
                return
            queue.append(thread.submit(next, items, None))
            yield item


def _steps_and_batches(steps: Iterable[Step]) -> Iterator[Any]:
    for step in steps:
        if step.device.type == "cuda" and step.device.index is not None:
            torch.cuda.set_device(step.device)  # A new thread would pin its memory through the first GPU.
        yield step
        yield from step
