"""What is held out is not trained, in any copy and by any source."""

import json
from pathlib import Path

import pytest

import padless
from padless.planning.account import select
from padless.tasks.registry import find_data_spec
from tests.support import WORDS, counting, jsonl, numbered, numbered_records, stock_tokenizer

RECORDS, _ = numbered_records([3] * 40)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("padless.data.store.store.BLOCK_EXAMPLES", 30)


def prepared(records, out="store", **options):
    """Each record has an id of its own, as copies in real data have."""
    file = jsonl(f"{out}.jsonl", [record | {"id": number} for number, record in enumerate(records)])
    return padless.prepare(file, tokenizer=counting(), out=out, **options)


def selection_of(store, **options):
    return select(store, find_data_spec("causal").store_splitter(store, 999), **options).selection


def first_ids(store, **options):
    selection = selection_of(store, **options)
    examples = (example for block in range(store.blocks) for example in selection.block(block).sequences.examples)
    return [int(store.example(example)[0][0]) for example in examples]


def test_the_share_is_rounded_up_and_the_rest_is_trained():
    store, _ = numbered([5] * 100)
    trained, held = (first_ids(store, hold_out=0.07, held=side) for side in (False, True))
    assert (len(held), sorted(trained + held)) == (7, list(range(0, 500, 5)))


def test_copies_stay_on_one_side_and_the_share_is_of_the_distinct_examples():
    store = prepared(RECORDS[:5] * 3 + RECORDS * 4)
    trained, held = (first_ids(store, hold_out=0.25, held=side) for side in (False, True))
    assert (len(set(held)), len(set(trained)), len(held) + len(trained)) == (10, 30, 175)
    assert store.ledger.repeats == 135


def test_copies_stay_on_one_side_of_a_marked_hold_out():
    store = prepared(RECORDS * 4, hold_out=0.25)
    trained, held = (first_ids(store, held=side) for side in (False, True))
    assert (set(trained) & set(held), len(held) + len(trained)) == (set(), 160)
    assert 3 < len(set(held)) < 20


def test_no_copy_of_a_held_out_record_is_a_demonstration(llama):
    records = [{"question": f"q{n % 20}?", "answer": "a", "id": n} for n in range(100)]
    store = padless.prepare(records, tokenizer=llama, out="store", demonstrations=(0, 1), hold_out=0.3)
    held = selection_of(store, held=True)
    questions = {n % 20 for block in range(store.blocks) for n in held.block(block).sequences.examples.tolist()}
    decode = stock_tokenizer().decode
    trained = "".join(decode(batch.input_ids) for step in padless.Loader(store) for batch in step)
    assert {n for n in range(20) if f"q{n}?" not in trained} == questions != set()


def test_a_loader_trains_from_no_source_what_another_holds_out():
    marked, plain = prepared(RECORDS, "a", hold_out=0.25), prepared(RECORDS[::-1], "b")
    held = set(first_ids(marked, held=True))
    loader = padless.Loader([padless.Source(marked), padless.Source(plain)])
    trained = {number for step in loader for batch in step for number in batch.input_ids.tolist()}
    assert set(range(0, 120, 3)) - trained == held != set()
    assert loader.ledger["b"].held_elsewhere == len(held)


def test_a_loaders_state_does_not_fit_another_hold_out():
    one, other = (padless.Loader(prepared(RECORDS, str(share), hold_out=share), step_tokens=9) for share in (0.2, 0.5))
    with pytest.raises(padless.UserError, match="from other data"):
        one.load_state_dict(other.state_dict())


def test_a_record_that_one_source_holds_out_is_not_trained_in_the_words_of_another(llama):
    file = jsonl("w.jsonl", [{"w": word} for word in WORDS[:10]])
    sources = [
        {"name": "a", "data": file, "templates": {"text": "{w}"}, "eval_fraction": 0.2},
        {"name": "b", "data": file, "templates": {"text": "the {w}"}},
        {"name": "c", "data": jsonl("c.jsonl", [{"text": word} for word in WORDS[:10]])},
    ]
    padless.train(model=llama, sources=sources, out="run", step_tokens=999)
    accounts = json.loads(Path("run/run.json").read_text())["sources"]
    assert [(one["tally"]["examples"], one["held_elsewhere"]) for one in accounts.values()] == [(8, 0), (8, 2), (8, 2)]


def test_train_holds_out_nothing_that_it_trains(cli, llama):
    data = jsonl("a.jsonl", [{"text": word} for word in WORDS[:10]] * 10)
    held = cli.json("inspect", data, "--model", llama, "--eval-fraction", 0.2)["held_out"]["held-out"]
    assert (held["tally"]["examples"], held["also_in_training"]) == (20, 0)
    jsonl("a.jsonl", [{"text": "red"}] * 9)
    assert "holds out every example" in cli.fails("inspect", data, "--model", llama, "--eval-fraction", 0.2)


def test_copies_of_a_record_stay_on_one_side_whichever_template_each_draws(cli, llama):
    data = jsonl("a.jsonl", [{"w": word} for word in WORDS] * 10)
    templates = [json.dumps({"text": text}) for text in ("{w}", "the {w}", "{w} runs")]
    found = cli.json("inspect", data, "--model", llama, "--templates", *templates, "--eval-fraction", 0.3)
    assert found["held_out"]["held-out"]["tally"]["examples"] % 10 == 0
