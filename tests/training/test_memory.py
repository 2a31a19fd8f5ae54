import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama.modeling_llama import LlamaMLP

from padless import Callback
from padless.distributed import alarm
from padless.errors import UserError
from padless.files.folders import Folder
from padless.models.devices import choose_precision
from padless.models.layers import checkpoint_activations
from padless.models.packed import PackedModel
from padless.optim.registry import OPTIMIZERS
from padless.optim.updater import Updater
from padless.training import memory, model_setup
from padless.training.memory_note import MemoryNote
from tests import processes
from tests.faults import AfterForward, add_callback
from tests.runs import FP32, broken_off, column, saved, trainer_of
from tests.support import (
    documents,
    flat,
    gradient,
    jsonl,
    load,
    relative,
    save_model,
    stock_tokenizer,
    tiny_config,
    tiny_model,
    train,
)


@pytest.fixture
def command(llama):
    return ["train", "--model", llama, "--data", jsonl("a.jsonl", documents([200] * 9)), "--out", "run", "--steps", 1]


LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False}
LLAMA_3 |= {"max_position_embeddings": 8192}
SIZES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80},
}


def llama_3(size):
    """Return a folder with that model's config alone."""
    tiny_config(**LLAMA_3, **SIZES[size]).save_pretrained(size)
    return size


@pytest.mark.slow
def test_a_model_that_cannot_fit_is_refused_before_it_is_loaded(cli, command, monkeypatch):
    stock_tokenizer().save_pretrained(llama_3("70B"))
    monkeypatch.setattr(model_setup, "load_model", None)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 80 * 10**9)
    message = cli.fails(*command, "--model", "70B", "--precision", "bf16")
    assert "70.55 billion weights need 1128.9 GB" in message
    assert "pass --lora-rank 16 --frozen-dtype 4bit, or shard it over 32 such devices" in message


def test_inspect_estimates_from_a_config_alone_and_names_what_fits(cli):
    inspect = ("inspect", "--model", llama_3("8B"), "--device-memory", "80GB")
    report = cli.json(*inspect, "--devices", 8)["memory"]
    whole = report["layouts"][0]
    sharded = next(layout for layout in report["layouts"] if layout["flags"] == report["fits"])
    weights = 8_030_261_248  # As published.
    assert [whole[part] for part in ("weights", "gradients", "optimizer")] == [4 * weights, 4 * weights, 8 * weights]
    assert (report["fits"][0], sharded["optimizer"]) == ("--shard", weights)
    assert "To make it fit, pass --lora-rank 16, or shard it over 4 such devices" in cli(*inspect)


def test_the_estimate_for_llama_3_8b_is_within_15_percent_of_what_torchtitan_took(cli):
    layout = ("--devices", 4, "--shard", "--context-parallel", 2, "--activation-checkpointing", "--max-length", 8192)
    report = cli.json("inspect", "--model", llama_3("8B"), "--device-memory", "96GiB", *layout)["memory"]
    logged = 44.84 * 2**30  # In the description of pytorch/torchtitan's pull request 1884.
    assert report["layouts"][0]["total"] == pytest.approx(logged, rel=0.15)


def test_inspect_advises_a_size_of_context_parallelism_that_divides_the_heads(cli):
    tiny_config(**LLAMA_3 | {"max_position_embeddings": 2**17}, **SIZES["8B"]).save_pretrained("8B")
    inspect = ("inspect", "--model", "8B", "--max-length", 2**17, "--device-memory", "80GB", "--devices", 24)
    assert "pass --context-parallel 4" in cli(*inspect)  # 3 ranks would have the memory.
    assert cli.json(*inspect, "--context-parallel", 4)["memory"]["fits"]
    assert "does not divide the 32 attention heads" in cli.fails(*inspect, "--context-parallel", 3)
    assert "does not divide the 24 ranks" in cli.fails(*inspect, "--context-parallel", 16)


def test_inspect_takes_the_lengths_from_any_data(cli, llama):
    inspect = ("inspect", "--model", llama, "--data", jsonl("a.jsonl", [{"input_ids": [1] * 77}]))
    assert "micro-batches of 77 tokens" in cli(*inspect, "--device-memory", "24GiB")
    assert "Give a size such as 80GB" in cli.fails(*inspect, "--device-memory", "80")
    assert "Add --device-memory" in cli.fails(*inspect, "--devices", 8)


