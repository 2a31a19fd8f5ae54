"""`completion`."""

from typing import Any

import shtab

from padless.cli.flags import command_line
from padless.config.commands import CompletionConfig


def run_completion(config: CompletionConfig) -> None:
    parser: Any = command_line()  # argparse has no public way to walk a parser, and shtab reads attributes of its own.
    for command in parser._subparsers._group_actions[0].choices.values():
        for action in command._actions:
            leaf = getattr(action, "leaf", None)
            if leaf and leaf.choices:
                action.choices = leaf.choices
            elif action.nargs != 0 and not action.choices and action.metavar not in ("N", "X"):
                action.complete = shtab.FILE
    print(shtab.complete(parser, config.shell))
