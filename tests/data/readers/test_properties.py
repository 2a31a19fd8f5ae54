"""Seeded properties: any container gives the same tokens, and any bytes give a store or a clear error."""

import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from padless.data.readers import streams
from padless.errors import UserError
from tests.support import examples, stock_tokenizer, stored

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=80, suppress_health_check=list(HealthCheck)
)
STOCK = stock_tokenizer()
COMPRESSIONS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
# Each with the flag that it needs.
ENCODINGS = {
    "utf-8": (str.encode, "utf-8"),
    "utf-8 with a BOM": (lambda text: text.encode("utf-8-sig"), "cp1252"),
    "utf-16-le with a BOM": (lambda text: ("\ufeff" + text).encode("utf-16-le"), "utf-8"),
    "utf-16-be with a BOM": (lambda text: ("\ufeff" + text).encode("utf-16-be"), "utf-8"),
    "utf-16-le": (lambda text: text.encode("utf-16-le"), "utf-16-le"),
    "gb18030": (lambda text: text.encode("gb18030"), "gb18030"),
}
AWKWARD = [*"\"',;|\\\n\t {}[]:é東😀\u2028\x85\x0c", "NA", "007", "1e5", "null", "text", "red", "\n\n"]
# A CR is a line end where it meets an LF, and a file's first U+FEFF is its mark; they have tests of their own.
TEXT = st.lists(st.sampled_from(AWKWARD) | st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), min_size=1)
TEXTS = st.lists(TEXT.map("".join).filter(str.strip), min_size=1, max_size=4)


def table(records, delimiter):
    written = io.StringIO()
    writer = csv.DictWriter(written, records[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows({k: v if isinstance(v, str | int) else json.dumps(v) for k, v in row.items()} for row in records)
    return written.getvalue()


def columns(records, write):
    sink, rows = pa.BufferOutputStream(), pa.Table.from_pylist(records)
    with write(sink, rows.schema) as writer:
        writer.write_table(rows, 2)
    return sink.getvalue().to_pybytes()


CONTAINERS = {
    "a.jsonl": lambda records: "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records),
    "array.json": lambda records: json.dumps(records, ensure_ascii=False),
    "indented.json": lambda records: json.dumps(records, indent=2),
    "jq.json": lambda records: "\n".join(json.dumps(record, indent=1, ensure_ascii=False) for record in records),
    "a.csv": lambda records: table(records, ","),
    "semicolons.csv": lambda records: table(records, ";"),
    "a.tsv": lambda records: table(records, "\t"),
    "a.parquet": lambda records: columns(records, pyarrow.parquet.ParquetWriter),
    "file.arrow": lambda records: columns(records, pa.ipc.new_file),
    "stream.arrow": lambda records: columns(records, pa.ipc.new_stream),
}
saving = st.tuples(
    st.sampled_from(list(ENCODINGS)), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(list(COMPRESSIONS))
)


def save(name, content, encoding, line_end, compression):
    if isinstance(content, str):
        content = ENCODINGS[encoding][0](content.replace("\n", line_end))
    Path(name + compression).write_bytes(COMPRESSIONS[compression](content))
    return name + compression


@seeded
@given(
    TEXTS,
    st.sampled_from(["text", "pair", "messages"]),
    st.sampled_from(list(CONTAINERS)),
    saving,
    st.sampled_from([1, 7, 2**18]),
)
def test_a_record_gives_the_same_tokens_however_it_is_saved(monkeypatch, found, shape, container, how, chunk):
    monkeypatch.setattr(streams, "CHUNK", chunk)
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}] for text in found]
    if shape == "text":
        records = [{"text": text} for text in found]
        expected = [[*STOCK(text).input_ids, 0] for text in found]
    else:
        pairs = [{"id": n, "prompt": text, "completion": text[::-1]} for n, text in enumerate(found)]
        records = pairs if shape == "pair" else [{"id": n, "messages": chat} for n, chat in enumerate(chats)]
        expected = STOCK.apply_chat_template(chats, return_dict=False)
    try:
        store = stored(save(container, CONTAINERS[container](records), *how), encoding=ENCODINGS[how[0]][1])
    except UserError as error:
        assume("lines that could each be a row" not in str(error))  # Truly ambiguous, and said so.
        raise
    assert [ids for ids, _ in examples(store)] == expected


