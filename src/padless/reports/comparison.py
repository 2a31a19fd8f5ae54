"""Runs side by side."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from padless.reports.runs import SavedRun, shown

STRETCHES = 4


def compare(runs: Sequence[SavedRun]) -> dict[str, Any]:
    """Return what `compare --json` prints. Each figure is a list, with a value for each run."""
    scores = [_final_score(run) for run in runs]
    return {
        "runs": [run.name for run in runs],
        "states": [run.state for run in runs],
        "settings": _differing_settings(runs),
        "steps": [len(run.steps) for run in runs],
        "tokens": [int(run.column("tokens").sum()) for run in runs],
        "tokens_per_update": [run.column("tokens").mean() if run.steps else None for run in runs],
        "tokens_per_second": [run.speed for run in runs],
        "loss": _losses_at_equal_tokens(runs),
        "held_out_loss": [score.get("loss") for score in scores],
        "held_out_step": [score.get("step") for score in scores],
    }


def _differing_settings(runs: Sequence[SavedRun]) -> dict[str, list[Any]]:
    """Return the options that differ and, with a letter for each digest, the inputs whose content does."""
    settings = _differing([run.settings | {"out": None, "ranks": run.summary.get("ranks")} for run in runs])
    inputs = _differing([run.summary["definition"]["inputs"] for run in runs])
    for name, digests in inputs.items():
        settings[f"{name} (content)"] = [chr(ord("A") + digests.index(digest)) for digest in digests]
    return settings


def _differing(tables: list[dict[str, Any]]) -> dict[str, list[Any]]:
    differing = {}
    for key in dict.fromkeys(chain.from_iterable(tables)):
        values = [table.get(key) for table in tables]
        if any(value != values[0] for value in values):
            differing[key] = values
    return differing


def _final_score(run: SavedRun) -> dict[str, Any]:
    """Return the evaluation of the model that a run has saved, or would save now; or else its latest."""
    evaluations = run.summary["evaluations"]
    for evaluation in evaluations:
        if evaluation["step"] == run.summary["model"]["step"]:
            return evaluation
    return evaluations[-1] if evaluations else {}


def _losses_at_equal_tokens(runs: Sequence[SavedRun]) -> list[dict[str, Any]]:
    """Return each run's mean loss in equal stretches of the tokens that all the runs have reached."""
    if not all(run.steps for run in runs):
        return []
    common_tokens = int(min(run.tokens[-1] for run in runs))
    edges = [common_tokens * number // STRETCHES for number in range(STRETCHES + 1)]
    return [
        {"from": start, "to": stop, "values": [mean_loss(run, start, stop) for run in runs]}
        for start, stop in pairwise(edges)
    ]


def mean_loss(run: SavedRun, start: float, stop: float) -> float | None:
    """Return the mean loss of the targets between two token counts. A step on an edge counts by its part inside."""
    sizes = run.column("tokens")
    ends = run.tokens
    losses = run.column("loss")
    share_inside = (np.minimum(ends, stop) - np.maximum(ends - sizes, start)).clip(0) / sizes
    weights = np.where(np.isfinite(losses), share_inside * run.column("targets"), 0)
    if not weights.any():
        return None
    return float(np.nansum(weights * losses) / weights.sum())


def comparison_tables(comparison: dict[str, Any]) -> dict[str, list[list[str]]]:
    """Return tables by their headings. A row is a label, and a cell for each run."""
    settings = [[key, *map(shown, values)] for key, values in comparison["settings"].items()]
    results = [
        ["State", *comparison["states"]],
        _row("Steps", comparison["steps"], ","),
        _row("Tokens", comparison["tokens"], ","),
        _row("Tokens per update", comparison["tokens_per_update"], ",.0f"),
        _row("Tokens a second", comparison["tokens_per_second"], ",.0f"),
    ]
    for stretch in comparison["loss"]:
        results.append(_row(f"Loss, tokens {stretch['from']:,} to {stretch['to']:,}", stretch["values"], ".4f"))
    if any(step is not None for step in comparison["held_out_step"]):
        results.append(_row("Held-out loss", comparison["held_out_loss"], ".4f"))
        results.append(_row("Scored at step", comparison["held_out_step"], ","))
    return {"Settings that differ": settings, "Results": results}


def _row(label: str, values: list[float | None], number_format: str) -> list[str]:
    return [label, *("-" if value is None else format(value, number_format) for value in values)]
