"""The task in own_task.py, against the same loss on transformers' model, one sequence at a time."""

import json
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

import padless
from tests import processes
from tests.runs import PLAIN_SGD, StopAfter, column, saved
from tests.support import chat, jsonl, load, read_jsonl, save_model, sentence
from tests.tasks.own_task import Pairs, Pairwise

RECORDS = [
    {
        "prompt": sentence(2 + n % 5, n),
        "first": sentence(1 + n % 3, 20 + n),
        "second": sentence(4, 40 + n),
        "label": n % 2,
    }
    for n in range(7)
]
BETA, LR, STEPS = 0.5, 0.05, 4
# Every step holds all the pairs, so the plain loop needs to know nothing of the order.
OPTIONS = {
    **PLAIN_SGD,
    "step_examples": len(RECORDS),
    "steps": STEPS,
    "lr": LR,
    "micro_tokens": 64,
}


def plain_scores(model, tokenizer, records):
    def logprob(prompt, answer):
        context = tokenizer.apply_chat_template(chat(prompt)["messages"], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([*context, *tokenizer(answer, add_special_tokens=False).input_ids, tokenizer.eos_token_id])
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        return logprobs[len(context) - 1 :].sum()

    margins = BETA * torch.stack(
        [logprob(r["prompt"], r["first"]) - logprob(r["prompt"], r["second"]) for r in records]
    )
    signs = torch.tensor([2.0 * record["label"] - 1 for record in records])
    return -F.logsigmoid(signs * margins).mean(), (signs * margins > 0).float().mean().item()


def plain_training(folder):
    """Return each step's loss, the trained model, and its tokenizer."""
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        loss, _ = plain_scores(model, tokenizer, RECORDS)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model, tokenizer


def check_run(folder, scores):
    losses, model, tokenizer = plain_training(folder)
    assert column("loss") == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(load("run/model").state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
    loss, accuracy = plain_scores(model, tokenizer, RECORDS[:3])
    assert (scores["loss"], scores["accuracy"]) == pytest.approx((loss.item(), accuracy), rel=1e-3)
    assert scores["targets"] == 3


def stop_resume_and_evaluate(model, options, rank):
    """Only the last rank asks to stop."""
    callbacks = [StopAfter(2)] if rank == options.pop("ranks") - 1 else []
    trainer = padless.Trainer(model, RECORDS, task=Pairwise(beta=BETA), callbacks=callbacks, **OPTIONS | options)
    assert trainer.fit().model is None
    assert saved() == [2]
    assert trainer.fit().model == "run/model"
    return trainer.evaluate(RECORDS[:3])


def on_a_rank(model, options, rank):
    Path(f"scores-{rank}.json").write_text(json.dumps(stop_resume_and_evaluate(model, options, rank)))
    sys.exit(0)


@pytest.mark.parametrize("kind", ["llama", "rwkv"])
def test_it_trains_resumes_and_evaluates_as_a_plain_loop_does(kind):
    model = save_model("start", kind)
    check_run(
        model,
        stop_resume_and_evaluate(
            model, {"ranks": 1, "eval_data": RECORDS[:3], "metrics": "accuracy", "select": "last"}, 0
        ),
    )
    assert json.loads(Path("run/run.json").read_text())["evaluations"][0]["accuracy"] is not None


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"shard": True}], ids=["copies", "shards"])
def test_so_it_does_on_two_ranks(llama, options):
    processes.run(ranks=2, before=partial(on_a_rank, llama, {"ranks": 2, **options}))
    first, second = (json.loads(Path(f"scores-{rank}.json").read_text()) for rank in range(2))
    assert first == second
    check_run(llama, first)


def test_a_stream_and_a_mixture_keep_pairs_whole(llama):
    loss, _ = plain_scores(load(llama), AutoTokenizer.from_pretrained(llama), RECORDS)
    options = OPTIONS | {"task": Pairwise(beta=BETA), "steps": 1, "step_examples": None}
    padless.train(llama, RECORDS, **options | {"stream": True, "step_tokens": 9000})
    assert column("loss") == pytest.approx([loss.item()], rel=1e-5)
    sources = [{"name": "a", "data": RECORDS[:3]}, {"name": "b", "data": RECORDS[3:]}]
    padless.train(model=llama, sources=sources, **options | {"out": "mixed", "step_tokens": 9000})
    assert column("loss", "mixed") == pytest.approx([loss.item()], rel=1e-5)


