"""A run as it goes: a bar on a terminal, and a line now and then elsewhere."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from padless.config.commands import TrainConfig
from padless.reports.best import best_of, improvements
from padless.reports.scores import describe_score
from padless.reports.terminal import harmless
from padless.training import state as loop
from padless.training.checkpointer import Event
from padless.training.state import Evaluated, Stepped
from padless.training.stopping import Stopped

SECONDS_BETWEEN_LINES = 10


def ending_lines(config: TrainConfig, progress: loop.TrainerState, steps: int, result: dict[str, Any]) -> list[str]:
    """Which weights were saved."""
    done, options = progress.evaluations, config.eval
    lines = [f"{name}: {signature}" for name, signature in (done[-1].get("signatures", {}) if done else {}).items()]
    if progress.step < steps:
        lines.append(
            f"Stopped early at step {progress.step}: {options.patience} scores brought no better {options.watched}."
        )
    for metric in options.metrics or ():
        best = best_of(done, metric)
        lines.append(
            f"The best {metric} is {best[metric]:.4g}, at step {best['step']}; that model is in best-{metric}."
        )
        if done[0][metric] is not None and not improvements([{}, done[0], best], metric)[-1]:
            lines.append(f"Before training it was {done[0][metric]:.4g}, so by {metric} this run brought nothing.")
    why = f"the best by {result['best_by']}" if result["best_by"] else "the last"
    return [*lines, f"The result has the {'smoothed ' * result['smoothed']}weights of step {result['step']}, {why}."]


def follow(
    events: Iterable[Event], steps: int, say: Callable[[str], None], console: Console
) -> tuple[list[Evaluated], Stopped | None]:
    """Read all events, with a bar if `console` is a terminal. Return the scores, and whatever stopped the run."""
    recent: deque[Stepped] = deque(maxlen=20)
    evaluations, printed, first, stopped = [], -float("inf"), None, None
    columns = (BarColumn(bar_width=20), TextColumn("{task.description}"))
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as bar:
        task = bar.add_task(f"{steps} steps", total=steps)
        for event in events:
            if isinstance(event, Stopped):
                stopped = event
                continue
            if isinstance(event, Evaluated):
                evaluations.append(event)
                say(f"Held-out at step {event.step}: {describe_score(vars(event.score))}")
                for name, score in event.score.sets.items():
                    say(f"  {harmless(name)}: {describe_score(vars(score))}")
                continue
            if event.skipped:
                scale = f" at a loss scale of {event.loss_scale:,.0f}" * (event.loss_scale > 1)
                say(f"Step {event.step} made no update: its loss or gradient is not finite{scale}.")
            if event.step == (first := first or event.step) + 1:
                recent.clear()  # The first step warms up, and would skew the rate.
            recent.append(event)
            seconds = sum(step.seconds for step in recent)
            speed = sum(step.tokens for step in recent) / seconds
            left = timedelta(seconds=round((steps - event.step) * seconds / len(recent)))
            line = f"step {event.step}/{steps}  loss {event.loss:.4f}  {speed:,.0f} tokens/s  {left} left"
            bar.update(task, completed=event.step, description=line)
            if not console.is_terminal and (event.step == steps or time.monotonic() > printed + SECONDS_BETWEEN_LINES):
                say(line)
                printed = time.monotonic()
    return evaluations, stopped
