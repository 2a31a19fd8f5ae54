"""What a run's held-out scores say: which step is best, and whether it has stopped improving."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

_LOWER_IS_BETTER = ("loss", "perplexity")  # The ends of such metrics' names.


def improvements(evaluations: Sequence[dict[str, Any]], metric: str) -> list[bool]:
    """Return, for each evaluation after the one before training, whether it beats all such before it."""
    sign = -1 if metric.endswith(_LOWER_IS_BETTER) else 1
    best = -math.inf
    improved: list[bool] = []
    for evaluation in evaluations[1:]:
        value = sign * evaluation[metric]
        improved.append(value > best or not improved)  # The first counts even if it is NaN.
        if value > best:
            best = value
    return improved


def best_of(evaluations: Sequence[dict[str, Any]], metric: str) -> dict[str, Any]:
    """Return the best evaluation after the one before training."""
    improved = improvements(evaluations, metric)
    return list(compress(evaluations[1:], improved))[-1]


def stalls(evaluations: Sequence[dict[str, Any]], metric: str) -> list[int]:
    """Return the length of each stretch of evaluations without an improvement. The last is under way, and may be 0."""
    lengths = [0]
    for improved in improvements(evaluations, metric):
        if improved:
            lengths.append(0)
        else:
            lengths[-1] += 1
    return lengths
