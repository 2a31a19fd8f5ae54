"""Standing test 2: any micro-batch size gives the weights of plain training on each example alone."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.config.options import HeldOutOptions
from padless.errors import UserError
from padless.planning.host_batch import HostBatch
from tests.faults import AfterForward, add_callback
from tests.support import (
    chat,
    documents,
    flat,
    jsonl,
    load,
    read_jsonl,
    relative,
    save_model,
    sentence,
    stock_loss,
    stock_tokenizer,
    train,
)

RECORDS = [*documents([30, 2, 9, 17, 1, 12]), chat(sentence(20), "red"), chat("ping", sentence(9), "cat", "dog")]
SGD = {"name": "momentum", "lr": 0.5, "schedule": "constant", "warmup_steps": 0, "clip_norm": 0}
THREE_STEPS = {"epochs": 3, "step_tokens": 10_000}


def training(run):
    return run.resolved.data.mixture.parts[0].data


def plainly(folder, examples, make_optimizer, clip=None):
    """The change in the weights and the losses, after three steps on all the examples."""
    model, losses = load(folder).eval(), []
    optimizer, before = make_optimizer(model), flat(model.state_dict().values())
    for _ in range(3):
        losses.append(stock_loss(model, examples))
        losses[-1].backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
        optimizer.zero_grad()
    return before, flat(model.state_dict().values()) - before, [loss.item() for loss in losses]


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def error_of_momentum(folder, records=RECORDS, **machine):
    run, weights = train(folder, records, plan=THREE_STEPS, optimizer=SGD, machine=machine, dropout=0.0)
    before, expected, _ = plainly(folder, list(training(run).store), momentum)
    return relative(flat(weights.values()) - before, expected)


@pytest.mark.parametrize("micro_tokens", [1, 40, 10_000])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "rwkv"])
def test_any_micro_batch_size_gives_the_plain_result(kind, micro_tokens):
    assert error_of_momentum(save_model("start", kind), micro_tokens=micro_tokens) < 1e-5


def test_control_a_mean_of_micro_batch_means_does_not(llama, monkeypatch):
    def mean_of_means(_step, batch, sums):
        sums["loss"] = sums["loss"] * batch.counts["loss"] / (len(batch.targets) * len(RECORDS))

    add_callback(AfterForward(mean_of_means), monkeypatch.setattr)
    assert error_of_momentum(llama, micro_tokens=1) > 0.1


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_activation_checkpointing_changes_nothing(llama, mode):
    assert error_of_momentum(llama, activation_checkpointing_mode=mode) < 1e-5


@pytest.mark.slow
def test_compiling_changes_nothing(llama):
    assert error_of_momentum(llama, compile=True, micro_tokens=40) < 1e-5
    assert "compile: true" in Path("run/run.yaml").read_text()


@pytest.mark.parametrize("compiled", [lambda call: lambda *a, **k: call(*a, **k) + 0.1, lambda call: None.missing])
def test_layers_that_fail_when_compiled_train_eagerly(llama, monkeypatch, compiled):
    monkeypatch.setattr(torch, "compile", lambda call, **_: lambda *a, **k: compiled(call)(*a, **k))
    assert error_of_momentum(llama, compile=True) < 1e-5
    assert json.loads(Path("run/run.json").read_text())["probe"]["compile_failure"]


def test_longrope_sequences_on_both_sides_of_the_threshold():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}
    folder = save_model(
        "start", "phi3", rope_parameters=rope, original_max_position_embeddings=16, initializer_range=0.1
    )
    assert error_of_momentum(folder) < 1e-5


def test_adamw_with_clipping_and_no_decay_on_norms_or_biases():
    def adamw(model):
        groups = [
            [p for name, p in model.named_parameters() if ("norm" in name or "bias" in name) == exempt]
            for exempt in (0, 1)
        ]
        groups = [{"params": groups[0], "weight_decay": 0.5}, {"params": groups[1], "weight_decay": 0}]
        return torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-8)

    folder = save_model("start", mlp_bias=True)
    settings = {"lr": 0.01, "schedule": "constant", "weight_decay": 0.5, "clip_norm": 0.1}
    run, weights = train(folder, RECORDS, plan=THREE_STEPS, optimizer=settings, machine={"micro_tokens": 40})
    before, expected, losses = plainly(folder, list(training(run).store), adamw, clip=0.1)
    assert relative(flat(weights.values()) - before, expected) < 1e-4
    assert [line["loss"] for line in read_jsonl("run/metrics.jsonl")] == pytest.approx(losses, rel=1e-6)


def test_a_target_never_crosses_a_boundary():
    batch = collate(
        HostBatch.shifted(np.array([5, 6, 2, 8, 9, 2]), np.ones(6, bool), np.array([3, 3])),
        {},
        BatchLayout(8),
        torch.device("cpu"),
    )
    assert (batch.labels.tolist(), batch.position_ids.tolist()) == ([6, 2, -100, 9, 2, -100], [0, 1, 2] * 2)


def test_an_end_token_equal_to_the_padding_is_still_a_target():
    ids, lengths = np.array([4, 5, 6, 7, 0, 7, 8, 0]), np.array([5, 3])
    batch = collate(
        HostBatch.shifted(ids, np.ones(8, bool), lengths), {}, BatchLayout(99, padded=True), torch.device("cpu")
    )
    assert (batch.input_ids[5:].tolist(), batch.labels[5:].tolist()) == ([7, 8, 0, 0, 0], [8, 0, -100, -100, -100])


@pytest.mark.parametrize("bos", [False, True])
def test_a_split_document_trains_each_token_once(bos):
    tokenizer = stock_tokenizer(["<s>", "</s>"], adds="<s> $A" if bos else None, template=None)
    folder, text = save_model("start", tokenizer=tokenizer), sentence(10 - bos)
    ids = [*tokenizer(text).input_ids, 0]
    assert len(ids) == 11
    run, _ = train(folder, [{"text": text}], plan={"max_length": 4, "step_tokens": 99})
    sequences = [(ids[start : start + 4], [0, 1, 1, 1][: 11 - start]) for start in (0, 3, 6, 9)]
    if bos:
        sequences[1:] = [([ids[0], *ids[start : start + 3]], [0, 0, 1, 1][: 12 - start]) for start in (3, 5, 7, 9)]
    (line,) = read_jsonl("run/metrics.jsonl")
    assert (line["targets"], line["tokens"]) == (10, 11 + training(run).account.tally.tokens_added)
    assert line["loss"] == pytest.approx(stock_loss(load(folder), sequences).item(), rel=1e-6)


def test_a_chat_with_three_turn_ends_is_one_sequence(llama):
    run, _ = train(llama, [chat("red", "green", "blue", "cat")], plan={"epochs": 1})
    assert training(run).account.tally.sequences == 1
    expected = stock_loss(load(llama), list(training(run).store)).item()
    assert read_jsonl("run/metrics.jsonl")[0]["loss"] == pytest.approx(expected, rel=1e-6)


def test_the_announced_steps_are_run_and_the_schedule_ends_with_them(llama):
    run, _ = train(llama, documents([9] * 100), plan={"step_tokens": 200}, optimizer={"lr": 1e-3})
    lines = read_jsonl("run/metrics.jsonl")
    assert (run.total_steps, [(line["step"], line["tokens"]) for line in lines]) == (5, [(n, 200) for n in range(1, 6)])
    assert lines[-1]["lr"] == pytest.approx(1e-4)


@pytest.mark.parametrize(("steps", "warmup_steps"), [(1, None), (3, 3)])
def test_the_shortest_runs_move_the_weights(llama, steps, warmup_steps):
    _, weights = train(llama, RECORDS, plan={"steps": steps}, optimizer={"warmup_steps": warmup_steps})
    assert all(0 < line["lr"] <= 2e-5 for line in read_jsonl("run/metrics.jsonl"))
    assert all(not torch.equal(weights[name], old) for name, old in load(llama).state_dict().items())


def test_dropout_follows_the_seed(llama):
    def weights(out, **settings):
        return flat(train(llama, RECORDS, out, plan=THREE_STEPS, optimizer=SGD, **settings)[1].values())

    first, again, reseeded = (weights(f"run{n}", dropout=0.3, seed=seed) for n, seed in enumerate((1, 1, 2)))
    assert torch.equal(first, again)
    assert relative(reseeded, first) > 1e-4


def test_evaluation_is_the_mean_over_targets_without_dropout(llama):
    held_out = HeldOutOptions(paths=(jsonl("held.jsonl", RECORDS),), every=2)
    run, _ = train(llama, RECORDS, plan=THREE_STEPS, optimizer=SGD, eval=held_out, dropout=0.5)
    scores = json.loads(Path("run/run.json").read_text())["evaluations"]
    assert [score["step"] for score in scores] == [0, 2, 3]
    for score, folder in ((scores[0], llama), (scores[-1], "run/model")):
        expected = stock_loss(load(folder), list(run.resolved.data.held_out["held-out"].data.store))
        assert (score["loss"], score["perplexity"]) == pytest.approx((expected.item(), expected.exp().item()), rel=1e-5)


def poison(monkeypatch, steps):
    def poisoned(step, _batch, sums):
        if step in steps:
            sums["loss"] = sums["loss"] * torch.inf

    add_callback(AfterForward(poisoned), monkeypatch.setattr)


def test_a_loss_that_is_not_finite_makes_no_update(llama, monkeypatch):
    poison(monkeypatch, {2})
    run, weights = train(llama, RECORDS, plan=THREE_STEPS | {"epochs": 4}, optimizer=SGD)
    before, expected, _ = plainly(llama, list(training(run).store), momentum)
    assert relative(flat(weights.values()) - before, expected) < 1e-5
    lines = read_jsonl("run/metrics.jsonl")
    assert [(line["skipped"], line["loss"] is None) for line in lines] == [(n == 1, n == 1) for n in range(4)]


@pytest.mark.parametrize(("epochs", "stops_at"), [(20, 6), (3, 3)])
def test_a_run_that_stays_not_finite_stops_and_saves_nothing(llama, monkeypatch, epochs, stops_at):
    poison(monkeypatch, range(2, 99))
    with pytest.raises(UserError, match=rf"Step {stops_at}: .*Lower --lr"):
        train(llama, RECORDS, plan=THREE_STEPS | {"epochs": epochs})
    assert not Path("run/model").exists()
