"""One HTML page about some runs, which loads nothing and runs no script."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from padless.planning.account import Account
from padless.reports import ledger, plots
from padless.reports.comparison import compare, comparison_tables
from padless.reports.inspection import length_bins
from padless.reports.runs import SavedRun, shown
from padless.reports.scores import describe_score
from padless.reports.settings import lora_rows, probe_rows
from padless.reports.terminal import Rows, harmless
from padless.reports.timing import time_rows
from padless.version import __version__


def page(runs: Sequence[SavedRun]) -> str:
    environment = jinja2.Environment(
        autoescape=True, finalize=lambda value: value if isinstance(value, Markup) else harmless(str(value))
    )
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        version=__version__,
        runs=[_section(run) for run in runs],
        curves={title: Markup(svg) for title, svg in plots.curves(runs).items()},
        comparison=comparison_tables(compare(runs)) if len(runs) > 1 else {},
    )


def _section(run: SavedRun) -> dict[str, Any]:
    summary, time = run.summary, run.time()
    sources = summary.get("sources") or {"": summary["data"]}
    rows: Rows = []
    charts = {"Where the time went": plots.time_chart(time["seconds"])} if time else {}
    for role, accounts in (("Training", sources), ("Held-out", summary["held_out"])):
        for name, saved in accounts.items():
            account = Account.from_json(saved)
            is_own_store = role == "Training" or all(account.store != other["store"] for other in sources.values())
            rows += [("Source", name)] * (name not in ("", "held-out"))
            rows += ledger.store_rows(account.ledger, account.store) * is_own_store + ledger.sequence_rows(
                account, role
            )
            if role == "Training" and account.lengths:
                charts[f"Lengths{f' of {name}' * bool(name)}"] = plots.length_chart(length_bins(account.lengths))
    return {
        "name": run.name,
        "state": run.state,
        "charts": {title: Markup(svg) for title, svg in charts.items()},
        "tables": {
            "Time": time_rows(time) if time else [],
            "Held-out scores": [(f"Step {one['step']:,}", describe_score(one)) for one in summary["evaluations"][-12:]],
            "Ledger": rows,
            "Model": probe_rows(run.settings.get("model.name", "It"), summary["probe"])
            + lora_rows(summary.get("lora")),
        },
        "settings": [(key, shown(value)) for key, value in run.settings.items() if value is not None],
    }
