from pathlib import Path

import pytest
import torch

from padless.errors import UserError
from padless.models.packed import PackedModel
from padless.training import memory, model_setup
from tests.faults import AfterForward
from tests.runs import FP32, column, saved, trainer_of
from tests.support import documents, flat, jsonl, load, relative, save_model, stock_tokenizer, tiny_config, train


@pytest.fixture
def command(llama):
    return ["train", "--model", llama, "--data", jsonl("a.jsonl", documents([200] * 9)), "--out", "run", "--steps", 1]


def test_a_model_that_cannot_fit_is_refused_before_it_is_loaded(cli, command, monkeypatch):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    tiny_config(
        vocab_size=128256, num_hidden_layers=80, head_dim=128, tie_word_embeddings=False, **sizes
    ).save_pretrained("m")
    stock_tokenizer().save_pretrained("m")
    monkeypatch.setattr(model_setup, "load_model", None)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 80 * 10**9)
    message = cli.fails(*command, "--model", "m")
    assert "70.55 billion weights need 1128.9 GB" in message  # Llama 3 70B.
    assert "--shard" in message


def kept_bytes(folder, tokens):
    kept, model = {}, load(folder).train()
    model.set_attn_implementation("sdpa")
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: kept.setdefault(x.untyped_storage().data_ptr(), x.untyped_storage()), lambda x: x
    ):
        model.model(torch.zeros(tokens // 100, 100, dtype=torch.long), use_cache=False)
    return sum(storage.nbytes() for storage in kept.values())


def test_the_micro_batch_follows_the_free_memory(monkeypatch):
    folder = save_model("start", num_hidden_layers=4)
    room = kept_bytes(folder, 700) - kept_bytes(folder, 100)
    monkeypatch.setattr(memory, "free_bytes", lambda device: room)
    run, _ = train(folder, documents([99] * 9), plan={"steps": 1})
    assert 450 < run.config.machine.micro_tokens < 750


def test_a_sequence_that_cannot_fit_names_the_flags_and_one_of_them_helps(cli, command, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 500_000)
    assert "Lower --max-length, or pass --activation-checkpointing" in cli.fails(*command)
    assert not Path("run").exists()
    cli(*command, "--activation-checkpointing")


def test_memory_that_runs_out_later_names_the_flags(cli, command, monkeypatch):
    forward = PackedModel.forward

    def too_large(packed, batch, loss_function, *loss_scale):
        """Only a training step gives a loss scale, so the probe and the memory trial pass."""
        return torch.empty(2**60) if loss_scale else forward(packed, batch, loss_function)

    monkeypatch.setattr(PackedModel, "forward", too_large)
    assert "out of memory. Lower --micro-tokens" in cli.fails(*command)


def short_of_memory(from_step, most_tokens):
    """From that step on, a larger micro-batch runs out of memory in its backward pass."""

    def run_out(step, batch, sums):
        if step >= from_step and len(batch.input_ids) > most_tokens:
            sums["loss"].register_hook(lambda gradient: torch.empty(2**60))

    return AfterForward(run_out)


@pytest.fixture
def four_steps(llama):
    data = jsonl("a.jsonl", documents([9, 20, 14, 5, 17, 11] * 8))
    flags = ("--steps", 4, "--step-tokens", 120, "--max-length", 24, "--optimizer", "momentum", "--lr", 0.1, *FP32)
    return ["train", "--model", llama, "--data", data, *flags]


def change(llama, out):
    return flat(load(f"{out}/model").parameters()) - flat(load(llama).parameters())


@pytest.mark.parametrize(("step", "flags"), [(3, ()), (1, ("--stream",)), (3, ("--stream",))])
def test_a_step_that_runs_out_of_memory_is_run_again_in_smaller_micro_batches(llama, four_steps, step, flags, caplog):
    trainer_of(*four_steps, *flags, "--out", "whole").fit()
    trainer_of(*four_steps, *flags, "--out", "run", callbacks=[short_of_memory(step, 40)]).fit()
    assert f"memory ran out after step {step - 1}. The run goes on with --micro-tokens 30." in caplog.text
    assert column("tokens") == column("tokens", "whole")
    assert relative(change(llama, "run"), change(llama, "whole")) < 1e-5
    assert '"micro_tokens": 30' in Path("run/checkpoints/step-4/checkpoint.json").read_text()


def test_where_no_micro_batch_fits_the_last_step_is_saved(llama, four_steps):
    trainer_of(*four_steps, "--out", "whole").fit()
    with pytest.raises(UserError, match=r"out of memory. Lower .*--max-length.* from the checkpoint of step 2\."):
        trainer_of(*four_steps, "--out", "run", callbacks=[short_of_memory(3, 0)]).fit()
    assert saved() == [2]
    trainer_of(*four_steps, "--out", "run").fit()
    assert change(llama, "run").equal(change(llama, "whole"))


def test_an_evaluation_that_runs_out_of_memory_is_run_again(four_steps, monkeypatch):
    flags = (*four_steps, "--eval-data", "a.jsonl")
    expected = trainer_of(*flags, "--out", "whole").fit().evaluations
    forward = PackedModel.forward

    def limited(packed, batch, *others):
        is_too_large = not torch.is_grad_enabled() and len(batch.input_ids) > 400
        return torch.empty(2**60) if is_too_large else forward(packed, batch, *others)

    monkeypatch.setattr(PackedModel, "forward", limited)
    found = trainer_of(*flags, "--out", "run").fit().evaluations
    assert [each["loss"] for each in found] == pytest.approx([each["loss"] for each in expected], rel=1e-5)


def test_idle_gpus_are_pointed_out(cli, command, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr("sys.argv", ["padless", "train", "--data", "my notes"])
    cli(*command)
    assert "torchrun --standalone --nproc-per-node 4 -m padless train --data 'my notes'" in caplog.text
