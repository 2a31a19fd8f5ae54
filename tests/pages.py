"""The manual's pages, and the commands and links on them."""

import re
import shlex
from collections import Counter
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if page.parent.name == "tutorials" or page.name == "own-loop.md"]


def name_of(file):
    return file.relative_to(ROOT).as_posix()


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """Each one's language, which an indented block lacks, and its text."""
    return [(token.info, token.content) for token in parsed(page) if token.type in ("fence", "code_block")]


def spans(page, kind):
    return [child for token in parsed(page) for child in token.children or () if child.type == kind]


def lines(block):
    return [line.strip() for line in block.replace("\\\n", " ").splitlines() if line.strip()]


def words(line):
    return [word.replace("$EXAMPLES", str(EXAMPLES)) for word in shlex.split(line, comments=True)]


def arguments(line):
    """Those that the line gives to padless, by itself, in a pipe or under torchrun. None if it does not call it."""
    if not (found := re.search(r"(?:^|[|(] ?|&& |-m )padless ([a-z-].*)", line)):
        return None
    given = words(found[1].removesuffix(')"').removesuffix(")"))
    return given[: next((n for n, word in enumerate(given) if word in ("<", ">", ">>", "|", "&&")), None)]


def anchors(page):
    """As GitHub makes them."""
    tokens, seen, found = parsed(page), Counter(), set()
    for title in (tokens[n + 1] for n, token in enumerate(tokens) if token.type == "heading_open"):
        slug = re.sub(r"[^\w\- ]", "", "".join(part.content for part in title.children).lower()).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found
