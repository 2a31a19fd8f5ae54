"""The examples of docs/reference/formats.md, as they are printed."""

import json
import re
import textwrap
from itertools import compress
from pathlib import Path

import pytest

from tests.support import examples, jsonl, stock_tokenizer

PAGE = (Path(__file__).parents[3] / "docs" / "reference" / "formats.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"^\*\*([\w ]+)\*\*.*?\n\n(    .*?)\n\n(?! )", PAGE, re.M | re.S))
SHAPES = re.findall(r"^\| `([\w/]+)`.*? \| `(\{.*\})` \|", PAGE, re.M)


@pytest.mark.parametrize(
    ("title", "file", "records"),
    [
        ("JSONL", "a.jsonl", 3),
        ("JSON", "a.json", 3),
        ("CSV", "a.csv", 2),
        ("TSV", "a.tsv", 2),
        ("Plain text", "a.txt", 1),
        ("Parquet", "birds.parquet", 2),
        ("Arrow", "birds", 1),
    ],
)
def test_each_container(prepare, title, file, records):
    block = textwrap.dedent(BLOCKS[title])
    exec(block) if block.startswith("import") else Path(file).write_text(block)
    assert prepare(file)["records_kept"] == records
    assert "kestrel" in stock_tokenizer().decode(examples("store")[0][0])


def test_from_python(llama, capsys):
    exec(textwrap.dedent(BLOCKS["From Python"]).replace("distilbert/distilgpt2", llama.as_posix()))
    assert capsys.readouterr().out == f"1 {len(stock_tokenizer()('The heron waits.').input_ids) + 1}\n"


def test_each_shape(prepare):
    ledger = prepare(jsonl("a.jsonl", [json.loads(record) for _, record in SHAPES]))
    assert (ledger["records_kept"], ledger["shapes"]) == (9, {shape: 1 for shape, _ in SHAPES})


@pytest.mark.parametrize("titles", [["A log"], ["The input", "The output"]])
def test_logged_calls(prepare, titles):
    for title in titles:
        Path(f"{title}.jsonl").write_text(textwrap.dedent(BLOCKS[title]))
    assert prepare(*(f"{title}.jsonl" for title in titles))["records_dropped"] == {"failed call": 1}
    ((ids, trained),) = examples("store")
    assert stock_tokenizer().decode(list(compress(ids, trained))) == "The kestrel.<|im_end|>"


@pytest.mark.parametrize(("title", "file"), [("Tagged JSONL", "a.jsonl"), ("CoNLL", "a.conll")])
def test_words_with_tags(prepare, cli, title, file):
    Path(file).write_text(textwrap.dedent(BLOCKS[title]))
    prepare(file, "--task", "token-classification")
    shown = map(json.loads, cli("show", "store", "--json").splitlines())
    assert [example["tags"] for example in shown] == [["B-PER", "I-PER", "O", "B-LOC"], ["O"]]
