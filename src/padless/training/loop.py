"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from padless.errors import UserError
from padless.evaluation.scores import Score
from padless.loading.steps import Step
from padless.models.devices import seed_device
from padless.planning.draws import Purpose, draw

MOST_SKIPS_IN_A_ROW = 5


@dataclass(frozen=True)
class Stepped:
    step: int
    loss: float
    tokens: int
    targets: int
    lr: float
    grad_norm: float  # Before clipping.
    seconds: float
    skipped: bool  # The loss or the gradient was not finite, so no update was made.


@dataclass(frozen=True)
class Evaluated:
    step: int
    score: Score


def train(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    steps: int,
    load: Callable[[int], Step],
    rate: Callable[[int], float],
    clip_norm: float,
    seed: int,
    evaluate: Callable[[], Score] | None = None,
    evaluate_every: int | None = None,
) -> Iterator[Stepped | Evaluated]:
    """Steps are numbered from 1."""
    network.train()
    parameters = list(network.parameters())
    if evaluate:
        yield Evaluated(0, evaluate())
    skips = 0
    for number in range(1, steps + 1):
        started = time.perf_counter()
        step = load(number)
        total = _accumulate(network, step, seed, number)
        total_norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        loss, norm = torch.stack([total, total_norm]).tolist()  # The step's one wait for the device.
        skips = 0 if math.isfinite(loss) and math.isfinite(norm) else skips + 1
        if not skips:
            if 0 < clip_norm < norm:
                nn.utils.clip_grads_with_norm_(parameters, clip_norm, total_norm)
            for group in optimizer.param_groups:
                group["lr"] = rate(number)
            optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - started
        yield Stepped(number, loss, step.tokens, step.targets, rate(number), norm, seconds, skipped=bool(skips))
        if skips == MOST_SKIPS_IN_A_ROW or (number == steps and skips >= min(steps, 2)):  # It will not recover.
            raise UserError(
                f"Step {number}: the loss or its gradient has not been finite for {skips} steps. "
                "No model was saved. Lower --lr, or try --precision fp32."
            )
        if evaluate and (number == steps or (evaluate_every and number % evaluate_every == 0)):
            yield Evaluated(number, evaluate())


def _accumulate(network: nn.Module, step: Step, seed: int, number: int) -> Tensor:
    """The step's loss, with its gradient left in the network: each sum is divided by the whole step's count."""
    shares = []
    for place, batch in enumerate(step):
        seed_device(step.device, int(draw(Purpose.DROPOUT, seed, number, place)[0]))
        share = torch.stack([total / batch.counts[name] for name, total in network(batch).items()]).sum()
        share.backward()
        shares.append(share.detach())
    return torch.stack(shares).sum()
