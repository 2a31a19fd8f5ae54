"""--task distillation, against two transformers models that are run on one sequence at a time."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

import padless
from padless.nn.divergence import DivergenceSettings
from tests import processes
from tests.nn.test_divergence import plain_loss
from tests.runs import FP32, PLAIN_SGD, StopAfter, column, weights
from tests.support import (
    CHATML_TOKENS,
    VOCABULARY,
    Recorder,
    documents,
    flat,
    jsonl,
    load,
    relative,
    save_model,
    stock_tokenizer,
    stored,
    tiny_model,
)
from tests.training.test_context_parallel import fit_in_turn
from tests.trees import prompted_chats

RECORDS = [*documents([30, 2, 9]), *prompted_chats(6)]
SETTINGS = DivergenceSettings("reverse", 2.0, 0.25)
LR, STEPS = 0.2, 2
# Every step holds all the records, so the plain loop needs to know nothing of the order.
OPTIONS = {
    "task": "distillation",
    "kl": SETTINGS.direction,
    "temperature": SETTINGS.temperature,
    "cross_entropy_share": SETTINGS.cross_entropy_share,
    "data": "a.jsonl",
    **PLAIN_SGD,
    "step_tokens": 9999,
    "micro_tokens": 128,
    "steps": STEPS,
    "lr": LR,
}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Wider than the student, with unused rows, and with dropout, which must stay off."""
    sizes = {"hidden_size": 48, "vocab_size": VOCABULARY + 16, "initializer_range": 0.2}
    return save_model(tmp_path_factory.mktemp("teacher"), "gpt2", **sizes)


@pytest.fixture(autouse=True)
def data():
    jsonl("a.jsonl", RECORDS)


def mean_loss(student, teacher, settings=SETTINGS):
    total = count = 0
    for ids, trained in stored("a.jsonl"):
        ids = torch.tensor(ids.tolist())
        is_target = torch.tensor(trained.tolist())[1:]
        logits = student(ids[None], use_cache=False).logits[0, :-1][is_target]
        teacher_logits = teacher(ids[None], use_cache=False).logits[0, :-1][is_target].detach()
        total += plain_loss(logits, teacher_logits[:, :VOCABULARY], ids[1:][is_target], settings)
        count += int(is_target.sum())
    return total / count


def check_run(student_folder, teacher_folder, steps=STEPS):
    """Hold the run's losses and weights to those of a plain loop."""
    student, teacher = load(student_folder), load(teacher_folder)
    start = flat(student.parameters())
    optimizer = torch.optim.SGD(student.parameters(), lr=LR, momentum=0.9)
    losses = []
    for _ in range(steps):
        loss = mean_loss(student, teacher)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert column("loss") == pytest.approx(losses, rel=1e-5)
    assert relative(flat(load("run/model").parameters()) - start, flat(student.parameters()) - start) < 1e-4


def probe_of(out="run"):
    return json.loads(Path(out, "run.json").read_text())["probe"]


def test_it_trains_as_a_plain_loop_does_with_trunks_and_resumes_exactly(llama, teacher, cli):
    options = OPTIONS | {"model": llama, "teacher": teacher, "micro_tokens": 48}
    padless.train(**options)
    check_run(llama, teacher)
    assert max(column("computed_tokens")) < 0.8 * min(column("tokens"))
    assert probe_of()["teacher"]["shares_prefixes"]
    assert f"Its teacher was `{teacher.name}`." in Path("run/model/README.md").read_text()

    padless.train(**options | {"out": "broken"}, callbacks=[StopAfter(1)])
    other = save_model("other")
    assert "its teacher has changed" in cli.fails("train", "broken/run.yaml", "--teacher", other)
    assert f"reverse KL from {teacher}" in " ".join(cli("train", "broken/run.yaml").split())
    assert weights("broken/model") == weights("run/model")


def test_eval_and_evaluate_give_the_plain_scores(llama, teacher, cli):
    flags = ["--task", "distillation", "--model", llama, "--teacher", teacher, "--data", "a.jsonl", *FP32]
    scores = cli.json("eval", *flags, "--temperature", 2)
    with torch.no_grad():
        loss = mean_loss(load(llama), load(teacher), DivergenceSettings(temperature=2.0)).item()
    assert (scores["loss"], scores["kl"]) == pytest.approx((loss, loss / 4), rel=1e-5)
    plain = cli.json("eval", "--model", llama, "--data", "a.jsonl", *FP32)
    assert (scores["perplexity"], scores["accuracy"]) == pytest.approx((plain["perplexity"], plain["accuracy"]))
    trainer = padless.Trainer(llama, **OPTIONS | {"teacher": llama, "cross_entropy_share": 0.0})
    of_itself = trainer.evaluate("a.jsonl")
    assert (of_itself["kl"], of_itself["teacher_agreement"]) == (pytest.approx(0, abs=1e-7), 1)
    assert of_itself["teacher_cross_entropy"] == pytest.approx(plain["loss"])


