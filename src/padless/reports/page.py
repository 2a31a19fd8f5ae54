"""One HTML page about some runs, which loads nothing and runs no script."""

from collections.abc import Sequence
from importlib.resources import files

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
from padless.reports.timing import shown_parts, time_rows
from padless.version import __version__

EVALUATIONS_LISTED = 12


def page(runs: Sequence[SavedRun]) -> str:
    """Return the HTML of a report on these runs."""
    environment = jinja2.Environment(autoescape=True, finalize=_harmless_text)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        version=__version__,
        runs=[_section(run) for run in runs],
        curves={title: Markup(svg) for title, svg in plots.curves(runs).items()},
        comparison=comparison_tables(compare(runs)) if len(runs) > 1 else {},
    )


def _harmless_text(value: object) -> str:
    return value if isinstance(value, Markup) else harmless(str(value))


def _section(run: SavedRun) -> dict[str, object]:
    """Return what the template shows of one run."""
    summary = run.summary
    time = run.time()
    stored_sources = summary.get("sources") or {"": summary["data"]}
    sources = {name: Account.from_json(stored) for name, stored in stored_sources.items()}
    held_out = {name: Account.from_json(stored) for name, stored in summary["held_out"].items()}

    charts = {}
    if time:
        charts["Where the time went"] = plots.time_chart(shown_parts(time))
    if "expert_load" in summary:
        charts["Load on each expert, over its layer's mean"] = plots.load_chart(summary["expert_load"])
    for name, account in sources.items():
        if account.lengths:
            title = f"Lengths of {name}" if name else "Lengths"
            charts[title] = plots.length_chart(length_bins(account.lengths))

    evaluations = summary["evaluations"][-EVALUATIONS_LISTED:]
    model_name = run.settings.get("model.name", "It")
    return {
        "name": run.name,
        "state": run.state,
        "charts": {title: Markup(svg) for title, svg in charts.items()},
        "tables": {
            "Time": time_rows(time) if time else [],
            "Held-out scores": [(f"Step {scores['step']:,}", describe_score(scores)) for scores in evaluations],
            "Ledger": _ledger_rows(sources, held_out),
            "Model": probe_rows(model_name, summary["probe"]) + lora_rows(summary.get("lora")),
        },
        "settings": [(key, shown(value)) for key, value in run.settings.items() if value is not None],
    }


def _ledger_rows(sources: dict[str, Account], held_out: dict[str, Account]) -> Rows:
    training_stores = {account.store for account in sources.values()}
    rows: Rows = []
    for role, accounts in (("Training", sources), ("Held-out", held_out)):
        for name, account in accounts.items():
            if name not in ("", "held-out"):
                rows.append(("Source", name))
            if role == "Training" or account.store not in training_stores:
                rows += ledger.store_rows(account.ledger, account.store)
            rows += ledger.sequence_rows(account, role)
    return rows
