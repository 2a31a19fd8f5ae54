"""A network's loss and accuracy over held-out sequences."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from padless.batching.prefetcher import Prefetcher
from padless.batching.step import added, means
from padless.planning.host_batch import PAIR_LOSS


@dataclass(frozen=True)
class Score:
    loss: float  # The mean over all targets, in nats.
    perplexity: float
    targets: int
    accuracy: float  # The share of the targets that the model ranks first.
    pairs: int = 0
    next_sentence_loss: float | None = None
    next_sentence_accuracy: float | None = None
    bleu: float | None = None
    chrf: float | None = None
    command: float | None = None  # What --score-command printed.
    signatures: dict[str, str] = field(default_factory=dict)  # sacreBLEU's.
    sets: dict[str, "Score"] = field(default_factory=dict)  # Where it is pooled from named ones.


def pooled(sets: dict[str, Score]) -> Score:
    sums: Any = Counter()
    for one in sets.values():
        sums.update(loss=one.loss * one.targets, accuracy=one.accuracy * one.targets)
        sums.update(
            {name: getattr(one, name) * one.pairs for name in (PAIR_LOSS, "next_sentence_accuracy") if one.pairs}
        )
    counts = added({"loss": one.targets, PAIR_LOSS: one.pairs} for one in sets.values())
    return replace(_score(sums, counts), sets=sets)


def _score(sums: Mapping[str, float], counts: Mapping[str, int]) -> Score:
    found = means({name: [total] for name, total in sums.items()}, counts)
    perplexity = math.inf if found["loss"] > 700 else math.exp(found["loss"])
    return Score(perplexity=perplexity, targets=counts["loss"], pairs=counts.get(PAIR_LOSS, 0), **found)


@torch.no_grad()
def score(network: nn.Module, feed: Prefetcher, of_all_ranks: Callable[[Tensor], Tensor] = lambda sums: sums) -> Score:
    was_training = network.training
    network.eval()
    totals: Any = Counter()
    counts: Counter[str] = Counter()
    for step, batches in feed:
        with torch.compiler.set_stance("force_eager"):  # Layers compiled for training would be compiled again.
            passes = [network(batch) for batch in batches]
        for name in passes[0]:
            totals[name] += math.fsum(of_all_ranks(torch.stack([sums[name] for sums in passes])).tolist())
        counts.update(step.counts)
    network.train(was_training)
    return _score(totals, counts)
