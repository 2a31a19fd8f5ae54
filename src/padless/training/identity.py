"""What makes a run the run that it is, and how a later command relates to it."""

import json
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from padless.config.commands import TrainConfig
from padless.config.defaults import OWNERS
from padless.config.options import ReadOptions, SearchOptions
from padless.config.tree import Leaf, as_keywords, leaves, with_values
from padless.errors import UserError
from padless.redaction import redacted
from padless.reports.run_files import StoredIdentity

_DEFINING = {leaf.flag: leaf for leaf in leaves(TrainConfig) if not leaf.about.free}
_SAVING = {"--save-every", "--save-minutes", "--keep-last", "--keep-every"}
_SCALING = {"--loss-scale", "--fixed-loss-scale"}
# Free, and yet remembered: a rerun that leaves them out goes on as the run was told to.
_HABITS = {
    *_SAVING,
    *_SCALING,
    "--loss-scale-factor",
    "--loss-scale-window",
    "--precision",
    "--gpu-precision",
    "--save-dtype",
    "--eval-every",
    "--early-stopping",
    *(leaf.flag for leaf in leaves(SearchOptions)),
}
_REMEMBERED = _DEFINING | {leaf.flag: leaf for leaf in leaves(TrainConfig) if leaf.flag in _HABITS}
_LENGTH, _FORKING = {"--steps", "--epochs", "--tokens"}, {"--from-checkpoint", "--skip-steps"}
# Options that answer one question together. Naming one of them sets the earlier answer aside.
_ALTERNATIVES = (
    _LENGTH,
    _SCALING,
    {"--eval-data", "--eval-target", "--eval-fraction"},
    {"--step-tokens", "--step-examples"},
    {"--precision", "--gpu-precision"},
    {"--from-scratch", "--weights"},
    {"--shape", "--text-field", "--prompt-field", "--answer-field"},
)
# Options that describe what another names, and so do not carry over to something else.
_DESCRIBING = {"--model": {"--revision"}, "--data": {leaf.flag for leaf in leaves(ReadOptions)}}
_OF_THE_WEIGHTS: tuple[str, ...] = ("starting model", "vocabulary", "--from-scratch", "--optimizer", "--task")
_OF_THE_WEIGHTS += ("--bias-correction", "--next-sentence", "--lora-rank", "--lora-alpha")
_ANEW = " To go on from its weights alone, give --model its model, or the `padless export` of a checkpoint."
OF_THE_ORDER = ("--seed", "--max-length", "--step-tokens", "--step-examples", "--shuffle", "--shares-of", "--buffer-mb")
_FITTED = ("--max-length", "--step-tokens", "--epochs")  # Their defaults follow from the data.


@dataclass(frozen=True)
class RunIdentity:
    options: dict[str, Any]  # By flag, resolved.
    inputs: dict[str, Any]  # Digests.
    steps: int
    first_step: int  # A fork begins after this step; any other run after 0.
    offset: int  # Step n trains on the plan's step n + offset.
    fitted: list[str]  # The flags that nobody gave, and whose values were made to suit this run's data.
    balance: float  # The coefficient of a mixture of experts' balance loss.

    def to_json(self) -> StoredIdentity:
        return {
            "options": self.options,
            "inputs": self.inputs,
            "steps": self.steps,
            "first_step": self.first_step,
            "offset": self.offset,
            "fitted": self.fitted,
            "balance": self.balance,
        }

    @staticmethod
    def from_json(stored: StoredIdentity) -> "RunIdentity":
        return RunIdentity(
            options=stored["options"],
            inputs=stored["inputs"],
            steps=stored["steps"],
            first_step=stored["first_step"],
            offset=stored["offset"],
            fitted=stored["fitted"],
            balance=stored["balance"],
        )

    @property
    def stream_fingerprint(self) -> str | None:
        """Of the files that it reads, if it is a stream."""
        return self.inputs["data"][0] if self.options["--stream"] else None

    def agrees_on(self, options: dict[str, Any], flags: Collection[str]) -> bool:
        """Whether it has the value in `options` for each of these flags."""
        before, now = redacted(self.options), redacted(options)
        return all(before.get(flag, _REMEMBERED[flag].default) == now[flag] for flag in flags)

    def changes(self, options: dict[str, Any], inputs: dict[str, Any]) -> dict[str, str]:
        """Each in words, by its input or flag. An option that is newer than the run was at its default."""
        parts = inputs | self.inputs
        found = {part: f"its {part} has changed" for part in parts if self.inputs.get(part) != inputs.get(part)}
        before, now = redacted(self.options), redacted(options)
        for flag, leaf in _DEFINING.items():
            old = before.get(flag, leaf.default)
            if not leaf.about.names_input and old != now[flag]:
                found[flag] = f"{flag} was {json.dumps(old)} and is now {json.dumps(now[flag])}"
        return found

    def fitted_after(self, options: dict[str, Any]) -> list[str]:
        """Return the flags that still count as fitted in a run that goes on from this one with these options."""
        return [flag for flag in self.fitted if self.options[flag] == options[flag]]


