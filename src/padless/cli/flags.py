"""The command line, generated from the tree of options."""

import argparse
import types
import typing
from dataclasses import MISSING, replace
from pathlib import Path
from typing import Any, Literal

import padless
from padless.config import commands
from padless.config.arguments import Parser
from padless.config.parsing import parse
from padless.config.tree import Leaf, Section, leaves, nearest
from padless.errors import UserError, suggestion

COMMANDS: dict[str, type[Section]] = {
    "train": commands.TrainConfig,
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
}
_WITH_JSON = ("prepare", "show", "eval", "verify")
_LISTED = {"template_args": "NAME=VALUE", "special_tokens": "TOKEN", "templates": "JSON", "demonstrations": "X"}
_LISTED |= {"config": "NAME=VALUE", "betas": "X", "decay_filter": "WORD", "metrics": "METRIC"}
_PLACEHOLDERS = {int: "N", float: "X"}


def read_command(arguments: list[str]) -> tuple[str, Any, bool]:
    """The command's name, its config, and whether --json was given."""
    parser = Parser(prog="padless", description=padless.__doc__)
    parser.add_argument("--version", action="version", version=f"padless {padless.__version__}")
    parsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, kind in COMMANDS.items():
        command = parsers.add_parser(name, help=kind.__doc__, description=kind.__doc__)
        if name == "train":
            command.add_argument("file", nargs="?", type=Path, metavar="RUN.yaml", help="options; flags override it")
        if name == "tokenizer":
            command.add_argument("action", choices=["train"])
        if name in _WITH_JSON:
            command.add_argument("--json", action="store_true", help="print only JSON on standard output")
        sections = dict.fromkeys(leaf.path[0] for leaf in leaves(kind) if len(leaf.path) > 1)
        groups = {section: command.add_argument_group(section) for section in sections}
        for leaf in leaves(kind):
            _add(groups.get(leaf.path[0], command), leaf)

    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        raise UserError(f"{arguments[0]} is not a command.{suggestion(arguments[0], COMMANDS)} See `padless --help`.")
    if arguments[:1] == ["import"] and len(arguments) > 2:
        return "import", replace(read_command(arguments[:2])[1], words=tuple(arguments[2:])), False
    given, unknown = parser.parse_known_args(arguments or ["--help"])
    kind = COMMANDS[given.command]
    if unknown:
        word = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
        hint = f" Did you mean {near.flag}?" if (near := nearest(word, leaves(kind))) else ""
        raise UserError(f"{word} is not an option of {given.command}.{hint} See `padless {given.command} --help`.")
    flags = {leaf.path: value for leaf in leaves(kind) if (value := getattr(given, ".".join(leaf.path))) is not None}
    return given.command, parse(kind, flags, getattr(given, "file", None)), getattr(given, "json", False)


def _add(parser: Any, leaf: Leaf) -> None:
    """Values stay text here; the config's own types read them."""
    optional = typing.get_origin(leaf.type) in (typing.Union, types.UnionType)
    kind = typing.get_args(leaf.type)[0] if optional else leaf.type
    shown = leaf.default not in (MISSING, None, ()) and kind is not bool
    settings: dict[str, Any] = {"help": leaf.about.help.replace("%", "%%") + f" (default: {leaf.default})" * shown}
    if not leaf.flag.startswith("--"):
        settings |= {"nargs": "+" if leaf.default is MISSING else "*"} if leaf.takes_many else {}
        parser.add_argument(".".join(leaf.path), metavar=leaf.flag, **settings)
        return
    if kind is bool:
        settings["action"] = argparse.BooleanOptionalAction if optional or leaf.default else "store_true"
    elif typing.get_origin(kind) is tuple:
        settings |= {"nargs": "+", "action": "extend", "metavar": _LISTED.get(leaf.path[-1], "PATH")}
    elif typing.get_origin(kind) is Literal:
        settings["metavar"] = "|".join(typing.get_args(kind))
    else:
        settings["metavar"] = _PLACEHOLDERS.get(kind, leaf.path[-1].split("_")[-1].upper())
    parser.add_argument(leaf.flag, dest=".".join(leaf.path), default=None, **settings)
