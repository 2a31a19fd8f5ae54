"""This process's rank, as a `Loader` or a stream takes it, and what it asks of the others."""

from typing import TypeVar

import torch.distributed as dist

from padless.errors import UserError
from padless.files import ranks

Value = TypeVar("Value")


def place_among_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size. Each that is not given is the process group's, or else torchrun's."""
    has_group = _has_group()
    if rank is None:
        rank = dist.get_rank() if has_group else ranks.rank()
    if world_size is None:
        world_size = dist.get_world_size() if has_group else ranks.world_size()
    if not 0 <= rank < world_size:
        raise UserError(f"rank is {rank} and world_size {world_size}. Ranks are numbered from 0 to world_size - 1.")
    return rank, world_size


def is_process_group(rank: int, world_size: int) -> bool:
    """Return whether this process is that rank of a process group of that size."""
    return _has_group() and (dist.get_rank(), dist.get_world_size()) == (rank, world_size)


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def all_gather_object(value: Value, /) -> list[Value]:
    """Return the value of each rank of the user's process group or, without one, this one's."""
    if not _has_group():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
