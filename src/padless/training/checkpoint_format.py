"""checkpoint.json: its stored keys, and how each of its formats is read."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from padless.errors import UserError
from padless.optim.scale import LossScale
from padless.redaction import redacted
from padless.reports.run_files import StoredIdentity, identity_from_format_1
from padless.training.identity import RunIdentity
from padless.training.state import TrainerState

CHECKPOINT_FORMAT = 2


@dataclass(frozen=True)
class Checkpoint:
    """All of a checkpoint but its tensors."""

    identity: RunIdentity
    machine: dict[str, Any]  # What was chosen for the machine, and on which layout.
    state: TrainerState
    metrics_bytes: int  # The size of metrics.jsonl at this step.
    checksums: dict[str, str]  # Of its files.
    stores: dict[str, Any]  # The run's pins, as in its summary.
    lora: dict[str, Any] | None = None  # The `rows` that are trained, the `base` under them, and PEFT's `settings`.


class _StoredScale(TypedDict):
    value: float
    factor: float
    window: int
    clean_steps: int


class _StoredState(TypedDict):
    step: int
    scale: _StoredScale
    skipped: int
    failures: int
    evaluations: list[dict[str, Any]]
    milestones: list[int]
    stream: dict[str, Any] | None


class _StoredCheckpoint(TypedDict):
    definition: StoredIdentity
    machine: dict[str, Any]
    progress: _StoredState
    metrics_bytes: int
    checksums: dict[str, str]
    stores: dict[str, Any]
    lora: dict[str, Any] | None


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    state = checkpoint.state
    scale = state.loss_scale
    stored: _StoredCheckpoint = {
        "definition": checkpoint.identity.to_json(),
        "machine": checkpoint.machine,
        "progress": {
            "step": state.step,
            "scale": {
                "value": scale.value,
                "factor": scale.factor,
                "window": scale.window,
                "clean_steps": scale.clean_steps,
            },
            "skipped": state.skipped_steps,
            "failures": state.failures,
            "evaluations": state.evaluations,
            "milestones": state.milestones,
            "stream": state.stream,
        },
        "metrics_bytes": checkpoint.metrics_bytes,
        "checksums": checkpoint.checksums,
        "stores": checkpoint.stores,
        "lora": checkpoint.lora,
    }
    content = redacted(stored)
    return json.dumps({"format": CHECKPOINT_FORMAT, **content, "checksum": _digest(content)}, indent=2).encode()


def decode_checkpoint(encoded: bytes, place: str) -> Checkpoint:
    """Read any known format. Damage raises `ValueError`, `KeyError`, `TypeError` or `AttributeError`."""
    content = json.loads(encoded)
    version = content.pop("format")
    if version > CHECKPOINT_FORMAT:
        raise UserError(f"{place}: has format {version}, and this padless reads {CHECKPOINT_FORMAT}. Upgrade padless.")
    if content.pop("checksum") != _digest(content):
        raise ValueError("its checksum differs")
    if version == 1:
        content = _from_format_1(content)
    stored = TypeAdapter(_StoredCheckpoint).validate_python(content)
    progress = stored["progress"]
    scale = progress["scale"]
    return Checkpoint(
        identity=RunIdentity.from_json(stored["definition"]),
        machine=stored["machine"],
        state=TrainerState(
            step=progress["step"],
            loss_scale=LossScale(scale["value"], scale["factor"], scale["window"], scale["clean_steps"]),
            skipped_steps=progress["skipped"],
            failures=progress["failures"],
            evaluations=progress["evaluations"],
            milestones=progress["milestones"],
            stream=progress["stream"],
        ),
        metrics_bytes=stored["metrics_bytes"],
        checksums=stored["checksums"],
        stores=stored["stores"],
        lora=stored["lora"],
    )


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    return content | {"definition": identity_from_format_1(content["definition"]), "stores": {}}


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
