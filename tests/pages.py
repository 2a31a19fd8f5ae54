"""The manual's pages, and the commands and links on them."""

import re
import shlex
from collections import Counter
from itertools import pairwise, takewhile
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if page.parent.name == "tutorials" or page.name in ("own-loop.md", "trainer.md")]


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
    """Return those that the line gives to padless, by itself, in a pipe or under torchrun. None if it gives none."""
    call = re.search(r"(?:^|[|(] ?|&& |-m )padless ([a-z-].*)", line)
    if not call:
        return None
    given = words(call[1].removesuffix(')"').removesuffix(")"))
    return list(takewhile(lambda word: word not in ("<", ">", ">>", "|", "&&"), given))


def anchors(page):
    """Return the anchors of its headings, as GitHub makes them."""
    seen = Counter()
    slugs = set()
    for token, title in pairwise(parsed(page)):
        if token.type == "heading_open":
            text = "".join(part.content for part in title.children)
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            slugs.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return slugs
