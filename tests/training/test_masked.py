"""Standing tests 2 and 3 for masked training, and what its runs leave behind."""

import json
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import padless
from padless.models.packed import step_share
from padless.training import trainer
from tests import faults
from tests.encoders import (
    articles,
    load_encoder,
    masked_store,
    plain_losses,
    save_encoder,
    save_tokenizer,
    saved,
    sequences_of,
)
from tests.processes import run
from tests.support import flat, jsonl, read_jsonl, relative, stock_tokenizer

RECORDS = articles([9, 1, 4, 7, 2, 3, 12])
USUAL = ("--task", "masked", "--device", "cpu", "--precision", "fp32", "--max-length", 24, "--micro-tokens", 48)
SGD = ("--optimizer", "momentum", "--lr", 0.1, "--schedule", "constant", "--clip-norm", 0, "--dropout", 0)
PAIRS = ("--next-sentence", "--whole-word")
TINY = ("--model-config", "num_hidden_layers=2", "hidden_size=16", "num_attention_heads=2", "intermediate_size=24")


def command(model, *flags, out="run", records=RECORDS):
    return ["train", "--model", model, "--data", jsonl("a.jsonl", records), "--out", out, *USUAL, *flags]


def weights(folder):
    return flat(load_encoder(folder).state_dict().values())


