"""Mixtures and streams through `padless train`."""

import json
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

import padless
from tests import faults
from tests.processes import run
from tests.support import (
    WORDS,
    chat,
    documents,
    flat,
    jsonl,
    load,
    read_jsonl,
    relative,
    sentence,
    stock_loss,
    stored,
)  # fmt: skip

FP32 = ("--device", "cpu", "--precision", "fp32")
A, B = documents([30, 2, 9, 17]), [chat(sentence(20), "red"), chat("ping", sentence(9))]


def weights(out):
    return Path(out, "model/model.safetensors").read_bytes()


def mixture(*sources):
    Path("mix.yaml").write_text(yaml.safe_dump(list(sources)))
    return ["--sources", "mix.yaml"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_each_label_logs_its_own_token_mean_and_each_set_is_scored_apart(llama, ranks):
    sources = mixture(
        {"name": "a", "data": jsonl("a.jsonl", A)},
        {"name": "b", "label": "talk", "data": jsonl("b.jsonl", B), "repeats": 2},
    )
    flags = ("--step-tokens", 999, "--micro-tokens", 40, "--epochs", 2, "--eval-data", "x=a.jsonl", "y=b.jsonl")
    run("train", "--model", llama, *sources, "--out", "run", *FP32, *flags, ranks=ranks)
    a, b, model = list(stored("a.jsonl")), list(stored("b.jsonl")), load(llama)
    first, last = read_jsonl("run/metrics.jsonl")
    losses = [pytest.approx(stock_loss(model, examples).item(), rel=1e-6) for examples in (a, b, a + b + b)]
    assert [first["labels"]["a"]["loss"], first["labels"]["talk"]["loss"], first["loss"]] == losses
    assert (last["labels"]["talk"]["epochs"], last["labels"]["talk"]["tokens"]) == (
        4,
        2 * sum(len(ids) for ids, _ in b),
    )
    before, after = json.loads(Path("run/run.json").read_text())["evaluations"]
    assert ([before["sets"][name]["loss"] for name in "xy"], after["step"]) == (losses[:2], 2)


def test_the_example_trains_and_its_saved_config_repeats_it(llama, cli):
    jsonl("chats.jsonl", [chat(sentence(4, n), sentence(5, -n)) for n in range(20)])
    Path("glossary.csv").write_text("term,meaning\n" + "".join(f"{word},{sentence(3, word)}\n" for word in WORDS))
    jsonl("web.jsonl", documents([12] * 300))
    jsonl("web-held-out.jsonl", documents([7]))
    printed = cli("train", Path(__file__).parents[2] / "examples/mixture.yaml", "--model", llama, "--step-tokens", 600)
    lines = read_jsonl("mixed/metrics.jsonl")
    replay = sum(line["labels"]["replay"]["tokens"] for line in lines) / sum(line["tokens"] for line in lines)
    assert (replay, lines[-1]["labels"]["glossary"]["epochs"]) == (pytest.approx(0.2, abs=0.005), 3)
    assert ("  support: loss" in printed, "  general: loss" in printed) == (True, True)
    cli("train", "mixed/run.yaml", "--out", "again")
    assert weights("again") == weights("mixed")


def test_a_mixture_takes_its_length_from_tokens_extends_and_refuses_other_weights(llama):
    sources = [
        {"name": "a", "data": jsonl("a.jsonl", A), "share": 3},
        {"name": "b", "data": jsonl("b.jsonl", B), "share": 1},
    ]
    train = partial(padless.train, model=llama, sources=sources, step_tokens=100, schedule="constant", warmup_steps=0)
    assert train(out="whole", tokens="1.2K").model == "whole/model"
    train(out="run", steps=5)
    train(out="run", steps=12)
    assert (weights("run"), len(read_jsonl("whole/metrics.jsonl"))) == (weights("whole"), 12)
    sources[1]["share"] = 2
    with pytest.raises(padless.UserError, match="its data has changed"):
        train(out="run", steps=12)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"share": 0}, "Source b: share is 0"),
        ({"repeats": -2}, "Source b: repeats is -2"),
        ({"share": 0.1, "repeats": 2}, "Source b: has both"),
        ({"share": 20}, "Source a: has no share"),
        ({"name": "a"}, "Source a: is the name of two"),
        ({"name": None}, "Source 2: --name is missing"),
        ({"data": None}, "Source b: has no `data`"),
        ({"shar": 1}, "Source b: shar is not an option. Did you mean share?"),
        ({"data": "empty.jsonl"}, "Source b: empty.jsonl: is empty"),
        (
            {"templates": [{"text": "{txet}"}]},
            "Source b: a.jsonl:1: template 1 does not fit this record, which has no field",
        ),
        ({"templates": [{"prompt": "{text}"}]}, "Source b: The template"),
        ({"demonstrations": [0, 0]}, "Source b: --demonstrations is"),
    ],
)
def test_a_bad_entry_is_named(llama, cli, entry, message):
    jsonl("empty.jsonl", [])
    sources = mixture({"name": "a", "data": jsonl("a.jsonl", A)}, {"name": "b", "data": "a.jsonl"} | entry)
    assert message in cli.fails("train", "--model", llama, *sources, "--out", "run")


