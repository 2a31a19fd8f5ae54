"""What stands in for a kernel that knows nothing of boundaries. Each is recognised by its parameters' names.

A convolution runs once, on all tokens, with a gap before each sequence. A scan runs on groups of rows of like length,
padded on the right, where it cannot reach a real token. Behind a shared prefix, a row begins with that prefix's state.
"""

import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.nn.mixers.boundaries import LONGEST_BLOCK, Boundaries, concatenated

Arguments = dict[str, Any]
Kernel = Callable[[Arguments], Any]
# Its last argument tells this call from a forward pass's others, for what trunks keep.
StandIn = Callable[[Kernel, Arguments, Boundaries, Hashable], Any]

_CONVOLUTION_BLOCK = 256


def _convolve(kernel: Kernel, arguments: Arguments, boundaries: Boundaries, name: Hashable) -> Tensor:
    """Return [1, channels, tokens]: the output of a causal depthwise convolution."""
    windows = boundaries.windows((arguments["weight"].shape[-1] - 1) * arguments.get("dilation", 1))
    own = arguments["hidden_states"].squeeze(0).T
    parts = boundaries.joined(name, own, windows.read, _CONVOLUTION_BLOCK)
    cells = torch.cat([*parts, own.new_zeros(1, own.shape[1])]).index_select(0, windows.token_of_cell)
    output = kernel(arguments | {"hidden_states": cells.T.unsqueeze(0)})
    return output.squeeze(0).T.contiguous().index_select(0, windows.cell_of_token).T.unsqueeze(0)


def _decline(*_: object) -> None:
    """Answer as transformers does without a kernel that fuses a whole mixer. The mixer then runs its parts."""


@dataclass(frozen=True)
class _Scan:
    """A recurrence, by the names that its kernels share."""

    by_token: tuple[str, ...]  # The arguments that have a value for each token,
    token_dim: int  # along this dimension, as the output has.
    first_state: str | None  # None if it takes none.
    wants_state: str  # The flag for which it returns its last state too.
    cpu_block: int  # A row's tokens at most. transformers' loop over them is then a few chunks, or tokens, long.
    always_returns_pair: bool = False

    def __call__(self, kernel: Kernel, arguments: Arguments, boundaries: Boundaries, name: Hashable) -> Any:
        is_cpu = arguments[self.by_token[0]].is_cpu
        block = self.cpu_block if is_cpu else LONGEST_BLOCK
        schedule = boundaries.schedule(block)
        groups = {}
        for key in self.by_token:
            if arguments.get(key) is not None:
                own = arguments[key].movedim(self.token_dim, 1).squeeze(0)
                flat = concatenated(boundaries.joined((name, key), own, schedule.read, block))
                groups[key] = schedule.groups.to_rows(flat)

        trunks = boundaries.trunks
        states: dict[int, Tensor] = {}

        def state(number: int) -> Tensor:
            return states[number] if number in states or trunks is None else trunks.kept((name, number))

        outputs = []
        for index, call in enumerate(schedule.calls):
            given: Arguments = arguments | {key: rows[index].movedim(1, self.token_dim) for key, rows in groups.items()}
            if is_cpu and "chunk_size" in given:
                given["chunk_size"] = _even_chunk(max(map(len, call.rows)), given["chunk_size"])
            first = torch.stack([state(row.origin).float() for row in call.rows]) if call.rows[0].origin else None
            output, last = self._run(kernel, given, first, wants_state=call.gives_states)
            outputs.append(output.movedim(self.token_dim, 1))
            if call.gives_states:
                states.update(zip((row.stop for row in call.rows), last.unbind(), strict=True))
        if trunks:
            for number in schedule.kept:
                trunks.keep((name, number), states[number])

        output = schedule.groups.to_flat(outputs)
        if len(schedule.read):
            output = output[len(schedule.read) :]
        output = output.unsqueeze(0).movedim(1, self.token_dim)
        return (output, None) if self.always_returns_pair else output

    def _run(self, kernel: Kernel, given: Arguments, first: Tensor | None, *, wants_state: bool) -> tuple[Tensor, Any]:
        """Return the output of one group, and its rows' last states if those are wanted."""
        given[self.wants_state] = wants_state
        if self.first_state:
            given[self.first_state] = first
        result = kernel(given)
        output, last = result if isinstance(result, tuple) else (result, None)
        if self.first_state or first is None:
            return output, last
        return _with_first_state(given, first, output, last)


def _with_first_state(given: Arguments, first: Tensor, output: Tensor, last: Tensor | None) -> tuple[Tensor, Any]:
    """Return a selective scan's results, had it begun with the state `first`. That only decays, and adds to them."""
    steps = given["dt"].float()  # [rows, channels, tokens]
    if given.get("delta_bias") is not None:
        steps = steps + given["delta_bias"].unsqueeze(-1)
    if given.get("delta_softplus"):
        steps = F.softplus(steps)
    decay = torch.exp(steps.cumsum(-1).unsqueeze(-1) * given["A"].unsqueeze(1))  # [rows, channels, tokens, state size]
    remains = decay * first.unsqueeze(2)
    addition = (remains * given["C"].mT.unsqueeze(1)).sum(-1)
    if given.get("z") is not None:
        addition = addition * F.silu(given["z"])
    return (output + addition).to(output.dtype), None if last is None else last + remains[:, :, -1]


def _even_chunk(width: int, largest: int) -> int:
    """Return the size of as few chunks as hold a row. A kernel pads each row to whole chunks, whatever their size."""
    return math.ceil(width / math.ceil(width / largest))


_DELTA_RULE = _Scan(("query", "key", "value", "g", "beta"), 1, "initial_state", "output_final_state", 256, True)
_STATE_SPACE_DUAL = _Scan(("hidden_states", "dt", "B", "C", "z"), 1, "initial_states", "return_final_states", 256)
_SELECTIVE_SCAN = _Scan(("hidden_states", "dt", "B", "C", "z"), 2, None, "return_last_state", 16)


def stand_in_for(parameters: Collection[str]) -> StandIn | None:
    """Return what stands in for a function with these parameters, or None if that is no kernel of a mixer."""
    names = set(parameters)
    if "conv1d_weight" in names:
        return _decline
    if {"hidden_states", "weight", "bias", "activation"} <= names and "conv_state" not in names:
        return _convolve
    for scan in (_DELTA_RULE, _STATE_SPACE_DUAL, _SELECTIVE_SCAN):
        if {*scan.by_token[:4], scan.wants_state} <= names:
            return scan
    return None
