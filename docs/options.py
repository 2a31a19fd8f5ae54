"""Write reference/options.md from the tree of options: python docs/options.py"""

import contextlib
import io
import re
import textwrap
import typing
from collections.abc import Iterable
from dataclasses import MISSING
from pathlib import Path

from padless.cli.flags import COMMANDS, read_command
from padless.config.tree import Leaf, Section, leaves

PAGE = Path(__file__).parent / "reference" / "options.md"
OPENING = """\
# Options

`python docs/options.py` writes this page from the source. `padless COMMAND --help` prints the same for one command.

In [a run's YAML](training.md#yaml), the key `a.b` is `b`, indented under `a`. In Python, a keyword is the flag with
underscores. An option that *defines the run* cannot change when the run is resumed,
[but for its length](../how-to/checkpoints.md#what-a-rerun-may-change); "content" means that what it names defines the run,
wherever that lies."""
LEAVES = {name: list(leaves(kind)) for name, kind in COMMANDS.items()}
_DEFAULT = re.compile(r" ?\(default: (.*)\)$")


def page() -> str:
    parts = [OPENING, "## Commands", *(part for name in COMMANDS for part in command(name))]
    parts += ["## Sections", *(part for name in sections(COMMANDS) for part in section(name))]
    return "\n\n".join(parts) + "\n"


def sections(commands: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(leaf.path[0] for name in commands for leaf in LEAVES[name] if len(leaf.path) > 1))


def command(name: str) -> list[str]:
    """Its options outside the sections, less those that stand under an earlier command of its family."""
    own, usage = [leaf for leaf in LEAVES[name] if len(leaf.path) == 1], help_of(name)
    sentences = [" ".join((COMMANDS[name].__doc__ or "").split())]
    if relative := earlier_relative(name):
        own = [leaf for leaf in own if leaf not in LEAVES[relative]]
        sentences.append(f"Only what differs from [`{relative}`](#padless-{relative}) stands here.")
    if actions := re.search(r"^  \{(\w+)\}", usage, re.M):
        sentences.append(f"It is called as `padless {name} {actions[1]}`.")
    if "RUN.yaml" in usage:
        sentences.append("A run's YAML may come first, and flags override it.")
    if re.search(r"^  --json\b", usage, re.M):
        sentences.append("With `--json` it prints only JSON.")
    if found := [each for each in sections([name]) if not relative or each not in sections([relative])]:
        sentences.append(f"Sections: {', '.join(f'[{each}](#{each})' for each in found)}.")
    return [f"### padless {name}", wrapped(" ".join(sentences)), *table(own, of_a_run=name == "train")]


def earlier_relative(name: str) -> str | None:
    """A command above it whose config has a base in common with its own, and no option that it lacks."""
    paths = {leaf.path for leaf in LEAVES[name]}
    for other in list(COMMANDS)[: list(COMMANDS).index(name)]:
        shared = {*COMMANDS[name].__mro__} & {*COMMANDS[other].__mro__} - {*Section.__mro__}
        if shared and all(leaf.path in paths for leaf in LEAVES[other]):
            return other
    return None


def help_of(name: str) -> str:
    """It alone tells of the arguments that are no options of the tree."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        read_command([name, "--help"])
    return printed.getvalue()


def section(name: str) -> list[str]:
    """Each option once, in a table with those that the same commands take."""
    groups: dict[tuple[str, ...], list[Leaf]] = {}
    for leaf in (leaf for found in LEAVES.values() for leaf in found if leaf.path[:-1][:1] == (name,)):
        group = groups.setdefault(tuple(taker for taker, found in LEAVES.items() if leaf in found), [])
        group += [leaf] * (leaf not in group)
    parts = [f"### {name}"]
    for takers, found in groups.items():
        parts += [f"For {', '.join(f'`{taker}`' for taker in takers)}:", *table(found, of_a_run="train" in takers)]
    return parts


def table(found: list[Leaf], *, of_a_run: bool) -> list[str]:
    """Only the options of `train` have keys in a run's YAML, and a run to define."""
    rows = [["Flag", "YAML key", "Default", "Defines the run", "Meaning"], ["---"] * 5, *map(row, found)]
    rows = rows if of_a_run else [cells[::2] for cells in rows]
    return ["\n".join(f"| {' | '.join(cells)} |" for cells in rows)] * bool(found)


def row(leaf: Leaf) -> list[str]:
    kinds, flag = (leaf.type, *typing.get_args(leaf.type)), f"`{leaf.flag}{' ...' * leaf.takes_many}`"
    if bool in kinds and leaf.default is not False:
        flag += f", `--no-{leaf.flag[2:]}`"
    derived, meaning = _DEFAULT.search(leaf.about.help), _DEFAULT.sub("", leaf.about.help)
    if leaf.flag.startswith("--") and (values := choices(leaf.type)):
        listed = ", ".join(f"`{value}`" for value in values)
        meaning = f"{meaning} ({listed})" if meaning else listed
    defines = "no" if leaf.about.free else "content" if leaf.about.names_input else "yes"
    cells = [flag, f"`{'.'.join(leaf.path)}`", derived[1] if derived else default(leaf), defines, meaning]
    return [cell.replace("|", r"\|").replace("<", r"\<") for cell in cells]


def choices(kind: object) -> list[str]:
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    return [value for inner in typing.get_args(kind) for value in choices(inner)]


def default(leaf: Leaf) -> str:
    if isinstance(leaf.default, bool):
        return "on" if leaf.default else "off"
    return "required" if leaf.default is MISSING else "" if leaf.default in (None, (), "") else f"`{leaf.default}`"


def wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
