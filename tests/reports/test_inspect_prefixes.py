"""`inspect` says what sharing prefixes saves, and when to group by them."""

import numpy as np
import pytest

import padless
from padless.planning import savings
from tests.planning.grouped import as_record, questions, tree_size
from tests.support import counting, jsonl


def store_of(sequences):
    return padless.prepare(jsonl("a.jsonl", map(as_record, sequences)), tokenizer=counting(), out="store").folder


def trees_of(loader):
    steps = (
        [ids.tolist() for batch in step for ids in batch.input_ids.split(batch.lengths.tolist())] for step in loader
    )
    return sum(map(tree_size, steps))


@pytest.mark.parametrize("step_tokens", [None, 1500])
def test_it_counts_the_trees_of_the_steps_and_foretells_grouping(cli, step_tokens):
    store = store_of(questions(np.random.default_rng(0), 30, 5, prompt_length=30)[0])
    command = ["inspect", store, *(["--step-tokens", step_tokens] if step_tokens else [])]
    plain = padless.Loader(store, step_tokens=step_tokens)
    grouped = padless.Loader(store, step_tokens=step_tokens, group_by_prefix=True)
    grouped_epochs = [trees_of(grouped), trees_of(grouped)]

    found = cli.json(*command)["prefixes"]
    assert (found["tokens"], found["tree_tokens"]) == (2 * 150 * 100, trees_of(plain) + trees_of(plain))
    assert not found["is_estimate"]
    assert found["grouped_ratio"] == 150 * 100 / grouped_epochs[0]
    assert "--group-by-prefix would make that about" in cli(*command)

    assert cli.json(*command, "--group-by-prefix")["prefixes"]["tree_tokens"] == sum(grouped_epochs)
    assert "--group-by-prefix would make" not in cli(*command, "--group-by-prefix")


def test_a_system_prompt_needs_no_grouping(cli):
    store = store_of(questions(np.random.default_rng(0), 1, 100)[0])
    found = cli.json("inspect", store, "--step-tokens", 2700)["prefixes"]
    assert found["ratio"] == pytest.approx(2700 / (260 + 100), rel=0.03)
    assert not found["suggests_grouping"]
    assert "--group-by-prefix finds no prefix worth a group" in cli("inspect", store, "--group-by-prefix")


def test_small_data_is_told_of_a_larger_step_and_a_run_without_sharing_of_nothing(cli):
    store = store_of(questions(np.random.default_rng(0), 1, 100)[0])
    found = cli.json("inspect", store)["prefixes"]
    larger = padless.Loader(store, step_tokens=found["larger_step"]["step_tokens"])
    assert found["larger_step"]["ratio"] == found["tokens"] / 2 / trees_of(larger) > 3 * found["ratio"]
    assert f"--step-tokens {found['larger_step']['step_tokens']} would make that about" in cli("inspect", store)
    assert cli.json("inspect", store, "--no-share-prefixes")["prefixes"] is None


def test_large_data_is_sampled(cli, monkeypatch):
    sequences, _ = questions(np.random.default_rng(0), 200, 5, prompt_length=30)
    command = ("inspect", store_of(sorted(sequences)), "--step-tokens", 1500)
    exact = cli.json(*command)["prefixes"]
    monkeypatch.setattr(savings, "SAMPLED_TOKENS", 15_000)
    monkeypatch.setattr(savings, "GROUPED_TOKENS", 30_000)
    sampled = cli.json(*command)["prefixes"]
    assert sampled["is_estimate"]
    assert sampled["tokens"] <= 15_000
    assert sampled["grouped_ratio"] != exact["grouped_ratio"]
    for name in ("ratio", "grouped_ratio"):
        assert sampled[name] == pytest.approx(exact[name], rel=0.05)


def test_masked_data_shares_nothing(cli, bert):
    data = jsonl("a.jsonl", [{"text": "the cat sat"}] * 4)
    assert cli.json("inspect", data, "--model", bert, "--task", "masked")["prefixes"] is None
