"""A network's loss over held-out pieces."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from padless.loading.feed import Feed


@dataclass(frozen=True)
class Score:
    loss: float  # The mean over all targets, in nats.
    perplexity: float
    targets: int
    sets: dict[str, "Score"] = field(default_factory=dict)  # Where it is pooled from named ones.


def pooled(sets: dict[str, Score]) -> Score:
    targets = sum(score.targets for score in sets.values())
    return replace(_score(sum(score.loss * score.targets for score in sets.values()), targets), sets=sets)


def _score(total: float, targets: int) -> Score:
    loss = total / targets
    return Score(loss, math.inf if loss > 700 else math.exp(loss), targets)


@torch.no_grad()
def score(network: nn.Module, feed: Feed, of_all_ranks: Callable[[Tensor], Tensor] = lambda sums: sums) -> Score:
    was_training = network.training
    network.eval()
    total, targets = 0.0, 0
    for step, batches in feed:
        with torch.compiler.set_stance("force_eager"):  # Layers compiled for training would be compiled again.
            sums = torch.stack([network(batch)["loss"] for batch in batches])
        total += math.fsum(of_all_ranks(sums).tolist())
        targets += step.targets
    network.train(was_training)
    return _score(total, targets)
