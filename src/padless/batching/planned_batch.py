"""A rank's part of a step, read and cut into micro-batches, but still on the host."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from padless.batching.assignment import BatchLayout, micro_batches
from padless.batching.collate import Origin, collate
from padless.batching.depth_first import Pass, Role, depth_first
from padless.batching.micro_batch import MicroBatch
from padless.batching.prefix_tree import PrefixTree, Trunk
from padless.batching.sharing import Sharing, Stems
from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Integers
from padless.planning.host_batch import HostBatch
from padless.planning.sequences import Sequences, places_in_runs


@dataclass(frozen=True)
class PlannedBatch:
    host: HostBatch
    origin: Origin | None = None
    tree: PrefixTree | None = None
    opens: Trunk | None = None
    closes: Trunk | None = None

    @property
    def role(self) -> Role:
        if self.opens:
            return Role.OPENS
        return Role.CLOSES if self.closes else Role.RUNS

    @property
    def tokens_saved(self) -> int:
        """Its sequences' tokens less those that it computes. A trunk has no sequence, so its figure is negative."""
        if self.tree is None:
            return 0
        return (0 if self.opens else len(self.host.ids)) - int(self.tree.lengths.sum())

    def collated(self, counts: Mapping[str, int], layout: BatchLayout, device: torch.device) -> MicroBatch:
        batch = collate(self.host, counts, layout, device, self.origin, tree=self.tree)
        return batch if self.role is Role.RUNS else replace(batch, opens=self.opens, closes=self.closes)


def opening(trunk: Trunk, filler: PlannedBatch, sharing: Sharing) -> PlannedBatch:
    """Return the micro-batch that computes a trunk. To a task it is a filler, with no sequence and no target."""
    labels = np.full(len(trunk.ids), NO_LABEL)
    host = replace(filler.host, lengths=np.array([len(trunk.ids)]), ids=trunk.ids, labels=labels)
    return replace(filler, host=host, tree=PrefixTree.of(host, sharing, trunk.parent), opens=trunk)


def plan_batches(
    host: HostBatch,
    sequences: Sequences,
    layout: BatchLayout,
    origin_of: Callable[[Sequences], Origin],
    filler: PlannedBatch,
) -> list[PlannedBatch]:
    """Return the micro-batches of a rank's lines, whose tokens are in `host`."""
    group_sizes = np.ones_like(sequences.sizes) if sequences.group_sizes is None else sequences.group_sizes
    leaders = group_sizes.cumsum() - group_sizes

    def tokens_of(lines: Integers) -> HostBatch:
        return host[leaders[lines].repeat(group_sizes[lines]) + places_in_runs(group_sizes[lines])]

    def unshared(lines: Integers) -> list[PlannedBatch]:
        parts = (lines[part] for part in micro_batches(sequences[lines], layout))
        return [PlannedBatch(tokens_of(part), origin_of(sequences[part])) for part in parts]

    every_line = np.arange(len(sequences))
    sharing = layout.sharing
    if sharing is None:
        return unshared(every_line)
    # Beyond the barrier a sequence's first tokens have other activations than they have in a short one.
    is_short = np.maximum.reduceat(host.lengths, leaders) <= (layout.barrier or np.inf)
    short = every_line[is_short]
    stems = Stems.of(host if is_short.all() else tokens_of(short), sequences[short], sharing)
    passes = depth_first(stems, sequences[short], sharing, layout) if len(short) else None
    if passes is None:
        return unshared(every_line)

    def planned(step: Pass) -> PlannedBatch:
        if step.lines is None:
            assert step.trunk
            is_opening = step.role is Role.OPENS
            return opening(step.trunk, filler, sharing) if is_opening else replace(filler, closes=step.trunk)
        lines = short[step.lines]
        tokens = tokens_of(lines)
        tree = PrefixTree.of(tokens, sharing, step.trunk)
        return PlannedBatch(tokens, origin_of(sequences[lines]), tree if tree.shares else None)

    return unshared(every_line[~is_short]) + [planned(step) for step in passes]


def common_roles(roles_of_ranks: Collection[tuple[Role, ...]]) -> list[Role]:
    """Return roles that hold each rank's in their order, trunks nested as they are, so that all can run in step.

    DDP needs as many passes on each rank, and FSDP the same order of forward and backward ones.
    """
    stacks = [list(reversed(roles)) for roles in set(roles_of_ranks)]
    openers: list[list[list[Role]]] = []  # For each open trunk, the ranks for which it is no filler.
    common = []
    while any(stacks):
        if openers and all(stack[-1] is Role.CLOSES for stack in openers[-1]):
            role = Role.CLOSES
            takers = openers.pop()
        else:
            role = Role.OPENS if any(stack[-1:] == [Role.OPENS] for stack in stacks) else Role.RUNS
            takers = [stack for stack in stacks if stack[-1:] == [role]]
        if role is Role.OPENS:
            openers.append(takers)
        for stack in takers:
            stack.pop()
        common.append(role)
    return common


def with_fillers(own: Sequence[PlannedBatch], roles: Iterable[Role], filler: PlannedBatch) -> list[PlannedBatch]:
    """Return a rank's micro-batches with fillers among them, so that they have the `common_roles` of all ranks."""
    left = list(reversed(own))
    batches = []
    closings: list[PlannedBatch | None] = []  # For each open trunk, if it is a filler.
    for role in roles:
        closing = closings.pop() if role is Role.CLOSES else None
        if closing:
            batches.append(closing)
        elif left and left[-1].role is role:
            batches.append(left.pop())
            if role is Role.OPENS:
                closings.append(None)
        elif role is Role.OPENS:
            trunk = Trunk(filler.host.ids)
            batches.append(replace(filler, opens=trunk))
            closings.append(replace(filler, closes=trunk))
        else:
            batches.append(filler)
    return batches
