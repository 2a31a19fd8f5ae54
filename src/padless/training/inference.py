"""Passes without gradients over a step: for scores, for a task's statistics, and for what it precomputes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from padless.batching.prefetcher import prefetch_batches
from padless.batching.step import Step
from padless.models.packed import Sums
from padless.tasks.task import Task
from padless.training.model_setup import ReadyModel


@contextmanager
def inferring(model: ReadyModel) -> Iterator[None]:
    """Run the block in eval mode, without gradients."""
    was_training = model.packed.training
    model.parallel.module.eval()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # Layers would be compiled again.
            yield
    finally:
        model.parallel.module.train(was_training)
        model.parallel.reshard()


def step_statistics(task: Task, model: ReadyModel, step: Step) -> Sums:
    """Return the task's statistics, summed over the step's micro-batches on all ranks. Every rank calls this."""
    if not task.has_step_statistics:
        return {}
    results = []
    with inferring(model):
        for batch in prefetch_batches(step.counterparts or step):
            sums = model.parallel.module(batch, task.step_statistics)
            if not batch.closes:  # That gives its trunk's sums again.
                results.append(sums)
    ranks = model.parallel.ranks
    return {name: ranks.all_reduce(torch.stack([sums[name] for sums in results]).sum(0)) for name in results[0]}
