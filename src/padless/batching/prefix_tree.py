"""A micro-batch's sequences as a tree, in which a token that several begin with is computed once."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from padless.batching.sharing import Sharing
from padless.data.store.index import Integers
from padless.planning.host_batch import HostBatch
from padless.planning.prefixes import common_lengths, sort_by_prefix
from padless.planning.sequences import places_in_runs


class Trunk:
    """A prefix that several micro-batches share. One opens it, these branches read it, and one closes it.

    It is no dataclass, because FSDP would look inside one, and take the tensors of `states` for a model's inputs.
    """

    def __init__(self, ids: Integers, parent: "Trunk | None" = None) -> None:
        self.ids = ids  # From the sequences' first token, so with the parent's.
        self.parent = parent
        self.size = len(ids) - (len(parent.ids) if parent else 0)
        self.states: dict[object, Any] = {}  # What each model keeps of it while it is open.


@dataclass(frozen=True)
class PrefixTree:
    """A *suffix* is what a sequence adds to the tree, and its *path* is the whole sequence.

    A *place* counts through the trunk's tokens, and then through the suffixes end to end.
    """

    trunk: Trunk | None
    places: Integers  # Of each token of the sequences.
    firsts: Integers  # [suffixes] Where its sequence begins among those tokens.
    offsets: Integers  # [suffixes] The tokens of its path that lie before it.
    lengths: Integers  # [suffixes]

    @staticmethod
    def of(host: HostBatch, sharing: Sharing, trunk: Trunk | None = None) -> "PrefixTree":
        order, common = sort_by_prefix(host.ids, host.lengths)
        firsts = (host.lengths.cumsum() - host.lengths)[order]
        lengths = host.lengths[order]
        in_trunk = _common_with(trunk.ids, host)[order] if trunk else np.zeros_like(lengths)
        offsets = np.maximum(sharing.paying(common, lengths), in_trunk)
        if (offsets == lengths).all():  # A model cannot run on no token, so it computes some of the trunk's again.
            offsets[0] = in_trunk[0] = max(0, lengths[0] - 2)

        places = np.empty_like(host.ids)
        next_place = len(trunk.ids) if trunk else 0
        path = places[:0]
        for first, length, offset, held in np.stack([firsts, lengths, offsets, in_trunk], 1).tolist():
            prefix = np.arange(offset) if offset == held else path[:offset]
            path = places[first : first + length]
            path[:offset] = prefix
            path[offset:] = np.arange(next_place, next_place + length - offset)
            next_place += length - offset
        has_suffix = offsets < lengths
        return PrefixTree(trunk, places, firsts[has_suffix], offsets[has_suffix], (lengths - offsets)[has_suffix])

    @property
    def trunk_tokens(self) -> int:
        return len(self.trunk.ids) if self.trunk else 0

    @property
    def shares(self) -> bool:
        """Whether any key is read from elsewhere. If none is, the sequences may as well lie end to end."""
        return self.trunk is not None or len(self.places) > int(self.lengths.sum())

    def suffix_tokens(self) -> Integers:
        """Return the tokens that are computed, as indices among those of the sequences."""
        return (self.firsts + self.offsets).repeat(self.lengths) + places_in_runs(self.lengths)

    def path_places(self) -> Integers:
        """Return the places of each suffix's path, end to end: the keys that its queries see."""
        path_lengths = self.offsets + self.lengths
        return self.places[self.firsts.repeat(path_lengths) + places_in_runs(path_lengths)]


def _common_with(prefix: Integers, host: HostBatch) -> Integers:
    """Return how many of each sequence's first tokens are those of `prefix`."""
    lengths = np.append(host.lengths, len(prefix))
    numbers = np.arange(len(host.lengths))
    ids = np.concatenate([host.ids, prefix])
    return common_lengths(ids, lengths.cumsum() - lengths, lengths, numbers, np.full_like(numbers, len(numbers)))
