"""A network's loss over held-out pieces."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from padless.loading.steps import Step


@dataclass(frozen=True)
class Score:
    loss: float  # The mean over all targets, in nats.
    perplexity: float
    targets: int


@torch.no_grad()
def score(network: nn.Module, steps: Iterable[Step]) -> Score:
    was_training = network.training
    network.eval()
    total, targets = 0.0, 0
    for step in steps:
        with torch.compiler.set_stance("force_eager"):  # Layers compiled for training would be compiled again.
            total += math.fsum(torch.stack([network(batch)["loss"] for batch in step]).tolist())
        targets += step.targets
    network.train(was_training)
    loss = total / targets
    return Score(loss, math.inf if loss > 700 else math.exp(loss), targets)
