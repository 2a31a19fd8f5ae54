"""With no --max-length, a chat is whole as far as the model's positions allow."""

from functools import partial

import pytest

import padless
from padless.tasks.causal.data import CausalData
from tests.support import counting, jsonl, read_jsonl, save_model, sentence


def ready_chat(length):
    ids = [n % 300 for n in range(length)]
    return {"input_ids": ids, "labels": [-100] * (length - 5) + ids[-5:]}


def lengths(steps):
    return sorted(length for step in steps for batch in step for length in batch.lengths.tolist())


@pytest.mark.parametrize(("positions", "planned"), [(32_768, 12_020), (10_000, 20)])
def test_the_default_limit_holds_the_longest_chat_that_the_model_can(cli, positions, planned):
    model = save_model("model", max_position_embeddings=positions)
    data, short = jsonl("a.jsonl", [ready_chat(12_000), ready_chat(20)]), jsonl("b.jsonl", [ready_chat(21)])
    found = cli.json("inspect", data, "--model", model, "--limit", 0)
    assert (found["max_length"], found["data"]["tally"]["tokens_planned"]) == (min(12_000, positions), planned)
    held = cli.json("inspect", short, "--eval-data", data, "--model", model, "--limit", 0)["held_out"]["held-out"]
    assert held["tally"]["tokens_planned"] == planned


@pytest.mark.parametrize("flags", [(), ("--stream",)])
def test_it_is_trained_and_scored_whole_and_the_runs_yaml_says_the_same(cli, llama, monkeypatch, flags):
    monkeypatch.setattr(CausalData, "max_length", 64)
    data = jsonl("a.jsonl", [ready_chat(200)])
    cli("train", "--model", llama, "--data", data, "--steps", 1, "--out", "run", *flags)
    cli("train", "run/run.yaml", "--out", "again")
    assert [read_jsonl(f"{out}/metrics.jsonl")[0]["tokens"] for out in ("run", "again")] == [200, 200]
    assert "already finished" in cli("train", "run/run.yaml")
    assert cli.json("eval", "--model", llama, "--data", data)["data"]["tally"]["tokens_planned"] == 200


def test_a_loader_and_a_stream_keep_it_whole():
    data = jsonl("a.jsonl", [ready_chat(12_000), {"input_ids": [1] * 9000}])
    assert lengths(padless.Loader(padless.prepare(data, tokenizer=counting(), out="store"))) == [9000, 12_000]
    assert lengths(padless.Stream(data, tokenizer=counting())) == [809, 8192, 12_000]
    assert lengths(padless.Stream(data, tokenizer=counting(), positions=10_000)) == [809, 8192]


def test_a_state_goes_on_under_the_limit_that_it_began_with():
    data = jsonl("a.jsonl", [ready_chat(12_000), ready_chat(20)])
    store = padless.prepare(data, tokenizer=counting(), out="store")
    for made in (partial(padless.Loader, store), partial(padless.Stream, data, tokenizer=counting())):
        resumed = made()
        resumed.load_state_dict(made(max_length=8192).state_dict())
        assert lengths(resumed) == [20]
        with pytest.raises(padless.UserError, match=r"The state has max_\w*length"):
            made(max_length=8192).load_state_dict(made().state_dict())


def test_demonstrations_give_way_to_their_query(cli, llama):
    data = jsonl("a.jsonl", [{"question": sentence(12, n), "answer": "red"} for n in range(9)])
    flags = ("--demonstrations", 0, 0, 0, 0, 1)
    tally = cli.json("inspect", data, "--model", llama, *flags, "--max-length", 90)["data"]["tally"]
    assert (tally["pieces"], tally["tokens_planned"] > 9 * 45) == (9, True)
    options = {"tokenizer": llama, "demonstrations": flags[1:]}
    assert len(lengths(padless.Stream(data, max_length=90, **options))) == 9
    with pytest.raises(padless.UserError, match="Prepare it with --demonstrations-within 90"):
        padless.Loader(padless.prepare(data, out="store", **options), max_length=90)
    padless.prepare(data, out="store", demonstrations_within=90, **options)
    assert cli.json("inspect", "store", *flags, "--max-length", 99)["data"]["tally"]["pieces"] == 9
