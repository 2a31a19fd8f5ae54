import csv
import gzip
import io
import json
import lzma
import sys
import tarfile
import textwrap
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import padless
from padless.config.options import ReadOptions
from padless.data.readers import streams
from padless.data.readers.read import Reader
from padless.errors import UserError
from padless.files.inputs import expand, from_python
from tests.support import examples, jsonl, read_jsonl, stock_tokenizer, stored, texts


def saved(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "id;text\n1;NA\n2;007\n3;1e5\n4;a, b\n5;123\n", ["NA", "007", "1e5", "a, b", "123"]),
        ("a.csv", "Export, 5 May, 2026\n\n ID , Text \n1,red\n\n2,cat,\n", ["red", "cat"]),
        ("a.csv", "Text\n;\nid;text\n1;red\nid;text\n2;cat", ["red", "cat"]),
        ("a.csv", 'id, text\n1, red\n2, "a, b"\n', ["red", "a, b"]),
        ("a.csv", "id, text\n1, red\n2,cat\n", [" red", "cat"]),
        ("a.csv", "sep=;\r\ntext;id\r\r\nred;1\r\r\n", ["red"]),
        ("a.csv", 'text\na, b\n"c, ""d""\r\ne"\ntext\n', ["a, b", 'c, "d"\ne', "text"]),
        ("a.csv", "text,kind\nred,text\na\rb,question\n", ["red", "a\rb"]),
        ("a.tsv", 'id\ttext\n1\tsix 6" nails\n2\tsaid "hi"\n', ['six 6" nails', 'said "hi"']),
        ("a.txt", "a\rb\r\nc\n", ["a\rb\nc\n"]),
        ("a.txt", "a\rb\r", ["a\nb\n"]),
        ("a.txt", "PAR1 is a receptor", ["PAR1 is a receptor"]),
        ("a.txt", "x^2 + y^2 is a circle", ["x^2 + y^2 is a circle"]),
        ("a.py", "import os\n", ["import os\n"]),
        ("wiki_00", '{"text": "red"}\n', ["red"]),
        ("a.jsonl", '[{"text": "red"},\n{"text": "cat"},]', ["red", "cat"]),
        ("A.JSON", '\ufeff{"text": "red"}\n\ufeff{"text": "cat"}', ["red", "cat"]),
        ("a.jsonl.gz", '{"text": "red"}', ["red"]),
        ("a.jsonl", gzip.compress(b'{"text": "red"}\n') + gzip.compress(b'{"text": "cat"}'), ["red", "cat"]),
        ("a.jsonl.zst", pa.compress(b'{"text": "red"}\n', "zstd", asbytes=True) * 2, ["red", "red"]),
    ],
)
def test_files_as_they_are_saved(name, content, expected):
    assert texts(stored(saved(name, content))) == expected


