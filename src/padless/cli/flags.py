"""The command line, generated from the tree of options."""

import argparse
import typing
from dataclasses import MISSING, replace
from pathlib import Path
from typing import Any

import padless
from padless.config import commands
from padless.config.arguments import Parser
from padless.config.parsing import parse
from padless.config.tree import Leaf, Section, leaves, nearest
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
    "generate": commands.GenerateConfig,
    "translate": commands.TranslateConfig,
    "verify": commands.VerifyConfig,
    "import": commands.ImportConfig,
    "demo": commands.DemoConfig,
    "completion": commands.CompletionConfig,
}
_WITH_JSON = ("inspect", "prepare", "show", "compare", "eval", "verify")
_LISTED = {"template_args": "NAME=VALUE", "special_tokens": "TOKEN", "templates": "JSON", "demonstrations": "X"}
_LISTED |= {"config": "NAME=VALUE", "betas": "X", "decay_filter": "WORD", "metrics": "METRIC", "add_tokens": "TOKEN"}
_LISTED |= {"ignore_fields": "NAME"}
_PLACEHOLDERS = {int: "N", float: "X"}


def command_line(only: str | None = None) -> Parser:
    """The parser of all commands or, since building them takes time, of `only` one."""
    parser = Parser(prog="padless", description=padless.__doc__)
    parser.add_argument("--version", action="version", version=f"padless {padless.__version__}")
    parsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, kind in COMMANDS.items():
        command = parsers.add_parser(name, help=kind.__doc__, description=kind.__doc__)
        if only not in (None, name):
            continue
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
        sections = dict.fromkeys(leaf.path[0] for leaf in leaves(kind) if len(leaf.path) > 1)
        groups = {section: command.add_argument_group(section) for section in sections}
        for leaf in leaves(kind):
            _add(groups.get(leaf.path[0], command), leaf)
    return parser


def read_command(arguments: list[str]) -> tuple[str, Any, bool]:
    """The command's name, its config, and whether --json was given."""
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        raise UserError(f"{arguments[0]} is not a command.{suggestion(arguments[0], COMMANDS)} See `padless --help`.")
    if arguments[:1] == ["import"] and len(arguments) > 2:
        return "import", replace(read_command(arguments[:2])[1], words=tuple(arguments[2:])), False
    given, unknown = command_line(arguments[0] if arguments else None).parse_known_args(arguments or ["--help"])
    kind, file = COMMANDS[given.command], getattr(given, "file", None)
    if unknown:
        word = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
        hint = f" Did you mean {near.flag}?" if (near := nearest(word, leaves(kind))) else ""
        raise UserError(f"{word} is not an option of {given.command}.{hint} See `padless {given.command} --help`.")
    flags = {leaf.path: value for leaf in leaves(kind) if (value := getattr(given, ".".join(leaf.path))) is not None}
    if file and Path(file, CONFIG).is_file():
        file = str(Path(file, CONFIG))
    if given.command == "inspect" and file and not file.lower().endswith((".yaml", ".yml")):
        flags["data", "paths"], file = [file, *flags.get(("data", "paths"), ())], None
    return given.command, parse(kind, flags, Path(file) if file else None), getattr(given, "json", False)


def _add(parser: Any, leaf: Leaf) -> None:
    """Values stay text here; the config's own types read them."""
    kind, is_shown = leaf.kind, leaf.default not in (MISSING, None, (), "") and leaf.kind is not bool
    settings: dict[str, Any] = {"help": leaf.about.help.replace("%", "%%") + f" (default: {leaf.default})" * is_shown}
    if not leaf.flag.startswith("--"):
        settings |= {"nargs": "+" if leaf.default is MISSING else "*"} if leaf.takes_many else {}
        parser.add_argument(".".join(leaf.path), metavar=leaf.flag, **settings).leaf = leaf
        return
    if kind is bool:
        settings["action"] = "store_true" if leaf.default is False else argparse.BooleanOptionalAction
    elif typing.get_origin(kind) is tuple:
        settings |= {"nargs": "+", "action": "extend", "metavar": _LISTED.get(leaf.path[-1], "PATH")}
    else:
        settings["metavar"] = _PLACEHOLDERS.get(kind, leaf.path[-1].split("_")[-1].upper())
    settings |= {"metavar": "|".join(leaf.choices)} if leaf.choices else {}
    parser.add_argument(leaf.flag, dest=".".join(leaf.path), default=None, **settings).leaf = leaf
