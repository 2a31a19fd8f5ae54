"""What makes a run the run that it is, and how a later command relates to it."""

import json
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from padless.config.commands import TrainConfig
from padless.config.defaults import OWNERS
from padless.config.options import OF_ONE_LOSS, ReadOptions, SearchOptions
from padless.config.tree import Leaf, as_keywords, leaves, with_values
from padless.errors import UserError
from padless.redaction import redacted
from padless.reports.run_files import StoredIdentity

# The flags whose change makes another run.
_DEFINING = {leaf.flag: leaf for leaf in leaves(TrainConfig) if not leaf.about.free}
_SAVING = {"--save-every", "--save-minutes", "--keep-last", "--keep-every"}
_SCALING = {"--loss-scale", "--fixed-loss-scale"}
# These may change, and yet are remembered: a rerun that leaves them out goes on as the run was told to.
_STICKY = {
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
_REMEMBERED = _DEFINING | {leaf.flag: leaf for leaf in leaves(TrainConfig) if leaf.flag in _STICKY}
_LENGTH = {"--steps", "--epochs", "--tokens"}
_FORKING = {"--from-checkpoint", "--skip-steps"}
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
# The inputs and flags that a checkpoint's weights and optimizer state depend on, so that no fork may change them.
_BINDS_WEIGHTS = (
    "set of labels",
    "starting model",
    "vocabulary",
    "--from-scratch",
    "--optimizer",
    "--optimizer-dtype",
    "--task",
    "--bias-correction",
    "--next-sentence",
    "--lora-rank",
    "--lora-alpha",
    "--lora-targets",
    "--modules-to-save",
    "--rslora",
)
_FROM_WEIGHTS_ADVICE = (
    " To go on from its weights alone, give --model its model, or the `padless export` of a checkpoint."
)
DATA_ORDER_FLAGS = (
    "--seed",
    "--max-length",
    "--step-tokens",
    "--step-examples",
    "--shuffle",
    "--group-by-prefix",
    "--shares-of",
    "--buffer-mb",
)
_FITTED_FLAGS = ("--max-length", "--step-tokens", "--epochs")  # Their defaults follow from the data.


@dataclass(frozen=True)
class RunIdentity:
    options: dict[str, Any]  # The resolved value of each flag.
    inputs: dict[str, Any]  # The digests of the model, the vocabulary and the data.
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
        """The digest of the files that the run reads, or None if it is no stream."""
        return self.inputs["data"][0] if self.options["--stream"] else None

    def agrees_on(self, options: dict[str, Any], flags: Collection[str]) -> bool:
        """Return whether this run has the value in `options` for each of these flags."""
        before = redacted(self.options)
        now = redacted(options)
        return all(before.get(flag, _REMEMBERED[flag].default) == now[flag] for flag in flags)

    def changes(self, options: dict[str, Any], inputs: dict[str, Any]) -> dict[str, str]:
        """Return a description of each input and flag that differs from this run's, by its name."""
        changes = {}
        for name in inputs | self.inputs:
            if self.inputs.get(name) != inputs.get(name):
                changes[name] = f"its {name} has changed"
        before = redacted(self.options)
        now = redacted(options)
        for flag, leaf in _DEFINING.items():
            old = before.get(flag, leaf.default)  # An option that is newer than the run was at its default.
            if not leaf.about.names_input and old != now[flag]:
                changes[flag] = f"{flag} was {json.dumps(old)} and is now {json.dumps(now[flag])}"
        return changes

    def fitted_after(self, options: dict[str, Any]) -> list[str]:
        """Return the flags that still count as fitted in a run that goes on from this one with these options."""
        return [flag for flag in self.fitted if self.options[flag] == options[flag]]


def left_to_fit(config: TrainConfig) -> list[str]:
    """Return the flags that the config leaves to the data."""
    return [flag for flag in _FITTED_FLAGS if _DEFINING[flag].value(config) is None]


def options_of(config: TrainConfig) -> dict[str, Any]:
    """Return the value of each flag that a run remembers, as it would be read back from JSON."""
    values = {flag: leaf.value(config) for flag, leaf in _REMEMBERED.items()}
    return json.loads(json.dumps(values, default=as_keywords))


def inherit(config: TrainConfig, earlier: RunIdentity, *, fork: bool, but: Collection[str] = ()) -> TrainConfig:
    """Return the config with the earlier run's value for each flag that it leaves out, `but` for those flags.

    So a run goes on as it was resolved, whatever the defaults have become.
    """
    decided = _decided_flags(config, earlier, but)
    if fork:
        decided |= _FORKING
    values = {}
    for flag, value in earlier.options.items():
        if flag not in decided:
            leaf = _REMEMBERED[flag]
            values[leaf.path] = _from_json(leaf, value)
    return with_values(config, values)


def _decided_flags(config: TrainConfig, earlier: RunIdentity, also: Collection[str]) -> set[str]:
    """Return the flags that the config gives, and those whose earlier values make no sense beside them."""
    options = redacted(options_of(config))
    given = {*config.given, "--data", "--target", "--sources"}
    given.update(flag for flag, leaf in _REMEMBERED.items() if leaf.value(config) != leaf.default)
    decided = given.union(also)
    for group in _ALTERNATIVES:
        if group & given:
            decided |= group
    for flag, group in _DESCRIBING.items():
        if options[flag] != redacted(earlier.options[flag]):
            decided |= group
    for flag in {"--schedule", "--optimizer"} & decided:
        before = earlier.options[flag]
        if before != options[flag]:  # The settings that belonged to the earlier choice go with it.
            decided.update("--" + name.replace("_", "-") for name, owners in OWNERS.items() if before in owners)
    if "--loss" in decided and earlier.options.get("--loss") != options["--loss"]:
        decided |= {"--beta", *OF_ONE_LOSS}
        if not config.preference.has_reference:
            decided.add("--reference-model")
    if not (earlier.options["--keep-last"] and options["--keep-last"]):
        decided |= _SAVING
    return decided


def fork_offset(parent: RunIdentity, step: int, name: str, changes: dict[str, str]) -> int:
    """Return a fork's `offset`. It goes on in its parent's order of the data, or from the start of a changed one."""
    for key in _BINDS_WEIGHTS:
        if key in changes:
            raise UserError(
                f"{name}: its weights and optimizer state do not fit this run: {changes[key]}. Undo that."
                + _FROM_WEIGHTS_ADVICE
            )
    has_new_order = any(key in changes for key in ("data", *DATA_ORDER_FLAGS))
    return -step if has_new_order else parent.offset


def check_same(
    out: str, earlier: RunIdentity, current: RunIdentity, checkpoint: str | None, obstacle: str | None
) -> None:
    """Refuse all but the same run. It may take another length, unless there is an `obstacle` to that."""
    changes = earlier.changes(current.options, current.inputs)
    length_changes = [changes.pop(flag) for flag in sorted(_LENGTH) if flag in changes]
    if not changes and not obstacle:
        return
    reason = "; ".join(changes.values()) or f"{'; '.join(length_changes)}, but {obstacle}"
    message = f"{out}: already holds another run: {reason}. Undo that to keep to it, or choose another --out."
    if checkpoint and changes.keys() & _BINDS_WEIGHTS:
        message += _FROM_WEIGHTS_ADVICE
    elif checkpoint:
        flag = f"--from-checkpoint {shlex.quote(checkpoint)}"
        message += f" To go on from it with the change, give another --out and {flag}"
    raise UserError(message)


def _from_json(leaf: Leaf, value: Any) -> object:
    return tuple(value) if leaf.takes_many and value is not None else value
