"""The site that `make docs` builds."""

import json
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

import padless
from tests.pages import ROOT

pytestmark = pytest.mark.slow


def build_site(**settings):
    build(load_config(str(ROOT / "mkdocs.yml"), **settings))


@pytest.fixture(scope="module")
def search_index(tmp_path_factory):
    """The sections that the site's search box looks through."""
    site = tmp_path_factory.mktemp("site")
    build_site(site_dir=str(site))
    return json.loads((site / "search" / "search_index.json").read_text(encoding="utf-8"))["docs"]


@pytest.mark.parametrize(("query", "flag"), [("learning rate", "--lr"), ("gradient accumulation", "--micro-tokens")])
def test_a_search_finds_a_section_of_that_title_with_the_flag(search_index, query, flag):
    assert any(section["title"].lower() == query and flag in section["text"] for section in search_index)


def test_every_public_name_has_its_docstring_in_the_api_reference(search_index):
    locations = {section["location"] for section in search_index if section["text"]}
    names = set(padless.__all__) - {"__version__"} | {"Trainer.fit", "Callback.on_step_end"}
    assert {name for name in names if f"reference/api.html#padless.{name}" not in locations} == set()


@pytest.mark.parametrize("link", ["gone.md", "index.md#gone"])
def test_a_broken_link_fails_the_build(link):
    page = Path("pages/index.md")
    page.parent.mkdir()
    settings = {"docs_dir": str(page.parent.resolve()), "site_dir": str(Path("site").resolve()), "hooks": []}
    page.write_text("# Here\n[a](index.md#here)")
    build_site(**settings, nav=["index.md"])
    page.write_text(f"# Here\n[a]({link})")
    with pytest.raises(Abort):
        build_site(**settings, nav=["index.md"])
