"""Errors in reading the data, raised on every rank, so that the run can still be saved."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from padless.batching.prefetcher import StepBatches
from padless.distributed.ranks import Ranks
from padless.errors import UserError, described

Item = TypeVar("Item")


class DataFailed(UserError):
    """The data cannot be read any further."""


def failing_together(steps: Iterable[StepBatches], ranks: Ranks, *, is_stream: bool) -> Iterable[StepBatches]:
    """Return the same steps, with their errors as `DataFailed` wherever all ranks can learn of them.

    A stream's ranks meet before each step. Those of a store do not, and would be waiting for gradients.
    """
    if ranks.size > 1 and not is_stream:
        return steps
    return _raised_on_all_ranks(steps, ranks)


def _raised_on_all_ranks(items: Iterable[Item], ranks: Ranks) -> Iterator[Item]:
    try:
        yield from items
    except DataFailed:
        raise
    except (UserError, OSError) as error:
        failure = DataFailed(described(error))
        ranks.all_gather_object(failure)  # In place of this rank's part of the step. The others raise it too.
        raise failure from None
