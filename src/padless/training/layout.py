"""The files of a run's folder. Reading them needs no torch."""

import json
from typing import Any

from padless.errors import UserError
from padless.files.folders import Folder

RUN_FORMAT = 1
CONFIG, SUMMARY, METRICS, MODEL, ADAPTER = "run.yaml", "run.json", "metrics.jsonl", "model", "adapter"
TRANSLATIONS = "translations"
MODEL_MARK, ADAPTER_MARK = "config.json", "adapter_config.json"  # Uploaded last.


def read_summary(folder: Folder) -> dict[str, Any] | None:
    """None if the folder holds no run."""
    try:
        summary = json.loads(folder.read(SUMMARY) or "")
        version = summary["padless_run"]
    except (ValueError, KeyError, TypeError):
        return None
    if version != RUN_FORMAT:
        raise UserError(f"{folder}: has format {version}, and this padless reads {RUN_FORMAT}. Upgrade padless.")
    return summary
