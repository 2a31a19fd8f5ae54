"""Batches spread over processes, with their results in order and a bounded number under way."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from itertools import chain, islice
from typing import TypeVar

from padless.data.preparing.batches import Batch, Encoded
from padless.errors import UserError
from padless.files.ranks import local_world_size

ALONE_UP_TO = 3  # Batches. So few are done sooner than a process starts.
_MOST_UNDER_WAY = 2**27  # Bytes of input, which matters only where single records are huge.
_HUGE = 2**23

Tag = TypeVar("Tag")
_encode: Callable[[Batch], Encoded]  # In a worker.


def encoded(
    encode: Callable[[Batch], Encoded], batches: Iterator[tuple[Tag, Batch]], workers: int | None
) -> Generator[tuple[Tag, Encoded]]:
    """Yield each batch, encoded, with its tag.

    If reading fails, what was read before is still encoded: the first fault is named, and finished shards stay.
    """
    failures: list[UserError] = []

    def until_failure() -> Iterator[tuple[Tag, Batch]]:
        try:
            yield from batches
        except UserError as error:
            failures.append(error)

    remaining = until_failure()
    head = deque(islice(remaining, ALONE_UP_TO + 1))
    processes = 1
    if len(head) > ALONE_UP_TO:
        processes = workers or _cores()
    every = chain((head.popleft() for _ in range(len(head))), remaining)  # Popped, so that each batch is let go.
    if processes == 1:
        yield from ((tag, encode(batch)) for tag, batch in every)
    else:
        yield from _in_processes(encode, every, processes)
    if failures:
        raise failures[0]


def _cores() -> int:
    import loky

    return max(1, loky.cpu_count() // local_world_size())


def _in_processes(
    encode: Callable[[Batch], Encoded], batches: Iterator[tuple[Tag, Batch]], workers: int
) -> Iterator[tuple[Tag, Encoded]]:
    # loky neither forks a process that may hold threads or CUDA, nor runs the user's script again.
    import loky

    quiet = {"OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    pool = loky.ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(encode, os.getpid()), env=quiet)
    under_way: deque[tuple[Tag, int, Future[Encoded]]] = deque()
    try:
        for tag, batch in batches:
            under_way.append((tag, batch.size, pool.submit(_work, batch)))
            while len(under_way) > 3 * workers or sum(size for _, size, _ in under_way) > _MOST_UNDER_WAY:
                tag, _, future = under_way.popleft()
                yield tag, future.result()
        while under_way:
            tag, _, future = under_way.popleft()
            yield tag, future.result()
    except loky.BrokenProcessPool:
        raise UserError(
            "A process that tokenizes was killed, most likely for lack of memory. "
            "Run again with fewer --workers: finished shards are kept."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(encode: Callable[[Batch], Encoded], parent: int) -> None:
    global _encode
    _encode = encode
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):  # Sent to a whole job, these are for the parent to act on.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _work(batch: Batch) -> Encoded:
    # Every core has a process already, but one huge record would leave the others idle.
    os.environ["TOKENIZERS_PARALLELISM"] = "true" if batch.size > _HUGE else "false"
    return _encode(batch)
