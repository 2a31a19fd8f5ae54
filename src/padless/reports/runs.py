"""A run's folder, read back. The run may still be going."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from padless.config.commands import TrainConfig
from padless.config.parsing import as_tree
from padless.errors import UserError
from padless.files.folders import open_folder
from padless.files.paths import cache_folder
from padless.files.urls import is_url, place_of
from padless.training.layout import CONFIG, METRICS, MODEL, MODEL_MARK, read_summary

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class SavedRun:
    name: str
    summary: dict[str, Any]
    settings: dict[str, Any]  # By their keys in the YAML, with dots.
    steps: list[dict[str, Any]]
    is_finished: bool

    def column(self, name: str) -> Floats:
        """NaN where a step lacks it."""
        return np.array([step.get(name) for step in self.steps], float)

    @property
    def tokens(self) -> Floats:
        """After each step. A fork counts from where it began."""
        return self.column("tokens").cumsum()

    @property
    def speed(self) -> float | None:
        """Tokens a second, without a first step that warms up."""
        timed = slice(len(self.steps) > 1, None)
        return self.column("tokens")[timed].sum() / self.column("seconds")[timed].sum() if self.steps else None

    @property
    def state(self) -> str:
        last = self.steps[-1]["step"] if self.steps else 0
        return f"{'finished' if self.is_finished else 'unfinished'} at step {last:,} of {self.summary['steps']:,}"

    def time(self) -> dict[str, Any] | None:
        """The account with which its last command ended or, until then, the first rank's sums."""
        if self.summary.get("time") or not self.steps:
            return self.summary.get("time") or None
        names = [name for name in self.steps[-1] if name.endswith("_seconds")]
        seconds = {name.removesuffix("_seconds"): float(np.nansum(self.column(name))) for name in names}
        totals = {"steps": len(self.steps), "tokens": self.tokens[-1], "step_seconds": self.column("seconds").sum()}
        return {**totals, "seconds": seconds}


def read_run(name: str) -> SavedRun:
    folder = open_folder(name, cache_folder(None))
    if (summary := read_summary(folder)) is None:
        raise UserError(f"{folder}: holds no run. Give the --out of a `padless train` that has begun its steps.")
    try:
        settings = flattened(yaml.safe_load(folder.read(CONFIG) or b"{}"))
    except (yaml.YAMLError, AttributeError):
        raise UserError(f"{folder}/{CONFIG}: is not as padless wrote it. Restore it, or delete it.") from None
    steps = []
    for line in (folder.read(METRICS) or b"").splitlines():
        with suppress(ValueError):  # The last may be half written.
            steps.append(json.loads(line))
    settings.pop("format", None)
    return SavedRun(str(folder), summary, _public(settings), steps, MODEL_MARK in folder.names(MODEL))


def settings_of(config: TrainConfig) -> dict[str, Any]:
    """Those that are set."""
    return {key: value for key, value in _public(flattened(as_tree(config))).items() if value is not None}


def flattened(tree: Mapping[str, Any], joint: str = ".") -> dict[str, Any]:
    """A list of named things, such as sources, counts as a mapping."""
    found: dict[str, Any] = {}
    for key, value in tree.items():
        if value and isinstance(value, list) and all(isinstance(item, dict) and "name" in item for item in value):
            value = {item["name"]: item for item in value}
        inner = flattened(value, joint) if isinstance(value, dict) else {"": value}
        found |= {joint.join(filter(None, (key, name))): leaf for name, leaf in inner.items()}
    return found


def _public(value: Any) -> Any:
    """Without the passwords and signatures in URLs."""
    if isinstance(value, dict):
        return {key: _public(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_public, value))
    name, is_named, path = value.partition("=") if isinstance(value, str) and not is_url(value) else ("", "", value)
    return name + is_named + place_of(path) if isinstance(path, str) and is_url(path) else value


def shown(value: Any) -> str:
    """A setting, as it would be typed."""
    if isinstance(value, list):
        return " ".join(map(shown, value))
    return value if isinstance(value, str) else "-" if value is None else json.dumps(value)
