"""The standing tests with shared prefixes: on any ranks, from stores, mixtures and streams, and switched in mid-run."""

import json
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

import padless
from tests import faults
from tests.logs import calls_of
from tests.processes import run
from tests.runs import broken_off, column
from tests.support import chat, documents, jsonl, load, relative, save_model, sentence, stock_loss
from tests.support import stored as prepared
from tests.training.test_ranks import SGD, command, error_against_plain_training, weights
from tests.trees import prompted_chats, tree_tokens

RECORDS = [*prompted_chats(), *documents([9, 30])]
WHOLE_STEPS = (*SGD, "--epochs", 3, "--step-tokens", 9999)
ADAMW = ("--lr", 0.01, "--steps", 6, "--step-tokens", 500, "--save-every", 1)
shared = partial(command, records=RECORDS)


def examples():
    return list(prepared(jsonl("b.jsonl", RECORDS)))


def check_held_out_score():
    score = json.loads(Path("run/run.json").read_text())["evaluations"][-1]
    assert score["loss"] == pytest.approx(stock_loss(load("run/model"), examples()).item(), rel=1e-6)


@pytest.mark.parametrize("flags", [(), ("--micro-tokens", 9999), ("--activation-checkpointing",)])
def test_a_prefix_is_computed_once_and_the_result_is_the_plain_one(llama, cli, flags):
    printed = cli(*shared(llama, *WHOLE_STEPS, "--eval-data", "a.jsonl", *flags))
    assert f"{sum(column('computed_tokens')):,} tokens were computed for {sum(column('tokens')):,}" in printed
    assert error_against_plain_training(llama, RECORDS) < 1e-5
    check_held_out_score()
    all_ids = [ids for ids, _ in examples()]
    assert column("tokens") == [sum(map(len, all_ids))] * 3
    assert tree_tokens(all_ids) <= column("computed_tokens")[0] < 1.05 * tree_tokens(all_ids) < column("tokens")[0] / 2


@pytest.mark.parametrize(
    "flags",
    [
        ("--lora-rank", 2),
        ("--stream",),
        ("--z-loss", 0.01, "--label-smoothing", 0.1),
        pytest.param(("--compile",), marks=pytest.mark.slow),
    ],
)
def test_sharing_changes_neither_the_steps_nor_the_result(llama, cli, flags):
    steps = (*SGD, "--steps", 3, "--step-tokens", 500)
    cli(*shared(llama, *steps, *flags))
    plain_flags = [flag for flag in flags if flag != "--compile"]
    cli(*shared(llama, *steps, *plain_flags, "--no-share-prefixes", out="plain"))
    assert json.loads(Path("run/run.json").read_text())["probe"]["compile_failure"] is None
    assert column("tokens") == column("tokens", "plain") == column("computed_tokens", "plain")
    assert sum(column("computed_tokens")) < 0.7 * sum(column("tokens"))
    assert column("loss") == pytest.approx(column("loss", "plain"), rel=1e-6)
    assert relative(weights("run/model") - weights(llama), weights("plain/model") - weights(llama)) < 1e-4


