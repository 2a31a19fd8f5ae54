"""A rank's lines to micro-batches that share prefixes. A tree that is too large for one runs depth first.

Its trunk then runs by itself, and stays in memory while its branches run, each an ordinary micro-batch that reads the
trunk's keys and values. So memory follows the longest path, whatever the size of the tree.
"""

import math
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

# These are shares of --micro-tokens, which is larger where a pass costs more.
_PASS_COST = 1 / 16  # What one more forward and backward pass costs beside its tokens.
_LEAST_ROOM = 1 / 4  # What the branches of a micro-batch may take, however long their trunk.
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


@dataclass(frozen=True)
class _Held:
    """The open trunks, as the lines under them see them."""

    trunk: Trunk | None  # The innermost.
    depth: int
    lines: Subtree
    common: Integers  # For each of those lines: how many of its first tokens the trunks hold.

    @property
    def tokens(self) -> int:
        return len(self.trunk.ids) if self.trunk else 0

    def known(self, line: int) -> int:
        return int(self.common[line - self.lines[0]])


def depth_first(stems: Stems, sequences: Sequences, sharing: Sharing, layout: BatchLayout) -> list[Pass] | None:
    """Return the passes that run these lines, or None if sharing their prefixes would not pay."""
    order, common = sort_by_prefix(stems.ids, stems.lengths)
    common = sharing.paying(common, stems.longest[order])
    repeated = np.concatenate([common, sequences.sizes - stems.tokens])  # Between the lines, and within them.
    saved = sharing.prefix_costs(repeated, layout.attention_par).sum()
    if saved <= sharing.least_saving * sharing.costs(sequences, layout.attention_par).sum():
        return None
    walk = _Walk(stems, sequences, order, common, sharing, layout)
    return walk.passes(_Held(None, 0, (0, len(order)), np.zeros_like(order)))


