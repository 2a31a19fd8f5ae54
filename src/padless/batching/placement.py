"""This process's rank, as a `Loader` or a stream takes it."""

import torch.distributed as dist

from padless.errors import UserError
from padless.files import ranks


def place_among_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size. Each that is not given is the process group's, or else torchrun's."""
    has_group = dist.is_available() and dist.is_initialized()
    if rank is None:
        rank = dist.get_rank() if has_group else ranks.rank()
    if world_size is None:
        world_size = dist.get_world_size() if has_group else ranks.world_size()
    if not 0 <= rank < world_size:
        raise UserError(f"rank is {rank} and world_size {world_size}. Ranks are numbered from 0 to world_size - 1.")
    return rank, world_size