SGD = ("--optimizer", "momentum", "--lr", 0.5, "--schedule", "constant", "--clip-norm", 0, *FP32)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "flags"), [(1, ()), (3, ()), (2, ("--shard",))])
def test_a_streamed_step_is_the_plain_one_with_z_loss(llama, ranks, flags):
    data = ("--data", jsonl("a.jsonl", A[:1] + B[:1]), "--stream", "--step-tokens", 999, "--z-loss", 0.1)
    printed = run("train", "--model", llama, *data, "--steps", 1, "--out", "run", *SGD, *flags, ranks=ranks)
    model, examples = load(llama), list(stored("a.jsonl"))
    totals = [
        model(torch.tensor(ids)[None]).logits[0, :-1][torch.tensor(trained[1:])].logsumexp(1)
        for ids, trained in examples
    ]
    z_loss = 0.1 * torch.cat(totals).square().mean()
    (stock_loss(model, examples) + z_loss).backward()
    found = flat(load("run/model").parameters()) - flat(model.parameters())
    assert relative(found, -0.5 * flat(weight.grad for weight in model.parameters())) < 1e-5
    assert read_jsonl("run/metrics.jsonl")[0]["z_loss"] == pytest.approx(z_loss.item(), rel=1e-5)
    assert ("2 read = 2 kept" in printed, Path("cache/padless/stores").exists()) == (True, False)


@pytest.mark.slow
def test_a_stream_resumes_exactly_on_as_many_ranks_and_on_no_others(llama):
    files = [jsonl(f"{n}.jsonl", documents(range(3 + n, 20))) for n in range(3)]
    command = ["train", "--model", llama, "--data", *files, "--stream", "--steps", 14, "--save-every", 4, *FP32]
    command += ["--max-length", 16, "--step-tokens", 90, "--buffer-mb", 0.0005]
    run(*command, "--out", "whole", ranks=2)
    run(*command, "--out", "run", ranks=2, before=partial(faults.killed_in_step, 5), status=-signal.SIGKILL)
    assert "was read by 2 ranks" in run(*command, "--out", "run", status=2)
    run(*command, "--out", "run", ranks=2)
    assert weights("run") == weights("whole")
    assert json.loads(Path("run/run.json").read_text())["data"]["ledger"]["records_read"] == 17 + 16 + 15


def test_what_a_stream_cannot_do_is_refused(llama, cli):
    command = ("train", "--model", llama, "--data", jsonl("a.jsonl", A), "--out", "run", "--stream")
    assert "Give --steps" in cli.fails(*command)
    assert "--deduplicate needs a store" in cli.fails(*command, "--steps", 1, "--deduplicate")
    assert "--eval-fraction needs a store" in cli.fails(*command, "--steps", 1, "--eval-fraction", 0.5)


def test_one_epoch_by_default_and_sets_are_read_as_their_source(llama):
    words = {"data": jsonl("w.jsonl", [{"w": word} for word in WORDS]), "templates": {"prompt": "{w}", "answer": "{w}"}}
    sources = [{"name": "w", **words}, {"name": "v", "eval_fraction": 0.2, **words}]
    sets = {"w": "w.jsonl", "other": jsonl("a.jsonl", A)}
    trained = padless.train(model=llama, sources=sources, eval_data=sets, out="run", step_tokens=999)
    assert (trained.evaluations[-1]["step"], trained.evaluations[-1]["sets"].keys()) == (1, {"v", "w", "other"})
