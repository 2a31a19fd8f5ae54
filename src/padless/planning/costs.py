"""The tokens that a run's sequences would take in a trainer that pads."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from padless.data.store.index import Integers
from padless.planning.sequences import Sequences
from padless.planning.splitter import Splitter

MOST_SEQUENCES, MOST_STEPS = 2_000_000, 20_000
GROUPED_BATCHES = 50  # That transformers' length grouping sorts at a time.


@dataclass(frozen=True)
class Costs:
    batch: int
    padless: int
    padding: int  # To the longest of each batch.
    length_grouping: int
    padded_to_limit: int
    is_estimate: bool  # Scaled up from the first steps.


def costs(step: Callable[[int], Sequences], numbers: range, batch: int, splitter: Splitter) -> Costs:
    """Of the steps with these numbers, in their order. Each side of a pair is padded by itself."""
    steps, seen = list[Sequences](), 0
    for number in numbers[:MOST_STEPS]:
        steps.append(step(number))
        if (seen := seen + len(steps[-1])) > MOST_SEQUENCES:
            break
    sequences, scale = Sequences.join(steps), len(numbers) / len(steps)
    sides = splitter.padded_lengths(sequences)
    grouped = np.lexsort([-sequences.sizes, np.arange(len(sequences)) // (GROUPED_BATCHES * batch)])
    totals = (
        sides.sum(),
        _padded(sides, batch),
        _padded(sides[:, grouped], batch),
        sides.size * splitter.settings.max_length,
    )
    padless, padding, grouping, to_limit = (round(int(total) * scale) for total in totals)
    return Costs(batch, padless, padding, grouping, to_limit, scale > 1)


def _padded(sides: Integers, batch: int) -> int:
    firsts = np.arange(0, sides.shape[1], batch)
    return int((np.maximum.reduceat(sides, firsts, axis=1) * np.diff(firsts, append=sides.shape[1])).sum())
