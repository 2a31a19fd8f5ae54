"""What a run's held-out scores say: which step is best, and whether it has stopped improving."""

import math
from collections.abc import Sequence
from typing import Any

_LOWER_IS_BETTER = ("loss", "perplexity")  # The ends of such metrics' names.


def improvements(evaluations: Sequence[dict[str, Any]], metric: str) -> list[bool]:
    """For each evaluation after the one before training, whether it beats all such before it."""
    best, found = -math.inf, list[bool]()
    for value in (
        evaluation[metric] * (-1 if metric.endswith(_LOWER_IS_BETTER) else 1) for evaluation in evaluations[1:]
    ):
        found.append(value > best or not found)
        best = value if value > best else best
    return found


def best_of(evaluations: Sequence[dict[str, Any]], metric: str) -> dict[str, Any]:
    return [one for one, better in zip(evaluations[1:], improvements(evaluations, metric), strict=True) if better][-1]


def stalls(evaluations: Sequence[dict[str, Any]], metric: str) -> list[int]:
    """The length of each run of evaluations without an improvement. The last is that under way, and may be 0."""
    runs = [0]
    for better in improvements(evaluations, metric):
        runs[-1:] = [runs[-1], 0] if better else [runs[-1] + 1]
    return runs