def test_its_records_are_accounted_for(llama, caplog):
    flipped = RECORDS[0] | {"label": 1}
    too_long = RECORDS[1] | {"second": sentence(90)}
    records = [*RECORDS, RECORDS[0], flipped, too_long]
    padless.train(llama, records, task=Pairwise(), **OPTIONS | {"deduplicate": True, "max_length": 64, "steps": 1})
    account = json.loads(Path("run/run.json").read_text())["data"]
    assert account["ledger"]["records_dropped"] == {"duplicate": 1}  # Another label makes another example.
    assert account["tally"]["examples_dropped"] == 1
    assert "1 of 9 examples are dropped" in caplog.text
    with pytest.raises(padless.UserError, match=r"pairs.jsonl:2: its two answers are equal"):
        equal = RECORDS[1] | {"first": RECORDS[1]["second"]}
        padless.train(llama, jsonl("pairs.jsonl", [RECORDS[0], equal]), task=Pairwise(), out="bad")
    with pytest.raises(padless.UserError, match=r'pairs.jsonl:1: has no "second"'):
        padless.train(llama, jsonl("pairs.jsonl", [{"prompt": "a", "first": "b"}]), task=Pairwise(), out="bad")


def test_a_run_goes_on_only_with_the_same_task(llama, cli):
    padless.train(llama, RECORDS, task=Pairwise(), callbacks=[StopAfter(1)], **OPTIONS)
    with pytest.raises(padless.UserError, match="its task has changed"):
        padless.train(llama, RECORDS, task=Pairwise(beta=2), **OPTIONS)
    assert "task=MyTask()" in cli.fails("train", "run/run.yaml")
    cli("export", "run/checkpoints/step-1", "--out", "exported")
    assert load("exported").config.model_type == "llama"
    assert len(read_jsonl("run/metrics.jsonl")) == 1


def test_an_edit_of_its_sequences_meets_no_store_from_before(llama):
    class Swapped(Pairs):
        def sequences(self, record):
            return super().sequences(record)[::-1]

    for out, data in (("run", Pairs()), ("swapped", Swapped())):
        padless.train(llama, RECORDS, task=Pairwise(data), **OPTIONS | {"steps": 1, "out": out})
    assert column("accuracy")[0] + column("accuracy", "swapped")[0] == pytest.approx(1)


def test_flags_that_it_does_not_read_and_names_that_are_taken_are_refused(llama):
    for keyword, value in {"z_loss": 0.1, "group_by_prefix": True, "whole_word": True}.items():
        with pytest.raises(padless.UserError, match=r"would do nothing: .* this is (pairwise|labelled-pairs)"):
            padless.train(llama, RECORDS, task=Pairwise(), out="run", **{keyword: value})

    @dataclass(frozen=True)
    class Borrowed(padless.CausalData):
        pass

    with pytest.raises(padless.UserError, match="Borrowed has no name of its own"):
        padless.Trainer(llama, RECORDS, task=Pairwise(Borrowed()), out="run")


def test_a_task_that_is_written_wrongly_is_told_how(llama):
    class Bare(Pairwise):
        def loss(self, model, batch):
            return super().loss(model, batch)["loss"]

    class Unsummed(Pairwise):
        def loss(self, model, batch):
            return super().loss(model, batch) | {"label": batch.extras["label"]}

    class Undecorated(Pairwise):
        gamma: float = 2.0

    class Texts(Pairs):
        def sequences(self, record):
            return [record["first"], record["second"]]

    mistakes = [
        (Pairwise, r"as task=Pairwise\(\)"),
        (Bare(), 'gives no "loss"'),
        (Unsummed(), 'The "label" of the task pairwise is no scalar'),
        (Undecorated(), "Put `@dataclass"),
        (Pairwise(Texts()), "Return a list of dicts"),
    ]
    for number, (task, remedy) in enumerate(mistakes):
        with pytest.raises(padless.UserError, match=remedy):
            padless.train(llama, RECORDS, task=task, **OPTIONS | {"out": f"run-{number}"})


@dataclass(frozen=True)
class AgainstScaled(Pairwise):
    """It runs the model twice, first with other weights, as a task with a reference model may."""

    def loss(self, model, batch):
        norm = model.model.model.layers[0].input_layernorm
        with torch.no_grad(), norm.register_forward_hook(lambda _module, _input, output: 30 * output):
            reference = model.sum_by_sequence(batch, model.run(batch).token_logprobs())
        logprobs = model.sum_by_sequence(batch, model.run(batch).token_logprobs())
        return {"loss": (logprobs - reference + 1).square().sum()}


@pytest.mark.parametrize("task", [Pairwise(beta=BETA), AgainstScaled()], ids=["once", "twice"])
def test_a_pair_shares_its_prompt_and_pairs_share_what_is_before_it(llama, task):
    records = [record | {"prompt": f"{sentence(60)} {sentence(12, n)}"} for n, record in enumerate(RECORDS)]
    for out, share_prefixes in (("run", True), ("plain", False)):
        options = OPTIONS | {"out": out, "share_prefixes": share_prefixes, "micro_tokens": 48, "steps": 1}
        padless.Trainer(llama, jsonl("pairs.jsonl", records), task=task, **options).fit()
    assert column("computed_tokens")[0] < column("tokens")[0] / 4
    assert column("loss") == pytest.approx(column("loss", "plain"), rel=1e-5)
    assert column("grad_norm") == pytest.approx(column("grad_norm", "plain"), rel=1e-4)
