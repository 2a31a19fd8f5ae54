"""An example of several sequences, from the store to whatever reads it. Every token of the data is unique."""

import json
from itertools import pairwise

import numpy as np
import pyarrow.parquet
import pytest

import padless
from padless.data.encoding.encoder import Encoder
from padless.data.encoding.example import Example, Kind
from tests.support import counting, jsonl

# A record is its sequences, and a negative id is no target.
RECORDS = [
    [[-1, -2, 3], [-4, -5, 6, -7, 8, 9, -10], [-11, 12]],
    [[-21, 22, 23]],
    [[-31, -32, -33, -34, -35, 36], [-37, 38, -39]],
    [[-41, -42, -43, -44, -45, 46], [-47, -48, -49, -50, 51]],
    [[-61, 62], [-63, 64, 65, 66, 67, 68]],  # Two documents.
]
WHOLE = [sequence for record in RECORDS for sequence in record]
WITHIN_4 = [
    *([-1, -2, 3], [-4, -5, 6], [-11, 12], [-21, 22, 23], [-37, 38, -39]),
    *([-61, 62], [-63, 64, 65, 66], [-66, 67, 68]),
]


def example_of(sequences):
    signed = np.concatenate(sequences)
    trained = signed > 0
    breaks = tuple(np.cumsum([len(sequence) for sequence in sequences[:-1]], dtype=int).tolist())
    if (~trained).sum() == len(sequences):
        return Example(Kind.DOCUMENT, abs(signed).astype(np.uint32), trained, np.zeros(0, np.int64), breaks=breaks)
    cuts = 1 + np.flatnonzero(trained & ~np.append(trained[1:], False))
    return Example(Kind.CHAT, abs(signed).astype(np.uint32), trained, cuts, breaks=breaks)


@pytest.fixture
def write(monkeypatch):
    """A file whose records are encoded as the sequences that they spell, whatever a real encoder would make."""
    monkeypatch.setattr(Encoder, "draft_of", lambda self, document: example_of(json.loads(document.text)))
    return lambda records: jsonl("a.jsonl", [{"text": json.dumps(record)} for record in records])


def prepared(file, **options):
    return padless.prepare(file, tokenizer=counting(), out="store", **options)


def sequences_in(steps):
    """What attends to itself, written as in RECORDS. Each step must have counted its own targets."""
    found = []
    for step in steps:
        assert sum(len(batch.targets) for batch in step) == step.targets
        for batch in step:
            columns = (batch.input_ids, batch.labels, batch.position_ids, batch.segment_ids)
            for start, stop in pairwise(batch.cu_seqlens.tolist()):
                ids, labels, positions, segments = (column.flatten()[start:stop].tolist() for column in columns)
                if segments[0] >= 0:
                    assert positions == list(range(len(ids)))
                    found.append([n if n in labels else -n for n in ids])
    return sorted(found)


@pytest.mark.parametrize(("max_length", "expected"), [(7, WHOLE), (4, WITHIN_4)])
def test_each_sequence_is_alone_and_has_the_limit_to_itself(write, max_length, expected):
    store = prepared(write(RECORDS))
    options = {"max_length": max_length, "step_tokens": 14}
    for steps in (
        padless.Loader(store, **options),
        padless.Loader(store, layout="rows", **options),
        padless.Loader([padless.Source(store, "a")], **options),
        padless.Stream("a.jsonl", tokenizer=counting(), **options),
    ):
        assert sequences_in(steps) == sorted(expected)


def test_the_ledger_counts_whole_examples(write):
    store = prepared(write(RECORDS))
    stream = padless.Stream("a.jsonl", tokenizer=counting(), max_length=4)
    list(stream)
    for account in (padless.Loader(store, max_length=4).ledger["store"], stream.ledger):
        tally = account.tally
        assert (account.ledger.records_kept, account.ledger.sequences, account.lengths) == (5, 10, {"4": 1, "8": 4})
        assert (tally.examples, tally.examples_cut, tally.examples_dropped, tally.documents_split) == (5, 2, 1, 1)
        assert (tally.tokens_stored, tally.tokens_added, tally.tokens_cut, tally.tokens_dropped) == (43, 1, 10, 11)


def test_the_same_tokens_in_other_sequences_are_no_duplicate(write):
    one, two = [[-1, 2, -3, 4]], [[-1, 2], [-3, 4]]
    store = prepared(write([two, two, one, RECORDS[0]]), deduplicate=True)
    assert store.ledger.records_dropped == {"duplicate": 1}
    assert sequences_in(padless.Loader(store)) == sorted(one + two + RECORDS[0])


def test_show_inspect_and_export_keep_the_sequences_apart(write, cli):
    prepared(write(RECORDS[:2]))
    shown = [json.loads(line) for line in cli("show", "store", "--json").splitlines()]
    assert [example.get("breaks") for example in shown] == [[3, 10], None]
    assert "a.jsonl:1, sequence 2 of 3: 7 tokens, 3 trained" in cli("show", "store")
    assert "in 4 sequences" in cli("inspect", "store")
    cli("export", "store", "--out", "a.parquet")
    rows = pyarrow.parquet.read_table("a.parquet").to_pydict()
    assert rows["input_ids"] == [[abs(n) for n in sequence] for sequence in WHOLE[:4]]
    assert rows["labels"] == [[n if n > 0 else -100 for n in sequence] for sequence in WHOLE[:4]]
