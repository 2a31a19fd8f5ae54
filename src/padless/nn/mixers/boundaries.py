"""Which token comes before which in a flat micro-batch, for layers that carry a state from each token to the next.

A *place* counts through the tokens of any open trunks, and then through the micro-batch's own. A state is named by
the number of places up to its token, so 0 stands for the empty state with which a sequence begins.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from padless.batching.micro_batch import on_device
from padless.data.store.index import Integers
from padless.nn.attention.metadata import AttentionMetadata, Groups, like_lengths
from padless.nn.trunks import TrunkTensors
from padless.planning.sequences import places_in_runs

# A trunk keeps its tensors in blocks, and a scan's state at the end of each. The probe shortens them.
LONGEST_BLOCK = 2048


@dataclass(frozen=True)
class Windows:
    """The tokens as one row, in which each sequence follows the tokens that its convolution reaches back to."""

    read: Integers  # The places of the trunks' tokens among them.
    token_of_cell: Tensor  # Counted through those, the micro-batch's own, and one of zeros.
    cell_of_token: Tensor


@dataclass(frozen=True)
class Piece:
    """Consecutive places, which one row of a scan goes through."""

    start: int
    stop: int
    origin: int  # The state that it begins with.

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Call:
    """One call of a scan's kernel. Either all of its rows begin with the empty state, or none does."""

    rows: list[Piece]
    gives_states: bool  # The rows then have one length, since padding would change their last states.


@dataclass(frozen=True)
class Schedule:
    read: Integers  # The places of the trunks' tokens that are scanned again, from a kept state to a fork.
    calls: list[Call]  # Each state is made before it is needed.
    groups: Groups  # Of those tokens and then the micro-batch's own, one for each call.
    kept: list[int]  # The states that a trunk keeps, if this micro-batch opens one.