@seeded
@given(TEXTS, st.sampled_from(["file", "line", "paragraph"]), saving, st.sampled_from([1, 7, 2**18]))
def test_plain_text_gives_the_same_tokens_however_it_is_saved(monkeypatch, found, unit, how, chunk):
    monkeypatch.setattr(streams, "CHUNK", chunk)
    lines = [[line for line in text.split("\n") if line.strip()] for text in found]
    content = "\n\n".join(map("\n".join, lines)) + "\n"
    expected = {
        "file": [content],
        "line": [line for text in lines for line in text],
        "paragraph": map("\n".join, lines),
    }
    store = stored(save("a.txt", content, *how), encoding=ENCODINGS[how[0]][1], text_unit=unit)
    assert [ids for ids, _ in examples(store)] == [[*STOCK(text).input_ids, 0] for text in expected[unit]]


def store_or_error(file, **flags):
    try:
        store = stored(file, **flags)
    except UserError as error:
        assert str(error).startswith(f"{file}:")
        return
    ledger = store.ledger
    assert ledger.records_read == len(examples(store)) + sum(ledger.records_dropped.values())
    assert len((store.folder / "dropped.jsonl").read_bytes().splitlines()) == ledger.records_read - ledger.records_kept


EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=4) | st.sampled_from(AWKWARD).map(str.encode)),
    max_size=3,
)


@pytest.mark.parametrize("on_error", ["stop", "skip"])
@seeded
@given(st.sampled_from([*CONTAINERS, "a.txt", "a"]), saving, EDITS, st.binary(max_size=60) | st.none())
def test_arbitrary_bytes_give_a_store_or_a_clear_error(on_error, name, how, edits, junk):
    records = [{"id": n, "prompt": 'a, "b"', "completion": "c\nd"} for n in range(3)]
    file = Path(save(name, CONTAINERS.get(name, CONTAINERS["a.jsonl"])(records), *how))
    content = file.read_bytes() if junk is None else junk
    for where, removed, added in edits:
        content = content[: int(where * len(content))] + added + content[int(where * len(content)) + removed :]
    file.write_bytes(content)
    store_or_error(file, on_error=on_error, encoding=ENCODINGS[how[0]][1])


NAMES = """text messages conversations prompt completion instruction input output question answer context history system
tools input_ids labels role content from value tool_calls function function_call name arguments weight type thinking
chat_template_kwargs user assistant tool observation id"""
WORDS = NAMES.split()
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from([*WORDS, "", "[]", "{}", "\ud83d", "[1]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4),
    max_leaves=8,
)


def some(*names):
    return st.dictionaries(st.sampled_from(names), JSON, max_size=2)


MESSAGE = st.builds(
    lambda role, others: {"role": role, "content": "red"} | others,
    st.sampled_from(["user", "assistant", "assistant", "tool", "system", "function_call"]),
    some("content", "tool_calls", "function_call", "weight", "thinking", "role"),
)
RECORD = st.builds(
    lambda base, others: base | others,
    st.sampled_from(
        [{}, {"instruction": "a", "output": "b"}, {"prompt": "a", "completion": "b"}, {"input_ids": [1, 2]}]
    )
    | st.dictionaries(
        st.sampled_from(["messages", "conversations"]), st.lists(MESSAGE, max_size=4), min_size=1, max_size=1
    ),
    some(*WORDS[:16], "chat_template_kwargs"),
)


@seeded
@given(st.lists(RECORD, min_size=5, max_size=12), st.sampled_from(["answers", "last", "all"]), st.booleans())
def test_arbitrary_records_give_a_store_or_a_clear_error(records, train_on, plain_prompts):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    store_or_error("a.jsonl", on_error="skip", train_on=train_on, plain_prompts=plain_prompts)