def tar():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return packed.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "red\r\ncafé\r\n".encode("cp1252"), r"a.txt:2: the byte 0xe9 is not UTF-8 text.*--encoding"),
        ("a.txt", "red\rblue\rcafé".encode("cp1252"), r"a.txt:3: .*--encoding"),
        (
            "a.jsonl",
            (b'{"text": "red"}' + b" " * 999 + b"\n") * 300 + b'{"text": "\xe9"}',
            r"a.jsonl:301: .*--encoding",
        ),
        ("a.txt", "red\ncat".encode("utf-16") + b"\x00\xd8a\x00", r"a.txt:2: .*--encoding"),
        ("a.txt", "red\n".encode("utf-16-le"), r"a.txt:1: .*NUL.*--encoding"),
        ("a.csv", "id,text\n1,red\n2,a, b\n", r"a.csv:3: this row has 3 cells, and the header has 2"),
        ("a.csv", 'id,text\n1,"a\nb"\nc\n', r"a.csv:4: this row has 1 cells"),
        ("a.csv", 'id,text\n1,"red\n2,cat\n', r"a.csv:2: a quote opens here"),
        (
            "a.csv",
            "body,kind\nred,text\n",
            r'a.csv:1: no known shape among its fields \("body", "kind"\).*--text-field',
        ),
        ("a.csv", 'text,id\r"a\nb",1\r', r"a.csv:1: its rows end in a lone CR"),
        ("a.csv", "text,Text\na,b\n", r'a.csv:1: two columns are named "text"'),
        ("a.tsv", 'id\ttext\n1\t"Hi" he said\n', r"a.tsv:2: .*--literal-quotes"),
        ("a.tsv", 'id\ttext\n1\t"red\n2\tcat"\n', r"a.tsv:2: a quote joins 2 lines.*--literal-quotes"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"\n\n{"text": "c"}]', r"a.json:5: this is not JSON"),
        ("a.json", '[\n{"text": "a"},\n', r"a.json:3: the JSON array is never closed"),
        ("a.json", '[{"text": "a"}, {"text": 1}]', r"a.json:1: record 2: "),
        ("a.jsonl", '{"text": "a"}\n{"text": "cut of', r"a.jsonl:2: this line is not JSON"),
        ("a.jsonl", "", r"a.jsonl: is empty"),
        ("a.csv", "\n\n", r"a.csv: is empty"),
        ("a.jsonl.xz", lzma.compress(b'{"text": "a"}\n')[:-9], "not whole xz data"),
        ("a.jsonl.zst", pa.compress(b'{"text": "a"}\n' * 99, "zstd", asbytes=True)[:-3], "not whole zstd data"),
        ("a.parquet", b"PAR1\x15cut", "not a whole Parquet file"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.jsonl.lz4", pa.compress(b'{"text": "a"}', "lz4", asbytes=True), "is packed with LZ4"),
        ("a.npy", b"\x93NUMPY\x01\0", "is a NumPy"),
        ("a.tar.gz", tar(), "is a tar archive"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named_with_its_line(name, content, message):
    with pytest.raises(UserError, match=message):
        stored(saved(name, content))


def test_flags_settle_what_is_ambiguous():
    assert texts(stored(saved("a.txt", "café €".encode("cp1252")), encoding="windows-1252")) == ["café €"]
    assert texts(stored(saved("a.tsv", 'id\ttext\n1\t"red\n2\tcat"\n'), literal_quotes=True)) == ['"red', 'cat"']
    assert texts(stored(saved("a.dat", "body;kind\nred;text\n"), format="csv", text_field="body")) == ["red"]


def test_a_skipped_row_is_listed_with_its_line_and_the_rest_is_read():
    store = stored(saved("a.csv", 'Title\nid,text\n1,"a\nb"\n2,x,y\n,\n3,"c" d\n4,e\n'), on_error="skip")
    dropped = [(entry["line"], entry["reason"]) for entry in read_jsonl(store.folder / "dropped.jsonl")]
    assert (texts(store), dropped) == (["a\nb", "e"], [(5, "malformed"), (6, "empty"), (7, "malformed")])
    assert (store.place(1)[-7:], store.ledger.notes) == ("a.csv:8", {"lines above a header, left out": 1})


@pytest.mark.parametrize(("between", "unit"), [("\n", "line"), ("\n\n", "paragraph")])
def test_text_that_looks_like_many_documents_gets_a_hint(cli, prepare, between, unit):
    file = saved("a.txt", between.join(["red cat"] * 20))
    assert f"--text-unit {unit}" in prepare(file, run=cli)
    ledger = prepare(file, "--text-unit", unit)
    assert (ledger["records_kept"], ledger["notes"], prepare(file, "--text-unit", "file")["notes"]) == (20, {}, {})


SENTENCE = "The kestrel hovers over the verge, and the heron waits in the shallows for an hour. "


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        ("\n".join([SENTENCE * 100] * 12), ["text files that look like a document a line"]),
        ("\n".join([SENTENCE * 100] * 3), ["text files that look like a document a line"]),
        ("\n".join([SENTENCE] * 12), ["text files that look like a document a line"]),
        (textwrap.fill(SENTENCE * 50, 72), []),
        ("\n\n".join([textwrap.fill(SENTENCE * 4, 80)] * 12), []),
    ],
    ids=["articles", "few articles", "sentences", "wrapped", "wrapped paragraphs"],
)
def test_long_lines_get_the_hint_and_wrapped_prose_does_not(text, notes):
    assert list(stored(saved("a.txt", text)).ledger.notes) == notes


def test_standard_input(prepare, monkeypatch):
    def pipe(content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        return "-"

    for text in ("red", "cat"):
        prepare(pipe(gzip.compress(json.dumps({"text": text}).encode())))
        assert texts("store") == [text]
    assert "--format" in prepare.fails(pipe(b"text\nblue\n"))
    prepare(pipe(b"text\nblue\n"), "--format", "csv")
    assert texts("store") == ["blue"]


def calls(*arguments):
    def one(values):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": values}}]}
        return {"messages": [{"role": "user", "content": "Q"}, call]}

    return list(map(one, arguments))


@pytest.mark.parametrize("container", ["jsonl", "parquet", "saved", "dataset", "frame"])
def test_each_tool_call_renders_as_it_does_alone(container):
    import datasets
    import pandas

    arguments = [{"city": "X"}, {"n": 3}, *[{"n": "three"}] * (container != "parquet")]
    records, stock, given = calls(*arguments), stock_tokenizer(template=None), ()
    if container == "jsonl":
        jsonl("data", records)
    elif container == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(records), "data")
    elif container == "frame":
        _, given = from_python(pandas.DataFrame(records))
    else:
        dataset = datasets.Dataset.from_list(records, on_mixed_types="use_json")
        dataset.save_to_disk("data")
        given = from_python(dataset)[1] if container == "dataset" else ()
    for (ids, _), values in zip(examples(stored("data", stock=stock, given=given)), arguments, strict=True):
        assert f"Call: {json.dumps({'name': 'look', 'arguments': values})}<" in stock.decode(ids)


def test_python_objects(llama):
    import datasets
    import numpy as np
    import pandas

    records = [{"text": "red", "image": object()}, {"text": None}, {"Text": "NA"}]
    frame = pandas.DataFrame({"text": ["red", np.nan, "NA"], "when": pandas.Timestamp(0)}, index=[7, 7, 1])
    dataset = datasets.Dataset.from_dict({"text": ["NA", None, "red", "no"]}).select([2, 1, 0])
    file = jsonl("a.jsonl", [{"text": "red"}, {"text": ""}, {"text": "NA"}])
    for number, data in enumerate(
        [records, iter(records), frame, dataset, dataset.to_iterable_dataset(), [Path(file)]]
    ):
        store = padless.prepare(data, tokenizer=llama, out=Path(f"store{number}"), min_tokens=2)
        assert (texts(Path(store)), len(store), store.ledger.records_dropped) == (["red", "NA"], 2, {"empty": 1})
    assert examples(padless.prepare([{"input_ids": np.arange(3)}], tokenizer=llama, out="ids")) == [
        ([0, 1, 2], [0, 1, 1])
    ]
    for data, flags, message in [
        ([{"text": "a"}, "b"], {}, "data:2: this record is a str"),
        ({"train": dataset}, {}, "one split"),
        (records, {"textfield": "a"}, "Did you mean text_field"),
        (records, {"min_tokens": "many"}, "--min-tokens is 'many'"),
    ]:
        with pytest.raises(UserError, match=message):
            padless.prepare(data, tokenizer=llama, out="bad", **flags)


@pytest.mark.parametrize(
    ("name", "opening", "filler"),
    [
        ("a.jsonl", '{"text": "', "red "),
        ("a.json", '[{"text": "', "red "),
        ("a.txt", "", "red\n"),
        ("a.csv", 'id,text\n1,"', "red " * 9 + "\n"),
        ("a.csv", "id,text\n1,", "red "),
    ],
)
def test_a_record_past_the_limit_is_refused_in_bounded_memory(name, opening, filler):
    saved(name, opening + filler * (2**25 // len(filler)))
    stored(jsonl("warm.jsonl", [{"text": "red"}]))
    tracemalloc.start()
    with pytest.raises(UserError, match=rf"{name}:\d: this record is larger than 1 MB.*--max-record-mb"):
        stored(name, max_record_mb=1, on_error="skip")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25  # The size of the file.


@pytest.mark.parametrize("limit", [16, 256])
def test_a_quote_that_is_never_closed_is_refused_without_being_parsed(limit):
    saved("a.csv", 'id,text\n1,"open\n' + ('2,"",' + "red " * 50 + "\n") * 2**17)  # 27 MB.
    tracemalloc.start()
    with pytest.raises(UserError, match=rf"a.csv:2: a quote opens here and is not closed within {limit} MB"):
        stored("a.csv", max_record_mb=limit)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * 2**20  # `csv` alone would hold four times the file.


def test_a_quoted_cell_of_megabytes_is_read():
    book = ('She said "red". ' * 50 + "\n") * 4000
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), (1, book), (2, "cat")])
    records = Reader(ReadOptions(), ["text"]).records(expand(["a.csv"])[0])
    assert [record.content["text"] for record in records] == [book, "cat"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_nesting_is_limited_and_the_limit_can_be_raised(name):
    def nested(depth):
        record = '{"text": "red", "m": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
        return saved(name, f"[{record}]" if name == "a.json" else record)

    assert texts(stored(nested(100))) == texts(stored(nested(101), max_depth=101)) == ["red"]
    for depth in (101, 100_000):
        with pytest.raises(UserError, match=r"more than 100 levels deep.*--max-depth"):
            stored(nested(depth))


def test_a_file_that_expands_too_far_is_refused_before_any_of_it_is_encoded(monkeypatch):
    monkeypatch.setattr(streams, "FREE_EXPANSION", 2**20)
    blank = b" " * 1023 + b"\n"
    assert len(stored(saved("short.txt.xz", lzma.compress(blank * 2**9 + b"red")), text_unit="line")) == 1
    file = saved("a.txt.xz", lzma.compress(blank * 2**12 + b"red"))
    assert len(stored(file, text_unit="line", max_expansion=10**5)) == 1
    with pytest.raises(UserError, match=r"a.jsonl.xz: it expands to over 300 times its size.*--max-expansion"):
        stored(saved("a.jsonl.xz", lzma.compress(b"not JSON\n" * 2**19)))


PROSE = ["First doc", "Computers have memory, input, output, and a CPU", "Red, green, blue, and black"]


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ";")])
def test_a_row_whose_words_are_fields_names_is_no_header(name, delimiter):
    rows = "".join(f"{number}{delimiter}{text}\n" for number, text in enumerate(PROSE))
    Path(name).write_text(f"id{delimiter}text\n{rows}")
    assert texts(stored(name)) == PROSE
    Path(name).write_text(f"id{delimiter}body\n{rows}")
    with pytest.raises(UserError, match=r'no known shape among its fields \("id", "body"\)'):
        stored(name)


