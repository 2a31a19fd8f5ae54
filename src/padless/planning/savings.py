"""What computing a common prefix once saves a run, and what grouping or larger steps would add, from samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from padless.config import defaults
from padless.config.options import PlanOptions
from padless.planning.mixture import Mixture
from padless.planning.prefixes import sort_by_prefix
from padless.planning.sequences import Sequences

SAMPLED_TOKENS = 2**22  # Of the steps that are read.
SAMPLED_FROM_STEPS = 2_000  # Later steps may lie in other windows, each of which would have to be planned.
GROUPED_TOKENS = 2**25  # Of the data that is grouped on trial.
WORTH_GROUPING = 1.5  # Times fewer tokens. Less does not make up for steps that are less random.
LARGER_STEP = 8  # Times the next power of two.


@dataclass(frozen=True)
class Savings:
    tokens: int  # In the sampled steps,
    tree_tokens: int  # and in the tree of each.
    steps: int
    is_estimate: bool  # The run has more than was sampled.
    grouped_ratio: float | None = None  # The `ratio` with --group-by-prefix, if the run is without it.
    larger_step: tuple[int, float] | None = None  # A --step-tokens that would save much more, and its `ratio`.

    @property
    def ratio(self) -> float:
        return self.tokens / self.tree_tokens

    @property
    def suggests_grouping(self) -> bool:
        return (self.grouped_ratio or 0) >= WORTH_GROUPING * self.ratio

    def to_json(self) -> dict[str, Any]:
        """Return it as `padless inspect --json` prints it."""
        return {
            "tokens": self.tokens,
            "tree_tokens": self.tree_tokens,
            "ratio": self.ratio,
            "steps": self.steps,
            "is_estimate": self.is_estimate,
            "grouped_ratio": self.grouped_ratio,
            "suggests_grouping": self.suggests_grouping,
            "larger_step": self.larger_step and dict(zip(("step_tokens", "ratio"), self.larger_step, strict=True)),
        }


def savings(mixture: Mixture, step: Callable[[int], Sequences], numbers: range, step_tokens: int) -> Savings:
    """Return the savings in the steps with these numbers, of which some are read, evenly spaced."""
    candidates = numbers[:SAMPLED_FROM_STEPS]
    sampled = candidates[:: -(-len(candidates) * step_tokens // SAMPLED_TOKENS)]
    tokens = 0
    shared = 0
    is_estimate = len(sampled) < len(numbers)
    for number in sampled:
        sequences = step(number)
        most = int(np.searchsorted(sequences.sizes.cumsum(), 2 * SAMPLED_TOKENS)) + 1
        is_estimate |= most < len(sequences)
        host = mixture.splitter.read(mixture.store, sequences[:most])
        _, common = sort_by_prefix(host.ids, host.lengths)
        tokens += len(host.ids)
        shared += int(common.sum())
    return Savings(tokens, tokens - shared, len(sampled), is_estimate)


def grouped_ratio(mixture: Mixture, options: PlanOptions, seed: int, *, is_step_given: bool) -> float:
    """Return the ratio that a run with these options would have with --group-by-prefix. Large data is cut short."""
    share = GROUPED_TOKENS / sum(part.data.selection.tally.tokens_planned for part in mixture.parts)
    parts = []
    for part in mixture.parts:
        selection = part.data.selection.beginning(share)
        parts.append(replace(part, data=replace(part.data, selection=selection)))
    mixture = Mixture(parts)
    options = replace(options, group_by_prefix=True)
    if not is_step_given:
        options = mixture.with_room_for_groups(options)
    return _ratio(mixture, options, seed)


def larger_step(mixture: Mixture, options: PlanOptions, seed: int, ratio: float) -> tuple[int, float] | None:
    """Return a --step-tokens that would save much more, and its ratio. On small data, a default step has few chats."""
    step_tokens = LARGER_STEP * 2 ** (options.step_tokens or 0).bit_length()
    if not options.step_tokens or step_tokens > defaults.CHAT_STEP_TOKENS:
        return None
    larger_ratio = _ratio(mixture, replace(options, step_tokens=step_tokens), seed)
    return (step_tokens, larger_ratio) if larger_ratio >= WORTH_GROUPING * ratio else None


def _ratio(mixture: Mixture, options: PlanOptions, seed: int) -> float:
    plan = mixture.plan(options, seed, is_trial=True)
    numbers = range(plan.epoch_steps or SAMPLED_FROM_STEPS)
    return savings(mixture, plan.step, numbers, plan.step_tokens).ratio
