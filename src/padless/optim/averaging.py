"""Further copies of the weights: their running average, and the best so far."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from padless.models.weights import local

SMOOTHED = "smoothed"


class WeightSnapshots:
    """Named copies of the trainable weights, sharded as those are. All but the average lie on the host."""

    def __init__(self, model: nn.Module, names: Iterable[str], smoothing: float | None) -> None:
        self._weights = {key: weight.detach() for key, weight in model.named_parameters() if weight.requires_grad}
        self._smoothing = smoothing
        self._snapshots: dict[str, dict[str, Tensor]] = {}
        for name in [*names, SMOOTHED] if smoothing else names:
            self._snapshots[name] = {
                key: weight.to(weight.device if name == SMOOTHED else "cpu", copy=True)
                for key, weight in self._weights.items()
            }

    def state(self) -> dict[str, Tensor]:
        """Return the snapshots' own tensors, under the names that a checkpoint gives them."""
        return {
            f"{name}/{key}": tensor for name, snapshot in self._snapshots.items() for key, tensor in snapshot.items()
        }

    def begin_anew(self) -> None:
        """Set every snapshot to the model's weights."""
        for name in self._snapshots:
            self.keep(name)

    def update_average(self, step: int) -> None:
        """Move the average towards the weights, by Marian's rule, which forgets the first steps quickly."""
        if self._smoothing:
            averages, weights = zip(*self._local_pairs(SMOOTHED), strict=True)
            torch._foreach_lerp_(averages, weights, max(self._smoothing, 9 / (step + 10)))

    def keep(self, name: str) -> None:
        """Set this snapshot to the model's weights."""
        for snapshot, weight in self._local_pairs(name):
            snapshot.copy_(weight)

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Give the model this snapshot's weights for the length of the block, if there is such a snapshot."""
        self._swap(name)
        try:
            yield
        finally:
            self._swap(name)

    def _swap(self, name: str) -> None:
        for snapshot, weight in self._local_pairs(name):
            spare = snapshot.clone()
            snapshot.copy_(weight)
            weight.copy_(spare)

    def _local_pairs(self, name: str) -> list[tuple[Tensor, Tensor]]:
        """Return this rank's shard of each tensor of the snapshot, with that of the model's weight."""
        snapshot = self._snapshots.get(name, {})
        return [(local(tensor), local(self._weights[key])) for key, tensor in snapshot.items()]
