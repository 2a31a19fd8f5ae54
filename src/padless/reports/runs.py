"""A run's folder, read back. The run may still be going."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, PositiveFloat, PositiveInt, TypeAdapter

from padless.config.commands import TrainConfig
from padless.config.options import SourceOptions
from padless.config.parsing import as_tree
from padless.config.tree import leaves
from padless.config.yaml_text import load_document
from padless.errors import UserError, warn
from padless.files.folders import Folder, open_folder
from padless.files.paths import cache_folder
from padless.planning.account import Account
from padless.redaction import redacted
from padless.reports.run_files import CONFIG, METRICS, MODEL, MODEL_MARK, SUMMARY, StoredIdentity, read_summary
from padless.reports.terminal import count

Floats = NDArray[np.float64]
_StoredAccount = Annotated[dict[str, Any], AfterValidator(Account.from_json)]


@dataclass(frozen=True)
class _Step:
    """What the reports cannot do without, here and below."""

    step: int
    tokens: PositiveInt
    targets: int
    seconds: PositiveFloat
    loss: float | None


@dataclass(frozen=True)
class _Summary:
    steps: int
    model: dict[str, Any]
    probe: dict[str, Any]
    definition: StoredIdentity
    evaluations: list[dict[str, Any]]
    held_out: dict[str, _StoredAccount]
    data: _StoredAccount | None = None
    sources: dict[str, _StoredAccount] | None = None


@dataclass(frozen=True)
class SavedRun:
    name: str
    summary: dict[str, Any]
    settings: dict[str, Any]  # By their keys in the YAML, with dots.
    steps: list[dict[str, Any]]
    is_finished: bool

    def column(self, name: str) -> Floats:
        """Return a metric at each step, NaN where a step lacks it."""
        return np.array([step.get(name) for step in self.steps], float)

    @property
    def tokens(self) -> Floats:
        """The tokens trained so far, after each step. A fork counts from where it began."""
        return self.column("tokens").cumsum()

    @property
    def speed(self) -> float | None:
        """Tokens a second, without a first step that warms up."""
        if not self.steps:
            return None
        first = 1 if len(self.steps) > 1 else 0
        return self.column("tokens")[first:].sum() / self.column("seconds")[first:].sum()

    @property
    def state(self) -> str:
        """How far the run has come, in words."""
        last_step = self.steps[-1]["step"] if self.steps else 0
        total_steps = self.summary["steps"]
        if not self.is_finished:
            text = "unfinished"
        elif last_step < total_steps:
            text = "stopped early"
        else:
            text = "finished"
        text += f" at step {last_step:,} of {total_steps:,}"
        if self.is_finished and self.summary["model"]["step"] != last_step:
            text += f", keeping step {self.summary['model']['step']:,}"
        if self.steps and self.steps[-1]["loss"] is None:
            text += ", with a loss that is not finite"
        return text

    def time(self) -> dict[str, Any] | None:
        """Return the account of time with which its last command ended or, until then, the first rank's sums."""
        if self.summary.get("time"):
            return self.summary["time"]
        if not self.steps:
            return None
        names = [name for name in self.steps[-1] if name.endswith("_seconds")]
        seconds = {name.removesuffix("_seconds"): float(np.nansum(self.column(name))) for name in names}
        totals = {"steps": len(self.steps), "tokens": self.tokens[-1], "step_seconds": self.column("seconds").sum()}
        return {**totals, "seconds": seconds}


def read_run(name: str) -> SavedRun:
    """Return all that is whole of the run's files, and name what is not."""
    folder = open_folder(name, cache_folder(None))
    if {SUMMARY, METRICS}.isdisjoint(folder.names()):
        raise UserError(f"{folder}: holds no run. Give the --out of a `padless train` that has begun its steps.")
    summary = redacted(read_summary(folder))
    try:
        TypeAdapter(_Summary).validate_python(summary)
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{folder}/{SUMMARY}: is not as padless wrote it. Restore it from a copy, or delete it and run the same "
            "`padless train` again, which writes it from a checkpoint."
        ) from None
    is_finished = MODEL_MARK in folder.names(MODEL) and not summary["earlier_model"]
    return SavedRun(str(folder), summary, _read_settings(folder), _read_steps(folder), is_finished)


def _read_settings(folder: Folder) -> dict[str, Any]:
    try:
        return _settings(load_document((folder.read(CONFIG) or b"").decode(), CONFIG))
    except (UserError, ValueError, TypeError, AttributeError):
        warn(f"{folder}/{CONFIG}: is missing or damaged, so the run's settings are left out.")
        return {}


def _read_steps(folder: Folder) -> list[dict[str, Any]]:
    steps = []
    damaged = []
    step_type = TypeAdapter(_Step)
    lines = (folder.read(METRICS) or b"").split(b"\n")[:-1]  # The last may be half written.
    for number, line in enumerate(lines, 1):
        try:
            step = json.loads(line)
            step_type.validate_python(step)
        except ValueError:
            damaged.append(number)
        else:
            steps.append(step)
    if damaged:
        warn(f"{folder}/{METRICS}:{damaged[0]}: is damaged. The figures leave out {count(len(damaged), 'such line')}.")
    return steps


def _settings(tree: dict[str, Any]) -> dict[str, Any]:
    """Return a run's YAML by dotted keys, without secrets. A source has only what is not at its default."""
    defaults = {leaf.keyword: leaf.default for leaf in leaves(SourceOptions)}
    sources = []
    for source in tree.get("sources") or ():
        sources.append({key: value for key, value in source.items() if value != defaults.get(key)})
    return flattened(redacted(tree | {"format": None, "sources": sources or None}))


def settings_of(config: TrainConfig) -> dict[str, Any]:
    """Return the options that have a value, by dotted keys."""
    return {key: value for key, value in _settings(as_tree(config)).items() if value is not None}


def flattened(tree: Mapping[str, Any], joint: str = ".") -> dict[str, Any]:
    """Return a tree's leaves by their joined keys. A list of named things, such as sources, counts as a mapping."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if _is_list_of_named(value):
            value = {item["name"]: item for item in value}
        if not isinstance(value, dict):
            flat[key] = value
            continue
        for inner_key, leaf in flattened(value, joint).items():
            flat[joint.join(filter(None, (key, inner_key)))] = leaf
    return flat


def _is_list_of_named(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and "name" in item for item in value)


def shown(value: object) -> str:
    """Return a setting as it would be typed."""
    if value is None:
        return "-"
    if isinstance(value, list | tuple):
        return " ".join(map(shown, value))
    return value if isinstance(value, str) else json.dumps(value)