def test_a_line_inside_a_quoted_cell_is_no_header():
    Path("a.csv").write_text('id,body\n1,"Parts:\nmemory,input,output\na,b,c"\n')
    with pytest.raises(UserError, match="no known shape"):
        stored("a.csv")


def test_a_title_that_could_be_the_header_is_named():
    Path("a.csv").write_text("Exported 3 May, 2024\nid,text\n1,hello\n")
    with pytest.raises(UserError, match="If line 2 is the header, delete the title above it"):
        stored("a.csv")


def test_stray_quotes_that_may_have_joined_rows_are_pointed_out():
    Path("a.csv").write_text('id,text\n1,"Well he said\n2,second row\n3,size 5"\n')
    assert stored("a.csv").ledger.notes == {"rows in which a quote joins lines that could each be a row": 1}


def test_spaces_after_commas_are_left_out_beside_a_quoted_cell_too():
    Path("a.csv").write_text('id, text\n1, red\n2,"cat,dog"\n')
    assert texts(stored("a.csv")) == ["red", "cat,dog"]


@pytest.mark.parametrize("length", range(2**19 - 1027, 2**19 - 1023))
def test_a_crlf_is_one_line_end_wherever_a_chunk_ends(length):
    saved("a.txt", "a\n" + "x" * length + "\r\r\nb\r")
    (record,) = Reader(ReadOptions(), ["text"]).records(expand(["a.txt"])[0])
    assert record.content["text"].replace("x", "") == "a\n\nb\r"


@pytest.mark.parametrize("unit", ["file", "line"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_bad_byte_far_into_a_file_is_named_with_its_line(unit, line_end):
    saved("a.txt", (f"red cat{line_end}" * 50_000 + "café").encode("cp1252"))
    with pytest.raises(UserError, match=r"a.txt:50001: the byte 0xe9"):
        list(Reader(ReadOptions(text_unit=unit), ["text"]).records(expand(["a.txt"])[0]))