def error_against_plain_training(model, pairs):
    stock, store = load_encoder(model).eval(), masked_store(RECORDS)
    loader = padless.Loader(store, max_length=24, step_examples=6, next_sentence=pairs, whole_word=pairs)
    optimizer = torch.optim.SGD(stock.parameters(), lr=0.1, momentum=0.9)
    for number in range(4):
        sum(plain_losses(stock, sequences_of(loader.step(number)))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return relative(weights("run/model") - weights(model), flat(stock.state_dict().values()) - weights(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "pairs", "ranks", "flags"),
    [
        ("nezha", False, 1, ("--micro-tokens", 1)),
        ("bert", True, 3, ()),
        ("nezha", True, 3, ("--shard", "--activation-checkpointing")),
        ("bert", False, 2, ()),
        ("modernbert", False, 2, ("--shard",)),
    ],
)
def test_any_ranks_give_the_plain_result(kind, pairs, ranks, flags):
    model = save_encoder("start", kind)
    run(*command(model, *SGD, "--steps", 4, "--step-examples", 6, *PAIRS * pairs, *flags), ranks=ranks)
    assert error_against_plain_training(model, pairs) < 1e-5


def test_control_pairs_divided_by_the_targets_do_not(bert, cli, monkeypatch):
    def over_the_targets(sums, counts):
        return step_share(sums, dict.fromkeys(counts, counts["loss"]))

    monkeypatch.setattr(trainer, "step_share", over_the_targets)
    cli(*command(bert, *SGD, "--steps", 4, "--step-examples", 6, *PAIRS))
    assert error_against_plain_training(bert, True) > 0.1


LONG = ("--lr", 0.01, "--steps", 5, "--step-tokens", 90, "--save-every", 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("nezha", (*PAIRS, "--optimizer", "lamb")),
        ("bert", (*PAIRS, "--optimizer", "thor", "--refresh-every", 3)),
    ],
)
def test_killed_and_resumed_is_bit_identical(kind, flags):
    arguments = partial(command, save_encoder("start", kind), *LONG, *flags)
    run(*arguments(out="whole"))
    run(*arguments(), before=partial(faults.killed_in_step, 3), status=-signal.SIGKILL)
    assert "checkpoint of step 2" in run(*arguments())
    assert torch.equal(weights("run/model"), weights("whole/model"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags", "ranks", "then"),
    [
        ("bert", ("--optimizer", "lamb", "--eps", 1e-4), 3, ("--shard",)),
        ("nezha", (*PAIRS, "--optimizer", "thor", "--refresh-every", 3), 1, ("--activation-checkpointing",)),
    ],
)
def test_a_run_resumes_on_other_ranks(cli, kind, flags, ranks, then):
    arguments = partial(command, model := save_encoder("start", kind), *LONG, "--dropout", 0, *flags)
    cli(*arguments("--micro-tokens", 999, out="whole"))
    run(*arguments(), ranks=2, before=partial(faults.killed_in_step, 3), status=-signal.SIGKILL)
    assert "checkpoint of step 2" in run(*arguments(*then), ranks=ranks)
    assert relative(weights("run/model") - weights(model), weights("whole/model") - weights(model)) < 1e-4


@pytest.mark.slow
def test_control_thor_resumed_without_its_factors_is_another_run(bert, cli):
    arguments = partial(command, bert, *LONG, "--optimizer", "thor", "--momentum", 1e-9)
    cli(*arguments(out="whole"))
    run(*arguments(), before=partial(faults.killed_in_step, 3), status=-signal.SIGKILL)
    run(*arguments(), before=faults.forgets_the_optimizer)
    assert relative(weights("run/model") - weights(bert), weights("whole/model") - weights(bert)) > 0.01


def test_a_pooler_that_is_not_trained_is_kept_and_none_is_added(bert, cli):
    for model in (bert, save_encoder("roberta", "roberta")):
        cli(*command(model, "--steps", 1, out=(out := f"run-{model.name}")))
        cli("export", f"{out}/checkpoints/step-1", "--out", f"{out}/exported")
        before, after = saved(model), saved(f"{out}/model")
        assert before.keys() == after.keys() == saved(f"{out}/exported").keys()
        unchanged = {name for name in before if before[name].equal(after[name])}
        assert {name for name in before if "pooler" in name or "seq_rel" in name} <= unchanged < before.keys()
        assert {"README.md", *(file.name for file in model.iterdir())} == {
            file.name for file in Path(out, "model").iterdir()
        }
        configs = [json.loads(Path(folder, "config.json").read_text()) for folder in (model, f"{out}/model")]
        assert configs[0].items() <= configs[1].items()


@pytest.mark.parametrize("kind", ["roberta", "distilbert", "electra", "modernbert", "deberta-v2"])
def test_a_model_without_a_pair_head_gets_one_and_keeps_it(cli, caplog, kind):
    cli(*command(save_encoder("start", kind), *PAIRS, "--steps", 1, "--keep-last", 0, "--eval-data", "a.jsonl"))
    assert "start has no pooler and no next-sentence head" in caplog.text
    caplog.clear()
    score = cli.json("eval", "--model", "run/model", "--data", "a.jsonl", *USUAL, *PAIRS)
    last = json.loads(Path("run/run.json").read_text())["evaluations"][-1]
    assert (score["next_sentence_loss"], "has no" in caplog.text) == (pytest.approx(last["next_sentence_loss"]), False)
    assert read_jsonl("run/metrics.jsonl")[0]["next_sentence_loss"] > 0


@pytest.mark.slow
def test_eval_gives_the_stock_models_figures_on_any_ranks(bert, cli):
    arguments = ("eval", "--model", bert, "--data", masked_store(RECORDS * 5).folder, *USUAL, *PAIRS)
    (step,) = padless.Loader("store", max_length=24, step_tokens=99999, next_sentence=True, whole_word=True)
    model, hits, pairs = load_encoder(bert), [], []
    for ids, labels, types, pair in sequences_of(step):
        output = model(input_ids=ids[None], token_type_ids=types[None])
        hits += (output[0][0].argmax(1) == labels)[labels != -100].tolist()
        pairs += [output[1].argmax().item() == pair] * (pair is not None)
    losses = [loss.item() for loss in plain_losses(model, sequences_of(step))]
    names = ("loss", "next_sentence_loss", "accuracy", "next_sentence_accuracy", "targets", "pairs")
    expected = [*losses, sum(hits) / len(hits), int(sum(pairs)) / len(pairs), len(hits), len(pairs)]
    assert any(hits)
    for score in (cli.json(*arguments), json.loads(run(*arguments, "--json", ranks=2).splitlines()[-1])):
        assert [score[name] for name in names] == pytest.approx(expected, rel=1e-6)


def test_a_preset_takes_its_vocabulary_from_the_tokenizer_and_resumes(cli):
    arguments = command("bert-large-boost", "--tokenizer", save_tokenizer("words"), *TINY, "--schedule", "constant")
    cli(*arguments, "--steps", 1, "--out", "bert-large-boost")
    assert "checkpoint of step 1" in cli(*arguments, "--steps", 2, "--out", "bert-large-boost")
    config = transformers.AutoConfig.from_pretrained("bert-large-boost/model")
    assert (config.vocab_size, config.hidden_size, config.hidden_act) == (31, 16, "quick_gelu")


@pytest.mark.slow
def test_a_saved_nezha_runs_without_padless(cli):
    cli(*command("nezha", "--tokenizer", save_tokenizer("words"), *TINY, *PAIRS, "--steps", 2, "--lr", 0.1))
    code = """
import sys, torch, transformers as t
sys.modules["padless"] = None
for auto in (t.AutoModel, t.AutoModelForSequenceClassification, t.AutoModelForPreTraining, t.AutoModelForMaskedLM):
    model = auto.from_pretrained("run/model", trust_remote_code=True)
    output = model(torch.tensor([[2, 9, 4, 3, 0]]), attention_mask=torch.tensor([[1, 1, 1, 1, 0]]))[0]
assert t.pipeline("fill-mask", "run/model", trust_remote_code=True)("red [MASK]")
print(output[0, 2].tolist())
"""
    printed = subprocess.run(
        [sys.executable, "-c", f"import os; os.environ['HF_HOME'] = 'hub'\n{code}"], capture_output=True
    )
    expected = load_encoder("run/model")(torch.tensor([[2, 9, 4, 3]]))[0][0, 2]
    assert json.loads(printed.stdout or "0") == pytest.approx(expected.tolist(), abs=1e-5), printed.stderr


def test_a_preset_saves_a_tokenizer_that_names_no_class_so_that_it_loads_alike(cli):
    (save_encoder("start") / "tokenizer_config.json").write_text('{"do_lower_case": false}')  # As on the Hub.
    cli(*command("nezha", "--tokenizer", "start", *TINY, "--steps", 1))
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(folder) for folder in ("run/model", "start"))
    assert (ours("red", "cat"), ours.mask_token) == (theirs("red", "cat"), "[MASK]")