class Boundaries:
    """It is made once for a forward pass, and handed to every layer."""

    def __init__(self, metadata: AttentionMetadata, trunks: TrunkTensors | None) -> None:
        self.trunks = trunks
        self.kernel_calls = 0
        self._device = metadata.cu_seqlens.device
        self._lengths = metadata.lengths
        self._paths = metadata.paths
        self._opens = trunks is not None and trunks.written is not None  # The trunk is then the first sequence.
        self._trunk_sizes = np.array(trunks.read_sizes if trunks else [], np.int64)
        self._held = int(self._trunk_sizes.sum())
        self._windows: dict[int, Windows] = {}
        self._schedules: dict[int, Schedule] = {}

    def windows(self, reach: int) -> Windows:
        """Return the layout for a convolution that reads `reach` tokens before each."""
        if reach not in self._windows:
            self._windows[reach] = self._make_windows(reach)
        return self._windows[reach]

    def schedule(self, block: int) -> Schedule:
        """Return the calls of a scan, which on a CPU goes through at most `block` tokens in a row."""
        if block not in self._schedules:
            self._schedules[block] = self._make_schedule(min(block, LONGEST_BLOCK))
        return self._schedules[block]

    def joined(self, name: Hashable, own: Tensor, read: Integers, block: int) -> list[Tensor]:
        """Return the trunks' rows of this name at the sorted places `read`, and then `own`. All are [tokens, ...].

        Trunks keep them in blocks, so that a branch leaves gradients only in those that it reads.
        """
        if self.trunks is None:
            return [own]
        block = min(block, LONGEST_BLOCK)
        if self._opens:
            for number, rows in enumerate(own[: self._lengths[0]].split(block)):
                self.trunks.keep((name, self._held + number * block), rows)
        starts = self._block_starts(read, block)
        parts = []
        for start in np.unique(starts).tolist():
            indices = on_device(read[starts == start] - start, self._device)
            parts.append(self.trunks.kept((name, start)).index_select(0, indices).to(own.dtype))
        return [*parts, own]

    def _block_starts(self, places: Integers, block: int) -> Integers:
        """Return where the blocks that hold these places of the trunks begin."""
        firsts = self._trunk_sizes.cumsum() - self._trunk_sizes
        return places - (places - firsts[np.searchsorted(firsts, places, "right") - 1]) % block

    def _places_before(self, count: int) -> Integers:
        """Return [sequences, count]: the places of the tokens before each one's first, or -1 where there is none."""
        if self._paths is None:
            return np.full((len(self._lengths), count), -1)
        path_starts = self._paths.lengths.cumsum() - self._paths.lengths
        positions = (self._paths.lengths - self._lengths)[:, None] + np.arange(-count, 0)
        return np.where(positions < 0, -1, self._paths.places[path_starts[:, None] + positions.clip(0)])

    def _make_windows(self, reach: int) -> Windows:
        before = self._places_before(reach)
        read = np.unique(before[(before >= 0) & (before < self._held)])
        own_places = self._held + np.arange(self._lengths.sum())
        is_own = places_in_runs(self._lengths + reach) >= reach
        places = np.empty(len(is_own), np.int64)
        places[is_own] = own_places
        places[~is_own] = before.ravel()
        present = np.concatenate([read, own_places])
        tokens = np.where(places < 0, len(present), np.searchsorted(present, places))
        return Windows(read, on_device(tokens, self._device), on_device(np.flatnonzero(is_own), self._device))

    def _make_schedule(self, block: int) -> Schedule:
        origins = self._places_before(1)[:, 0] + 1
        pieces = self._pieces_of_trunks(origins, block)
        read = np.array([place for piece in pieces for place in range(piece.start, piece.stop)], np.int64)
        pieces += self._own_pieces(origins, block)
        trunk_end = self._held + self._lengths[0] if self._opens else 0
        kept = [piece.stop for piece in pieces if self._held < piece.stop <= trunk_end]
        calls = self._calls(pieces, needed={*kept, *(piece.origin for piece in pieces)})
        numbers = {piece: number for number, piece in enumerate(pieces)}
        order = np.array([numbers[piece] for call in calls for piece in call.rows])
        lengths = np.array([len(piece) for piece in pieces])
        return Schedule(read, calls, Groups(lengths, [len(call.rows) for call in calls], self._device, order), kept)

    def _pieces_of_trunks(self, origins: Integers, block: int) -> list[Piece]:
        """Return the pieces that lead to the forks inside the trunks' blocks, where no state was kept."""
        forks = np.setdiff1d(origins[origins < self._held], self._trunk_sizes.cumsum())
        pieces: list[Piece] = []
        for fork, start in zip(forks.tolist(), self._block_starts(forks, block).tolist(), strict=True):
            if start < fork:
                start = max(start, pieces[-1].stop if pieces else 0)
                pieces.append(Piece(start, fork, origin=start))
        return pieces

    def _own_pieces(self, origins: Integers, block: int) -> list[Piece]:
        """Return the sequences, cut at every fork."""
        stops = self._held + self._lengths.cumsum()
        cuts = {*stops.tolist(), *origins[origins > self._held].tolist()}
        # The backward pass of transformers' own scans takes time with the square of a row's length.
        if self._opens or self._device.type == "cpu":
            for start, stop in zip((stops - self._lengths).tolist(), stops.tolist(), strict=True):
                cuts.update(range(start + block, stop, block))
        first_origins = dict(zip((stops - self._lengths).tolist(), origins.tolist(), strict=True))
        pieces = []
        start = self._held
        for stop in sorted(cuts):
            pieces.append(Piece(start, stop, first_origins.get(start, start)))
            start = stop
        return pieces

    def _calls(self, pieces: list[Piece], needed: set[int]) -> list[Call]:
        """Return calls for the pieces whose last states are `needed`, level by level, and then for all others."""
        levels: dict[int, int] = {}
        for piece in pieces:
            levels[piece.stop] = levels.get(piece.origin, 0) + 1

        def kind(piece: Piece) -> tuple[int, bool, int]:
            return levels[piece.stop], piece.origin > 0, len(piece)

        inner = sorted((piece for piece in pieces if piece.stop in needed), key=kind)
        calls = [Call(list(rows), gives_states=True) for _, rows in groupby(inner, kind)]
        leaves = sorted((piece for piece in pieces if piece.stop not in needed), key=len, reverse=True)
        for continues in (False, True):
            left = [piece for piece in leaves if (piece.origin > 0) == continues]
            for size in like_lengths(np.array([len(piece) for piece in left]), self._device):
                calls.append(Call(left[:size], gives_states=False))
                left = left[size:]
        return calls


def concatenated(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
