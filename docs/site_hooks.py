"""MkDocs hooks, so that pages which are written to be read in the repository also make a whole site.

The files outside docs/ that pages link to become pages too, and links are redirected to those.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
OUTSIDE = ("CHANGELOG.md", "CONTRIBUTING.md", "examples/*.*", "tests/tasks/own_task.py")
_RELATIVE_LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for pattern in OUTSIDE:
        for file in sorted(ROOT.glob(pattern)):
            path = file.relative_to(ROOT).as_posix()
            text = file.read_text(encoding="utf-8")
            if file.suffix != ".md":
                text = f"# `{path}`\n\n````{file.suffix[1:]}\n{text}````\n"
            files.append(File.generated(config, _site_path(path), content=text))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    site_folder = posixpath.dirname(page.file.src_uri)
    folder = site_folder if page.file.generated_by else posixpath.join("docs", site_folder)

    def redirected(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(folder, link[0]))
        if not (ROOT / target).is_file():
            return link[0]  # MkDocs reports it, if it is a link at all.
        return posixpath.relpath(_site_path(target), site_folder or ".")

    markdown = _RELATIVE_LINK.sub(redirected, markdown)
    # GitHub needs a table's `|` escaped even in code, where Python-Markdown would show the backslash.
    return re.sub(r"(?m)^\|.*", lambda row: re.sub(r"`[^`]*`", _unescaped, row[0]), markdown)


def _unescaped(code: re.Match[str]) -> str:
    return code[0].replace(r"\|", "|")


def _site_path(path: str) -> str:
    """Return the page that stands for a file of the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return path if path.endswith(".md") else f"{path}.md"
