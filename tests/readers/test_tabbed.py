"""Parallel text in tables, as pandas and people write it."""

import csv
from pathlib import Path

import pandas
import pytest

from padless.config.options import DataOptions
from padless.errors import UserError
from padless.files.inputs import expand
from padless.preparing.contents import pairs_in

PAIRS = [("A cat", "Eine Katze"), ("Two\nlines", 'Zwei\n\n"Zeilen"'), ("A\ttab", "Ein Tab"), ("no", "nein\nnie")]


def pairs(name, content=None, **flags):
    if content is not None:
        Path(name).write_text(content)
    return [(pair.source, pair.target) for pair in pairs_in(expand([name]), DataOptions(paths=(name,), **flags))]


@pytest.mark.parametrize(
    "header", [("en", "de"), ("English", "German"), ("eng_Latn", "deu_Latn"), ("source", "target")]
)
@pytest.mark.parametrize("title", ["", "Our corpus\n\n"])
def test_a_table_is_read_by_its_header(header, title):
    frame = pandas.DataFrame(PAIRS, columns=header).assign(score=0.5, note="x").rename_axis("id")
    frame.to_parquet("a.parquet")
    assert pairs("a.parquet") == pairs("a.csv", title + frame.to_csv()) == PAIRS
    assert pairs("a.tsv", title + frame.to_csv(sep="\t")) == PAIRS
    assert pairs("a.tsv", title + frame.to_csv(sep="\t", quoting=csv.QUOTE_ALL)) == PAIRS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("7\tA cat\tEine Katze\t0.9\n8\t1984\t1984\t1e-3\n", [("A cat", "Eine Katze"), ("1984", "1984")]),
        ('a\t"b\nc"\n"d\ne"\tf\n', [("a", "b\nc"), ("d\ne", "f")]),
        ('"Go\t"Geh\n\nnow."\tjetzt."\n', [('"Go', '"Geh'), ('now."', 'jetzt."')]),
        ("red\trot\n" * 8 + "no\tsi\n", [("red", "rot")] * 8 + [("no", "si")]),
        ("id\ten\nkucing\tcat\n", [("kucing", "cat")]),
        ("en;de\ncat;Katze\n", [("cat", "Katze")]),
        ("English\tEnglisch\n", [("English", "Englisch")]),
        ("Made\ttoday\nsrc\ttgt\na\tb\nsrc\ttgt\nc\td\n", [("a", "b"), ("c", "d")]),
    ],
)
def test_what_is_a_pair(content, expected):
    assert pairs("a.tsv", content) == expected


def test_the_flags_choose_among_languages():
    content = "en\tde\tfr\ncat\tKatze\tchat\n"
    assert pairs("a.tsv", content, source_lang="fr", target_lang="en") == [("chat", "cat")]
    assert pairs("a.tsv", content, source_lang="deu_Latn", target_lang="fra_Latn") == [("Katze", "chat")]
    with pytest.raises(UserError, match="--source-lang and --target-lang"):
        pairs("a.tsv", content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat\tKatze\tchat\n", 'a.tsv:1: this line has 2 tabs, not 1.* a header that names "source" and "target"'),
        ("a\tb\n" * 40 + "source\ttarget\n", "a.tsv:41: this is a header"),
        ("Made\ttoday\nen\tde\ncat\tKatze\n", "a.tsv:2: this line could be a header or a pair"),
        ("id\ten\tother\n1\tcat\tKatze\n", "a.tsv:1: .*a header that names"),
    ],
    ids=["three texts", "late header", "title like a pair", "one language"],
)
def test_what_is_unclear_is_refused(content, message):
    with pytest.raises(UserError, match=message):
        pairs("a.tsv", content)
