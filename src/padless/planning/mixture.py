"""Several sources as one. A step takes the next stretch of each, so shares hold and none repeats early."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from padless.config import defaults
from padless.config.defaults import PlanDefaults
from padless.config.options import PlanOptions
from padless.data.store.index import Integers
from padless.data.store.shards import Shard
from padless.errors import UserError, warn
from padless.planning.account import Data
from padless.planning.host_batch import Readable
from padless.planning.plan import EndlessSequences, Plan, Unit, Windows
from padless.planning.sequences import Sequences
from padless.planning.step_groups import GroupCounts
from padless.planning.step_size import room_for_groups


@dataclass(frozen=True)
class Part:
    data: Data
    name: str = ""
    label: str = ""
    share: float | None = None
    repeats: float | None = None  # One epoch, if it has no share either.

    @property
    def epochs(self) -> Fraction:
        """How often it is read in an epoch of the mixture. 0 for a part whose share decides."""
        if self.share:
            return Fraction(0)
        return Fraction(str(self.repeats or 1))  # Through a string, so that 0.1 is one tenth exactly.


class Mixture:
    """Numbers the examples of all its parts, one part after another, and reads them."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.firsts = np.cumsum([0, *(len(part.data.store) for part in parts)])  # Of each part, then the end.
        self._edges = self.firsts.tolist()
        self.labels = list(dict.fromkeys(part.label for part in parts if part.label))
        self.splitter = parts[0].data.selection.splitter
        self.longest = max(part.data.selection.longest for part in parts)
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
        """Return the tokens of an epoch, or None if every part has a share, so that nothing says where one ends."""
        if not any(part.epochs for part in self.parts):
            return None
        return math.ceil(self._tokens(self._part_epochs(unit)))

    def with_defaults(self, given: PlanOptions, usual: PlanDefaults) -> PlanOptions:
        """Return the options with the size of a step and the length of the run filled in."""
        options = defaults.plan(given, usual, tokens=self.tokens(given.shares_of), longest=self.largest)
        return options if given.step_tokens else self.with_room_for_groups(options)

    def with_room_for_groups(self, options: PlanOptions) -> PlanOptions:
        """Return the options with steps of more tokens, if their groups need that."""
        if not options.step_tokens:
            return options
        part_epochs = self._part_epochs(options.shares_of)
        tokens = self._tokens(part_epochs)
        steps = tokens / options.step_tokens
        for part, epochs in zip(self.parts, part_epochs, strict=True):
            selection = part.data.selection
            share = epochs * selection.tally.amount(self.splitter.step_unit) / tokens
            portion = max(share, Fraction(1, len(self.parts)))  # Of a step, as `_group_limits` gives it.
            room = room_for_groups(selection, math.floor(options.step_tokens * portion), options)
            if room:
                fitting = tokens * portion / room
                is_rounded = self.tokens(options.shares_of) and fitting >= 1  # An epoch has a whole number of steps.
                steps = min(steps, Fraction(math.floor(fitting)) if is_rounded else fitting)
        return replace(options, step_tokens=math.ceil(tokens / steps))

    def plan(self, options: PlanOptions, seed: int, *, is_trial: bool = False) -> "Plan | MixturePlan":
        """Return the plan. One that `is_trial` is not the run's, and warns of nothing."""
        shuffle_seed = seed if options.shuffle else None
        step_size = options.step_examples or options.step_tokens or 0
        if len(self.parts) == 1 and self.parts[0].epochs == 1:
            unit: Unit = "examples" if options.step_examples else "tokens"
            return Plan(self.parts[0].data.selection, step_size, shuffle_seed, unit, by_prefix=options.group_by_prefix)
        part_epochs = self._part_epochs(options.shares_of)
        tokens = self._tokens(part_epochs)
        step_tokens = Fraction(step_size)
        if options.step_examples:
            step_tokens *= tokens / self._total(part_epochs, "examples")
        plan = MixturePlan(
            self, part_epochs, tokens, step_tokens, shuffle_seed, options.shares_of, by_prefix=options.group_by_prefix
        )
        asked = math.ceil(step_tokens)
        if plan.step_tokens > asked and not is_trial:
            warn(f"steps hold about {plan.step_tokens:,} tokens, since some of {asked:,} would be empty.")
        return plan

    def _tokens(self, part_epochs: Sequence[Fraction]) -> Fraction:
        return self._total(part_epochs, self.splitter.step_unit)

    def _total(self, part_epochs: Sequence[Fraction], unit: str) -> Fraction:
        """Return the tokens, targets or sequences in so many epochs of each part."""
        total = Fraction(0)
        for epochs, part in zip(part_epochs, self.parts, strict=True):
            total += epochs * part.data.selection.tally.amount(unit)
        return total

    def _part_epochs(self, unit: Unit) -> list[Fraction]:
        """Return how often each part is read in an epoch of the mixture or, if it has none, in proportion."""
        measure = self.parts[0].data.selection.unit(unit)
        sizes = [part.data.selection.tally.amount(measure) for part in self.parts]
        shares = [Fraction(str(part.share or 0)) for part in self.parts]
        repeated_size = sum(part.epochs * size for part, size in zip(self.parts, sizes, strict=True))
        epoch_size = Fraction(1)
        if repeated_size:
            shared = sum(shares, Fraction(0))
            if shared >= 1:
                first = next(part.name for part in self.parts if part.epochs)
                raise UserError(
                    f"Source {first}: has no share, and the others' add up to {float(shared):g}, which leaves it "
                    "nothing. Give it a share too, or make theirs add up to less than 1."
                )
            epoch_size = repeated_size / (1 - shared)
        part_epochs = []
        for part, share, size in zip(self.parts, shares, sizes, strict=True):
            part_epochs.append(part.epochs or share * epoch_size / size)
        return part_epochs