def left_to_fit(config: TrainConfig) -> list[str]:
    """Return the flags that the config leaves to the data."""
    return [flag for flag in _FITTED if _DEFINING[flag].value(config) is None]


def options_of(config: TrainConfig) -> dict[str, Any]:
    return json.loads(json.dumps({flag: leaf.value(config) for flag, leaf in _REMEMBERED.items()}, default=as_keywords))


def inherit(config: TrainConfig, earlier: RunIdentity, *, fork: bool, but: Collection[str] = ()) -> TrainConfig:
    """What the command leaves unsaid is as the earlier run resolved it, whatever the defaults have become."""
    ours = redacted(options_of(config))
    said = (
        config.given
        | {"--data", "--target", "--sources"}
        | {flag for flag, leaf in _REMEMBERED.items() if leaf.value(config) != leaf.default}
    )
    said = said.union(
        *(group for group in _ALTERNATIVES if group & said),
        *(group for flag, group in _DESCRIBING.items() if ours[flag] != redacted(earlier.options[flag])),
        _FORKING if fork else (),
        but,
    )
    for flag in {"--schedule", "--optimizer"} & said:
        if (before := earlier.options[flag]) != ours[flag]:
            said |= {"--" + name.replace("_", "-") for name, owners in OWNERS.items() if before in owners}
    if not (earlier.options["--keep-last"] and ours["--keep-last"]):
        said |= _SAVING
    kept = {flag: value for flag, value in earlier.options.items() if flag not in said}
    return with_values(
        config, {_REMEMBERED[flag].path: _typed(_REMEMBERED[flag], value) for flag, value in kept.items()}
    )


def fork_offset(parent: RunIdentity, step: int, name: str, changes: dict[str, str]) -> int:
    """A fork goes on in its parent's order of the data or, where that has changed, from the start of the new one."""
    if fatal := [changes[part] for part in _OF_THE_WEIGHTS if part in changes]:
        raise UserError(f"{name}: its weights and optimizer state do not fit this run: {fatal[0]}. Undo that.{_ANEW}")
    return -step if any(part in changes for part in ("data", *OF_THE_ORDER)) else parent.offset


def check_same(out: str, earlier: RunIdentity, ours: RunIdentity, checkpoint: str | None, obstacle: str | None) -> None:
    """Refuse all but the same run. It may take another length, unless there is an `obstacle` to that."""
    changes = earlier.changes(ours.options, ours.inputs)
    lengths = [changes.pop(flag) for flag in sorted(_LENGTH) if flag in changes]
    if not changes and not obstacle:
        return
    reason = "; ".join(changes.values()) or f"{'; '.join(lengths)}, but {obstacle}"
    forking = (
        f" To go on from it with the change, give another --out and --from-checkpoint {shlex.quote(checkpoint or '')}"
    )
    forking = _ANEW if changes.keys() & {*_OF_THE_WEIGHTS} else forking
    raise UserError(
        f"{out}: already holds another run: {reason}. Undo that to keep to it, or choose another --out."
        + (forking if checkpoint else "")
    )


def _typed(leaf: Leaf, value: Any) -> Any:
    return tuple(value) if leaf.takes_many and value is not None else value
