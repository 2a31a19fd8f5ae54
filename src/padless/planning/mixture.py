"""Several sources as one. A step takes the next stretch of each, so shares hold and none repeats early."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from padless.config.options import PlanOptions
from padless.data.store.index import Integers
from padless.data.store.shards import Shard
from padless.errors import UserError, warn
from padless.planning.account import Data
from padless.planning.host_batch import Readable
from padless.planning.plan import Passes, Plan, Unit
from padless.planning.sequences import Sequences


@dataclass(frozen=True)
class Part:
    data: Data
    name: str = ""
    label: str = ""
    share: float | None = None
    repeats: float | None = None  # One pass, if it has no share either.

    @property
    def passes(self) -> Fraction:
        """In an epoch. 0 for a part whose share decides."""
        return Fraction(0 if self.share else str(self.repeats or 1))


class Mixture:
    """Numbers the examples of all its parts, one part after another, and reads them."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self.firsts = parts, np.cumsum([0, *(len(part.data.store) for part in parts)])
        self._edges = self.firsts.tolist()
        self.labels = list(dict.fromkeys(part.label for part in parts if part.label))
        self.splitter, self.longest = (
            parts[0].data.selection.splitter,
            max(part.data.selection.longest for part in parts),
        )
        self.largest = max(part.data.selection.largest for part in parts)
        for part in parts:
            for name in ("vocabulary", "task"):
                if part.data.store.manifest.key[name] != parts[0].data.store.manifest.key[name]:
                    raise UserError(f"Source {part.name}: has another {name} than {parts[0].name}. Prepare both alike.")

    @property
    def store(self) -> Readable:
        """What its examples are read from."""
        return self.parts[0].data.store if len(self.parts) == 1 else self

    def part_of(self, examples: Integers) -> Integers:
        return np.searchsorted(self.firsts, examples, "right") - 1

    def label_of(self, examples: Integers) -> Integers:
        return np.array([self.labels.index(part.label) for part in self.parts])[self.part_of(examples)]

    def place(self, example: int) -> str:
        part = int(self.part_of(np.array(example)))
        return self.parts[part].data.store.place(example - int(self.firsts[part]))

    def locate(self, example: int) -> tuple[Shard, int]:
        part = bisect_right(self._edges, example) - 1
        return self.parts[part].data.store.locate(example - self._edges[part])

    def tokens(self, unit: Unit) -> int | None:
        """In an epoch. None if every part has a share, so that nothing says where an epoch ends."""
        return math.ceil(self._tokens(self._passes(unit))) if any(part.passes for part in self.parts) else None

    def plan(self, options: PlanOptions, seed: int) -> "Plan | MixturePlan":
        drawn, size = seed if options.shuffle else None, options.step_examples or options.step_tokens or 0
        if len(self.parts) == 1 and self.parts[0].passes == 1:
            return Plan(self.parts[0].data.selection, size, drawn, "examples" if options.step_examples else "tokens")
        tokens = self._tokens(passes := self._passes(options.shares_of))
        sequences = sum(
            times * part.data.selection.tally.sequences for times, part in zip(passes, self.parts, strict=True)
        )
        step_tokens = size * tokens / sequences if options.step_examples else Fraction(size)
        return MixturePlan(self, passes, tokens, step_tokens, drawn, options.shares_of)

    def _tokens(self, passes: Sequence[Fraction]) -> Fraction:
        tallies = (part.data.selection.tally for part in self.parts)
        return sum(
            (times * tally.amount(self.splitter.step_unit) for times, tally in zip(passes, tallies, strict=True)),
            Fraction(),
        )

    def _passes(self, unit: Unit) -> list[Fraction]:
        """Over each part in an epoch or, if there is none, in proportion."""
        tallies = [part.data.selection.tally for part in self.parts]
        sizes = [tally.amount(self.parts[0].data.selection.unit(unit)) for tally in tallies]
        shares = [Fraction(str(part.share or 0)) for part in self.parts]
        whole = Fraction(1)
        if repeated := sum(part.passes * size for part, size in zip(self.parts, sizes, strict=True)):
            if sum(shares) >= 1:
                first = next(part.name for part in self.parts if part.passes)
                raise UserError(
                    f"Source {first}: has no share, and the others' add up to {float(sum(shares)):g}, which leaves it "
                    "nothing. Give it a share too, or make theirs add up to less than 1."
                )
            whole = repeated / (1 - sum(shares, Fraction()))
        return [
            part.passes or share * whole / size for part, share, size in zip(self.parts, shares, sizes, strict=True)
        ]


class MixturePlan:
    def __init__(
        self,
        mixture: Mixture,
        passes: Sequence[Fraction],
        tokens: Fraction,
        step_tokens: Fraction,
        seed: int | None,
        unit: Unit,
    ) -> None:
        """`tokens` is what `passes` hold."""
        self._mixture = mixture
        self._sources = [Passes(part.data.selection, seed, unit) for part in mixture.parts]
        # So that no step is empty, one source at least must move on by its largest sequence in each.
        most = max(times * source.size / source.largest for times, source in zip(passes, self._sources, strict=True))
        steps = min(tokens / step_tokens, most)
        self.epoch_steps: int | None = None
        if mixture.tokens(unit):
            self.epoch_steps = min(math.ceil(steps), math.floor(most))
            steps = Fraction(self.epoch_steps)
            if not steps:
                raise UserError(
                    "The sources' repeats are so small that an epoch holds less than a sequence. Raise them."
                )
        self.step_tokens = math.ceil(max(step_tokens, tokens / steps))
        if self.step_tokens > (asked := math.ceil(step_tokens)):
            warn(f"steps hold about {self.step_tokens:,} tokens, since some of {asked:,} would be empty.")
        self._passes = [times / steps for times in passes]  # In a step.

    def step(self, number: int) -> Sequences:
        found = []
        for times, source, first in zip(self._passes, self._sources, self._mixture.firsts, strict=False):
            stretch = (math.floor(n * times * source.size) for n in (number, number + 1))
            found += [replace(sequences, examples=sequences.examples + first) for sequences in source.between(*stretch)]
        return Sequences.join(found)

    def passes(self, steps: int) -> list[float]:
        """Over each part, in so many steps."""
        return [float(steps * times) for times in self._passes]


def epochs_by_label(mixture: Mixture, plan: Plan | MixturePlan, steps: int) -> list[float]:
    """After so many steps. The parts of one label count by their tokens."""
    passes = plan.passes(steps) if isinstance(plan, MixturePlan) else [steps / plan.epoch_steps]
    tokens = np.array([part.data.selection.tally.tokens_planned for part in mixture.parts])
    labels = mixture.label_of(mixture.firsts[:-1])
    return (np.bincount(labels, tokens * np.array(passes)) / np.bincount(labels, tokens)).tolist()
