"""A report's charts, as SVG."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from padless.reports.runs import Floats, SavedRun
from padless.reports.terminal import harmless
from padless.reports.timing import NAMES

MOST_POINTS, LONGEST_LABEL = 500, 48
# The browser draws the text, so any script shows; and a dollar sign in a name stays one.
_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "text.usetex": False, "font.size": 9}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "grid.alpha": 0.25, "legend.frameon": False}
Line = tuple[str, Floats, Floats, dict[str, Any]]  # Its label, x, y and style.


def curves(runs: Sequence[SavedRun]) -> dict[str, str]:
    """By their titles. All are over tokens, on which runs with other steps can be compared."""
    started = [(f"C{number}", run) for number, run in enumerate(runs) if run.steps]

    def each(values: Callable[[SavedRun], Floats]) -> list[Line]:
        return [(run.name, run.tokens, values(run), {"color": colour}) for colour, run in started]

    held_out = [line for colour, run in started for line in _held_out(run, colour)]
    lines = {
        "Loss": each(lambda run: run.column("loss")) + held_out,
        "Loss by source": [line for _, run in started for line in _by_source(run, f"{run.name}: " * (len(runs) > 1))],
        "Learning rate": each(lambda run: run.column("lr")),
        "Gradient norm, before clipping": each(lambda run: run.column("grad_norm")),
        "Tokens a second": each(lambda run: run.column("tokens") / run.column("seconds")),
    }
    return {title: _svg(_lines, found, not title.startswith("Loss")) for title, found in lines.items() if found}


def _held_out(run: SavedRun, colour: str) -> list[Line]:
    steps, losses = (np.array([one[key] for one in run.summary["evaluations"]], float) for key in ("step", "loss"))
    tokens = np.interp(steps, run.column("step"), run.tokens, left=0)
    style = {"color": colour, "marker": "o", "markersize": 4, "linestyle": ":"}
    return [(f"{run.name}, held out", tokens, losses, style)] * bool(len(steps))


def _by_source(run: SavedRun, prefix: str) -> list[Line]:
    return [
        (prefix + label, run.tokens, np.array([step["labels"][label]["loss"] for step in run.steps], float), {})
        for label in run.steps[-1].get("labels", ())
    ]


def _lines(axes: Any, lines: list[Line], from_zero: bool) -> list[tuple[Any, str]]:
    """A long run is drawn as the means of runs of steps."""
    drawn = []
    for label, x, y, style in lines:
        x, y = x[np.isfinite(y)], y[np.isfinite(y)]
        if len(x) > MOST_POINTS:
            x, y = (np.array([part.mean() for part in np.array_split(values, MOST_POINTS)]) for values in (x, y))
        drawn.append((axes.plot(x, y, **{"linewidth": 1.2, "marker": "." if len(x) < 30 else ""} | style)[0], label))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(xlabel="tokens", xlim=(0, None), ylim=(0 if from_zero else None, None))
    axes.grid()
    return drawn


def time_chart(seconds: dict[str, float]) -> str:
    def draw(axes: Any) -> None:
        shares = np.array(list(seconds.values())) / sum(seconds.values())
        bars = axes.barh([NAMES.get(part, part) for part in seconds], shares)
        axes.bar_label(bars, [f"{spent:,.1f} s" for spent in seconds.values()], padding=3)
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.invert_yaxis()

    return _svg(draw)


def length_chart(bins: list[tuple[str, int]]) -> str:
    def draw(axes: Any) -> None:
        labels, counts = zip(*bins, strict=True)
        axes.bar_label(axes.barh(labels, counts), [f"{number:,}" for number in counts], padding=3)
        axes.set(xlabel="examples", ylabel="tokens")
        axes.invert_yaxis()

    return _svg(draw)


def _svg(draw: Callable[..., list[tuple[Any, str]] | None], *arguments: Any) -> str:
    """`draw` returns what the legend lists."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # Of glyphs that its own font lacks.
        figure, text = Figure((5.6, 3.2), layout="constrained"), io.StringIO()
        if legend := draw(axes := figure.subplots(), *arguments):
            labels = [label if len(label) <= LONGEST_LABEL else "…" + label[-LONGEST_LABEL:] for _, label in legend]
            axes.legend([line for line, _ in legend], map(harmless, labels), loc="best")
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
