"""The processes of a run, and what they tell each other."""

import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _abort_process_group

from padless.batching.step import AllGather
from padless.distributed.alarm import Alarm
from padless.distributed.clock import Clock
from padless.errors import UserError, cause, described
from padless.files.ranks import world_size
from padless.nn.context_parallel import ALONE, ContextGroup

TIMEOUT = timedelta(minutes=30)  # For what all ranks do together.
# For a rank that prepares, loads or uploads. Its death closes its sockets, and so is seen.
PATIENCE = timedelta(days=7)

Result = TypeVar("Result")


class DataParallel(NamedTuple):
    """A rank's place among those that get different micro-batches. A context-parallel group counts as one of them."""

    rank: int
    size: int
    all_gather: AllGather


@dataclass(frozen=True)
class Team:
    """Ranks that talk on the host, apart from the devices' collectives. Each thread needs a team of its own."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None
    clock: Clock = field(default_factory=Clock)

    def run_on_all_ranks(self, function: Callable[[], Result]) -> list[Result]:
        """Return every rank's result. An error that the user can mend is raised on all, whichever rank meets it."""
        if self.size == 1:
            return [function()]
        outcomes: list[Any] = [None] * self.size
        own_outcome: Result | UserError
        try:
            own_outcome = function()
        except UserError as error:
            own_outcome = error
        except OSError as error:
            own_outcome = UserError(described(error))
        with self.clock.during("ranks"):
            dist.all_gather_object(outcomes, own_outcome, self.group)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
        return outcomes

    def all_gather_object(self, value: Result) -> list[Result]:
        """Return every rank's value."""
        return self.run_on_all_ranks(lambda: value)

    def run_on_rank_zero(self, function: Callable[[], Result]) -> Result:
        """Return rank 0's result on all ranks. The others do not call the function."""
        return self.run_on_all_ranks(function if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]

    def data_parallel(self, context_size: int) -> DataParallel:
        """Return this rank's place, where groups of so many neighbours get the same micro-batches."""

        def all_gather(value: Result, /) -> list[Result]:
            return self.all_gather_object(value)[::context_size]

        return DataParallel(self.rank // context_size, self.size // context_size, all_gather)


@dataclass(frozen=True)
class Ranks(Team):
    """The main thread's team, which also has the devices' collectives."""

    saving: Team = field(default_factory=Team)  # For the thread that writes checkpoints.
    reading: Team = field(default_factory=Team)  # For the thread that reads the steps ahead.
    context: ContextGroup = ALONE  # The ranks that share each of this rank's micro-batches,
    context_team: Team = field(default_factory=Team)  # and the same on the host.
    alarm: Alarm | None = None  # Of several ranks.
    _votes: list[tuple[dist.Work, Tensor]] = field(default_factory=list)

    @property
    def are_parted(self) -> bool:
        """Whether a lack of memory has broken every team but `saving`, and the devices' collectives."""
        return self.alarm is not None and self.alarm.has_sounded

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the values summed over the ranks, in place and on the device."""
        if self.size > 1:
            with self.clock.during("ranks"):
                dist.all_reduce(values)
        return values

    def vote(self, values: list[int]) -> list[int]:
        """Return the largest of each value that any rank gave in the previous vote, so that no rank waits here."""
        if self.size == 1:
            return values
        ballot = torch.tensor(values)
        pending = dist.all_reduce(ballot, dist.ReduceOp.MAX, self.group, async_op=True)
        self._votes.append((pending, ballot))
        if len(self._votes) == 1:
            return [0] * len(values)
        work, counted = self._votes.pop(0)
        with self.clock.during("ranks"):
            work.wait(TIMEOUT)
        return counted.tolist()


@contextmanager
def joined(device: torch.device, context_size: int = 1) -> Iterator[Ranks]:
    """Yield this process among those that `torchrun` started, or alone. No process group of its own is left behind."""
    check_context_size(context_size, world_size())
    if world_size() == 1:
        yield Ranks()
        return
    try:
        with ExitStack() as groups:
            if not dist.is_initialized():
                _init_process_group(device)
                groups.enter_context(_destroyed_after(dist.group.WORLD))
            main, saving, reading, watching = (
                groups.enter_context(_destroyed_after(dist.new_group(backend="gloo", timeout=PATIENCE)))
                for _ in range(4)
            )
            rank = dist.get_rank()
            size = dist.get_world_size()
            ranks = Ranks(rank, size, main, saving=Team(rank, size, saving), reading=Team(rank, size, reading))
            if context_size > 1:
                ranks = _in_context_groups(ranks, context_size, groups)
            others = [dist.group.WORLD, reading, ranks.context.group, ranks.context_team.group]
            alarm = groups.enter_context(closing(Alarm(watching, main, ranks.clock, device)))
            alarm.groups.update(group for group in others if group is not None)
            yield replace(ranks, alarm=alarm)
            ranks.run_on_all_ranks(lambda: None)  # A barrier.
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise UserError(
            f"Another rank has stopped, or cannot be reached ({cause(error)}). See its log; the same command resumes."
        ) from None


def check_context_size(size: int, ranks: int) -> None:
    """Refuse a size of context-parallel groups that does not divide the ranks."""
    if ranks == 1 and size > 1:
        raise UserError(
            f"--context-parallel {size} needs as many ranks, and this is one process. "
            f"Start it with `torchrun --nproc-per-node {size} -m padless`, or leave the flag out."
        )
    if ranks % size:
        divisors = " or ".join(str(number) for number in range(2, ranks + 1) if ranks % number == 0)
        raise UserError(f"--context-parallel is {size}, which does not divide the {ranks} ranks. Give {divisors}.")


def _in_context_groups(ranks: Ranks, size: int, groups: ExitStack) -> Ranks:
    """Return the ranks in groups of neighbours, which are on one machine if they can be. `groups` destroys those."""
    members = [list(range(first, first + size)) for first in range(0, ranks.size, size)]
    on_device, _ = dist.new_subgroups_by_enumeration(members, TIMEOUT)
    groups.enter_context(_destroyed_after(on_device))
    on_host, _ = dist.new_subgroups_by_enumeration(members, PATIENCE, "gloo")
    groups.enter_context(_destroyed_after(on_host))
    rank = ranks.rank % size
    context = ContextGroup(rank, size, on_device, waiting=partial(ranks.clock.during, "ranks"))
    return replace(ranks, context=context, context_team=Team(rank, size, on_host, ranks.clock))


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
def _destroyed_after(group: Any) -> Iterator[dist.ProcessGroup]:
    """Yield the group and then destroy it. After an error it is aborted, since the other ranks may never join in."""
    try:
        yield group
    except BaseException:
        _abort_process_group(group)
        raise
    dist.destroy_process_group(group)


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """Return a name that only this attempt's ranks know.

    torchrun keeps its store when it restarts the workers, so without one they would read the addresses of the dead.
    """
    nonce = secrets.token_hex()
    if rank != 0:
        store.set(f"padless/asks/{rank}", nonce)
        prefix = store.get(f"padless/told/{nonce}").decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix
    # Rank 0's nonce is the prefix. It goes on answering, since what it reads at first may be a dead rank's.
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    while store.add(f"{nonce}/arrived", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistError("not every rank has started")
        asks = store.multi_get([f"padless/asks/{other}" for other in range(1, size)])
        answers = [f"padless/told/{ask.decode()}" for ask in asks]
        store.multi_set(answers, [nonce] * len(answers))  # type: ignore[attr-defined]
        time.sleep(0.02)
    return nonce
