from pathlib import Path

import pytest
import torch

from padless.models.packed import PackedModel
from padless.training import memory, model_setup
from tests.support import documents, jsonl, load, save_model, stock_tokenizer, tiny_config, train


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


def test_idle_gpus_are_pointed_out(cli, command, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr("sys.argv", ["padless", "train", "--data", "my notes"])
    cli(*command)
    assert "torchrun --standalone --nproc-per-node 4 -m padless train --data 'my notes'" in caplog.text
