"""Which of a store's examples are held out. The first copy of an example decides for all its copies.

Likewise the first call of a trace decides for all its calls, since a later one holds an earlier one's response.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.data.store.index import Integers
from padless.data.store.shards import NO_DIGESTS, Digests
from padless.data.store.store import Store
from padless.errors import UserError
from padless.planning.draws import Purpose, order

_NO_KEYS: Integers = np.zeros(0, np.int64)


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
        if self.share and (self.store.ledger.repeats or len(self._first_calls)):
            return is_among(self.store.column("digest", block), self.digests)
        return self._drawn(block)

    @cached_property
    def digests(self) -> Digests:
        """The digests of the held-out examples, sorted."""
        blocks = range(self.store.blocks if self.share else 0)
        by_block = [NO_DIGESTS]
        for block in blocks:
            is_held = self._drawn(block) | is_among(self.store.column("trace", block), self.traces)
            by_block.append(self.store.column("digest", block)[is_held])
        return np.unique(np.concatenate(by_block))

    @cached_property
    def traces(self) -> Integers:
        """The keys of the held-out traces, sorted."""
        blocks = range(self.store.blocks if self.share and len(self._first_calls) else 0)
        by_block = [self.store.column("trace", block)[self._drawn(block)] for block in blocks]
        return np.setdiff1d(np.concatenate([_NO_KEYS, *by_block]), [0])

    @cached_property
    def _first_calls(self) -> Integers:
        """The number of the first example of each trace, sorted."""
        keys = [_NO_KEYS]
        examples = [_NO_KEYS]
        for block in range(self.store.blocks):
            traces = self.store.column("trace", block)
            calls = np.flatnonzero(traces)
            distinct, firsts = np.unique(traces[calls], return_index=True)
            keys.append(distinct)
            examples.append(self.store.examples_in(block).start + calls[firsts])
        _, firsts = np.unique(np.concatenate(keys), return_index=True)
        return np.sort(np.concatenate(examples)[firsts])

    def _deciding(self, block: int) -> NDArray[np.bool_]:
        """Return, for each example of the block, whether it is neither a later copy nor a later call."""
        is_first = ~self.store.repeats(block)
        if len(self._first_calls):
            examples = self.store.examples_in(block)
            is_first_call = is_among(np.arange(examples.start, examples.stop), self._first_calls)
            is_first &= is_first_call | (self.store.column("trace", block) == 0)
        return is_first

    def _drawn(self, block: int) -> NDArray[np.bool_]:
        """Return, for each example of the block, whether it is a first copy that is held out."""
        examples = self.store.examples_in(block)
        drawn = np.zeros(len(examples), bool)
        if not self.share:
            return drawn
        is_first = self._deciding(block)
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
        counts = [np.count_nonzero(self._deciding(block)) for block in range(self.store.blocks)]
        return np.cumsum([0, *counts]).tolist()


@dataclass(frozen=True)
class Untrained:
    """What some source of a mixture holds out, and so none may train. All arrays are sorted."""

    digests: Digests = field(default_factory=NO_DIGESTS.copy)
    origins: Digests = field(default_factory=NO_DIGESTS.copy)  # Of records that two sources write in two ways.
    traces: Integers = field(default_factory=_NO_KEYS.copy)

    @staticmethod
    def of(hold_outs: Sequence[HoldOut]) -> "Untrained":
        digests = [NO_DIGESTS]
        origins = [NO_DIGESTS]
        traces = [_NO_KEYS]
        for hold_out in hold_outs:
            store = hold_out.store
            others = [other.store.manifest for other in hold_outs if other is not hold_out]
            if not others or not hold_out.share:
                continue
            if store.manifest.format == 1:  # Runs on such stores keep their split.
                continue
            digests.append(hold_out.digests)
            traces.append(hold_out.traces)
            files = set(store.manifest.files)
            if any(other.digest != store.manifest.digest and not files.isdisjoint(other.files) for other in others):
                origins += [store.origins(block)[hold_out.held(block)] for block in range(store.blocks)]
        return Untrained(
            digests=np.unique(np.concatenate(digests)),
            origins=np.unique(np.concatenate(origins)),
            traces=np.unique(np.concatenate(traces)),
        )

    def covers(self, store: Store, block: int) -> NDArray[np.bool_]:
        """Return, for each example of the block, whether it is one of these."""
        is_covered = np.zeros(len(store.examples_in(block)), bool)
        if len(self.digests):
            is_covered |= is_among(store.column("digest", block), self.digests)
        if len(self.origins):
            is_covered |= is_among(store.origins(block), self.origins)
        if len(self.traces):
            is_covered |= is_among(store.column("trace", block), self.traces)
        return is_covered


def is_among(keys: NDArray[Any], known: NDArray[Any]) -> NDArray[np.bool_]:
    """Return, for each of `keys`, whether it is in `known`, which is sorted."""
    if not len(known):
        return np.zeros(len(keys), bool)
    return known[np.searchsorted(known, keys) % len(known)] == keys
