"""The tokens that a run's sequences would take in a trainer that pads."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from padless.data.store.index import Integers
from padless.planning.sequences import Sequences
from padless.planning.splitter import Splitter

MOST_SEQUENCES = 2_000_000
MOST_STEPS = 20_000
GROUPED_BATCHES = 50  # That transformers' length grouping sorts at a time.


@dataclass(frozen=True)
class Costs:
    batch: int
    padless: int
    padding: int  # To the longest of each batch.
    length_grouping: int
    padded_to_limit: int
    is_estimate: bool  # Scaled up from the first steps.

    def to_json(self) -> dict[str, int | bool]:
        """Return it as `padless inspect --json` prints it."""
        return {
            "batch": self.batch,
            "padless": self.padless,
            "padding": self.padding,
            "length_grouping": self.length_grouping,
            "padded_to_limit": self.padded_to_limit,
            "is_estimate": self.is_estimate,
        }


def costs(step: Callable[[int], Sequences], numbers: range, batch: int, splitter: Splitter) -> Costs:
    """Return the costs of the steps with these numbers, in their order. A source and its target are padded apart."""
    steps = []
    seen = 0
    for number in numbers[:MOST_STEPS]:
        steps.append(step(number))
        seen += len(steps[-1])
        if seen > MOST_SEQUENCES:
            break
    scale = len(numbers) / len(steps)
    sequences = Sequences.join(steps)
    sides = splitter.padded_lengths(sequences)
    rows = np.ones_like(sequences.sizes) if sequences.group_sizes is None else sequences.group_sizes
    megabatches = np.arange(len(sequences)) // (GROUPED_BATCHES * batch)
    grouped = np.lexsort([-sequences.longest, megabatches])
    return Costs(
        batch=batch,
        padless=round(int(sequences.sizes.sum()) * scale),
        padding=round(_padded(sides, rows, batch) * scale),
        length_grouping=round(_padded(sides[:, grouped], rows[grouped], batch) * scale),
        padded_to_limit=round(len(sides) * int(rows.sum()) * splitter.settings.max_length * scale),
        is_estimate=scale > 1,
    )


def _padded(sides: Integers, rows: Integers, batch: int) -> int:
    """Return the tokens of `sides`, [sides, lines], once each batch is padded to its longest. A line has `rows`."""
    firsts = np.arange(0, sides.shape[1], batch)
    widths = np.maximum.reduceat(sides, firsts, axis=1)
    heights = np.add.reduceat(rows, firsts)
    return int((widths * heights).sum())
