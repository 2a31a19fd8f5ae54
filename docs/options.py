"""Write reference/options.md from the tree of options: python docs/options.py"""

import contextlib
import io
import re
import textwrap
from collections.abc import Iterable
from dataclasses import MISSING
from pathlib import Path

from padless.cli.flags import COMMANDS, read_command
from padless.config.other_trainers import ADVICE
from padless.config.tree import Leaf, Section, leaves

PAGE = Path(__file__).parent / "reference" / "options.md"
OPENING = """\
# Options

`python docs/options.py` writes this page from the source. `padless COMMAND --help` prints the same for one command.

Each option has one name. The flag `--lora-rank 16` is `lora_rank=16` in Python, and `lora_rank: 16` in
[a run's YAML](training.md#yaml). The `run.yaml` that padless writes has the options in sections, where `lora.rank` is
`rank`, indented under `lora`. Your own file may have either form, but each option only once. If you know an option by
another name, see [Other trainers' names](#other-trainers-names).

An option that *defines the run* cannot change when the run is resumed,
[but for its length](../how-to/checkpoints.md#what-a-rerun-may-change); "content" means that what it names defines the
run, wherever that lies. The defaults that go by the task are in [one table](training.md#defaults)."""
OTHER_TRAINERS = """\
## Other trainers' names

These names are from transformers' `Trainer` and `TrainingArguments`, TRL's `SFTTrainer` and `SFTConfig`, and a few
other tools. padless accepts none of them. As a flag, a keyword or a YAML key, each gets the answer that stands here."""
LEAVES = {name: list(leaves(kind)) for name, kind in COMMANDS.items()}
_DEFAULT = re.compile(r" ?\(default: (.*)\)$")


def page() -> str:
    parts = [OPENING, "## Commands"]
    for name in COMMANDS:
        parts += command(name)
    parts.append("## Sections")
    for name in sections(COMMANDS):
        parts += section(name)
    parts += [OTHER_TRAINERS, advice_table()]
    return "\n\n".join(parts) + "\n"


def sections(commands: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(leaf.path[0] for name in commands for leaf in LEAVES[name] if len(leaf.path) > 1))


def command(name: str) -> list[str]:
    """Return a command's paragraphs. Its table leaves out the sections, and what an earlier relative has."""
    own_options = [leaf for leaf in LEAVES[name] if len(leaf.path) == 1]
    own_sections = sections([name])
    sentences = [" ".join((COMMANDS[name].__doc__ or "").split())]
    relative = earlier_relative(name)
    if relative:
        own_options = [leaf for leaf in own_options if leaf not in LEAVES[relative]]
        own_sections = [each for each in own_sections if each not in sections([relative])]
        sentences.append(f"Only what differs from [`{relative}`](#padless-{relative}) stands here.")

    usage = help_of(name)
    action = re.search(r"^  \{(\w+)\}", usage, re.M)
    if action:
        sentences.append(f"It is called as `padless {name} {action[1]}`.")
    if "RUN.yaml" in usage:
        sentences.append("A run's YAML may come first, and flags override it.")
    if re.search(r"^  --json\b", usage, re.M):
        sentences.append("With `--json` it prints only JSON.")
    if own_sections:
        links = [f"[{each}](#{each})" for each in own_sections]
        sentences.append(f"Sections: {', '.join(links)}.")

    parts = [f"### padless {name}", wrapped(" ".join(sentences))]
    if own_options:
        parts.append(options_table(own_options, of_a_run=name == "train"))
    return parts


def earlier_relative(name: str) -> str | None:
    """Return a command above it whose config has a base in common with its own, and no option that it lacks."""
    paths = {leaf.path for leaf in LEAVES[name]}
    for other in list(COMMANDS)[: list(COMMANDS).index(name)]:
        shared = {*COMMANDS[name].__mro__} & {*COMMANDS[other].__mro__} - {*Section.__mro__}
        if shared and all(leaf.path in paths for leaf in LEAVES[other]):
            return other
    return None


def help_of(name: str) -> str:
    """Return a command's help, which alone tells of the arguments that are no options of the tree."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        read_command([name, "--help"])
    return printed.getvalue()


def section(name: str) -> list[str]:
    """Return a section's paragraphs: each option once, in a table with those that the same commands take."""
    groups: dict[tuple[str, ...], list[Leaf]] = {}
    for options in LEAVES.values():
        for leaf in options:
            if len(leaf.path) == 1 or leaf.path[0] != name:
                continue
            commands = tuple(each for each in LEAVES if leaf in LEAVES[each])
            group = groups.setdefault(commands, [])
            if leaf not in group:
                group.append(leaf)
    parts = [f"### {name}"]
    for commands, group in groups.items():
        parts += [f"For {code_list(commands)}:", options_table(group, of_a_run="train" in commands)]
    return parts


def options_table(options: list[Leaf], *, of_a_run: bool) -> str:
    """Return a table of options. Only those of `train` have a run to define, and a place in its run.yaml."""
    rows = [["Option", "Default", "Meaning", "Defines the run", "In run.yaml"], *map(row, options)]
    if not of_a_run:
        rows = [cells[:3] for cells in rows]
    return table(rows)


def advice_table() -> str:
    rows = [["Elsewhere", "In padless"]]
    for names, sentence in ADVICE.items():
        rows.append([code_list(names.split()), sentence])
    return table(rows)


def table(rows: list[list[str]]) -> str:
    header, *body = rows
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *body))


def row(leaf: Leaf) -> list[str]:
    flag = f"`{leaf.flag} ...`" if leaf.takes_many else f"`{leaf.flag}`"
    if leaf.kind is bool and leaf.default is not False:
        flag += f", `--no-{leaf.flag[2:]}`"

    derived_default = _DEFAULT.search(leaf.about.help)
    meaning = _DEFAULT.sub("", leaf.about.help)
    if leaf.flag.startswith("--") and leaf.choices:
        meaning += f" ({code_list(leaf.choices)})"

    if leaf.about.free:
        defines = "no"
    elif leaf.about.names_input:
        defines = "content"
    else:
        defines = "yes"
    cells = [flag, derived_default[1] if derived_default else default(leaf), meaning, defines, f"`{leaf.key}`"]
    return [cell.replace("|", r"\|").replace("<", r"\<") for cell in cells]


def code_list(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def default(leaf: Leaf) -> str:
    if isinstance(leaf.default, bool):
        return "on" if leaf.default else "off"
    if leaf.default is MISSING:
        return "required"
    return "" if leaf.default in (None, (), "") else f"`{leaf.default}`"


def wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
