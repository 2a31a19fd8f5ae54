"""The probe's sequences as a tree, run depth first: a trunk, and a micro-batch of branches that fork again."""

from dataclasses import replace

import numpy as np

from padless.batching.assignment import BatchLayout
from padless.batching.planned_batch import PlannedBatch, opening
from padless.batching.prefix_tree import PrefixTree, Trunk
from padless.batching.sharing import Sharing
from padless.models.packed import PackedModel
from padless.models.probing.measure import Measurement, in_batches
from padless.planning.host_batch import HostBatch

_ALWAYS = Sharing(least_prefix=1)


def with_common_prefixes(sequences: HostBatch) -> HostBatch:
    """Return the sequences with the first half of each taken from the first, which is the longest."""
    ids = sequences.ids.copy()
    for first, length in zip(sequences.lengths.cumsum() - sequences.lengths, sequences.lengths, strict=True):
        ids[first : first + _half(length)] = ids[: _half(length)]
    return HostBatch.shifted(ids, np.ones(len(ids), bool), sequences.lengths)


def as_tree(packed: PackedModel, sequences: HostBatch, layout: BatchLayout) -> Measurement:
    """Measure the model on sequences from `with_common_prefixes`."""
    trunk = Trunk(sequences.ids[: _half(sequences.lengths.min())])
    blank = PlannedBatch(HostBatch.filler())
    branches = PlannedBatch(sequences, tree=PrefixTree.of(sequences, _ALWAYS, trunk))
    batches = [opening(trunk, blank, _ALWAYS), branches, replace(blank, closes=trunk)]
    return in_batches(packed, batches, sequences.counts(), layout)


def _half(length: int) -> int:
    return (length + 1) // 2
