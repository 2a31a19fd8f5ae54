"""`report` and `compare`, which need no torch."""

from pathlib import Path

from rich.table import Table

from padless.config.commands import CompareConfig, ReportConfig
from padless.errors import UserError
from padless.files.atomic import write_text
from padless.files.strict_json import to_json
from padless.reports.comparison import compare, comparison_tables
from padless.reports.runs import read_run
from padless.reports.terminal import console, harmless


def run_report(config: ReportConfig) -> None:
    from padless.reports.page import page  # Here, because matplotlib takes a second.

    out = Path(config.out).expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"{config.out}: is no page. Give --out a file that ends in .html.")
    text = page([read_run(name) for name in config.runs])
    out.parent.mkdir(parents=True, exist_ok=True)
    write_text(out, text)
    print(harmless(f"The report is in {config.out}"))


def run_compare(config: CompareConfig, *, as_json: bool = False) -> None:
    comparison = compare([read_run(name) for name in config.runs])
    if as_json:
        print(to_json(comparison))
        return
    table = Table(box=None, pad_edge=False)
    for name in ("", *comparison["runs"]):
        table.add_column(harmless(name), overflow="fold")
    for title, rows in comparison_tables(comparison).items():
        table.add_row(title, style="bold")
        for label, *cells in rows or [["none"]]:
            table.add_row("  " + harmless(label), *map(harmless, cells))
    terminal = console()
    if not terminal.is_terminal:
        terminal.width = 10_000  # So that no cell is folded in a pipe.
    terminal.print(table, soft_wrap=False)
