"""Which of a store's examples are held out. The first copy of an example decides for all its copies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from padless.data.store.shards import NO_DIGESTS, Digests
from padless.data.store.store import Store
from padless.errors import UserError
from padless.planning.draws import Purpose, order


class HoldOut:
    """The examples that the store marks, if it marks any, or else `share` of its distinct examples."""

    def __init__(self, store: Store, share: float = 0) -> None:
        is_settled = store.hold_out or "demonstrations" in store.manifest.key["options"]
        if share and share != store.hold_out and is_settled:
            raise UserError(
                f"{store.folder}: its hold-out was settled when it was made. Prepare it with --hold-out {share}."
            )
        self.store = store
        self.share = store.hold_out or share

    def held(self, block: int) -> NDArray[np.bool_]:
        """Return, for each example of the block, whether it is held out."""
        if self.share and self.store.ledger.repeats:
            return is_among(self.store.column("digest", block), self.digests)
        return self._drawn(block)

    @cached_property
    def digests(self) -> Digests:
        """The digests of the held-out examples, sorted."""
        blocks = range(self.store.blocks if self.share else 0)
        by_block = [self.store.column("digest", block)[self._drawn(block)] for block in blocks]
        return np.unique(np.concatenate([NO_DIGESTS, *by_block]))

    def _drawn(self, block: int) -> NDArray[np.bool_]:
        """Return, for each example of the block, whether it is a first copy that is held out."""
        examples = self.store.examples_in(block)
        drawn = np.zeros(len(examples), bool)
        if not self.share:
            return drawn
        is_first = ~self.store.repeats(block)
        if self.store.hold_out:
            return is_first & (self.store.column("held", block) > 0)
        # Rounded, since 0.07 * 100 is a little over 7. The seed plays no part: runs that differ in it can be compared.
        before, after = (math.ceil(round(self.share * count, 6)) for count in self._distinct[block : block + 2])
        firsts = np.flatnonzero(is_first)
        drawn[firsts[order(Purpose.HOLD_OUT, examples.start + firsts)[: after - before]]] = True
        return drawn

    @cached_property
    def _distinct(self) -> list[int]:
        """The number of distinct examples before each block, and in all."""
        counts = [np.count_nonzero(~self.store.repeats(block)) for block in range(self.store.blocks)]
        return np.cumsum([0, *counts]).tolist()


@dataclass(frozen=True)
class Untrained:
    """What some source of a mixture holds out, and so none may train. Both arrays are sorted."""

    digests: Digests = field(default_factory=NO_DIGESTS.copy)
    origins: Digests = field(default_factory=NO_DIGESTS.copy)  # Of records that two sources write in two ways.

    @staticmethod
    def of(hold_outs: Sequence[HoldOut]) -> "Untrained":
        digests = [NO_DIGESTS]
        origins = [NO_DIGESTS]
        for hold_out in hold_outs:
            store = hold_out.store
            others = [other.store.manifest for other in hold_outs if other is not hold_out]
            if not others or not hold_out.share:
                continue
            if store.manifest.format == 1:  # Runs on such stores keep their split.
                continue
            digests.append(hold_out.digests)
            files = set(store.manifest.files)
            if any(other.digest != store.manifest.digest and not files.isdisjoint(other.files) for other in others):
                origins += [store.origins(block)[hold_out.held(block)] for block in range(store.blocks)]
        return Untrained(np.unique(np.concatenate(digests)), np.unique(np.concatenate(origins)))

    def covers(self, store: Store, block: int) -> NDArray[np.bool_]:
        """Return, for each example of the block, whether it is one of these."""
        is_covered = np.zeros(len(store.examples_in(block)), bool)
        if len(self.digests):
            is_covered |= is_among(store.column("digest", block), self.digests)
        if len(self.origins):
            is_covered |= is_among(store.origins(block), self.origins)
        return is_covered


def is_among(digests: Digests, known: Digests) -> NDArray[np.bool_]:
    """Return, for each of `digests`, whether it is in `known`, which is sorted."""
    if not len(known):
        return np.zeros(len(digests), bool)
    return known[np.searchsorted(known, digests) % len(known)] == digests
