"""The balance loss is the stock model's on the whole step as one batch, however the step is split."""

import json
from pathlib import Path

import pytest
import torch

from padless.models.packed import PackedModel
from tests.processes import run
from tests.runs import FP32, column
from tests.support import documents, flat, gradient, jsonl, load, relative, save_model, stored
from tests.tasks.test_experts import stock_output

_PREFIX = "red cat runs under the green table and the blue dog sleeps " * 3
RECORDS = documents([30, 2, 9, 17])
WITH_PREFIX = [{"text": _PREFIX + record["text"]} for record in documents([3, 12, 7, 9, 1])] + RECORDS[:2]
ONE_STEP = ("--steps", 1, "--step-tokens", 9999, "--keep-last", 0, "--balance-loss", 2, *FP32)
ONE_STEP += ("--optimizer", "momentum", "--lr", 1, "--schedule", "constant", "--warmup-steps", 0, "--clip-norm", 0)


def command(*flags, records=RECORDS, out="run", **config):
    model = save_model("model", "qwen3_moe" if not config else "mixtral", initializer_range=0.2, **config)
    return ["train", "--model", model, "--data", jsonl("a.jsonl", records), "--out", out, *ONE_STEP, *flags]


def check_against_stock(out="run", weight=2):
    sequences = [ids.astype(int) for ids, _ in stored("a.jsonl")]
    model = load("model")
    model.config.output_router_logits = True
    model.router_aux_loss_coef = weight
    expected = stock_output(model, sequences)
    expected.loss.backward()
    if weight:
        assert column("balance_loss", out) == pytest.approx([expected.aux_loss.item()], rel=1e-6)
    assert column("loss", out) == pytest.approx([expected.loss.item()], rel=1e-6)
    assert relative(flat(model.parameters()) - flat(load(f"{out}/model").parameters()), gradient(model)) < 1e-5

    logits = torch.cat([torch.stack(model(torch.tensor(ids)[None]).router_logits) for ids in sequences], 1)
    chosen = logits.topk(model.config.num_experts_per_tok).indices.flatten(1)
    counts = torch.stack([layer.bincount(minlength=logits.shape[2]) for layer in chosen]).double()
    expected_load = counts / counts.mean(1, keepdim=True)
    summary = json.loads(Path(out, "run.json").read_text())
    assert torch.allclose(torch.tensor(summary["expert_load"]).double(), expected_load, atol=1e-4)
    assert column("max_expert_load", out) == pytest.approx([expected_load.max().item()])


@pytest.mark.parametrize(("micro_tokens", "has_first_pass"), [(1, True), (9999, False)])
def test_any_micro_batches_give_the_stock_loss_gradient_and_load(cli, micro_tokens, has_first_pass):
    printed = cli(*command("--micro-tokens", micro_tokens))
    check_against_stock()
    assert ("first pass" in printed, column("first_pass_seconds")[0] > 0) == (has_first_pass, has_first_pass)


@pytest.mark.parametrize("flags", [("--micro-tokens", 9999), ("--micro-tokens", 48, "--activation-checkpointing")])
def test_a_shared_token_counts_once_for_each_of_its_sequences(cli, flags):
    cli(*command(*flags, records=WITH_PREFIX))
    assert column("computed_tokens")[0] < 0.6 * column("tokens")[0]
    check_against_stock()


def test_the_load_is_counted_without_a_balance_loss_and_without_a_first_pass(cli):
    assert "first pass" not in cli(*command("--micro-tokens", 48, "--balance-loss", 0, records=WITH_PREFIX))
    check_against_stock(weight=0)
    assert "balance_loss" not in Path("run/metrics.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--micro-tokens", 9999), ("--micro-tokens", 48)])
def test_two_ranks_give_the_stock_loss_gradient_and_load(flags):
    run(*command(*flags, records=WITH_PREFIX), ranks=2)
    check_against_stock()


def test_the_first_pass_has_the_dropout_and_jitter_of_the_second(cli, monkeypatch):
    with_balance_loss = PackedModel.with_balance_loss
    loads = []

    def noting(packed, sums, step_load, count):
        loads.append((sums["expert_load"], step_load))
        return with_balance_loss(packed, sums, step_load, count)

    monkeypatch.setattr(PackedModel, "with_balance_loss", noting)
    cli(*command("--micro-tokens", 1, router_jitter_noise=0.9, attention_dropout=0.5))
    trained, known_before = zip(*loads[-len(RECORDS) :], strict=True)
    assert sum(trained).equal(known_before[0])


def test_the_report_draws_the_load_and_a_dense_model_is_refused(cli, llama):
    arguments = command()
    assert "is no mixture of experts" in cli.fails(*arguments, "--model", llama)
    cli(*arguments)
    cli("report", "run", "--out", "report.html")
    page = Path("report.html").read_text()
    assert "Load on each expert" in page and "Balance loss" in page and "<image" not in page
