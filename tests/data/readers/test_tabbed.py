"""Parallel text in tables, as pandas and people write it."""

import csv
from pathlib import Path

import pandas
import pytest

from padless.config.options import DataOptions
from padless.errors import UserError
from padless.files.inputs import expand
from padless.tasks.translation.encoder import pairs_in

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
        ("cat\tchat\nthe\tla\nmy\tmon\n", [("cat", "chat"), ("the", "la"), ("my", "mon")]),
        ("input\toutput\na\tb\n", [("a", "b")]),
        ("prompt\tcompletion\na\tb\n", [("a", "b")]),
        ("target_text\tsource_text\nb\ta\n", [("a", "b")]),
        ("en\ttl\ncat\tpusa\n", [("cat", "pusa")]),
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
    ("header", "source", "target"),
    [
        (["English", "French"], "en", "fr"),
        (["en", "el"], "English", "Greek"),
        (["no", "en"], "nob_Latn", "eng_Latn"),
        (["id", "en"], "id", "en"),
        (["Indonesian", "English"], "id", "en"),
        (["en", "ceb"], "eng_Latn", "ceb_Latn"),
        (["English", "Cebuano"], "en", "ceb"),
    ],
)
def test_a_flag_finds_its_column_by_any_code_or_name(header, source, target):
    frame = pandas.DataFrame([{"id": "7"} | dict(zip(header, "ab", strict=True))])
    frame.to_parquet("a.parquet")
    frame.to_csv("a.csv", index=False)
    frame.to_csv("a.tsv", index=False, sep="\t")
    for name in ("a.parquet", "a.csv", "a.tsv"):
        assert pairs(name, source_lang=source, target_lang=target) == [("a", "b")]
        assert pairs(name, source_lang=target, target_lang=source) == [("b", "a")]


@pytest.mark.parametrize(
    "fields",
    [{"label": False}, {"chosen": "Hund", "rejected": "Katze"}, {"instruction": "Be rude"}, {"image": "a.png"}],
)
def test_a_field_that_changes_a_pairs_meaning_is_refused_unless_ignored(fields):
    frame = pandas.DataFrame([{"input": "dog", "output": "Hund", **fields}])
    frame.to_parquet("a.parquet")
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.to_csv("a.tsv", index=False, sep="\t")
    for name in ("a.parquet", "a.jsonl", "a.tsv"):
        with pytest.raises(UserError, match=f"--ignore-fields {next(iter(fields))}"):
            pairs(name)
        assert pairs(name, ignore_fields=tuple(fields)) == [("dog", "Hund")]


def test_a_pair_may_have_a_good_label_a_named_better_side_or_an_instruction_in_its_source():
    content = "instruction,source,chosen,rejected,label\nTo German:,To German: dog,Hund,Katze,1\n"
    assert pairs("a.csv", content, prompt_field="source", answer_field="chosen") == [("To German: dog", "Hund")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat\tKatze\tchat\n", 'a.tsv:1: this line has 2 tabs, not 1.* a header that names "source" and "target"'),
        ("a\tb\n" * 40 + "source\ttarget\n", "a.tsv:41: this is a header"),
        ("en\tceb\ncat\tiring\n", "a.tsv:1: this line could be a header or a pair.*--source-lang"),
        ("id\ten\n1\tcat\n", "a.tsv:1: this line could be a header or a pair"),
        ("id,en\n1,cat\n", "a.tsv:2: has neither.*--source-lang"),
        ("No,English\n1,cat\n", "a.tsv:2: has neither"),
    ],
    ids=["three texts", "late header", "rare code", "ids", "ids and commas", "numbers"],
)
def test_what_is_unclear_is_refused(content, message):
    with pytest.raises(UserError, match=message):
        pairs("a.tsv", content)
