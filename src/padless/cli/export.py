"""`export`."""

from pathlib import Path

from padless.config.commands import ExportConfig
from padless.files.folders import open_folder
from padless.reports import ledger
from padless.reports.terminal import count, harmless, labelled
from padless.training.exporting import export


def run_export(config: ExportConfig) -> None:
    result = export(config)
    out = open_folder(config.out, Path())
    if result is None:
        print(harmless(f"The adapter, merged into its base, is in {out}"))
    elif isinstance(result, int):
        what = "adapter" if config.adapter else "model"
        if config.which != "model":
            what = f"{config.which} {what}, as"
        averaged = f", averaged over {len(config.folders)} checkpoints," if len(config.folders) > 1 else ""
        print(harmless(f"The {what} of step {result}{averaged} is in {out}"))
    else:
        rows, account = result
        print(labelled([*ledger.sequence_rows(account, "Exported"), ("Parquet", f"{count(rows, 'row')} in {out}")]))
