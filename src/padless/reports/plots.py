"""A report's charts, as SVG."""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from padless.reports.runs import Floats, SavedRun
from padless.reports.terminal import harmless
from padless.reports.timing import NAMES

MOST_POINTS = 500
LONGEST_LABEL = 48
_SCORES = {  # Drawn for the runs that log them.
    "balance_loss": "Balance loss",
    "max_expert_load": "Load on the busiest expert, over its layer's mean",
    "reward_accuracy": "Reward accuracy",
    "reward_margin": "Reward margin",
    "chosen_logprob": "Log-probability of chosen answers",
    "rejected_logprob": "Log-probability of rejected answers",
    "teacher_agreement": "Agreement with the teacher",
    "macro_f1": "Macro F1",
    "entity_f1": "Entity F1",
    "spearman": "Spearman's correlation",
}
_STYLE: Any = {  # matplotlib types the keys as literals.
    "svg.fonttype": "none",  # The browser draws the text, so any script shows.
    "text.parse_math": False,  # A dollar sign in a name stays one.
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class _Line:
    label: str
    tokens: Floats
    values: Floats
    style: dict[str, Any] = field(default_factory=dict)


def curves(runs: Sequence[SavedRun]) -> dict[str, str]:
    """Return charts by their titles. All are over tokens, on which runs with other batch sizes can be compared."""
    started = [(f"C{number}", run) for number, run in enumerate(runs) if run.steps]

    def line_of_each_run(values: Callable[[SavedRun], Floats]) -> list[_Line]:
        return [_Line(run.name, run.tokens, values(run), {"color": color}) for color, run in started]

    held_out = [_held_out_line(run, color) for color, run in started if run.summary["evaluations"]]
    by_source = []
    for _, run in started:
        by_source += _source_lines(run, prefix=f"{run.name}: " if len(runs) > 1 else "")
    charts = {
        "Loss": line_of_each_run(lambda run: run.column("loss")) + held_out,
        "Loss by source": by_source,
        **{title: _score_lines(started, name) for name, title in _SCORES.items()},
        "Learning rate": line_of_each_run(lambda run: run.column("lr")),
        "Gradient norm, before clipping": line_of_each_run(lambda run: run.column("grad_norm")),
        "Tokens a second": line_of_each_run(lambda run: run.column("tokens") / run.column("seconds")),
    }
    return {
        title: _svg(partial(_draw_lines, lines=lines, from_zero=not title.startswith(("Loss", *_SCORES.values()))))
        for title, lines in charts.items()
        if lines
    }


def _score_lines(runs: Sequence[tuple[str, SavedRun]], name: str) -> list[_Line]:
    lines = []
    for color, run in runs:
        if name in run.steps[-1]:
            lines.append(_Line(run.name, run.tokens, run.column(name), {"color": color}))
        if any(name in scores for scores in run.summary["evaluations"]):
            lines.append(_held_out_line(run, color, name))
    return lines


def _held_out_line(run: SavedRun, color: str, name: str = "loss") -> _Line:
    evaluations = run.summary["evaluations"]
    steps = np.array([scores["step"] for scores in evaluations], float)
    values = np.array([scores.get(name) for scores in evaluations], float)
    tokens = np.interp(steps, run.column("step"), run.tokens, left=0)
    style = {"color": color, "marker": "o", "markersize": 4, "linestyle": ":"}
    return _Line(f"{run.name}, held out", tokens, values, style)


def _source_lines(run: SavedRun, prefix: str) -> list[_Line]:
    lines = []
    for label in run.steps[-1].get("labels", ()):
        losses = np.array([step["labels"][label]["loss"] for step in run.steps], float)
        lines.append(_Line(prefix + label, run.tokens, losses))
    return lines


def _draw_lines(axes: Axes, lines: list[_Line], from_zero: bool) -> None:
    handles = []
    for line in lines:
        is_finite = np.isfinite(line.values)
        x = _thinned(line.tokens[is_finite])
        y = _thinned(line.values[is_finite])
        style: dict[str, Any] = {"linewidth": 1.2, "marker": "." if len(x) < 30 else "", **line.style}
        handles += axes.plot(x, y, **style)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(xlabel="tokens", xlim=(0, None), ylim=(0 if from_zero else None, None))
    axes.grid()
    axes.legend(handles, [_legend_label(line.label) for line in lines], loc="best")


def _thinned(values: Floats) -> Floats:
    """Return the values or, if they are too many to draw, the means of equal stretches of them."""
    if len(values) <= MOST_POINTS:
        return values
    return np.array([stretch.mean() for stretch in np.array_split(values, MOST_POINTS)])


def _legend_label(label: str) -> str:
    if len(label) > LONGEST_LABEL:
        label = "…" + label[-LONGEST_LABEL:]
    return harmless(label)


def time_chart(seconds: dict[str, float]) -> str:
    def draw(axes: Axes) -> None:
        shares = np.array(list(seconds.values())) / sum(seconds.values())
        bars = axes.barh([NAMES.get(part, part) for part in seconds], shares)
        axes.bar_label(bars, [f"{spent:,.1f} s" for spent in seconds.values()], padding=3)
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.invert_yaxis()

    return _svg(draw)


def load_chart(load: list[list[float]]) -> str:
    def draw(axes: Axes) -> None:
        # Cells, and no image, which the page would not load.
        colors = TwoSlopeNorm(1, vmin=0, vmax=max(2, np.max(load)))
        cells = axes.pcolormesh(*map(range, np.shape(load)[::-1]), load, shading="nearest", cmap="RdBu_r", norm=colors)
        scale: Any = axes.figure.colorbar(cells).solids
        scale.set_rasterized(False)
        axes.set(xlabel="expert", ylabel="layer with experts")
        axes.locator_params(integer=True)
        axes.invert_yaxis()

    return _svg(draw)


def length_chart(bins: list[tuple[str, int]]) -> str:
    def draw(axes: Axes) -> None:
        labels, counts = zip(*bins, strict=True)
        axes.bar_label(axes.barh(labels, counts), [f"{number:,}" for number in counts], padding=3)
        axes.set(xlabel="examples", ylabel="tokens")
        axes.invert_yaxis()

    return _svg(draw)


def _svg(draw: Callable[[Axes], None]) -> str:
    """Return the <svg> element of a chart."""
    file = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # Of glyphs that its own font lacks.
        figure = Figure((5.6, 3.2), layout="constrained")
        draw(figure.subplots())
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = file.getvalue()
    return text[text.index("<svg") :]
