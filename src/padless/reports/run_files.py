"""The files of a run's folder. Reading them needs no torch."""

import json
from typing import Any

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from padless.errors import UserError
from padless.files.folders import Folder
from padless.files.urls import is_url
from padless.redaction import public_url

RUN_FORMAT = 2
CONFIG = "run.yaml"
SUMMARY = "run.json"
METRICS = "metrics.jsonl"
MODEL = "model"
ADAPTER = "adapter"
TRANSLATIONS = "translations"
# The file that is uploaded last, and so marks its folder as whole.
MODEL_MARK = "config.json"
ADAPTER_MARK = "adapter_config.json"


class StoredIdentity(TypedDict):
    """The key "definition" of run.json and of a checkpoint."""

    options: dict[str, Any]
    inputs: dict[str, Any]
    steps: int
    first_step: int
    offset: int
    fitted: list[str]
    balance: float


class _Resumable(TypedDict):
    """What a later command needs of a summary."""

    definition: StoredIdentity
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
    return summary | {"definition": identity_from_format_1(summary["definition"]), "earlier_model": None}


def identity_from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a definition of format 1 as one of format 2.

    That format does not say which flags were given. A step that other data might not fit into counts as fitted.
    Its runs have no balance loss, and those of every task have a --length-factor.
    """
    options = dict(stored["options"])
    if options["--task"] != "translation":
        options["--length-factor"] = None
    is_small = options["--step-tokens"] and options["--step-tokens"] < options["--max-length"]
    return stored | {"options": options, "fitted": ["--step-tokens"] if is_small else [], "balance": 0.0}
