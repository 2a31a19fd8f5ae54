"""A run's account of its time."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from statistics import fmean
from typing import Any

import torch

from padless.batching.micro_batch import MicroBatch
from padless.config.commands import TrainConfig
from padless.distributed.clock import PARTS
from padless.models.devices import DTYPES
from padless.models.flops import Work, matrix_rate
from padless.reports.timing import advice
from padless.training.model_setup import Built
from padless.training.state import Evaluated, Stepped


class Meter:
    """Counts the work of the steps that this command runs, and starts the clock."""

    def __init__(self, built: Built, work: Work, device: torch.device) -> None:
        self._built, self._work, self._device, self._ranks = built, work, device, built.parallel.ranks
        self._flops, self._steps, self._tokens, self._seconds = 0.0, 0, 0, 0.0
        built.network.register_forward_pre_hook(self._count)
        self._ranks.clock.start(device)

    def _count(self, network: Any, arguments: tuple[MicroBatch, ...]) -> None:
        self._flops += self._work(arguments[0]) if network.training else 0

    def counting(self, events: Iterable[Stepped | Evaluated]) -> Iterator[Stepped | Evaluated]:
        for event in events:
            if isinstance(event, Stepped):
                self._steps, self._tokens = self._steps + 1, self._tokens + event.tokens
                self._seconds += event.seconds
            yield event

    def account(self, config: TrainConfig) -> dict[str, Any]:
        """Means over the ranks, all of which call this. Empty if no step has run."""
        if not self._steps:
            return {}
        clock, rate = self._ranks.clock, 0.0
        clock.enter("other")
        torch.zeros(1, device=self._device).item()  # The device has then passed the clock's marks.
        clock.take()
        with suppress(torch.OutOfMemoryError):
            rate = matrix_rate(self._device, DTYPES[self._built.network.precision], min(1, 0.05 + self._seconds / 50))
        totals, flops, rates = zip(*self._ranks.all_gather_object((clock.totals, self._flops, rate)), strict=True)
        found = {
            "steps": self._steps,
            "tokens": self._tokens,
            "step_seconds": self._seconds,
            "seconds": {part: fmean(theirs[part] for theirs in totals) for part in PARTS},
            "of_ranks": {part: [theirs[part] for theirs in totals] for part in ("data", "ranks")},
            "flop_rate": fmean(flops) / self._seconds,
            "matrix_rate": fmean(rates),
        }
        return found | {"advice": advice(found, config, padded=self._built.layout.padded)}
