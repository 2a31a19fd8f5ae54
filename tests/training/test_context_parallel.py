"""--context-parallel in whole runs: the weights of plain training, resuming on other layouts, and refusals."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest

import padless
from padless.models.layers import layer_stack
from tests import processes
from tests.runs import FP32, StopAfter, column, small_run
from tests.support import jsonl, load, relative, save_model, stock_loss, stored, tiny_model
from tests.tasks import test_own_task as own_task
from tests.training.test_ranks import RECORDS, error_against_plain_training, weights
from tests.trees import prompted_chats

MIXED = [*RECORDS[:6], *prompted_chats(8)]
OPTIONS = {"device": "cpu", "precision": "fp32", "micro_tokens": 128, "out": "run", "data": "a.jsonl"}
SGD = {"optimizer": "momentum", "lr": 0.5, "schedule": "constant", "clip_norm": 0.5, "warmup_steps": 0}
ON_ALL_RECORDS = OPTIONS | SGD | {"steps": 3, "step_tokens": 9999}


def fit_in_turn(runs, _rank):
    """Each is a trainer's options, and the step after which it is stopped or None."""
    for options, stop in runs:
        padless.Trainer(callbacks=[StopAfter(stop)], **options).fit()
    sys.exit(0)


def run_on(ranks, *runs):
    jsonl("a.jsonl", MIXED)
    return processes.run(ranks=ranks, before=partial(fit_in_turn, runs))


@pytest.mark.slow
def test_a_run_changes_its_layout_at_every_step_and_gives_the_plain_weights(llama):
    options = ON_ALL_RECORDS | {"model": llama, "eval_data": "a.jsonl", "eval_every": 1}
    run_on(
        4,
        (options | {"context_parallel": 2}, 1),
        (options | {"context_parallel": 4, "shard": True, "activation_checkpointing": True}, 2),
    )
    padless.train(**options)
    assert error_against_plain_training(llama, MIXED) < 1e-5
    assert len(set(column("tokens"))) == 1
    assert max(column("computed_tokens")) < 0.8 * min(column("tokens"))
    # Every step is on all the records, so its loss is the score of the step before.
    scores = json.loads(Path("run/run.json").read_text())["evaluations"]
    assert [score["loss"] for score in scores[:3]] == pytest.approx(column("loss"), rel=1e-6)
    assert [score["targets"] for score in scores[:3]] == column("targets")


@pytest.mark.slow
def test_a_stream_resumes_with_other_groups_of_as_many_ranks(llama):
    options = ON_ALL_RECORDS | {"model": llama, "stream": True}
    later = {"context_parallel": 4, "activation_checkpointing_mode": "selective"}
    run_on(4, (options | {"context_parallel": 2, "shard_size": 2}, 2), (options | later, None))
    assert error_against_plain_training(llama, MIXED) < 1e-5


@pytest.mark.slow
def test_lora_on_a_mixture_gives_the_adapter_and_the_losses_of_one_process(llama):
    options = ON_ALL_RECORDS | {"model": llama, "lora_rank": 4, "micro_tokens": None, "data": None}
    options["sources"] = [{"name": "a", "data": "a.jsonl"}, {"name": "b", "data": jsonl("b.jsonl", RECORDS[6:])}]
    run_on(2, (options | {"context_parallel": 2}, None))
    padless.train(**options | {"out": "alone"})
    assert relative(weights("run/model") - weights(llama), weights("alone/model") - weights(llama)) < 1e-5
    for labels, expected in zip(column("labels"), column("labels", "alone"), strict=True):
        assert labels == {name: pytest.approx(figures, rel=1e-5) for name, figures in expected.items()}


@pytest.mark.slow
def test_a_loss_on_whole_sequences_needs_no_change(llama):
    processes.run(ranks=2, before=partial(own_task.on_a_rank, llama, {"ranks": 2, "context_parallel": 2}))
    own_task.check_run(llama, json.loads(Path("scores-1.json").read_text()))


@pytest.mark.slow
def test_eval_gives_the_stock_models_loss_and_accuracy(llama, cli):
    arguments = ("eval", "--model", llama, "--data", jsonl("a.jsonl", MIXED), *FP32)
    score = json.loads(processes.run(*arguments, "--context-parallel", 2, "--json", ranks=2).splitlines()[-1])
    assert score["loss"] == pytest.approx(stock_loss(load(llama), list(stored("a.jsonl"))).item(), rel=1e-6)
    assert score["accuracy"] == cli.json(*arguments)["accuracy"] > 0


@pytest.mark.parametrize(("ranks", "advice"), [(1, "torchrun --nproc-per-node 4"), (6, "Give 2 or 3 or 6")])
def test_a_size_that_does_not_divide_the_ranks_is_refused_before_they_meet(llama, cli, monkeypatch, ranks, advice):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    assert advice in cli.fails(*small_run(llama), "--context-parallel", 4)
    assert not Path("run").exists()


def test_thor_is_refused(llama, cli):
    assert "give --optimizer lamb" in cli.fails(*small_run(llama), "--context-parallel", 2, "--optimizer", "thor")


LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 32, "rope_theta": 1e4}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("kind", "changes", "size", "message"),
    [
        ("llama", {}, 3, "does not divide the 4 attention heads of model. Give 1 or 2 or 4."),
        ("lfm2", {}, 2, "its conv layers read other tokens"),
        ("llama", {"rope_parameters": LONG_ROPE}, 2, "Give --max-length 32"),
    ],
)
def test_a_config_that_cannot_be_split_is_refused_without_its_weights(cli, kind, changes, size, message):
    save_model("model", kind, **changes)
    Path("model/model.safetensors").write_bytes(b"")
    assert message in cli.fails("verify", "--model", "model", "--context-parallel", size, *FP32)


def test_an_encoder_decoder_and_a_padded_model_are_refused(cli):
    flags = ("--context-parallel", 2, *FP32)
    assert "it is padded" in cli.fails("verify", "--model", save_model("rwkv", "rwkv"), *flags)
    assert "encoder-decoder" in cli.fails("verify", "--model", "transformer-tiny", "--task", "translation", *flags)


def test_a_packed_model_whose_tokens_mix_outside_attention_is_refused(llama, cli, monkeypatch):
    def with_the_token_before(self, hidden_states, position_ids=None, **keywords):
        before = hidden_states.roll(1, 1) * (position_ids > 0)[..., None]
        return forward(self, hidden_states + before, position_ids=position_ids, **keywords)

    arguments = ("verify", "--model", llama, *FP32, "--no-share-prefixes")
    assert cli.json(*arguments, "--context-parallel", 2)["path"] == "packed"
    layer_class = type(layer_stack(tiny_model())[0])
    forward = layer_class.forward
    monkeypatch.setattr(layer_class, "forward", with_the_token_before)
    assert cli.json(*arguments)["path"] == "packed"
    assert "read other tokens than their own" in cli.fails(*arguments, "--context-parallel", 2)
