"""The training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from padless.batching.micro_batch import MicroBatch
from padless.batching.step import Step
from padless.distributed.parallelize import Parallel
from padless.errors import UserError
from padless.models.devices import seed_device
from padless.models.weights import local
from padless.optim.norms import squared_norms
from padless.optim.scale import LossScale
from padless.optim.updater import Updater
from padless.planning.draws import Purpose, draw
from padless.training.scores import Score
from padless.training.validation import Validation

MOST_FAILURES_IN_A_ROW = 5


@dataclass
class TrainerState:
    """What a run carries beside its tensors. Its draws and the place in the data follow from `step`."""

    step: int = 0  # The last that finished.
    scale: LossScale = field(default_factory=LossScale)
    skipped: int = 0
    failures: int = 0  # Skipped steps in a row that a lower loss scale would not have helped.
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    milestones: list[int] = field(default_factory=list)  # The checkpoints that are kept for good.
    stream: dict[str, Any] | None = None  # But for a stream's place, which is this.


@dataclass(frozen=True)
class Stepped:
    step: int
    loss: float
    tokens: int
    targets: int
    lr: float
    grad_norm: float  # Before clipping.
    seconds: float
    parts: dict[str, float]  # Where all time has gone since the step before, evaluation and saving included.
    loss_scale: float
    skipped: bool  # The loss or the gradient was not finite, so no update was made.
    figures: dict[str, Any]  # What else the network sums up, such as the loss by label.

    def metrics(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in ("parts", "figures")}
        return own | self.figures | {f"{part}_seconds": round(spent, 6) for part, spent in self.parts.items()}


@dataclass(frozen=True)
class Evaluated:
    step: int
    score: Score


def train(
    parallel: Parallel,
    updater: Updater,
    progress: TrainerState,
    feed: Iterable[tuple[Step, Iterator[MicroBatch]]],
    *,
    seed: int,
    validation: Validation,
) -> Iterator[Stepped | Evaluated]:
    """From after `progress.step` to the last. Whenever it yields or `feed` raises, `progress` matches the weights."""

    def evaluated() -> Iterator[Evaluated]:
        if score := validation.after(progress.step, updater.steps):
            yield Evaluated(progress.step, score)
        updater.slowdown = validation.slowdown

    parallel.network.train()
    yield from evaluated()
    started, clock = time.perf_counter(), parallel.ranks.clock
    for number, (step, batches) in enumerate(() if validation.is_over else clock.fetching(feed), progress.step + 1):
        scale = progress.scale
        watched = updater.watching(clock.fetching(batches), number, scale.value * parallel.ranks.size)
        shares = _accumulate(parallel, step, watched, scale.value, seed, number)
        clock.enter("optimizer")
        sums, squares = _measure(parallel, shares, updater.weights, scale.value)
        (loss,), norm = sums.pop("loss"), math.sqrt(sum(squares))
        if finite := math.isfinite(loss) and math.isfinite(norm):
            updater.update(number, squares, scale.value)
            validation.copies.smooth(number)
        parallel.clear_gradients()
        clock.enter("other")
        progress.step, progress.stream, progress.scale = number, step.state, scale.after(overflow=not finite)
        progress.skipped += not finite
        progress.failures = 0 if finite or (math.isfinite(loss) and scale.can_fall) else progress.failures + 1
        costs = (time.perf_counter() - started, clock.take(), scale.value, not finite)
        yield Stepped(number, loss, step.tokens, step.targets, updater.rate(number), norm, *costs, step.figures(sums))
        _check_hope(progress, updater.steps)
        yield from evaluated()
        if validation.is_over:
            return
        started = time.perf_counter()


def _accumulate(
    parallel: Parallel, step: Step, batches: Iterable[MicroBatch], scale: float, seed: int, number: int
) -> dict[str, Tensor]:
    """This rank's share of the step's loss and its other sums, leaving the gradient in the network."""
    found, ranks = defaultdict(list), parallel.ranks
    for place, batch in enumerate(batches):
        ranks.clock.enter("forward")
        seed_device(step.device, int(draw(Purpose.DROPOUT, seed, number, ranks.rank, place)[0]))
        with parallel.passing(last=place == len(step) - 1):
            sums = parallel.network(batch, scale * ranks.size)
            share = torch.stack([sums[name] / max(1, count) for name, count in batch.counts.items()]).sum()
            parallel.backward(share * (scale * ranks.size))  # The ranks' gradients are averaged.
        for name, value in (sums | {"loss": share}).items():
            found[name].append(value.detach().view(-1))
    return {name: torch.stack(values).sum(0) for name, values in found.items()}


@torch.no_grad()
def _measure(
    parallel: Parallel, sums: dict[str, Tensor], weights: list[Tensor], scale: float
) -> tuple[dict[str, list[float]], list[float]]:
    """The step's sums and its gradients' squared norms, the same on every rank, in its one wait for the device.

    A weight that no rank has used loses its gradient of zeros, so that it is left alone as it is in one process.
    """
    zero = sums["loss"].new_zeros(1)
    squares = squared_norms([zero if weight.grad is None else local(weight.grad) for weight in weights])
    squares = squares / scale / scale * (parallel.copy == 0)
    values = iter(parallel.ranks.all_reduce(torch.cat([*sums.values(), squares])).tolist())
    totals, found = {name: list(islice(values, len(ours))) for name, ours in sums.items()}, list(values)
    for weight, square in zip(weights, found, strict=True):
        if square == 0:
            weight.grad = None
    return totals, found


def _check_hope(progress: TrainerState, steps: int) -> None:
    ends_badly = progress.step == steps and (progress.failures >= 2 or progress.skipped == steps)
    if progress.failures == MOST_FAILURES_IN_A_ROW or ends_badly:
        raise UserError(
            f"Step {progress.step}: the loss or its gradient has not been finite for {progress.failures or steps} "
            "steps. No model was saved, and any checkpoints are intact. Lower --lr (in a fork, --from-checkpoint); "
            "in fp16, lower --loss-scale or try --precision bf16 or fp32."
        )