class _Walk:
    """The lines in the order of a walk through their tree. Memory is counted in tokens of an ordinary micro-batch."""

    def __init__(
        self,
        stems: Stems,
        sequences: Sequences,
        order: Integers,
        common: Integers,
        sharing: Sharing,
        layout: BatchLayout,
    ) -> None:
        self._order = order
        self._common = common
        self._ids = stems.ids
        self._firsts = (stems.lengths.cumsum() - stems.lengths)[order]
        self._tokens = stems.tokens[order]
        self._micro_tokens = layout.micro_tokens
        self._least_room = math.ceil(_LEAST_ROOM * layout.micro_tokens)
        self._most_tokens = max(layout.micro_tokens, layout.longest, int(self._tokens.max()))
        self._trunk_memory = sharing.trunk_memory
        gathered = np.where(self._tokens > common, sequences.sizes[order], 0)  # A line with no new token has no query.
        self._unshared_memory = self._tokens + sharing.key_memory * gathered
        self._memory_ends = (self._unshared_memory - common).cumsum()
        self._target_edges = np.append(0, sequences.targets[order].cumsum())

    def passes(self, held: _Held) -> list[Pass]:
        """Return the passes of the lines under these trunks."""
        room = self._room(held.tokens)
        passes = []
        fitting = []
        left = self._branches(held.lines, held.common[1:])[::-1]
        while left:
            branch = left.pop()
            if self._fits(branch, held.known(branch[0]), room):
                fitting.append(branch)
                continue
            inner = self._trunk_for(branch, held)
            if inner is None:
                left += self._branches(branch, self._fork(branch))[::-1]
                continue
            inner_passes = self.passes(inner)
            if len(inner_passes) == 1:  # A trunk and its one branch take no more memory in one pass.
                passes.append(Pass(Role.RUNS, held.trunk, inner_passes[0].lines))
            else:
                passes += [Pass(Role.OPENS, inner.trunk), *inner_passes, Pass(Role.CLOSES, inner.trunk)]
        return passes + [Pass(Role.RUNS, held.trunk, lines) for lines in self._packed(fitting, held)]

    def _branches(self, tree: Subtree, length: int | Integers) -> list[Subtree]:
        """Return the runs of lines that have more in common than a prefix of this length."""
        start, stop = tree
        edges = start + 1 + np.flatnonzero(self._common[start + 1 : stop] <= length)
        return list(pairwise([start, *edges.tolist(), stop]))

    def _fork(self, tree: Subtree) -> int:
        """Return the length of the prefix that all of two or more lines have."""
        return int(self._common[tree[0] + 1 : tree[1]].min())

    def _room(self, held_tokens: int) -> int:
        """Return what a micro-batch may take beside trunks of so many tokens."""
        left = int(self._most_tokens - self._trunk_memory * held_tokens)
        return max(self._least_room, min(self._micro_tokens, left))

    def _memory(self, tree: Subtree, known: int) -> float:
        """Return what the lines take, if their first `known` tokens are computed already."""
        start, stop = tree
        return float(self._unshared_memory[start] - known + self._memory_ends[stop - 1] - self._memory_ends[start])

    def _targets(self, tree: Subtree) -> int:
        return int(self._target_edges[tree[1]] - self._target_edges[tree[0]])

    def _load(self, tree: Subtree, known: int, room: int) -> float:
        """Return what the lines take of this room. Each target takes a row, so `micro_tokens` bounds those too."""
        return max(self._memory(tree, known), room * self._targets(tree) / self._micro_tokens)

    def _fits(self, tree: Subtree, known: int, room: int) -> bool:
        """Return whether the lines fit a micro-batch, or take little more than their longest, which has to run."""
        start, stop = tree
        if stop == start + 1 or self._load(tree, known, room) <= room:
            return True
        longest = float(self._unshared_memory[start:stop].max())
        return self._memory(tree, known) <= longest - known + self._least_room and self._targets(tree) <= longest

    def _trunk_for(self, tree: Subtree, held: _Held) -> _Held | None:
        """Return the open trunks with one more, for lines that do not fit a micro-batch; or None if none pays."""
        start, stop = tree
        if held.known(start) < held.tokens or held.depth == _MOST_TRUNKS:  # A trunk goes on from its parent's end.
            return None
        length, line = self._spine(tree)
        room = self._room(held.tokens)
        repeats = math.ceil(self._load(tree, held.tokens, room) / room) - 1
        if (length - held.tokens) * repeats <= _PASS_COST * self._micro_tokens:
            return None
        trunk = Trunk(self._ids[self._firsts[line] :][:length].copy(), held.trunk)
        before = np.minimum.accumulate(self._common[start + 1 : line + 1][::-1])[::-1]
        after = np.minimum.accumulate(self._common[line + 1 : stop])
        return _Held(trunk, held.depth + 1, tree, np.concatenate([before, [length], after]).clip(max=length))

    def _spine(self, tree: Subtree) -> tuple[int, int]:
        """Return the length of the best trunk for these lines, and a line that begins with it.

        It follows the largest branch while that does not fit either, and all that it passes by still does. So the
        turns of a long chat get one trunk, and not one each.
        """
        length = self._fork(tree)
        largest_passed = 0.0
        while True:
            *others, largest = sorted(self._branches(tree, length), key=lambda branch: self._memory(branch, length))
            if self._fits(largest, length, self._room(length)):
                return length, tree[0]
            largest_passed = max(largest_passed, self._memory(others[-1], length))
            next_fork = self._fork(largest)
            if largest_passed > self._room(next_fork) or max(map(self._targets, others)) > self._micro_tokens:
                return length, tree[0]
            tree = largest
            length = next_fork

    def _packed(self, trees: list[Subtree], held: _Held) -> list[Integers]:
        """Return the lines of as few micro-batches as hold these trees, each one's longest first."""
        room = self._room(held.tokens)
        runs: list[Subtree] = []  # Neighbours that have more in common than the trunks hold are joined, while they fit.
        for start, stop in trees:
            known = held.known(start)
            continues = runs and runs[-1][1] == start and self._common[start] > known
            if continues and self._load((runs[-1][0], stop), known, room) <= room:
                start = runs.pop()[0]
            runs.append((start, stop))
        if not runs:
            return []
        starts, stops = np.array(runs).T
        loads = np.ceil([self._load(run, held.known(run[0]), room) for run in runs]).astype(np.int64)
        batch_of_line = pack(loads.clip(max=room), room).repeat(stops - starts)
        lines = starts.repeat(stops - starts) + places_in_runs(stops - starts)
        order = np.lexsort([-self._tokens[lines], batch_of_line])
        return np.split(self._order[lines[order]], np.flatnonzero(np.diff(batch_of_line[order])) + 1)