@pytest.mark.parametrize("is_teacher_padded", [True, False])
def test_if_one_model_is_padded_both_are(llama, is_teacher_padded):
    rwkv = save_model("rwkv", "rwkv", initializer_range=0.1)
    student, teacher = (llama, rwkv) if is_teacher_padded else (rwkv, llama)
    padless.train(**OPTIONS | {"model": student, "teacher": teacher, "steps": 1})
    check_run(student, teacher, steps=1)
    assert probe_of()["path"] == probe_of()["teacher"]["path"] == "padded"


def test_lora_in_bf16_on_a_mixture_and_a_stream_start_from_the_plain_loss(llama, teacher):
    with torch.no_grad():
        expected = mean_loss(load(llama), load(teacher)).item()
    options = OPTIONS | {"model": llama, "teacher": teacher, "steps": 1}
    padless.train(**options | {"stream": True})
    assert column("loss") == pytest.approx([expected], rel=1e-5)

    sources = [{"name": "a", "data": RECORDS[:3]}, {"name": "b", "data": RECORDS[3:]}]
    recorder = Recorder()
    changes = {"data": None, "sources": sources, "lora_rank": 2, "precision": "bf16", "out": "lora"}
    padless.train(**options | changes, callbacks=[recorder])
    (step,) = recorder.steps
    assert step["loss"] == pytest.approx(expected, rel=2e-2)
    assert sum(each["loss"] * each["targets"] for each in step["labels"].values()) == pytest.approx(
        step["loss"] * step["targets"], rel=1e-5
    )
    frozen = recorder.run.model.packed.teacher.packed
    assert frozen.model.transformer.h[0].mlp.c_fc.weight.dtype == torch.bfloat16
    assert not any(weight.requires_grad or weight.grad is not None for weight in frozen.parameters())


@pytest.mark.slow
def test_so_it_does_on_two_ranks_in_a_new_layout_at_every_step(llama, teacher):
    options = OPTIONS | {"model": llama, "teacher": teacher, "steps": 3, "micro_tokens": 48, "eval_data": "a.jsonl"}
    runs = [(options, 1), (options | {"shard": True}, 2), (options | {"context_parallel": 2, "shard": True}, None)]
    processes.run(ranks=2, before=partial(fit_in_turn, runs))
    check_run(llama, teacher, steps=3)
    first, last = json.loads(Path("run/run.json").read_text())["evaluations"]
    assert first["loss"] == pytest.approx(column("loss")[0], rel=1e-5)
    assert last["loss"] == pytest.approx(mean_loss(load("run/model"), load(teacher)).item(), rel=1e-5)


def test_the_memory_estimate_counts_the_teacher(llama, teacher, cli):
    flags = ["inspect", "--model", llama, "--device-memory", "1GB", "--precision", "fp32"]
    alone = cli.json(*flags)["memory"]["layouts"][0]
    taught = cli.json(*flags, "--task", "distillation", "--teacher", teacher)["memory"]["layouts"][0]
    assert taught["weights"] - alone["weights"] == 4 * load(teacher).num_parameters()
    assert taught["gradients"] == alone["gradients"]
    assert taught["working"] > alone["working"]


def test_a_teacher_that_cannot_read_the_ids_is_refused(llama, teacher, cli):
    flags = ["train", "--model", llama, "--data", "a.jsonl", "--out", "run", *FP32]
    assert "--task distillation" in cli.fails(*flags, "--teacher", teacher)
    flags += ["--task", "distillation"]
    assert "Add --teacher" in cli.fails(*flags)
    assert "--z-loss would do nothing" in cli.fails(*flags, "--teacher", teacher, "--z-loss", 0.1)
    assert "Leave out --add-tokens" in cli.fails(*flags, "--teacher", teacher, "--add-tokens", "<tool>")

    swapped = save_model("swapped", tokenizer=stock_tokenizer(special=(CHATML_TOKENS[0], *CHATML_TOKENS[:0:-1])))
    message = " ".join(cli.fails(*flags, "--teacher", swapped).split())
    assert "another vocabulary" in message
    assert "2 of their tokens differ, such as '<|im_start|>'" in message
    extended = save_model("extended", tokenizer=stock_tokenizer(added=["<think>"]))
    assert "--tokenizer extended" in " ".join(cli.fails(*flags, "--teacher", extended).split())
    tiny_model(vocab_size=VOCABULARY + 16).save_pretrained("bare")
    assert "holds no tokenizer" in cli.fails(*flags, "--teacher", "bare")
    short = save_model("short", max_position_embeddings=128)
    assert "the teacher has 128 positions" in cli.fails(*flags, "--teacher", short, "--max-length", 200)
    assert cli.json("inspect", *flags[1:], "--teacher", short)["max_length"] <= 128