def test_bf16_is_refused_on_a_card_that_lacks_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    with pytest.raises(UserError, match=r"--precision is bf16, which Tesla T4 lacks.* --precision fp16"):
        choose_precision("bf16", torch.device("cuda"))
    assert choose_precision("fp16", torch.device("cuda")) == "fp16"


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


@pytest.fixture
def deep(cli):
    """The command for a model whose activations outweigh it, and the bytes that each way to checkpoint them takes."""
    options = ["--model", save_model("deep", num_hidden_layers=8), "--data", jsonl("a.jsonl", documents([200] * 2))]
    options += ["--precision", "fp32", "--step-tokens", 256]
    layouts = cli.json("inspect", *options, "--micro-tokens", 1, "--device-memory", "1GB")["memory"]["layouts"]
    needs = dict(zip((None, "selective", "full"), (layout["total"] for layout in layouts), strict=True))
    return ["train", *options, "--device", "cpu", "--out", "run", "--steps", 2], needs


@pytest.mark.parametrize("mode", ["selective", "full"])
def test_activations_are_checkpointed_as_far_as_memory_needs_and_a_resumed_run_keeps_that(
    cli, deep, mode, monkeypatch, caplog
):
    command, needs = deep
    with monkeypatch.context() as patch, caplog.at_level("INFO", "padless"):
        patch.setattr(memory, "free_bytes", lambda device: int(1.2 * needs[mode]))
        broken_off(*command, after=1)
    assert f"To save memory, {mode} activation checkpointing is on" in caplog.text
    assert f"{mode} activation checkpointing" in cli(*command)


def test_checkpointing_that_is_turned_off_stays_off_and_the_refusal_names_it(cli, deep, monkeypatch):
    command, needs = deep
    monkeypatch.setattr(memory, "free_bytes", lambda device: int(1.2 * needs["full"]))
    Path("old.yaml").write_text("activation_checkpointing: false")
    assert "pass --activation-checkpointing" in cli.fails(*command, "--no-activation-checkpointing")
    assert "pass --activation-checkpointing" in cli.fails(*command, "old.yaml")
    assert not Path("run").exists()
    assert "full activation checkpointing" in cli(*command, "--activation-checkpointing", "old.yaml")


class CountProducts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.count += operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        return operator(*arguments, **keywords or {})


def gradient_and_products(kind, mode):
    model = tiny_model(kind).train()
    if mode:
        checkpoint_activations(model, mode)
    ids = torch.arange(9)[None]
    torch.manual_seed(0)  # GPT-2 has dropout.
    with CountProducts() as products:
        model(ids, labels=ids, use_cache=False).loss.backward()
    return gradient(model), products.count


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_selective_checkpointing_repeats_no_product_and_gives_the_same_gradient(kind):
    (expected, once), (found, selective), (_, full) = (
        gradient_and_products(kind, mode) for mode in (None, "selective", "full")
    )
    assert relative(found, expected) < 1e-6
    assert selective == once < full


def test_a_model_that_overwrites_a_product_is_checkpointed_fully_and_says_so(cli, command, monkeypatch, caplog):
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, states: mlp.down_proj(mlp.up_proj(states).mul_(2)))
    assert "full activation checkpointing" in cli(*command, "--activation-checkpointing-mode", "selective")
    assert "overwrites what selective activation checkpointing keeps" in caplog.text
    # The control: torch itself lets it pass, with another gradient.
    assert relative(gradient_and_products("llama", "selective")[0], gradient_and_products("llama", None)[0]) > 1e-3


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


def needs_checkpointing(monkeypatch, from_step):
    """Unless it is checkpointed, a model in training runs out of memory: in a trial pass too, if `from_step` is 0."""
    forward = PackedModel.forward
    start_step = Updater.start_step
    steps = [0]

    def note_step(updater, step, *others):
        steps.append(step)
        start_step(updater, step, *others)

    def limited(packed, *arguments):
        sums = forward(packed, *arguments)
        if packed.training and steps[-1] >= from_step and not packed.model.model.layers[0].gradient_checkpointing:
            torch.empty(2**60)
        return sums

    monkeypatch.setattr(Updater, "start_step", note_step)
    monkeypatch.setattr(PackedModel, "forward", limited)


