"""The processes of a run, and what they tell each other."""

import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _abort_process_group

from padless.distributed.clock import Clock
from padless.errors import UserError, cause, described
from padless.files.ranks import world_size

TIMEOUT = timedelta(minutes=30)  # For what all ranks do together.
# For a rank that prepares, loads or uploads. Its death closes its sockets, and so is seen.
PATIENCE = timedelta(days=7)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Team:
    """Ranks that talk on the host, apart from the devices' collectives. Each thread needs a team of its own."""

    rank: int = 0
    size: int = 1
    group: Any = None
    clock: Clock = field(default_factory=Clock)

    def run_on_all_ranks(self, act: Callable[[], Result]) -> list[Result]:
        """Every rank's result. What the user can mend on one rank is raised on all."""
        if self.size == 1:
            return [act()]
        outcomes: list[Any] = [None] * self.size
        try:
            ours: Any = act()
        except (UserError, OSError) as error:
            ours = error if isinstance(error, UserError) else UserError(described(error))
        with self.clock.during("ranks"):
            dist.all_gather_object(outcomes, ours, self.group)
        if failure := next((outcome for outcome in outcomes if isinstance(outcome, UserError)), None):
            raise failure
        return outcomes

    def all_gather_object(self, ours: Result) -> list[Result]:
        return self.run_on_all_ranks(lambda: ours)

    def run_on_rank_zero(self, act: Callable[[], Result]) -> Result:
        """Done by rank 0 for all."""
        return self.run_on_all_ranks(act if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]


@dataclass(frozen=True)
class Ranks(Team):
    saving: Team = field(default_factory=Team)
    _votes: list[tuple[Any, Tensor]] = field(default_factory=list)

    def all_reduce(self, values: Tensor) -> Tensor:
        """In place, on the device."""
        if self.size > 1:
            with self.clock.during("ranks"):
                dist.all_reduce(values)
        return values

    def vote(self, values: list[int]) -> list[int]:
        """The largest of each that any rank gave in the vote before this one, so that no rank waits for another."""
        if self.size == 1:
            return values
        ballot = torch.tensor(values)
        self._votes.append((dist.all_reduce(ballot, dist.ReduceOp.MAX, self.group, async_op=True), ballot))
        if len(self._votes) == 1:
            return [0] * len(values)
        work, counted = self._votes.pop(0)
        with self.clock.during("ranks"):
            work.wait(TIMEOUT)
        return counted.tolist()


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """This process among those that `torchrun` started, or alone. It leaves no process group of its own behind."""
    if world_size() == 1:
        yield Ranks()
        return
    try:
        with ExitStack() as groups:
            if not dist.is_initialized():
                _init_process_group(device)
                groups.enter_context(_ending(dist.group.WORLD))
            main = groups.enter_context(_ending(dist.new_group(backend="gloo", timeout=PATIENCE)))
            saving = groups.enter_context(_ending(dist.new_group(backend="gloo", timeout=PATIENCE)))
            rank = dist.get_rank()
            size = dist.get_world_size()
            ranks = Ranks(rank, size, main, saving=Team(rank, size, saving))
            yield ranks
            ranks.run_on_all_ranks(lambda: None)
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise UserError(
            f"Another rank has stopped, or cannot be reached ({cause(error)}). See its log; the same command resumes."
        ) from None


@cache
def _rendezvous(_address: str | None, _port: str | None) -> tuple[dist.Store, int, int]:
    """Meet once in a process. A second meeting could reach rank 0's first server just as that closes."""
    return next(dist.rendezvous("env://", timeout=TIMEOUT))


def _init_process_group(device: torch.device) -> None:
    store, rank, size = _rendezvous(os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"))
    store = dist.PrefixStore(_fresh_prefix(store, rank, size), store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    excepthook = sys.excepthook  # torch wraps it in one that prints the rank.
    dist.init_process_group(backend, timeout=TIMEOUT, store=store, rank=rank, world_size=size)
    sys.excepthook = excepthook


@contextmanager
def _ending(group: Any) -> Iterator[Any]:
    """Yields the group and then destroys it. After an error it is aborted, since the other ranks may never join in."""
    try:
        yield group
    except BaseException:
        _abort_process_group(group)
        raise
    dist.destroy_process_group(group)


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """A name that only this attempt's ranks know.

    torchrun keeps its store when it restarts the workers, so without one they would read the addresses of the dead.
    """
    ours, deadline = secrets.token_hex(), time.monotonic() + TIMEOUT.total_seconds()
    if rank:
        store.set(f"padless/asks/{rank}", ours)
        store.add((prefix := store.get(f"padless/told/{ours}").decode()) + "/arrived", 1)
        return prefix
    while store.add(f"{ours}/arrived", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistError("not every rank has started")
        asks = store.multi_get([f"padless/asks/{other}" for other in range(1, size)])
        store.multi_set([f"padless/told/{ask.decode()}" for ask in asks], [ours] * len(asks))
        time.sleep(0.02)
    return ours
