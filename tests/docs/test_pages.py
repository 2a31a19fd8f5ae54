"""What can be checked of the manual without training."""

import re
import runpy
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from padless.cli import flags
from padless.config.commands import TrainConfig
from padless.config.tree import leaves, option
from padless.errors import UserError
from tests.pages import EXAMPLES, PAGES, ROOT, anchors, arguments, blocks, lines, name_of, spans

PACKAGE = ROOT / "src" / "padless"
RUN = "model: m\ndata: d\nout: o\n"


def check_command(given, *, is_whole):
    """A command in a sentence, or one with `...`, may leave out what is required."""
    is_whole = is_whole and "..." not in given
    given = [word for word in given if word != "..."]
    for place, word in enumerate(given):
        if word.endswith(".yaml") and not Path(word).exists():
            if (ROOT / word).exists():
                given[place] = str(ROOT / word)
            else:  # The reader's own.
                given[place] = "own.yaml"
                Path("own.yaml").write_text(RUN)
    try:
        with suppress(SystemExit):  # Of --help.
            flags.read_command(given)
    except UserError as error:
        if is_whole or not re.search("is missing|are required|expected .*argument", str(error)):
            raise


def broken_links(page):
    links = [span.attrs["href"] for span in spans(page, "link_open")]
    links += [span.attrs["src"] for span in spans(page, "image")]
    for link in map(urlsplit, links):
        if link.scheme:
            continue
        file = page.parent / link.path if link.path else page
        if not file.exists() or (link.fragment and link.fragment not in anchors(file)):
            yield link.geturl()


def options_page():
    return runpy.run_path(str(ROOT / "docs" / "options.py"))["page"]()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_command_parses(page):
    for line in (line for _, block in blocks(page) for line in lines(block)):
        if given := arguments(line):
            check_command(given, is_whole=True)
    for span in spans(page, "code_inline"):
        if (given := arguments(span.content)) and "TOOL" not in given:
            check_command(given, is_whole=False)


@pytest.mark.parametrize(
    "line", ["padless trian", "torchrun -m padless train ... --epoch 2", "cat a | padless translate"]
)
def test_control_a_wrong_command_does_not(line):
    with pytest.raises(UserError):
        check_command(arguments(line), is_whole=True)


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.yaml")), ids=name_of)
def test_every_example_parses(file):
    assert flags.read_command(["train", str(file)])[1].out


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_resolves(page):
    assert not list(broken_links(page))


def test_control_a_wrong_link_does_not():
    Path("a.md").write_text("# The run's `end`\n[a](#the-runs-end) [b](a.md#start) [c](b.md) `[d](c.md)`")
    assert list(broken_links(Path("a.md"))) == ["a.md#start", "b.md"]


def test_the_index_leads_to_every_page():
    index = ROOT / "docs" / "index.md"
    linked = {(index.parent / urlsplit(span.attrs["href"]).path).resolve() for span in spans(index, "link_open")}
    assert {page for page in PAGES if index.parent in page.parents} - linked == {index}


def test_the_readme_fits_on_two_screens():
    assert len((ROOT / "README.md").read_text(encoding="utf-8").splitlines()) <= 80


def test_the_files_and_names_that_contributors_are_sent_to_are_there():
    page = ROOT / "docs" / "explanation" / "architecture.md"
    named = [span.content for span in spans(page, "code_inline")]
    files = [name for name in named if re.fullmatch(r"[\w/]+(/|\.py|\.md)", name)]
    assert [name for name in files if not any((top / name).exists() for top in (ROOT, PACKAGE))] == []
    places = re.findall(r"`(?:\w+\.)?(\w+)`(?: and `(?:\w+\.)?(\w+)`)? in `([\w/]+\.py)`", page.read_text("utf-8"))
    assert places
    for *names, file in places:
        source = (PACKAGE / file).read_text(encoding="utf-8")
        for name in filter(None, names):
            assert re.search(rf"(?m)^ *(def |class )?{name}\b", source), f"{name} is not defined in {file}"


@pytest.mark.parametrize("page", ["reference/training.md", "how-to/mixtures.md"])
def test_every_run_that_is_shown_as_yaml_parses(page):
    runs = [block for _, block in blocks(ROOT / "docs" / page) if block.startswith("model:")]
    assert runs
    for run in runs:
        Path("run.yaml").write_text(run)
        assert flags.read_command(["train", "run.yaml"])[1].out


def test_the_page_of_options_is_current():
    page = (ROOT / "docs" / "reference" / "options.md").read_text(encoding="utf-8")
    assert page == options_page(), "Run python docs/options.py"
    assert all(f"| `{leaf.flag}" in page for kind in flags.COMMANDS.values() for leaf in leaves(kind))


def test_a_new_command_gets_its_own_options_and_repeats_no_other(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Rehearse(TrainConfig):
        """Try a run."""

        times: int = option("how often", 3)

    before = options_page()
    monkeypatch.setitem(flags.COMMANDS, "rehearse", Rehearse)
    rows = [[line for line in page.splitlines() if line.startswith("| `")] for page in (before, options_page())]
    assert len(rows[1]) == len(rows[0]) + 1
    assert {*rows[1]} - {*rows[0]} == {"| `--times` | `3` | how often |"}
