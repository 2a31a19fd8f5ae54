"""The files of a run's folder. Reading them needs no torch."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from padless.errors import UserError
from padless.files.folders import Folder
from padless.files.urls import is_url
from padless.redaction import public_url
from padless.training.identity import RunIdentity, upgraded_definition

RUN_FORMAT = 2
CONFIG, SUMMARY, METRICS, MODEL, ADAPTER = "run.yaml", "run.json", "metrics.jsonl", "model", "adapter"
TRANSLATIONS = "translations"
MODEL_MARK, ADAPTER_MARK = "config.json", "adapter_config.json"  # Uploaded last.


@dataclass(frozen=True)
class _Resumable:
    """What a later command needs of a summary."""

    definition: RunIdentity
    stores: dict[str, dict[str, Any]]
    evaluations: list[dict[str, Any]]
    earlier_model: int | None  # While saved models await an extension or a repair: the step at which they ended.


def read_summary(folder: Folder) -> dict[str, Any] | None:
    """Return the run's summary in today's format, or None if it is missing or damaged."""
    try:
        summary = json.loads(folder.read(SUMMARY) or "")
        version = summary["padless_run"]
        if version > RUN_FORMAT:
            raise UserError(f"{folder}: has format {version}, and this padless reads {RUN_FORMAT}. Upgrade padless.")
        if version == 1:
            summary = _from_format_1(summary)
        TypeAdapter(_Resumable).validate_python(summary)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    return summary


def _from_format_1(summary: dict[str, Any]) -> dict[str, Any]:
    for pin in summary["stores"].values():
        pin["sources"] = [public_url(source) if is_url(source) else source for source in pin["sources"]]
    accounts = [*summary["sources"].values()] if "sources" in summary else [summary["data"]]
    for account in (*accounts, *summary["held_out"].values()):
        account["ledger"]["sequences"] = account["ledger"]["records_kept"]
    return summary | {"definition": upgraded_definition(summary["definition"]), "earlier_model": None}
