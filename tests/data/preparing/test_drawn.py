"""What a source does as it is prepared: templates, demonstrations and a cap."""

import re
from collections import Counter
from pathlib import Path

import pytest

import padless
from padless.data.encoding.drawn import NO_ROOM
from padless.planning.account import select
from padless.tasks.registry import find_data_spec
from tests.support import chat, documents, examples, jsonl, stock_tokenizer, stored, texts

PAIRS = [{"prompt": f"q{n}", "completion": f"a{n}"} for n in range(400)]


def selection_of(store, **options):
    return select(store, find_data_spec("causal").store_splitter(store, 999), **options).selection


def test_one_template_is_drawn_for_each_record_by_the_seed(llama):
    jsonl("a.jsonl", [{"Word": {"en": "red"}, "n": 3}] * 600)
    templates = [{"text": "{word.en} {{{n}}}"}, {"text": "say {Word.en}"}, {"text": "{n}"}]

    def made(**options):
        return texts(padless.prepare("a.jsonl", tokenizer=llama, out="store", templates=templates, **options))

    first = made()
    assert Counter(first) == pytest.approx({"red {3}": 200, "say red": 200, "3": 200}, abs=40)
    assert made(draw_seed=1) != first == made()


def test_demonstrations_are_untrained_other_records_and_never_held_out_ones():
    store = stored(jsonl("a.jsonl", PAIRS), demonstrations=(1, 0, 3), hold_out=0.3)
    held = set(selection_of(store, held=True).block(0).sequences.examples.tolist())
    stock, shots = stock_tokenizer(), []
    for number, (ids, trained) in enumerate(store):
        turns = re.findall(r"user\nq(\d+)<\|im_end\|>\n<\|im_start\|>assistant\na\1<", stock.decode(ids))
        *others, own = map(int, turns)
        assert (own, stock.decode(ids[trained])) == (number, f"a{number}<|im_end|>")
        assert len({*others, own}) == len(turns)
        assert not held.intersection(others)
        shots.append(len(others))
    assert (Counter(shots), len(held)) == (pytest.approx({0: 100, 2: 300}, abs=30), pytest.approx(120, abs=30))
    assert selection_of(store).tally.examples == 400 - len(held)
    with pytest.raises(padless.UserError, match=r"Prepare it with --hold-out 0.5"):
        selection_of(store, hold_out=0.5)


def test_demonstrations_of_joined_prompts_are_joined_too():
    stock = stock_tokenizer()
    store = stored(jsonl("a.jsonl", PAIRS[:2]), demonstrations=(0, 1), plain_prompts=True)
    assert [(stock.decode(ids), stock.decode(ids[trained])) for ids, trained in store] == [
        ("q1a1\n\nq0a0<|endoftext|>", "a0<|endoftext|>"),
        ("q0a0\n\nq1a1<|endoftext|>", "a1<|endoftext|>"),
    ]


def test_there_are_only_as_many_demonstrations_as_leave_room_for_the_query():
    stock = stock_tokenizer()
    two_pairs = len(stock.apply_chat_template(chat("q0", "a0", "q1", "a1")["messages"], return_dict=False))
    store = stored(jsonl("a.jsonl", PAIRS[:9]), demonstrations=(0, 0, 0, 1), demonstrations_within=two_pairs + 5)
    assert [(len(ids), stock.decode(ids[trained])) for ids, trained in store] == [
        (two_pairs, f"a{number}<|im_end|>") for number in range(9)
    ]
    assert store.ledger.notes == {NO_ROOM: 9}


def test_too_few_records_for_the_demonstrations_are_counted():
    (note,) = stored(jsonl("a.jsonl", PAIRS[:2]), demonstrations=(0, 0, 1)).ledger.notes.items()
    assert ("fewer demonstrations" in note[0], note[1]) == (True, 2)


@pytest.mark.parametrize("shard_bytes", [2**26, 1])
def test_a_capped_source_is_read_only_that_far(monkeypatch, shard_bytes):
    monkeypatch.setattr("padless.data.preparing.build.BATCH_BYTES", 500)
    monkeypatch.setattr("padless.data.preparing.groups.SHARD_BYTES", shard_bytes)
    whole = examples(stored(jsonl("a.jsonl", documents([9] * 30)), workers=1))
    Path("b.jsonl").write_text(Path("a.jsonl").read_text() + "not JSON\n")
    Path("c.jsonl").write_bytes(b"\xff\xfe\xfd")
    store = stored("a.jsonl", "b.jsonl", "c.jsonl", max_tokens=595, workers=1)
    assert (examples(store), store.ledger.records_read) == ((whole * 2)[:59], 59)
    with pytest.raises(padless.UserError, match=r"b.jsonl:31: this line is not JSON"):
        stored("b.jsonl", max_tokens=9999, workers=1)


def test_a_record_that_is_too_short_is_neither_a_demonstration_nor_lengthened_by_one():
    records = [pair | {"prompt": "red " * 30 * (n % 2) + pair["prompt"]} for n, pair in enumerate(PAIRS[:40])]
    store = stored(jsonl("a.jsonl", records), demonstrations=(0, 1), min_tokens=45)
    assert [stock_tokenizer().decode(ids).count("red") for ids, _ in store] == [60] * 20
