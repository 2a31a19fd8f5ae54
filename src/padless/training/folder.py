"""A run's folder: its resolved config, its metrics, its summary and its model."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from padless.config.options import CONFIG_FORMAT, TrainConfig
from padless.config.tree import leaves
from padless.errors import UserError
from padless.files.atomic import locked, write_text
from padless.files.paths import is_vacant
from padless.files.strict_json import to_json
from padless.models.source import Source
from padless.store.store import Store
from padless.training.loop import Evaluated, Stepped

RUN_FORMAT = 1
CONFIG, SUMMARY, METRICS, MODEL = "run.yaml", "run.json", "metrics.jsonl", "model"
_LOCK = ".lock"


def check_usable(folder: Path) -> dict[str, Any] | None:
    """The summary of the run in `folder`, None if it is vacant, and an error if it holds anything else."""
    if is_vacant(folder, but=(_LOCK, f".{SUMMARY}.partial")):
        return None
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        version = summary["padless_run"]
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{folder}: already holds something that is not a padless run. Choose another --out.") from None
    if version != RUN_FORMAT:
        raise UserError(f"{folder}: has format {version}, and this padless reads {RUN_FORMAT}. Upgrade padless.")
    return summary


def identity(config: TrainConfig, source: Source, store: Store, held_out: Store | None) -> dict[str, Any]:
    """All that defines a run: its inputs, and the resolved options that are not free."""
    key = store.manifest.key
    data = {part: key[part] for part in ("vocabulary", "tokenizer", "chat template")}
    data |= {"data": store.manifest.digest, "starting model": source.digest(), "data's preparation": key["options"]}
    data["held-out data"] = held_out.manifest.digest if held_out else None
    options = {leaf.flag: leaf.value(config) for leaf in leaves(TrainConfig) if not leaf.about.free}
    return json.loads(json.dumps({"inputs": data, "options": options}))


def is_finished(folder: Path, ours: dict[str, Any]) -> bool:
    """Whether `folder` holds the model of the run with this identity. Another run's model there is an error."""
    if (summary := check_usable(folder)) is None or not (folder / MODEL).exists():
        return False  # A run that ended without a model left nothing to keep.
    theirs = summary["identity"]
    changes = [
        f"its {part} has changed" for part, value in ours["inputs"].items() if theirs["inputs"].get(part) != value
    ]
    changes += [
        f"{flag} was {json.dumps(theirs['options'].get(flag))} and is now {json.dumps(value)}"
        for flag, value in ours["options"].items()
        if theirs["options"].get(flag) != value
    ]
    if changes:
        raise UserError(
            f"{folder}: already holds another run: {'; '.join(changes)}. Choose another --out, or delete it."
        )
    return True


def record(
    folder: Path,
    config: TrainConfig,
    summary: dict[str, Any],
    events: Iterable[Stepped | Evaluated],
    save: Callable[[Path], None],
) -> Iterator[Stepped | Evaluated]:
    """Pass events on, writing each down, and save the model after the last."""
    evaluations: list[dict[str, Any]] = []

    def write_summary() -> None:
        write_text(
            folder / SUMMARY, to_json({"padless_run": RUN_FORMAT, **summary, "evaluations": evaluations}, 2) + "\n"
        )

    with locked(folder / _LOCK, wait=False):
        if is_finished(folder, summary["identity"]):
            raise UserError(f"{folder}: another padless has finished this run meanwhile. Use its {MODEL} folder.")
        write_summary()
        tree = {"format": CONFIG_FORMAT, **json.loads(json.dumps(asdict(config)))}
        write_text(folder / CONFIG, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))
        with (folder / METRICS).open("w", encoding="utf-8", buffering=1) as metrics:
            for event in events:
                if isinstance(event, Stepped):
                    metrics.write(to_json(vars(event)) + "\n")
                else:
                    evaluations.append({"step": event.step, **asdict(event.score)})
                    write_summary()
                yield event
        save(folder / MODEL)
