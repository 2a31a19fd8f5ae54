"""One optimizer step's data, as one rank sees it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from padless.batching.assignment import BatchLayout, assign_micro_batches, assign_to_ranks
from padless.batching.collate import Origin
from padless.batching.depth_first import Role
from padless.batching.families import Sketch, assign_families
from padless.batching.micro_batch import MicroBatch
from padless.batching.planned_batch import PlannedBatch, common_roles, plan_batches, with_fillers
from padless.batching.sharing import Stems
from padless.planning.mixture import Mixture
from padless.planning.sequences import Sequences

Value = TypeVar("Value")
_NONE = np.zeros(0, np.int64)


class AllGather(Protocol):
    """Takes this rank's value and returns every rank's."""

    def __call__(self, value: Value, /) -> list[Value]: ...


@dataclass(frozen=True)
class RankReport:
    """What a rank tells the others of its micro-batches."""

    roles: tuple[Role, ...]
    counts: Mapping[str, int]
    tokens_saved: int = 0

    @staticmethod
    def of(batches: Sequence[PlannedBatch]) -> "RankReport":
        counts = added(batch.host.counts() for batch in batches)
        return RankReport(tuple(batch.role for batch in batches), counts, sum(batch.tokens_saved for batch in batches))

    @staticmethod
    def joined(reports: Sequence["RankReport"]) -> "RankReport":
        """Return the report of these ranks' micro-batches, one rank's after another's."""
        roles = tuple(role for report in reports for role in report.roles)
        return RankReport(roles, added(each.counts for each in reports), sum(each.tokens_saved for each in reports))


@dataclass(frozen=True)
class Step:
    """Iterating gives this rank's micro-batches. The tokens, `targets` and `counts` are the whole step's."""

    batches: Sequence[PlannedBatch]
    tokens: int
    computed_tokens: int  # With each shared prefix once.
    counts: dict[str, int]  # What each loss is divided by.
    layout: BatchLayout
    device: torch.device
    label_totals: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # In a mixture: tokens and epochs.
    stream_state: dict[str, Any] | None = None  # The place in a stream after this step.
    speed_up: float | None = None  # That its ranks have over one, where they share prefixes.
    counterparts: "Step | None" = None  # What `Splitter.counterparts` makes of it.

    @staticmethod
    def of(
        own: Sequence[PlannedBatch],
        reports: Sequence[RankReport],
        filler: PlannedBatch,
        tokens: int,
        layout: BatchLayout,
        device: torch.device,
    ) -> "Step":
        """Return the step in which this rank has its `own` micro-batches. `reports` are every rank's."""
        batches = with_fillers(own, common_roles([report.roles for report in reports]), filler)
        computed_tokens = tokens - sum(report.tokens_saved for report in reports)
        return Step(batches, tokens, computed_tokens, added(report.counts for report in reports), layout, device)

    @property
    def targets(self) -> int:
        return self.counts["loss"]

    def __len__(self) -> int:
        """The number of micro-batches, which is the same on every rank."""
        return len(self.batches)

    def __iter__(self) -> Iterator[MicroBatch]:
        for batch in self.batches:
            yield batch.collated(self.counts, self.layout, self.device)


def read_step(
    mixture: Mixture,
    sequences: Sequences,
    layout: BatchLayout,
    device: torch.device,
    rank: int = 0,
    world_size: int = 1,
    all_gather: AllGather | None = None,
) -> Step:
    """Read this rank's part of the step that holds these sequences.

    Where the plan cannot tell what the other ranks have, they are asked through `all_gather`, on the calling thread.
    Without one, their parts are read too.
    """
    place = (rank, world_size, all_gather)
    step = _read_lines(mixture, sequences, layout, device, *place)
    counterparts = mixture.splitter.counterparts(sequences)
    if counterparts is None:
        return step
    return replace(step, counterparts=_read_lines(mixture, counterparts, layout, device, *place))


def _read_lines(
    mixture: Mixture,
    sequences: Sequences,
    layout: BatchLayout,
    device: torch.device,
    rank: int,
    world_size: int,
    all_gather: AllGather | None,
) -> Step:
    reader = _Reader(mixture, sequences, layout)
    tokens = int(sequences.sizes.sum())

    def of_ranks(function: Callable[[int], Value]) -> list[Value]:
        return all_gather(function(rank)) if all_gather else [function(owner) for owner in range(world_size)]

    def agreed(batches_of: Callable[[int], list[PlannedBatch]]) -> Step:
        own = batches_of(rank)
        reports = of_ranks(lambda owner: RankReport.of(own if owner == rank else batches_of(owner)))
        return Step.of(own, reports, reader.filler, tokens, layout, device)

    if layout.sharing:
        shares = assign_to_ranks(sequences, layout, world_size)
        speed_up = None
        if world_size > 1:
            sketches = of_ranks(lambda owner: reader.sketch(sequences[shares[owner]]))
            shares, speed_up = assign_families(sequences, shares, sketches, layout)
        return replace(agreed(lambda owner: reader.shared_batches(sequences[shares[owner]])), speed_up=speed_up)

    assigned = assign_micro_batches(sequences, layout, world_size)
    counts = mixture.splitter.denominators(sequences)
    if not counts:
        return agreed(lambda owner: reader.batches(assigned[owner]))
    report = RankReport((Role.RUNS,) * max(map(len, assigned)), counts)
    return Step.of(reader.batches(assigned[rank]), [report], reader.filler, tokens, layout, device)


class _Reader:
    """From lines of a step to their tokens."""

    def __init__(self, mixture: Mixture, sequences: Sequences, layout: BatchLayout) -> None:
        self._layout = layout
        self._read = partial(mixture.splitter.read, mixture.store)
        self._origin = partial(origin_of, place=mixture.store.place, mixture=mixture if mixture.labels else None)
        blank = self._read(sequences[:0]) if layout.rows else mixture.splitter.filler()
        self.filler = PlannedBatch(blank, filler_origin(mixture.labels))

    def batches(self, parts: Iterable[Sequences]) -> list[PlannedBatch]:
        return [PlannedBatch(self._read(part), self._origin(part)) for part in parts]

    def shared_batches(self, share: Sequences) -> list[PlannedBatch]:
        return plan_batches(self._read(share), share, self._layout, self._origin, self.filler) if len(share) else []

    def sketch(self, share: Sequences) -> Sketch:
        assert self._layout.sharing
        return Sketch.of(Stems.of(self._read(share), share, self._layout.sharing)) if len(share) else Sketch()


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