@pytest.mark.parametrize(("step", "said"), [(0, "A trial pass needed more"), (3, "on with --activation-checkpointing")])
def test_checkpointing_is_turned_on_when_the_smallest_micro_batch_runs_out(
    cli, llama, four_steps, step, said, monkeypatch, caplog
):
    trainer_of(*four_steps, "--out", "whole").fit()
    needs_checkpointing(monkeypatch, step)
    with caplog.at_level("INFO", "padless"):
        broken_off(*four_steps, "--out", "run", after=3)
    assert said in caplog.text
    assert "full activation checkpointing" in cli(*four_steps, "--out", "run")
    assert relative(change(llama, "run"), change(llama, "whole")) < 1e-5
    assert "pass --activation-checkpointing" in cli.fails(*four_steps, "--out", "off", "--no-activation-checkpointing")


def test_checkpointing_is_turned_on_when_the_trial_measures_more_than_the_estimate(cli, deep, monkeypatch, caplog):
    command, needs = deep
    free = iter([needs[None] * 2])  # For the estimate. The trial then finds less.
    monkeypatch.setattr(memory, "free_bytes", lambda device: next(free, kept_bytes("deep", 100) // 2))
    with caplog.at_level("INFO", "padless"):
        assert "full activation checkpointing" in cli(*command)
    assert "A trial pass needed more" in caplog.text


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


class RunsOut(Callback):
    """On these ranks, in the middle of the first layer's pass `forward`, `backward` or `evaluation`, from a step on."""

    def __init__(self, way, ranks=(1,), step=3):
        self.way = way
        self.ranks = ranks
        self.step = step

    def on_train_begin(self, trainer):
        def run_out(mlp, _inputs, output):
            is_due = trainer.rank in self.ranks and trainer.run.updater.step >= self.step
            if not is_due or mlp.training == (self.way == "evaluation"):
                return
            if self.way == "backward":
                output.register_hook(lambda gradient: torch.empty(2**60))
            else:
                torch.empty(2**60)

        trainer.run.model.hf_model.model.layers[0].mlp.register_forward_hook(run_out)


LAYOUTS = {
    "shards": ("--shard", "--optimizer", "adamw", "--eps", 1e-4, "--lr", 0.01, "--smoothing", 0.5),
    "context": ("--context-parallel", 2, "--stream"),
    "copies": (),  # A step has one micro-batch, and so only the last backward pass.
}
LAYOUTS["shards"] += ("--eval-data", "held-out.jsonl", "--eval-every", 2)
PARTINGS = [
    ("shards", RunsOut("forward")),
    ("shards", RunsOut("backward", ranks=(0, 1))),
    ("shards", RunsOut("evaluation", step=2)),
    ("context", RunsOut("backward", ranks=(0,))),
    ("copies", RunsOut("backward")),
]
RESUMED = {"shards-forward": "shards", "shards-backward": "shards", "trial": "copies", "step": "copies"}  # And as whom.


def stored(out):
    """Return the bytes of each tensor in each file of the checkpoint of step 2."""
    files = Path(out, "checkpoints/step-2").glob("*.safetensors")
    return {(file.name, key): value.numpy().tobytes() for file in files for key, value in load_file(file).items()}


def run_out_in_every_layout(command, rank):
    os.environ["GLOO_SOCKET_IFNAME"] += "," + os.environ["GLOO_SOCKET_IFNAME"]  # As with two network cards.
    alarm.POLL_SECONDS = 0.02
    for layout, flags in LAYOUTS.items():
        trainer_of(*command, *flags, "--out", layout, "--keep-every", 2).fit()
    for layout, runs_out in PARTINGS:
        out = f"{layout}-{runs_out.way}"
        same_command = (*command, *LAYOUTS[layout], "--out", out)
        with pytest.raises(UserError, match=r"rank \d is out of memory.* checkpoint of step 2\.") as raised:
            trainer_of(*same_command, callbacks=[runs_out]).fit()
        assert any(f"rank {failed} " in str(raised.value) for failed in runs_out.ranks)
        assert stored(out) == stored(layout) != {}, out
        if out in RESUMED:
            trainer_of(*same_command).fit()
            taken = json.loads(Path(out, "checkpoints/step-4/checkpoint.json").read_text())["machine"]["micro_tokens"]
            assert f"the next start takes --micro-tokens {taken}." in str(raised.value)

    # A trial pass, and then a step, that only checkpointing makes fit.
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            needs_checkpointing(patch, from_step=0)
        for out, flags in (("trial", ()), ("step", ("--micro-tokens", 8))):
            with pytest.raises(UserError, match="the next start takes --activation-checkpointing"):
                trainer_of(*command, "--shard", *flags, "--out", out).fit()
            trainer_of(*command, "--shard", *flags, "--out", out).fit()


@pytest.mark.slow
def test_ranks_that_wait_for_one_without_memory_save_the_last_step_and_resume_with_less(llama, four_steps):
    jsonl("held-out.jsonl", documents([7, 3, 8]))
    before = partial(run_out_in_every_layout, four_steps)
    finished = (*four_steps, "--out", "copies")
    processes.start(*finished, ranks=2, before=before).wait(seconds=400)
    for out, layout in RESUMED.items():
        assert column("tokens", out) == column("tokens", layout)
        assert relative(change(llama, out), change(llama, layout)) < 1e-5


def short_of_memory_going_forward(rank):
    def run_out(step, batch, _sums):
        if rank == 1 and step >= 3 and len(batch.input_ids) > 40:
            torch.empty(2**60)

    add_callback(AfterForward(run_out))


@pytest.mark.slow
def test_copies_run_the_step_again_when_one_runs_out_of_memory(llama, four_steps):
    trainer_of(*four_steps, "--out", "whole").fit()
    printed = processes.run(*four_steps, "--out", "run", ranks=2, before=short_of_memory_going_forward)
    assert "after step 2. The run goes on with --micro-tokens 40" in printed
    assert relative(change(llama, "run"), change(llama, "whole")) < 1e-5


def test_a_note_of_memory_holds_only_for_its_layout_and_for_sizes_that_may_fail():
    folder = Folder(Path(), ".")
    note = MemoryNote(folder, {"layout": ["cpu", 2]})
    note.leave(50, "selective")
    assert [note.micro_tokens(size, is_measured=False) for size in (200, 100, 90, 10)] == [50, 50, 90, 10]
    assert note.micro_tokens(90, is_measured=True) == 50
    assert note.checkpointing(None) is None
    note.leave(50, "full")
    assert note.checkpointing("selective") == "full"
    elsewhere = MemoryNote(folder, {"layout": ["cpu", 4]})
    assert (elsewhere.micro_tokens(100, is_measured=True), elsewhere.checkpointing(None)) == (100, None)
    for damaged in (b"", b"{", b"[]", b'{"micro_tokens": "x"}'):
        folder.write("out-of-memory.json", damaged)
        assert (note.micro_tokens(100, is_measured=True), note.checkpointing(None)) == (100, None)


def test_shard_size_in_one_process_is_said_to_do_nothing(cli, command, caplog):
    cli(*command, "--shard-size", 1)
    assert "--shard does nothing in one process" in caplog.text


def test_a_remedy_that_needs_sharding_names_it(cli):
    inspect = ("inspect", "--devices", 8, "--device-memory", "80GB", "--model")
    remedies = cli.json(*inspect, llama_3("70B"))["memory"]["remedies"]
    assert "pass --shard and also pass --lora-rank 16" in remedies
    assert "pass --lora-rank 16" not in remedies
    assert "--shard" in cli.json(*inspect, llama_3("8B"), "--optimizer-dtype", "8bit")["memory"]["fits"]
    assert "Add --device-memory" in cli.fails("inspect", "--model", "8B", "--devices", 8)


class NoteState(Callback):
    def on_train_end(self, trainer):
        states = trainer.run.updater.optimizer.state.values()
        self.bytes = sum(tensor.nbytes for state in states for tensor in state.values() if tensor.ndim)


@pytest.mark.parametrize(
    "flags",
    [
        *(("--optimizer", name) for name in OPTIMIZERS),
        ("--optimizer", "muon", "--lora-rank", 2),
        ("--optimizer-dtype", "8bit"),
    ],
)
def test_the_estimate_of_the_optimizers_state_is_its_real_size(cli, flags):
    if "8bit" in flags:
        pytest.importorskip("bitsandbytes")
    model = save_model("start", hidden_size=64, intermediate_size=150, tie_word_embeddings=False)
    options = ("--model", model, "--data", jsonl("a.jsonl", documents([9, 5])), "--steps", 1, *flags)
    real = NoteState()
    trainer_of("train", *options, *FP32, "--out", "run", callbacks=[real]).fit()
    layout, *_ = cli.json("inspect", *options, "--device-memory", "1GB")["memory"]["layouts"]
    assert layout["optimizer"] == real.bytes


def test_idle_gpus_are_pointed_out(cli, command, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr("sys.argv", ["padless", "train", "--data", "my notes"])
    cli(*command)
    assert "torchrun --standalone --nproc-per-node 4 -m padless train --data 'my notes'" in caplog.text
