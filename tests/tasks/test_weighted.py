"""The objective of examples/weighted.py, against transformers' model with a weight on each chat's loss."""

import csv
import json
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch

import padless
from tests.pages import EXAMPLES, ROOT, blocks
from tests.runs import StopAfter, column, weights
from tests.support import documents, flat, jsonl, load, relative, save_model, stock_loss, stock_tokenizer, stored
from tests.tasks.test_own_task import LR, OPTIONS
from tests.trees import prompted_chats

EXAMPLE = EXAMPLES / "weighted.py"
RewardWeighted = runpy.run_path(str(EXAMPLE))["RewardWeighted"]
RECORDS = [record | {"reward": n / 4 - 1} for n, record in enumerate([*prompted_chats(7), *documents([9, 20])])]
BETA, STEPS = 2.0, 2
ON_ALL = OPTIONS | {"task": RewardWeighted(beta=BETA), "step_examples": None, "step_tokens": 9999, "steps": STEPS}


def plain_loss(model, records=RECORDS):
    total = count = 0
    for record, (ids, trained) in zip(records, stored(jsonl("plain.jsonl", records)), strict=True):
        targets = int(trained.sum())
        total += math.exp(record["reward"] / BETA) * targets * stock_loss(model, [(ids.tolist(), trained.tolist())])
        count += targets
    return total / count


def test_it_trains_resumes_and_evaluates_as_a_plain_loop_does(llama):
    model = load(llama)
    start = flat(model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        loss = plain_loss(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    trainer = padless.Trainer(llama, RECORDS, callbacks=[StopAfter(1)], **ON_ALL)
    assert trainer.fit().model is None
    trainer.fit()
    assert column("loss") == pytest.approx(losses, rel=1e-5)
    assert max(column("computed_tokens")) < 0.8 * min(column("tokens"))
    assert relative(flat(load("run/model").parameters()) - start, flat(model.parameters()) - start) < 1e-4
    assert trainer.evaluate(RECORDS[:3])["loss"] == pytest.approx(plain_loss(model, RECORDS[:3]).item(), rel=1e-5)
    padless.train(llama, RECORDS, **ON_ALL | {"out": "unbroken"})
    assert weights("unbroken/model") == weights()


def test_a_store_a_stream_and_a_mixture_keep_each_records_number(llama):
    expected = plain_loss(load(llama)).item()
    store = padless.prepare(RECORDS, tokenizer=llama, task=RewardWeighted(), out="store")
    sources = [{"name": "a", "data": RECORDS[:3]}, {"name": "b", "data": RECORDS[3:]}]
    ways = {"stored": {"data": store}, "streamed": {"data": RECORDS, "stream": True}, "mixed": {"sources": sources}}
    for out, options in ways.items():
        padless.train(model=llama, **ON_ALL | options | {"steps": 1, "out": out})
        assert column("loss", out) == pytest.approx([expected], rel=1e-5)
    with pytest.raises(padless.UserError, match="other settings"):
        padless.train(llama, store, out="plain")


def test_a_number_comes_from_a_table_and_past_a_template_under_a_name_that_would_else_be_a_switch(llama):
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("word", "Weight "), ("red", "0.25"), ("dog", " 0"), ("cat", "-3e0")])
    task = RewardWeighted(padless.CausalData(extras=["weight"]))
    template = json.dumps({"prompt": "Say {word}", "answer": "{word}"})
    store = padless.prepare("a.csv", tokenizer=llama, task=task, templates=[template], out="store")
    assert [shard.extra("weight", number) for shard, number in map(store.locate, range(3))] == [0.25, 0, -3]


@pytest.mark.parametrize("reward", [None, "", "high", "nan", 1e39, [1]], ids=repr)
def test_a_record_without_its_number_is_named(llama, reward):
    file = jsonl("a.jsonl", [RECORDS[0], RECORDS[1] | {"reward": reward}])
    with pytest.raises(padless.UserError, match=r'a.jsonl:2: .*"reward"'):
        padless.prepare(file, tokenizer=llama, task=RewardWeighted(), out="store")
    assert len(padless.prepare(file, tokenizer=llama, task=RewardWeighted(), on_error="skip", out="skipped")) == 1


def test_the_script_saves_the_chat_template_that_it_trained_with(monkeypatch):
    base = save_model("base", tokenizer=stock_tokenizer(template=None))
    chats = [record | {"reward": 0.5} for record in prompted_chats(12)]
    monkeypatch.setattr(sys, "argv", ["weighted.py", str(base), jsonl("a.jsonl", chats)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert Path("weighted/model/chat_template.jinja").exists()


def test_the_guide_shows_the_example_as_it_is():
    shown = [block for language, block in blocks(ROOT / "docs/how-to/own-objective.md") if language == "python"]
    assert shown[0] in EXAMPLE.read_text(encoding="utf-8")
    assert shown[1] in Path(__file__).with_name("own_task.py").read_text(encoding="utf-8")
