"""Another tool's command line, or several in a row, as they are copied from a script."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from padless.config.arguments import Parser
from padless.errors import UserError
from padless.integrations.importers.settings import Settings, flattened, not_carried, yaml_documents

LAUNCHER = {
    "no-python standalone rdzv-* master-* node-rank max-restarts local-rank": "they are the launcher's. Start "
    "`padless train` with torchrun too"
}
# By their whole names, since users name their files for the tool too: marian.yml, sockeye-base.
_TRAINS = r"marian-train|sockeye[-.]train|corenet-train|\w*cpm\w*\.py|torchrun|python[\d.]*"
_PREPARES = r"marian-vocab|sockeye[-.]prepare[-_]data"
_DOES_NOT_TRAIN = r"marian-(decoder|scorer|conv)|sockeye[-.](translate|average|score|evaluate)"
_FLAG = re.compile(r"--?[a-zA-Z]")
_OF_THE_SHELL = ("<", ">", ">>", "2>", "2>&1", "|")
_BETWEEN_COMMANDS = ("&&", ";")


@dataclass
class Command:
    """A key is a flag's long name, without the dashes before it, and with dashes for underscores."""

    files: list[Path] = field(default_factory=list)  # Named first, or by --config.
    flags: dict[str, Any] = field(default_factory=dict)
    preparing: dict[str, Any] = field(default_factory=dict)  # The flags of the command that prepares the data.
    notes: list[str] = field(default_factory=list)


def read_command(tool: str, usage: str, words: Sequence[str], short: Mapping[str, str]) -> Command:
    """Return the flags of these words, and a note for each word that is no part of a training job."""
    words = [word for word in words if word not in ("--", "\\", *_BETWEEN_COMMANDS)]
    if not words:
        raise UserError(f"import {tool}: there is nothing to import. {usage}")
    if words[0] in ("-h", "--help"):
        Parser(f"padless import {tool}", usage="%(prog)s [FILE] [FLAGS]", description=usage).parse_args(words[:1])
    command = Command()
    if not (_FLAG.match(words[0]) or "=" in words[0] or _program(words[0], may_begin=True)):
        command.files.append(Path(words.pop(0)).expanduser())
    for program, program_words in _by_program(words):
        if program == _DOES_NOT_TRAIN:
            command.notes.append(not_carried(" ".join(program_words), "that command does not train"))
        else:
            flags = command.preparing if program == _PREPARES else command.flags
            _add_flags(command, flags, program_words, short)
    return command


def _program(word: str, *, may_begin: bool) -> str | None:
    """Return the pattern of the kind of program that this word names, if any."""
    name = word.rpartition("/")[2]
    if name in ("marian", "deepspeed") and may_begin:
        return _TRAINS
    return next((kind for kind in (_TRAINS, _PREPARES, _DOES_NOT_TRAIN) if re.fullmatch(kind, name)), None)


def _by_program(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Return each command's kind and words. Only a command that does not train keeps its name."""
    commands: list[tuple[str, list[str]]] = [(_TRAINS, [])]
    for word in words:
        kind, current = commands[-1]
        is_training = kind == _TRAINS and any(map(_FLAG.match, current))  # There, `marian` is a file's name.
        program = _program(word, may_begin=not is_training)
        is_module = word.rpartition("/")[2].startswith("sockeye.")
        if not program or (is_module and current[-1:] != ["-m"]):
            current.append(word)
            continue
        if is_module:
            current.pop()  # Python's own -m.
        commands.append((program, [word] if program == _DOES_NOT_TRAIN else []))
    return commands


def _add_flags(command: Command, flags: dict[str, Any], words: Sequence[str], short: Mapping[str, str]) -> None:
    given: list[tuple[str, list[str]]] = []
    stray: list[str] = []
    values = stray
    for word in words:
        if _FLAG.match(word):
            name, equals, value = word.lstrip("-").partition("=")
            values = [value] if equals else []
            given.append((short.get(name, name).replace("_", "-"), values))
            continue
        if word in _OF_THE_SHELL:
            values = stray
        values.append(word)
    if stray:
        command.notes.append(not_carried(" ".join(stray), "these words belong to no flag"))
    for key, values in given:
        if key == "config":
            command.files += [Path(name).expanduser() for name in values]
            continue
        setting = values if len(values) > 1 else next(iter(values), True)
        if flags.get(key, setting) != setting:
            command.notes.append(not_carried(f"{key} {flags[key]}", f"it is given again, as {setting}"))
        flags[key] = setting


def saved_flags(file: Path) -> dict[str, Any]:
    """Return the values that a YAML file sets, keyed as a `Command`'s flags are."""
    first, *others = yaml_documents(file)
    if any(others):
        raise UserError(f"{file}: holds several documents, parted by ---. Keep the one with the settings.")
    return {key.replace("_", "-"): value for key, value in flattened(first).items() if value not in (None, [])}


def processes(given: Settings) -> int | None:
    """Return the number of processes that torchrun's flags start, or None if they do not say."""
    per_node = given.text("nproc-per-node")
    nodes = given.text("nnodes", "1")
    if per_node.isdecimal() and nodes.isdecimal():
        return given.whole("nproc-per-node") * given.whole("nnodes", 1)
    if per_node or nodes != "1":
        given.lose(f"nproc-per-node {per_node or 1}, nnodes {nodes}", "a step's size needs both as numbers")
    return None
