"""What the planner needs to know of examples: sizes, never tokens."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Index:
    """A block of consecutive examples."""

    first: int  # The first one's number in the store.
    lengths: Integers
    splittable: NDArray[np.bool_]  # Documents.
    cut_offsets: Integers  # Example i owns cuts[cut_offsets[i] : cut_offsets[i + 1]].
    cuts: Integers  # The lengths to which a chat may be cut, or at which sentences end; rising.
    cut_targets: Integers  # The targets that it then holds.
    held: NDArray[np.bool_] | None = None  # Those that were marked as held out when the store was prepared.
    # Where each sequence begins that is not its example's first, counted through all the examples, end to end.
    breaks: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
