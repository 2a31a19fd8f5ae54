"""How a rank whose memory runs out frees the others, which wait for it in a collective."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import product

import torch
import torch.distributed as dist

from padless.distributed.clock import Clock
from padless.models.weights import is_out_of_memory

POLL_SECONDS = 0.5


class RanOut(Exception):
    """Raised on every rank. From then on, only the team that saves can talk."""

    def __init__(self, rank: int) -> None:
        self.rank = rank  # The first whose memory ran out.


class Alarm:
    """The rank that fails says so in the store, where a thread of each rank looks. Those then break the groups.

    A broken collective raises an error or, on a GPU, lets what is queued behind it run on garbage. So ranks leave a
    watched block only together, and no group is broken until every device has done all that came before the block.
    """

    def __init__(self, own: dist.ProcessGroup, main: dist.ProcessGroup, clock: Clock, device: torch.device) -> None:
        """`own` is a host group for this alone, and `main` is that of the main thread."""
        self.groups = {main}  # Those to break: all in which the main thread may be waiting, or a thread that it needs.
        self.has_sounded = False
        self._own = own
        self._main = main
        self._clock = clock
        self._store = own.get_group_store()
        self._on_gpu = device.type == "cuda"
        self._blocks = 0
        self._newest: tuple[str, torch.cuda.Event | None] = ("none", None)  # The block's key, and where it began.
        self._is_closed = threading.Event()
        # A new thread would reach for the first GPU, whichever is this rank's.
        start = partial(torch.cuda.set_device, torch.cuda.current_device()) if self._on_gpu else None
        self._thread = ThreadPoolExecutor(1, "padless-alarm", start)
        self._watch = self._thread.submit(self._break_when_told)

    def close(self) -> None:
        self._is_closed.set()
        self._thread.shutdown()

    @contextmanager
    def watching(self, agreed: type[Exception]) -> Iterator[None]:
        """Raise `RanOut` if any rank's memory runs out in the block, which all enter and which must change no weight.

        `agreed` is an error that all ranks raise at one place, without waiting for each other.
        """
        self._blocks += 1
        key = f"padless/ran-out/{self._blocks}"
        self._newest = (key, torch.cuda.current_stream().record_event() if self._on_gpu else None)
        try:
            try:
                yield
            except agreed:
                self._meet()
                raise
            self._meet()
        except Exception as error:
            if is_out_of_memory(error):
                self._store.compare_set(key, "", str(self._own.rank()))
            elif not self.has_sounded:
                raise
            self._watch.result()
            raise RanOut(int(self._store.get(key))) from None

    def _meet(self) -> None:
        """Only the hosts meet, while any GPUs work on what is queued."""
        with self._clock.during("ranks"):
            dist.barrier(self._main)

    def _break_when_told(self) -> None:
        while not self._is_closed.wait(POLL_SECONDS):
            key, beginning = self._newest
            if not self._store.check([key]):
                continue
            self.has_sounded = True
            if beginning:
                beginning.synchronize()
            dist.barrier(self._own)
            # All at once: NCCL's abort of one group can wait for a kernel of another.
            with ThreadPoolExecutor(len(self.groups)) as threads:
                list(threads.map(_break, self.groups))
            return


def _break(group: dist.ProcessGroup) -> None:
    """Make this rank's collectives in the group end, and later ones fail.

    gloo ignores `abort`, but closes all its connections when a wait times out. It has a set of them for each network
    interface, chosen by the tag, and a wait on one that the other side has closed already fails without that effect.
    """
    group.abort()
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1
    others = [rank for rank in range(group.size()) if rank != group.rank()]
    for backend in map(group._get_backend, group._device_types):
        if isinstance(backend, dist.ProcessGroupGloo):
            for other, tag in product(others, range(interfaces)):
                with suppress(RuntimeError):
                    waiting = backend.recv([torch.empty(1)], other, tag)  # type: ignore[attr-defined]
                    waiting.wait(timedelta(milliseconds=1))
