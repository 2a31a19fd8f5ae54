"""Standing tests 2 and 3 in real processes: any ranks give one process's weights, also when killed and resumed."""

import json
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from tests import faults
from tests.processes import run, start
from tests.support import chat, documents, flat, jsonl, load, read_jsonl, relative, save_model, sentence, stock_loss
from tests.support import stored as prepared

pytestmark = pytest.mark.slow

RECORDS = [*documents([30, 2, 9, 17, 1, 12, 5, 21, 3, 8, 40]), chat(sentence(20), "red"), chat("ping", sentence(9))]
MACHINE = ("--device", "cpu", "--precision", "fp32", "--micro-tokens", 32)
SGD = ("--optimizer", "momentum", "--lr", 0.5, "--schedule", "constant", "--clip-norm", 0.5, "--warmup-steps", 0)


def command(model, *flags, records=RECORDS, out="run"):
    return ["train", "--model", model, "--data", jsonl("a.jsonl", records), "--out", out, *MACHINE, *flags]


def weights(folder):
    return flat(load(folder).state_dict().values())


def error_against_plain_training(model, records=RECORDS):
    """Three steps on all the examples, each alone through the stock model."""
    stock, examples, losses = load(model).eval(), list(prepared(jsonl("b.jsonl", records))), []
    optimizer = torch.optim.SGD(stock.parameters(), lr=0.5, momentum=0.9)
    for _ in range(3):
        losses.append(stock_loss(stock, examples))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    assert read_jsonl("run/metrics.jsonl")[0]["loss"] == pytest.approx(losses[0].item(), rel=1e-6)
    return relative(weights("run/model") - weights(model), flat(stock.state_dict().values()) - weights(model))


@pytest.mark.parametrize(("ranks", "flags"), [(3, ()), (3, ("--shard",)), (4, ("--shard-size", 2))])
def test_any_ranks_give_the_plain_result_and_score_each_example_once(llama, ranks, flags):
    run(*command(llama, *SGD, "--epochs", 3, "--step-tokens", 9999, "--eval-data", "a.jsonl", *flags), ranks=ranks)
    assert error_against_plain_training(llama) < 1e-5
    score, examples = json.loads(Path("run/run.json").read_text())["evaluations"][-1], list(prepared("a.jsonl"))
    assert score["targets"] == sum(trained.sum() for _, trained in examples)
    assert score["loss"] == pytest.approx(stock_loss(load("run/model"), examples).item(), rel=1e-6)


def test_control_ranks_that_do_not_reduce_give_another(llama):
    run(*command(llama, *SGD, "--epochs", 3, "--step-tokens", 9999), ranks=2, before=faults.no_reduction)
    assert error_against_plain_training(llama) > 0.1


@pytest.mark.parametrize("flags", [(), ("--shard",)])
def test_a_step_with_fewer_examples_than_ranks(llama, flags):
    printed = run(*command(llama, *SGD, "--epochs", 3, *flags, records=RECORDS[:1]), ranks=2)
    assert error_against_plain_training(llama, RECORDS[:1]) < 1e-5
    assert "too small for 2 ranks, which will idle 50%" in printed.partition("step 1/")[0]


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gemma3_text", "rwkv"])
def test_other_architectures_shard(kind):
    model = save_model("start", kind)
    flags = ("--epochs", 3, "--step-tokens", 9999, "--dropout", 0, "--shard", "--activation-checkpointing")
    run(*command(model, *SGD, *flags), ranks=2)
    assert error_against_plain_training(model) < 1e-5


def test_eval_counts_each_example_once(llama, cli):
    arguments = ("eval", "--model", llama, "--data", jsonl("a.jsonl", RECORDS), *MACHINE)
    alone, together = cli.json(*arguments), json.loads(run(*arguments, "--json", ranks=2).splitlines()[-1])
    assert (together["loss"], together["targets"]) == (pytest.approx(alone["loss"], rel=1e-6), alone["targets"])


ADAMW = ("--lr", 0.01, "--steps", 6, "--step-tokens", 70, "--save-every", 1)  # An epoch is four steps.


def columns(out, *names):
    return [[line[name] for name in names] for line in read_jsonl(f"{out}/metrics.jsonl")]


