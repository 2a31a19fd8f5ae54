"""The cost model of prefix sharing, and the part of each planned line that can be shared with other lines."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from padless.data.store.index import Integers
from padless.planning.host_batch import HostBatch
from padless.planning.prefixes import common_lengths
from padless.planning.sequences import Sequences, places_in_runs

# Reading the keys of a path that lies elsewhere costs a small model about a fiftieth of computing its tokens.
_KEYS_PER_TOKEN = 50


@dataclass(frozen=True)
class Sharing:
    """Where a prefix is worth sharing, and what that takes. The defaults are for a model that is not known."""

    head_share: float = 0.2  # Of the arithmetic on a target. The vocabulary head runs for each example's own.
    # Each over the memory of a token of an ordinary micro-batch:
    key_memory: float = 0.1  # Of a gathered key and its value.
    trunk_memory: float = 1.1  # Of an open trunk's token, with the gradients of its keys and values.
    least_prefix: int = 8  # A shorter one saves less than its calls cost.
    least_saving: float = 0.01  # Of a rank's arithmetic. With less, like lengths are better kept together.

    def paying(self, common: Integers, lengths: Integers) -> Integers:
        """Return the `common` prefixes of sequences of these `lengths`, with 0 for those that do not pay."""
        return np.where(common >= self.least_prefix + lengths // _KEYS_PER_TOKEN, common, 0)

    def prefix_costs(self, lengths: Integers, attention_par: float) -> NDArray[np.float64]:
        """Return the arithmetic of the first tokens of sequences, without the head. A lone target's is 1."""
        return lengths * (1 - self.head_share + lengths / attention_par)

    def costs(self, sequences: Sequences, attention_par: float) -> NDArray[np.float64]:
        """Return the arithmetic of each line, if it shares nothing."""
        return self.prefix_costs(sequences.sizes, attention_par) + self.head_share * sequences.targets


@dataclass(frozen=True)
class Stems:
    """What all the sequences of a line begin with, for each line. A lone sequence is its own stem."""

    ids: Integers  # End to end.
    lengths: Integers
    tokens: Integers  # The most that the line takes to compute, with its stem once.
    longest: Integers  # Of its sequences.

    @staticmethod
    def of(host: HostBatch, sequences: Sequences, sharing: Sharing) -> "Stems":
        """`host` has the tokens of these lines."""
        group_sizes = sequences.group_sizes
        if group_sizes is None:
            return Stems(host.ids, host.lengths, host.lengths, host.lengths)
        firsts = host.lengths.cumsum() - host.lengths
        leaders = group_sizes.cumsum() - group_sizes
        members = np.arange(len(host.lengths))
        common = common_lengths(host.ids, firsts, host.lengths, leaders.repeat(group_sizes), members)
        longest = np.maximum.reduceat(host.lengths, leaders)
        lengths = sharing.paying(np.minimum.reduceat(common, leaders), longest)
        ids = host.ids[firsts[leaders].repeat(lengths) + places_in_runs(lengths)]
        return Stems(ids, lengths, sequences.sizes - (group_sizes - 1) * lengths, longest)
