"""Held-out data to its scores."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from padless.batching.prefetcher import prefetch_batches
from padless.batching.step import added, read_step
from padless.config import defaults
from padless.config.options import MachineOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.distributed.ranks import Ranks
from padless.models.layers import positions_of
from padless.models.packed import autocast
from padless.models.patches.attention_hook import usual_attention
from padless.models.source import ModelSource
from padless.planning.account import Data
from padless.planning.mixture import Mixture, Part
from padless.planning.plan import Plan
from padless.reports.scores import with_usual_keys
from padless.tasks.task import ROWS, GenerationScorer, HeldOutSet, Rows, Scores, Task
from padless.training.held_out import HELD_OUT
from padless.training.inference import inferring, step_statistics
from padless.training.model_setup import ModelSettings, ReadyModel, set_up_model
from padless.training.precomputed import Precomputed
from padless.training.unsharded import current_weights, unsharded_model

MOST_MICRO_TOKENS = 8192  # Of a model that is only evaluated, unless --micro-tokens is given.


@dataclass(frozen=True)
class _Totals:
    """What the task's loss gives over all of a set."""

    sums: dict[str, float]
    counts: dict[str, int]
    rows: Rows | None


@dataclass(frozen=True)
class Evaluator:
    """Every rank makes the same calls, and gets the same scores."""

    task: Task
    model: ReadyModel
    tokenizer: Tokenizer
    sets: Mapping[str, HeldOutSet]
    max_length: int
    before_micro_batch: Callable[[], None] = lambda: None
    precomputed: Precomputed = field(default_factory=Precomputed)

    def evaluate(self, metrics: Collection[str] = (), save_texts: Callable[[bytes], None] = lambda _: None) -> Scores:
        """Return the scores of all the sets together, with those of each named one under "sets".

        The model writes text only if one of `metrics` needs that.
        """
        with inferring(self.model):
            totals = {name: self._totals(held_out.data) for name, held_out in self.sets.items()}
            pooled = self._scores(list(totals.values()))
            by_set = {name: self._scores([of_set]) for name, of_set in totals.items()}
            if not set(metrics).isdisjoint(self.task.generation_metrics):
                of_all, of_each = self._generation_scores(metrics, save_texts)
                pooled |= of_all
                by_set = {name: scores | of_each[name] for name, scores in by_set.items()}
        if by_set.keys() != {HELD_OUT}:
            pooled["sets"] = {name: with_usual_keys(scores) for name, scores in by_set.items()}
        return with_usual_keys(pooled)

    def _scores(self, sets: Sequence[_Totals]) -> Scores:
        scores = self.task.scores(_added_exactly([each.sums for each in sets]), added(each.counts for each in sets))
        tables = [each.rows for each in sets if each.rows is not None]
        return scores | self.task.row_scores(tables) if tables else scores

    def _totals(self, data: Data) -> _Totals:
        model = self.model
        ranks = model.parallel.ranks
        mixture = Mixture([Part(data)])
        plan = Plan(data.selection, defaults.DOCUMENT_STEP_TOKENS, seed=0)
        place = ranks.data_parallel(ranks.context.size)
        steps = (
            self.precomputed.added_to(read_step(mixture, plan.step(number), model.layout, model.device, *place))
            for number in range(plan.epoch_steps)
        )
        totals: dict[str, float] = {}
        counts: Counter[str] = Counter()
        rows = []
        for step in steps:  # Read here, where the ranks can agree on them. Their tensors are made on another thread.
            statistics = step_statistics(self.task, model, step)
            results = []
            for batch in prefetch_batches(step):
                self.before_micro_batch()
                results.append(model.parallel.module(replace(batch, statistics=statistics), self.task.checked_loss))
            if ROWS in results[0]:
                rows.append(torch.cat([sums.pop(ROWS) for sums in results]).cpu().numpy())
            for name in results[0]:
                values = ranks.all_reduce(torch.stack([sums[name] for sums in results]))
                totals[name] = totals.get(name, 0) + math.fsum(values.tolist())
            counts.update(step.counts)
        if not rows:
            return _Totals(totals, dict(counts), None)
        # Ranks that share their micro-batches have the same rows, and the first speaks for all.
        of_ranks = ranks.all_gather_object(np.concatenate(rows))[:: ranks.context.size]
        return _Totals(totals, dict(counts), np.concatenate(of_ranks))

    def _generation_scores(
        self, metrics: Collection[str], save_texts: Callable[[bytes], None]
    ) -> tuple[Scores, dict[str, Scores]]:
        """Copies of the model share the work. A sharded one is put together on rank 0, which then does it all."""
        ready = self.model
        ranks = ready.parallel.ranks
        model = ready.hf_model
        share = slice(ranks.rank, None, ranks.size)
        if ready.parallel.shards > 1:
            weights = current_weights(ready)
            model = None if ranks.rank else unsharded_model(ready, weights).to(ready.device).eval()
            share = slice(0 if ranks.rank else None)
        with autocast(ready.device, ready.packed.precision), usual_attention(model):
            texts = self._scorer.generate(model, share, ranks.all_gather_object)
        return ranks.run_on_rank_zero(lambda: self._scorer.score(texts, metrics, save_texts))

    @cached_property
    def _scorer(self) -> GenerationScorer:
        positions = positions_of(self.model.hf_model)
        return self.task.generation_scorer(self.tokenizer, self.sets, self.max_length, positions)


def _added_exactly(sums: Collection[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for each in sums for name in each)
    return {name: math.fsum(each.get(name, 0) for each in sums) for name in names}


def model_to_evaluate(
    source: ModelSource,
    task: Task,
    machine: MachineOptions,
    device: torch.device,
    ranks: Ranks,
    max_length: int,
    seed: int = 0,
) -> ReadyModel:
    """Load and probe a model that is not being trained. `seed` draws its weights, if it has none."""
    settings = ModelSettings(seed=seed, pair_head=task.trains_pair_head)
    model = set_up_model(source, machine, device, ranks, max_length, settings)
    if machine.micro_tokens:
        return model
    # Evaluation keeps no activations, so it needs less than the probe's gradients took.
    return model.with_layout(micro_tokens=min(model.layout.micro_tokens, MOST_MICRO_TOKENS))
