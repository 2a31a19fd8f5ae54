"""Passes without gradients over a step: for scores, for what its loss must know first, and for what is precomputed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from padless.batching.micro_batch import MicroBatch
from padless.batching.prefetcher import prefetch_batches
from padless.batching.step import Step
from padless.models.balance import EXPERT_LOAD
from padless.models.packed import LossFunction, PackedModel, Sums
from padless.tasks.task import Task
from padless.training.model_setup import ReadyModel


@contextmanager
def inferring(model: ReadyModel, *, training: bool = False) -> Iterator[None]:
    """Run the block without gradients, and in eval mode unless `training`."""
    was_training = model.packed.training
    model.parallel.module.train(training)
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # Layers would be compiled again.
            yield
    finally:
        model.parallel.module.train(was_training)
        model.parallel.reshard()


def step_statistics(task: Task, model: ReadyModel, step: Step) -> Sums:
    """Return the task's statistics of the whole step. Every rank calls this."""
    if not task.has_step_statistics:
        return {}
    return _first_pass(model, step.counterparts or step, task.step_statistics)


def expert_load(model: ReadyModel, step: Step, seed_dropout: Callable[[int], None]) -> Tensor | None:
    """Return the whole step's load on the experts, if a balance loss needs that before the last forward pass.

    Every rank calls this. `seed_dropout` gives each micro-batch the draws that it will be trained with.
    """
    if not model.packed.balance or len(step) == 1:
        return None
    return _first_pass(model, step, _without_head, seed_dropout).get(EXPERT_LOAD)


def _without_head(packed: PackedModel, batch: MicroBatch) -> Sums:
    packed.run(batch)
    return {}


def _first_pass(
    model: ReadyModel, step: Step, function: LossFunction, seed_dropout: Callable[[int], None] | None = None
) -> Sums:
    """Return the function's sums over the step's micro-batches on all ranks. With seeds, it runs in training mode."""
    ranks = model.parallel.ranks
    results = []
    with ranks.clock.during("first_pass"), inferring(model, training=seed_dropout is not None):
        for index, batch in enumerate(prefetch_batches(step)):
            if seed_dropout:
                seed_dropout(index)
            sums = model.parallel.module(batch, function)
            if not batch.closes:  # That gives its trunk's sums again.
                results.append(sums)
        return {name: ranks.all_reduce(torch.stack([sums[name] for sums in results]).sum(0)) for name in results[0]}
