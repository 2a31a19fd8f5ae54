"""The command line, generated from the tree of options."""

import argparse
import typing
from dataclasses import MISSING, replace
from pathlib import Path
from typing import Any

import padless
from padless.config import commands
from padless.config.arguments import Parser
from padless.config.hints import hint_for
from padless.config.parsing import parse
from padless.config.tree import Leaf, Section, leaves
from padless.errors import UserError, suggestion
from padless.reports.run_files import CONFIG

COMMANDS: dict[str, type[Section]] = {
    "train": commands.TrainConfig,
    "inspect": commands.InspectConfig,
    "report": commands.ReportConfig,
    "compare": commands.CompareConfig,
    "prepare": commands.PrepareConfig,
    "show": commands.ShowConfig,
    "tokenizer": commands.TokenizerConfig,
    "eval": commands.EvalConfig,
    "export": commands.ExportConfig,
    "predict": commands.PredictConfig,
    "generate": commands.GenerateConfig,
    "translate": commands.TranslateConfig,
    "verify": commands.VerifyConfig,
    "import": commands.ImportConfig,
    "demo": commands.DemoConfig,
    "completion": commands.CompletionConfig,
}
_WITH_JSON = ("inspect", "prepare", "show", "compare", "eval", "verify")
# What help shows after a flag that takes several words, by its field's name, where those words are not paths.
_LIST_PLACEHOLDERS = {
    "add_tokens": "TOKEN",
    "betas": "X",
    "config": "NAME=VALUE",
    "decay_filter": "WORD",
    "demonstrations": "X",
    "ignore_fields": "NAME",
    "metrics": "METRIC",
    "special_tokens": "TOKEN",
    "template_args": "NAME=VALUE",
    "templates": "JSON",
}
_NUMBER_PLACEHOLDERS = {int: "N", float: "X"}
_DATA = ("data", "paths")


def command_line(only: str | None = None) -> Parser:
    """Return the parser of all commands or, since building them takes time, of `only` one."""
    parser = Parser(prog="padless", description=padless.__doc__)
    parser.add_argument("--version", action="version", version=f"padless {padless.__version__}")
    parsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, kind in COMMANDS.items():
        command = parsers.add_parser(name, help=kind.__doc__, description=kind.__doc__)
        if only not in (None, name):
            continue
        _add_other_arguments(command, name)
        sections = dict.fromkeys(leaf.path[0] for leaf in leaves(kind) if len(leaf.path) > 1)
        groups = {section: command.add_argument_group(section) for section in sections}
        for leaf in leaves(kind):
            _add_option(groups.get(leaf.path[0], command), leaf)
    return parser


def read_command(arguments: list[str]) -> tuple[str, Any, bool]:
    """Return the command's name, its config, and whether --json was given."""
    if not arguments:
        arguments = ["--help"]
    first = arguments[0]
    if not first.startswith("-") and first not in COMMANDS:
        raise UserError(f"{first} is not a command.{suggestion(first, COMMANDS)} See `padless --help`.")
    if first == "import" and len(arguments) > 2:  # The tool's own importer reads the words after its name.
        _, config, _ = read_command(arguments[:2])
        return "import", replace(config, words=tuple(arguments[2:])), False

    parsed, unknown = command_line(first).parse_known_args(arguments)
    name = parsed.command
    kind = COMMANDS[name]
    if unknown:
        unknown_flags = [word for word in unknown if word.startswith("-")]
        word = (unknown_flags or unknown)[0].partition("=")[0]
        hint = hint_for(word, leaves(kind), "flag")
        raise UserError(f"{word} is not an option of {name}.{hint} See `padless {name} --help`.")

    values = vars(parsed)
    flags = {leaf.path: values[leaf.key] for leaf in leaves(kind) if values[leaf.key] is not None}
    file = values.get("file")
    if file and Path(file, CONFIG).is_file():
        file = str(Path(file, CONFIG))
    if name == "inspect" and file and not file.lower().endswith((".yaml", ".yml")):
        flags[_DATA] = [file, *flags.get(_DATA, ())]
        file = None
    config = parse(kind, flags, Path(file) if file else None)
    return name, config, values.get("json", False)


def _add_other_arguments(command: argparse.ArgumentParser, name: str) -> None:
    """Add the arguments of a command that are no options of its config."""
    if name == "train":
        command.add_argument(
            "file", nargs="?", metavar="RUN.yaml", help="options, or a run's folder; flags override them"
        )
    if name == "inspect":
        command.add_argument("file", nargs="?", metavar="RUN.yaml|DATA", help="train's options, or data or a store")
    if name == "tokenizer":
        command.add_argument("action", choices=["train"])
    if name in _WITH_JSON:
        command.add_argument("--json", action="store_true", help="print only JSON on standard output")


def _add_option(parser: argparse._ActionsContainer, leaf: Leaf) -> None:
    """Add an option whose value stays text, for the config's own types to read."""
    help_text = leaf.about.help.replace("%", "%%")
    if leaf.default not in (MISSING, None, (), "") and leaf.kind is not bool:
        help_text += f" (default: {leaf.default})"

    settings: dict[str, Any] = {"help": help_text}
    if not leaf.flag.startswith("--"):
        if leaf.takes_many:
            settings["nargs"] = "+" if leaf.default is MISSING else "*"
        action = parser.add_argument(leaf.key, metavar=leaf.flag, **settings)
    else:
        if leaf.kind is bool:
            settings["action"] = "store_true" if leaf.default is False else argparse.BooleanOptionalAction
        else:
            settings["metavar"] = _placeholder(leaf)
        if typing.get_origin(leaf.kind) is tuple:
            settings |= {"nargs": "+", "action": "extend"}
        action = parser.add_argument(leaf.flag, dest=leaf.key, default=None, **settings)
    action.leaf = leaf  # type: ignore[attr-defined]  # For completion.


def _placeholder(leaf: Leaf) -> str:
    """Return what help shows in place of an option's value."""
    field = leaf.path[-1]
    if leaf.choices:
        return "|".join(leaf.choices)
    if typing.get_origin(leaf.kind) is tuple:
        return _LIST_PLACEHOLDERS.get(field, "PATH")
    return _NUMBER_PLACEHOLDERS.get(leaf.kind, field.split("_")[-1].upper())