@pytest.mark.parametrize(("ranks", "flags", "kills"), [(1, (), (4, 5)), (3, (), (5,)), (2, ("--shard",), (5,))])
def test_killed_and_resumed_on_the_same_layout_is_bit_identical(llama, ranks, flags, kills):
    arguments = partial(command, llama, *ADAMW, "--dropout", 0.2, *flags)
    run(*arguments(out="whole"), ranks=ranks)
    for step in kills:
        run(*arguments(), ranks=ranks, before=partial(faults.killed_in_step, step), status=-signal.SIGKILL)
    assert "from the checkpoint of step 4" in run(*arguments(), ranks=ranks)
    assert torch.equal(weights("run/model"), weights("whole/model"))
    assert columns("run", "step", "loss", "grad_norm") == columns("whole", "step", "loss", "grad_norm")


def test_a_run_resumes_on_one_layout_after_another(llama, cli):
    cli(*command(llama, *ADAMW, out="whole"))
    layouts = [(1, ()), (3, ("--shard",)), (4, ("--shard-size", 2)), (2, ())]
    for step, (ranks, flags) in enumerate(layouts, 2):
        killed = partial(faults.killed_in_step, step)
        printed = run(*command(llama, *ADAMW, *flags), ranks=ranks, before=killed, status=-signal.SIGKILL)
        assert step == 2 or f"checkpoint of step {step - 2}" in printed
        if step == 3:
            shutil.copytree("run", "control")
    assert "checkpoint of step 4" in cli(*command(llama, *ADAMW))
    expected = weights("whole/model") - weights(llama)
    assert relative(weights("run/model") - weights(llama), expected) < 1e-4
    assert columns("run", "step", "tokens", "targets") == columns("whole", "step", "tokens", "targets")

    # The control: without the optimizer's state it is another run.
    run(*command(llama, *ADAMW, out="control"), before=faults.forgets_the_optimizer)
    assert relative(weights("control/model") - weights(llama), expected) > 0.1


@pytest.mark.parametrize("flags", [(), ("--shard",)])
def test_an_overflow_on_one_rank_skips_the_step_on_all(llama, flags):
    arguments = command(llama, *SGD, "--epochs", 4, "--step-tokens", 9999, "--loss-scale", 1024, *flags)
    assert "1 step made no update" in run(*arguments, ranks=2, before=partial(faults.overflow_on_rank_1, 2))
    assert columns("run", "skipped", "loss_scale") == [[False, 1024], [True, 1024], [False, 512], [False, 512]]
    assert error_against_plain_training(llama) < 1e-5


@pytest.mark.parametrize("flags", [(), ("--shard",)])
def test_a_signal_to_one_rank_stops_all_inside_a_step(llama, flags):
    arguments = command(llama, *SGD, "--epochs", 3, "--step-tokens", 9999, *flags)
    printed = run(*arguments, ranks=2, before=partial(faults.signal_in_step, 2, signal.SIGUSR1, 1), status=138)
    assert "Stopped by SIGUSR1. The same command goes on from the checkpoint of step 1." in printed
    run(*arguments, ranks=2)
    assert error_against_plain_training(llama) < 1e-5


def test_ranks_save_by_the_clock_together(llama):
    run(*command(llama, "--steps", 8, "--save-minutes", 0, "--keep-last", 99), ranks=2)
    assert len(list(Path("run/checkpoints").glob("step-*"))) > 1


def test_a_preparation_longer_than_the_timeout_is_waited_for(llama):
    run(*command(llama, "--steps", 1), ranks=2, before=partial(faults.slow_preparer, 3, False))
    assert Path("run/model").exists()


def test_all_ranks_exit_when_the_preparer_dies(llama):
    printed = run(*command(llama), ranks=3, before=partial(faults.slow_preparer, 0, True), status=2)
    assert ("Another rank has stopped" in printed, "Traceback" in printed) == (True, False)


def test_nothing_hangs_when_a_rank_is_killed(llama):
    job = start(*command(llama, "--steps", 9999, "--save-every", 1, "--shard"), ranks=2)
    job.until(Path("run/checkpoints/step-2").exists)
    job.processes[1].kill()
    assert "Another rank has stopped" in job.wait(None, 30)


def test_a_bad_shard_size_is_named(llama):
    assert "does not divide the 3 ranks" in run(*command(llama, "--shard-size", 2), ranks=3, status=2)
