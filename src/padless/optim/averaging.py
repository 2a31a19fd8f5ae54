"""Further copies of the weights: their running average, and the best so far."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from padless.models.weights import local

SMOOTHED = "smoothed"


class WeightSnapshots:
    """They are sharded as the weights are. All but the average lie on the host."""

    def __init__(self, model: nn.Module, names: Iterable[str], smoothing: float | None) -> None:
        self._live = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
        self._smoothing = smoothing
        self._kept = {
            name: {
                key: live.to(live.device if name == SMOOTHED else "cpu", copy=True) for key, live in self._live.items()
            }
            for name in (*names, *[SMOOTHED] * bool(smoothing))
        }

    def state(self) -> dict[str, Tensor]:
        return {f"{name}/{key}": tensor for name, kept in self._kept.items() for key, tensor in kept.items()}

    def begin_anew(self) -> None:
        for name in self._kept:
            self.keep(name)

    def smooth(self, step: int) -> None:
        """Marian's rule, by which the average forgets the first steps quickly."""
        if self._smoothing:
            kept, live = zip(*self._pairs(SMOOTHED), strict=True)
            torch._foreach_lerp_(kept, live, max(self._smoothing, 9 / (step + 10)))

    def keep(self, name: str) -> None:
        for kept, live in self._pairs(name):
            kept.copy_(live)

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """The model holds this copy meanwhile, if there is one."""
        self._exchange(name)
        try:
            yield
        finally:
            self._exchange(name)

    def _exchange(self, name: str) -> None:
        for kept, live in self._pairs(name):
            spare = kept.clone()
            kept.copy_(live)
            live.copy_(spare)

    def _pairs(self, name: str) -> list[tuple[Tensor, Tensor]]:
        return [(local(kept), local(self._live[key])) for key, kept in self._kept.get(name, {}).items()]