def test_the_sources_of_a_mixture_share_a_prefix_and_keep_their_own_losses(llama):
    sources = [{"name": name, "data": jsonl(f"{name}.jsonl", RECORDS[start:12:2])} for start, name in enumerate("ab")]
    options = {"sources": sources, "step_tokens": 9999, "epochs": 1, "micro_tokens": 32, "precision": "fp32"}
    padless.Trainer(llama, out="run", **options).fit()
    assert column("computed_tokens")[0] < 1.05 * tree_tokens(ids for ids, _ in examples()[:12])
    for start, name in enumerate("ab"):
        expected = stock_loss(load(llama), examples()[start:12:2]).item()
        assert column("labels")[0][name]["loss"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("first", ["--share-prefixes", "--no-share-prefixes"])
def test_sharing_may_be_switched_in_mid_run(llama, cli, first):
    cli(*shared(llama, *ADAMW, "--no-share-prefixes", out="whole"))
    broken_off(*shared(llama, *ADAMW, first), after=3)
    cli(*shared(llama, *ADAMW, "--no-share-prefixes" if first == "--share-prefixes" else "--share-prefixes"))
    saves = [computed < tokens for computed, tokens in zip(column("computed_tokens"), column("tokens"), strict=True)]
    assert saves[0] == (first == "--share-prefixes") != saves[-1]
    assert column("tokens") == column("tokens", "whole")
    assert relative(weights("run/model") - weights(llama), weights("whole/model") - weights(llama)) < 1e-4


def test_data_with_nothing_in_common_trains_bit_for_bit_as_without(llama, cli):
    cli(*command(llama, *SGD, "--steps", 2, records=documents(range(5, 40))))
    cli(*command(llama, *SGD, "--steps", 2, "--no-share-prefixes", records=documents(range(5, 40)), out="plain"))
    assert torch.equal(weights("run/model"), weights("plain/model"))


def test_sequences_on_either_side_of_a_rope_threshold_share_nothing(cli):
    threshold = sorted(len(ids) for ids, _ in examples())[7]
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    changes = {"rope_parameters": rope, "original_max_position_embeddings": threshold, "initializer_range": 0.2}
    model = save_model("start", "phi3", **changes)
    cli(*shared(model, *WHOLE_STEPS))
    assert column("computed_tokens")[0] < column("tokens")[0]
    assert error_against_plain_training(model, RECORDS) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "flags"), [(3, ()), (3, ("--shard",)), (4, ("--shard-size", 2, "--activation-checkpointing"))]
)
def test_any_ranks_give_the_plain_result(ranks, flags):
    model = save_model("start", tie_word_embeddings=False)
    run(*shared(model, *WHOLE_STEPS, "--eval-data", "a.jsonl", *flags), ranks=ranks)
    assert error_against_plain_training(model, RECORDS) < 1e-5
    check_held_out_score()
    assert column("computed_tokens")[0] < 0.6 * column("tokens")[0]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--stream",), ("--shard", "--lora-rank", 2)])
def test_two_ranks_train_as_they_do_without_sharing(llama, flags):
    steps = (*SGD, "--steps", 3, "--step-tokens", 600, *flags)
    run(*shared(llama, *steps), ranks=2)
    run(*shared(llama, *steps, "--no-share-prefixes", out="plain"), ranks=2)
    assert sum(column("computed_tokens")) < 0.8 * sum(column("tokens"))
    assert relative(weights("run/model") - weights(llama), weights("plain/model") - weights(llama)) < 1e-4


@pytest.mark.slow
def test_killed_and_resumed_is_bit_identical_under_dropout(llama):
    arguments = partial(shared, llama, *ADAMW, "--dropout", 0.2)
    run(*arguments(out="whole"), ranks=2)
    run(*arguments(), ranks=2, before=partial(faults.killed_in_step, 5), status=-signal.SIGKILL)
    run(*arguments(), ranks=2)
    assert torch.equal(weights("run/model"), weights("whole/model"))
    assert column("computed_tokens") == column("computed_tokens", "whole") != column("tokens")


def log_of(traces):
    """A trace of so many calls for each number."""
    chats = [
        chat(*(f"{number} {sentence(2, turn)}" for turn in range(2 * calls))) for number, calls in enumerate(traces)
    ]
    return [call for record in chats for call in calls_of(record["messages"])]


def test_by_default_a_long_trace_among_many_short_ones_costs_its_longest_call():
    records = log_of([50, 50, *[2] * 60])
    model = save_model("start", max_position_embeddings=4096)
    padless.Trainer(model, records, out="run", epochs=1, precision="fp32").fit()
    all_ids = [ids.tolist() for ids, _ in prepared(jsonl("b.jsonl", records))]
    assert sum(column("computed_tokens")) < 1.2 * tree_tokens(all_ids) < sum(column("tokens")) / 8


@pytest.mark.slow
def test_ranks_that_all_compute_one_trace_say_so():
    model = save_model("start", max_position_embeddings=4096)
    printed = run(*command(model, "--steps", 1, records=log_of([20])), ranks=3)
    assert "has few prefixes for 3 ranks" in " ".join(printed.split())
