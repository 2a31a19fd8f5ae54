"""A rank's lines to micro-batches that share prefixes. A tree that is too large for one runs depth first.

Its trunk then runs by itself, and stays in memory while its branches run, each an ordinary micro-batch that reads the
trunk's keys and values. So memory follows the longest path, whatever the size of the tree.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise

import numpy as np

from padless.batching.assignment import BatchLayout
from padless.batching.prefix_tree import Trunk
from padless.batching.sharing import Sharing, Stems
from padless.data.store.index import Integers
from padless.planning.packing import pack
from padless.planning.prefixes import sort_by_prefix
from padless.planning.sequences import Sequences, places_in_runs

# Both are shares of --micro-tokens, which is larger where a pass costs more.
_PASS_COST = 1 / 16  # What one more forward and backward pass costs beside its tokens.
_SLACK = 1 / 16  # What other lines may add to the memory of one that has to run anyway.
_MOST_TRUNKS = 32  # Open at once.

Subtree = tuple[int, int]  # The start and stop of a run of sorted lines.


class Role(Enum):
    OPENS = "forward"  # Of a trunk.
    RUNS = "forward and backward"
    CLOSES = "backward"  # Of a trunk.


@dataclass(frozen=True)
class Pass:
    role: Role
    trunk: Trunk | None  # That it opens, reads or closes.
    lines: Integers | None = None  # That it runs.


def depth_first(stems: Stems, sequences: Sequences, sharing: Sharing, layout: BatchLayout) -> list[Pass] | None:
    """Return the passes that run these lines, or None if sharing their prefixes would not pay."""
    walk = _Walk(stems, sequences, sharing, layout)
    tokens = int(sequences.sizes.sum())
    saved = (tokens - walk.tree_tokens) * (1 - sharing.head_share)
    if saved <= sharing.least_saving * tokens:
        return None
    return walk.passes((0, len(sequences)), None, np.zeros(len(sequences), np.int64), depth=0)


class _Walk:
    """The lines in the order of a walk through their tree. Memory is counted in computed tokens."""

    def __init__(self, stems: Stems, sequences: Sequences, sharing: Sharing, layout: BatchLayout) -> None:
        order, common = sort_by_prefix(stems.ids, stems.lengths)
        self._order = order
        self._ids = stems.ids
        self._firsts = (stems.lengths.cumsum() - stems.lengths)[order]
        self._tokens = stems.tokens[order]
        self._common = sharing.paying(common, stems.longest[order])
        self._micro_tokens = layout.micro_tokens
        self._most_tokens = max(layout.micro_tokens, layout.longest, int(self._tokens.max()))
        self.tree_tokens = int((self._tokens - self._common).sum())
        # A line gathers the keys of its whole path or, if it adds no token, only the states at its targets.
        gathered = np.where(self._tokens > self._common, sequences.sizes[order], sequences.targets[order])
        self._unshared_memory = self._tokens + sharing.key_memory * gathered
        self._memory_ends = (self._unshared_memory - self._common).cumsum()

    def passes(self, tree: Subtree, trunk: Trunk | None, in_trunk: Integers, depth: int) -> list[Pass]:
        """Return the passes of the lines under a trunk. `in_trunk` says how many of each line's tokens it holds."""
        held = len(trunk.ids) if trunk else 0
        passes = []
        fitting = []
        left = self._branches(tree, in_trunk[tree[0] + 1 : tree[1]])[::-1]
        while left:
            branch = left.pop()
            start, stop = branch
            if self._fits(branch, int(in_trunk[start]), held):
                fitting.append(branch)
                continue
            may_open = in_trunk[start] == held and depth < _MOST_TRUNKS
            length, line = self._spine(branch) if may_open else (held, start)
            repeats = math.ceil(self._memory(branch, held) / self._room(held)) - 1
            if (length - held) * repeats <= _PASS_COST * self._micro_tokens:
                left += self._branches(branch, self._fork(branch))[::-1]
                continue
            inner = Trunk(self._ids[self._firsts[line] :][:length].copy(), trunk)
            in_trunk[start:stop] = self._common_with(line, length, branch)
            inner_passes = self.passes(branch, inner, in_trunk, depth + 1)
            in_trunk[start:stop] = held
            if len(inner_passes) == 1:  # The trunk and its one branch take the same memory in one pass.
                passes.append(Pass(Role.RUNS, trunk, inner_passes[0].lines))
            else:
                passes += [Pass(Role.OPENS, inner), *inner_passes, Pass(Role.CLOSES, inner)]
        return passes + [Pass(Role.RUNS, trunk, lines) for lines in self._packed(fitting, in_trunk, held)]

    def _branches(self, tree: Subtree, length: int | Integers) -> list[Subtree]:
        """Return the runs of lines that have more in common than a prefix of this length."""
        start, stop = tree
        edges = start + 1 + np.flatnonzero(self._common[start + 1 : stop] <= length)
        return list(pairwise([start, *edges.tolist(), stop]))

    def _fork(self, tree: Subtree) -> int:
        """Return the length of the prefix that all of two or more lines have."""
        return int(self._common[tree[0] + 1 : tree[1]].min())

    def _memory(self, tree: Subtree, known: int) -> float:
        """Return what the lines take, if their first `known` tokens are computed already."""
        start, stop = tree
        return float(self._unshared_memory[start] - known + self._memory_ends[stop - 1] - self._memory_ends[start])

    def _room(self, held: int) -> int:
        """Return what a micro-batch may take beside trunks of `held` tokens."""
        return max(math.ceil(_SLACK * self._micro_tokens), min(self._micro_tokens, self._most_tokens - held))

    def _fits(self, tree: Subtree, known: int, held: int) -> bool:
        start, stop = tree
        memory = self._memory(tree, known)
        if stop == start + 1 or memory <= self._room(held):
            return True
        return bool(memory <= self._unshared_memory[start:stop].max() - known + _SLACK * self._micro_tokens)

    def _spine(self, tree: Subtree) -> tuple[int, int]:
        """Return the length of the best trunk for a tree that does not fit, and a line that begins with it.

        It follows the largest branch while that does not fit either, and all that it passes by still does. So the
        turns of a long chat get one trunk, and not one each.
        """
        length = self._fork(tree)
        largest_passed = 0.0
        while True:
            *others, largest = sorted(self._branches(tree, length), key=lambda branch: self._memory(branch, length))
            if self._fits(largest, length, length):
                return length, tree[0]
            largest_passed = max(largest_passed, self._memory(others[-1], length))
            next_fork = self._fork(largest)
            if largest_passed > self._room(next_fork):
                return length, tree[0]
            tree = largest
            length = next_fork

    def _common_with(self, line: int, length: int, tree: Subtree) -> Integers:
        """Return how many tokens each of the tree's lines has in common with the first `length` of one of them."""
        start, stop = tree
        before = np.minimum.accumulate(self._common[start + 1 : line + 1][::-1])[::-1]
        after = np.minimum.accumulate(self._common[line + 1 : stop])
        return np.minimum(np.concatenate([before, [length], after]), length)

    def _packed(self, trees: list[Subtree], in_trunk: Integers, held: int) -> list[Integers]:
        """Return the lines of as few micro-batches as hold these trees, each one's longest first."""
        room = self._room(held)
        runs: list[Subtree] = []  # Neighbours that have more in common than the trunk holds are joined, while they fit.
        for start, stop in trees:
            known = int(in_trunk[start])
            continues = runs and runs[-1][1] == start and self._common[start] > known
            if continues and self._memory((runs[-1][0], stop), known) <= room:
                start = runs.pop()[0]
            runs.append((start, stop))
        if not runs:
            return []
        starts, stops = np.array(runs).T
        memory = np.ceil([self._memory(run, int(in_trunk[run[0]])) for run in runs]).astype(np.int64)
        batch_of_line = pack(memory.clip(max=room), room).repeat(stops - starts)
        lines = starts.repeat(stops - starts) + places_in_runs(stops - starts)
        order = np.lexsort([-self._tokens[lines], batch_of_line])
        return np.split(self._order[lines[order]], np.flatnonzero(np.diff(batch_of_line[order])) + 1)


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