class MixturePlan:
    """Each step moves every source on by a fixed, exact fraction of its length."""

    def __init__(
        self,
        mixture: Mixture,
        part_epochs: Sequence[Fraction],
        tokens: Fraction,
        step_tokens: Fraction,
        seed: int | None,
        unit: Unit,
        *,
        by_prefix: bool = False,
    ) -> None:
        """`tokens` is what `part_epochs` of the mixture's parts hold."""
        self._mixture = mixture
        selections = [part.data.selection for part in mixture.parts]
        windows = [Windows(selection, seed, unit, by_prefix=by_prefix) for selection in selections]
        amounts = [epochs * int(each.totals.sum()) for epochs, each in zip(part_epochs, windows, strict=True)]
        largest = [selection.largest if unit == "tokens" else 1 for selection in selections]
        # So that no step is empty, one source at least must move on by its largest sequence in each.
        most_steps = max(amount / size for amount, size in zip(amounts, largest, strict=True))
        steps = min(tokens / step_tokens, most_steps)
        self.epoch_steps: int | None = None
        if mixture.tokens(unit):
            self.epoch_steps = min(math.ceil(steps), math.floor(most_steps))
            steps = Fraction(self.epoch_steps)
            if not steps:
                raise UserError(
                    "The sources' repeats are so small that an epoch holds less than a sequence. Raise them."
                )
        self.step_tokens = math.ceil(max(step_tokens, tokens / steps))
        self._epochs_a_step = [epochs / steps for epochs in part_epochs]
        self._strides = [amount / steps for amount in amounts]
        self._sources = list(map(EndlessSequences, windows, _group_limits(self._strides, largest)))

    def step(self, number: int) -> Sequences:
        """Return the sequences of a step, with their examples numbered through the whole mixture."""
        stretches = []
        for stride, source, first in zip(self._strides, self._sources, self._mixture.firsts[:-1], strict=True):
            start = math.floor(number * stride)
            stop = math.floor((number + 1) * stride)
            for sequences in source.between(start, stop):
                stretches.append(replace(sequences, examples=sequences.examples + first))
        return Sequences.join(stretches)

    def passes(self, steps: int) -> list[float]:
        """Return the epochs of each part that so many steps make."""
        return [float(steps * epochs) for epochs in self._epochs_a_step]

    def count_groups(self) -> GroupCounts:
        return sum((source.count_groups() for source in self._sources), GroupCounts())


def _group_limits(strides: Sequence[Fraction], largest: Sequence[int]) -> list[int]:
    """Return the size to which each source's groups are cut, given how far a step moves it and its largest sequence.

    It is the source's share of a step or, if that is more, an equal share. So a small source keeps its groups, and
    all sources' together cannot swell a step without bound. One source is held to its own share, to begin a group in
    every step.
    """
    equal_share = sum(strides) / len(strides)
    limits = [max(stride, equal_share) for stride in strides]
    in_every_step = [source for source, stride in enumerate(strides) if stride >= largest[source]]
    steadiest = max(in_every_step, key=strides.__getitem__)
    limits[steadiest] = strides[steadiest]
    return [max(1, math.floor(limit)) for limit in limits]


def epochs_by_label(mixture: Mixture, plan: Plan | MixturePlan, steps: int) -> list[float]:
    """Return the epochs of each label after so many steps. The parts of one label count by their tokens."""
    epochs = plan.passes(steps) if isinstance(plan, MixturePlan) else [steps / plan.epoch_steps]
    tokens = np.array([part.data.selection.tally.tokens_planned for part in mixture.parts])
    labels = mixture.label_of(mixture.firsts[:-1])
    return (np.bincount(labels, tokens * np.array(epochs)) / np.bincount(labels, tokens)).tolist()
