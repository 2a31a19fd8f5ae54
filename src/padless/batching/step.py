"""One optimizer step's data, as one rank sees it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from padless.batching.assignment import BatchLayout, assign_micro_batches
from padless.batching.collate import Origin, collate
from padless.batching.micro_batch import MicroBatch
from padless.planning.host_batch import HostBatch
from padless.planning.mixture import Mixture
from padless.planning.sequences import Sequences

Value = TypeVar("Value")
_NONE = np.zeros(0, np.int64)


class AllGather(Protocol):
    """Takes this rank's value and returns every rank's."""

    def __call__(self, value: Value, /) -> list[Value]: ...


@dataclass(frozen=True)
class Step:
    """Iterating gives this rank's micro-batches. `tokens`, `targets` and `counts` are the whole step's."""

    host_batches: Sequence[tuple[HostBatch, Origin]]
    tokens: int
    count: Callable[[], dict[str, int]]  # Gives `counts`. It may ask the other ranks.
    layout: BatchLayout
    device: torch.device
    label_totals: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # In a mixture: tokens and epochs.
    stream_state: dict[str, Any] | None = None  # The place in a stream after this step.

    @cached_property
    def counts(self) -> dict[str, int]:
        """What each loss is divided by."""
        return self.count()

    @property
    def targets(self) -> int:
        return self.counts["loss"]

    def __len__(self) -> int:
        """The number of micro-batches, which is the same on every rank."""
        return len(self.host_batches)

    def __iter__(self) -> Iterator[MicroBatch]:
        return self.micro_batches(self.counts)

    def micro_batches(self, counts: Mapping[str, int]) -> Iterator[MicroBatch]:
        for host, origin in self.host_batches:
            yield collate(host, counts, self.layout, self.device, origin)


def read_step(
    mixture: Mixture,
    sequences: Sequences,
    layout: BatchLayout,
    device: torch.device,
    rank: int = 0,
    world_size: int = 1,
    all_gather: AllGather | None = None,
) -> Step:
    """Read this rank's part of the step that holds these sequences."""
    splitter = mixture.splitter
    store = mixture.store
    assigned = assign_micro_batches(sequences, layout, world_size)
    host_batches = []
    for part in assigned[rank]:
        origin = origin_of(part, store.place, mixture if mixture.labels else None)
        host_batches.append((splitter.read(store, part), origin))
    own_batches = [host for host, _ in host_batches]

    def count() -> dict[str, int]:
        planned = splitter.denominators(sequences)
        if planned:
            return planned
        own_counts = added(host.counts() for host in own_batches)
        if all_gather:
            return added(all_gather(own_counts))
        # A rank that can ask neither the plan nor the other ranks reads their micro-batches too.
        other_parts = (part for other in range(world_size) if other != rank for part in assigned[other])
        return added([own_counts, *(splitter.read(store, part).counts() for part in other_parts)])

    missing = max(map(len, assigned)) - len(host_batches)
    if missing:
        filler = splitter.read(store, sequences[:0]) if layout.rows else splitter.filler()
        host_batches += [(filler, filler_origin(mixture.labels))] * missing
    return Step(host_batches, int(sequences.sizes.sum()), count, layout, device)


def origin_of(sequences: Sequences, place: Callable[[int], str], mixture: Mixture | None = None) -> Origin:
    examples = sequences.for_each_sequence(sequences.examples)
    offsets = sequences.for_each_sequence(sequences.starts)
    if mixture is None:
        return Origin(examples, offsets, _NONE, (), place, sequences.rows)
    return Origin(examples, offsets, mixture.label_of(examples), mixture.labels, place, sequences.rows)


def filler_origin(label_names: Sequence[str] = ()) -> Origin:
    return Origin(_NONE, _NONE, _NONE, label_names, rows=_NONE)


def added(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Return the sum of the counts, name by name."""
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total)