def test_records_masked_by_transformers_collator_keep_their_masks(bert, cli):
    records = [{"input_ids": [2, 4, 9, 7, 3], "labels": [-100, 8, -100, 6, -100]}]
    printed = cli(*command(bert, "--steps", 1, "--dropout", 0, records=records))
    ids, labels = (torch.tensor(column) for column in records[0].values())
    expected = plain_losses(load_encoder(bert), [(ids, labels, ids * 0, None)])[0].item()
    assert (read_jsonl("run/metrics.jsonl")[0]["loss"], "each record's own" in printed) == (
        pytest.approx(expected),
        True,
    )


def test_what_is_likely_a_mistake_gets_a_note(bert, cli, caplog):
    flags = ("--steps", 3, "--schedule", "polynomial", "--decay-steps", 1, "--decay-filter", "bias", "nrom", *PAIRS)
    cli(*command(bert, *flags, records=articles([400, 1])))
    for note in (
        "the learning rate is 0 after step 1",
        "--decay-filter nrom: is in the name of no",
        "where half should be",
    ):
        assert note in caplog.text


def test_lower_casing_is_saved_with_the_tokenizer(bert, cli):
    cli(*command(bert, "--steps", 1, "--lower-case", records=[{"text": "RED Cat"}]))
    assert json.loads(Path("run/run.json").read_text())["data"]["ledger"]["unknown_tokens"] == 0
    assert transformers.AutoTokenizer.from_pretrained("run/model").tokenize("RED") == ["red"]


def test_a_stream_and_a_mixture_train_with_pairs(bert, cli):
    cli(*command(bert, *PAIRS, "--stream", "--steps", 3, "--step-tokens", 60))
    sources = [{"name": name, "data": "a.jsonl"} for name in "ab"]
    options = {"task": "masked", "next_sentence": True, "max_length": 24, "step_examples": 8, "steps": 3}
    padless.train(model=bert, sources=sources, out="mixed", **options)
    for line in read_jsonl("mixed/metrics.jsonl"):
        parts = line["labels"].values()
        assert sum(part["targets"] for part in parts) == line["targets"]
        tokens_loss = sum(part["loss"] * part["targets"] for part in parts) / line["targets"]
        assert tokens_loss + line["next_sentence_loss"] == pytest.approx(line["loss"], rel=1e-5)
    assert [line["next_sentence_loss"] > 0 for line in read_jsonl("run/metrics.jsonl")] == [True] * 3


def test_a_trace_and_the_notices(bert, cli, caplog):
    arguments = [
        word for word in command(bert, "--steps", 3, "--warmup-steps", 6) if word not in ("--precision", "fp32")
    ]
    assert "cpu, fp32" in cli(*arguments, "--profile", "--gpu-precision", "fp16")
    events = json.loads(Path("run/trace-rank-0.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("Optimizer.step") for event in events) == 2
    assert "warm-up outlasts the run: 6 steps of 3" in caplog.text
    assert caplog.text.count("on this CPU the arithmetic is fp32") == 1


def test_bad_input_is_named(bert, llama, cli):
    stock_tokenizer().save_pretrained("plain")
    for arguments, message in [
        (command("bert-base", "--tokenizer", "plain"), "has no mask token"),
        (command("bert-base"), "Add --tokenizer"),
        (command(llama), "is not a masked language model"),
        (command(bert, "--task", "causal"), "An encoder takes --task masked"),
        (
            command(bert, "--task", "causal", "--whole-word"),
            "--whole-word would do nothing: it belongs to --task masked",
        ),
        (command(bert, "--model-config", "hiden_size=8"), "Did you mean hidden_size?"),
        (command(bert, "--model-config", "hidden_size=8"), "has shape [32], and its config asks for [8]"),
        (command(save_encoder("roberta", "roberta"), "--max-length", 64), "the model has 63 positions"),
        (command(bert, "--optimizer", "thor", "--shard"), "Leave out --shard"),
        (command(save_encoder("deberta", "deberta-v2"), "--optimizer", "thor"), "thor would count the padding"),
        (command(bert, "--damping", 1), "--damping belongs to thor"),
    ]:
        assert message in cli.fails(*arguments)
    assert "single document" in cli.fails(*command(bert, "--next-sentence", records=RECORDS[:1]))
    assert "single document" in cli.fails(
        *command(bert, "--next-sentence", "--stream", "--steps", 1, records=RECORDS[:1])
    )
    assert "a.jsonl:1: has the id 77" in cli.fails(*command(bert, records=[{"input_ids": [2, 77, 3]}]))
