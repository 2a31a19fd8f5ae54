"""Runs side by side."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from padless.reports.runs import SavedRun, shown

STRETCHES = 4


def compare(runs: Sequence[SavedRun]) -> dict[str, Any]:
    """Each figure is a list, with a value for each run."""
    digests = [
        {f"{part} (content)": digest for part, digest in run.summary["definition"]["inputs"].items()} for run in runs
    ]
    differing = _differing([run.settings | {"out": None, "ranks": run.summary.get("ranks")} for run in runs])
    for part, values in _differing(digests).items():
        differing[part] = [chr(ord("A") + values.index(value)) for value in values]
    scores = list(map(_score, runs))
    common = min(run.tokens[-1] if run.steps else 0 for run in runs)
    edges = [int(common) * number // STRETCHES for number in range(STRETCHES + 1) if common]
    return {
        "runs": [run.name for run in runs],
        "states": [run.state for run in runs],
        "settings": differing,
        "steps": [len(run.steps) for run in runs],
        "tokens": [int(run.column("tokens").sum()) for run in runs],
        "tokens_per_update": [run.column("tokens").mean() if run.steps else None for run in runs],
        "tokens_per_second": [run.speed for run in runs],
        "loss": [
            {"from": start, "to": stop, "values": [mean_loss(run, start, stop) for run in runs]}
            for start, stop in pairwise(edges)
        ],
        "held_out_loss": [score.get("loss") for score in scores],
        "held_out_step": [score.get("step") for score in scores],
    }


def _score(run: SavedRun) -> dict[str, Any]:
    """Of the model that it has saved, or would save now; or else its latest."""
    done = run.summary["evaluations"]
    return next((one for one in done if one["step"] == run.summary["model"]["step"]), done[-1] if done else {})


def _differing(tables: list[dict[str, Any]]) -> dict[str, list[Any]]:
    rows = {key: [table.get(key) for table in tables] for table in tables for key in table}
    return {key: values for key, values in rows.items() if any(value != values[0] for value in values)}


def mean_loss(run: SavedRun, start: float, stop: float) -> float | None:
    """Over the targets in this stretch of its tokens. A step that straddles an edge counts by its part inside."""
    sizes, ends, losses = run.column("tokens"), run.tokens, run.column("loss")
    inside = (np.minimum(ends, stop) - np.maximum(ends - sizes, start)).clip(0) / sizes
    weights = np.where(np.isfinite(losses), inside * run.column("targets"), 0)
    return float(np.nansum(weights * losses) / weights.sum()) if weights.any() else None


def comparison_tables(found: dict[str, Any]) -> dict[str, list[list[str]]]:
    """By their headings: rows of a label, and a cell for each run."""

    def row(label: str, values: list[Any], style: str) -> list[str]:
        return [label, *("-" if value is None else format(value, style) for value in values)]

    losses = [row(f"Loss, tokens {part['from']:,} to {part['to']:,}", part["values"], ".4f") for part in found["loss"]]
    is_scored = any(step is not None for step in found["held_out_step"])
    return {
        "Settings that differ": [[key, *map(shown, values)] for key, values in found["settings"].items()],
        "Results": [
            ["State", *found["states"]],
            row("Steps", found["steps"], ","),
            row("Tokens", found["tokens"], ","),
            row("Tokens per update", found["tokens_per_update"], ",.0f"),
            row("Tokens a second", found["tokens_per_second"], ",.0f"),
            *losses,
            *[row("Held-out loss", found["held_out_loss"], ".4f"), row("Scored at step", found["held_out_step"], ",")]
            * is_scored,
        ],
    }
