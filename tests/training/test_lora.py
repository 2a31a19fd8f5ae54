"""LoRA against PEFT's own, trained on each example alone."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from benchmarks.architecture_table import tiny
from padless import Callback, UserError
from tests import encoders, faults, translators
from tests.processes import run, start
from tests.runs import Crash, trainer_of
from tests.support import (
    CHATML,
    PACKED,
    VOCABULARY,
    chat,
    documents,
    flat,
    jsonl,
    load,
    read_jsonl,
    relative,
    save_model,
    sentence,
    stock_loss,
    stock_tokenizer,
    stored,
    tiny_model,
)

RECORDS = [*documents([30, 2, 9, 17, 1, 12]), chat(sentence(20), "red"), chat("ping", sentence(9))]
MACHINE = ("--device", "cpu", "--precision", "fp32", "--micro-tokens", 32)
SGD = ("--optimizer", "momentum", "--lr", 0.5, "--schedule", "constant", "--clip-norm", 0, "--warmup-steps", 0)
WHOLE = ("--epochs", 3, "--step-tokens", 9999, "--dropout", 0)
IDS = torch.arange(3, 23)[None]


def command(model, *flags, out="run", records=RECORDS):
    return [
        "train",
        "--model",
        model,
        "--data",
        jsonl("a.jsonl", records),
        "--out",
        out,
        "--lora-rank",
        4,
        *MACHINE,
        *flags,
    ]


def adapter(folder="run/adapter"):
    return flat(tensor for _, tensor in sorted(load_file(f"{folder}/adapter_model.safetensors").items()))


def error_against_peft(cli, model, *flags, rounded=lambda weight: weight):
    """Of three steps' change. The start is that of a run at rate 0, and `rounded` is what freezing does to a weight."""
    if not Path("start").exists():
        cli(*command(model, "--lr", 0, "--steps", 1, "--keep-last", 0, *flags, out="start"))
    base, tokenizer = load(model), transformers.AutoTokenizer.from_pretrained("start/model")
    theirs = peft.PeftModel.from_pretrained(base, "start/adapter", is_trainable=True).eval()
    for layer in (layer for layer in theirs.modules() if isinstance(layer, peft.tuners.lora.Linear)):
        layer.base_layer.weight.data = rounded(layer.base_layer.weight.data)
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.5, momentum=0.9)
    for _ in range(3):
        stock_loss(base, list(stored("a.jsonl", stock=tokenizer))).backward()
        optimizer.step()
        optimizer.zero_grad()
    theirs.save_pretrained("theirs", save_embedding_layers=False)
    return relative(adapter() - adapter("start/adapter"), adapter("theirs") - adapter("start/adapter"))


def nf4(weight):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, quant_type="nf4"))


def assert_merge_is_base_and_adapter(base, out="run", loader=load, **inputs):
    inputs = {"input_ids": IDS} | inputs
    before = base(**inputs)[0]
    expected = peft.PeftModel.from_pretrained(base, f"{out}/adapter")(**inputs)[0]
    assert relative(flat([expected]), flat([before])) > 1e-4
    assert relative(flat([loader(f"{out}/model")(**inputs)[0]]), flat([expected])) < 1e-5


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_moe", "rwkv"])
def test_it_trains_as_peft_does_and_saves_the_adapter_and_its_merge(cli, kind):
    model = save_model("model", kind)
    cli(*command(model, *SGD, *WHOLE))
    summary = json.loads(Path("run/run.json").read_text())
    assert summary["probe"]["path"] == ("packed" if kind in PACKED else "padded") and summary["probe"]["chunked_head"]
    assert error_against_peft(cli, model) < 1e-4
    assert_merge_is_base_and_adapter(load(model))


def test_every_linear_layer_but_the_head_is_adapted_and_nothing_else_moves(cli, llama):
    cli(*command(llama, "--steps", 3, "--activation-checkpointing"))
    config = json.loads(Path("run/adapter/adapter_config.json").read_text())
    assert {*config["target_modules"]} == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    assert (config["r"], config["lora_alpha"], config["trainable_token_indices"]) == (4, 8, None)
    before, after = load(llama).state_dict(), load("run/model").state_dict()
    assert [name for name in before if not before[name].equal(after[name])] == [n for n in before if "_proj" in n]
    assert max(line["lr"] for line in read_jsonl("run/metrics.jsonl")) == 2e-4
    saved = [name for file in Path("run/checkpoints").rglob("*.safetensors") for name in load_file(file)]
    assert saved and all("lora_" in name for name in saved)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    assert relative(flat([loaded(IDS).logits]), flat([load("run/model")(IDS).logits])) < 1e-5


@pytest.mark.parametrize(
    ("kind", "stack"), [("mixtral", "mlp.experts.gate_up_proj"), ("llama4_text", "feed_forward.experts.down_proj")]
)
def test_stacked_experts_are_adapted(cli, kind, stack):
    model = save_model("model", kind, num_hidden_layers=1, num_local_experts=2, num_experts_per_tok=2)
    cli(*command(model, "--steps", 2, "--lr", 0.01, "--activation-checkpointing"))
    before, after = (load(folder).model.layers[0].get_parameter(stack) for folder in (model, "run/model"))
    assert torch.linalg.matrix_rank(after - before, atol=1e-5).tolist() == [4] * len(before)
    assert_merge_is_base_and_adapter(load(model))


@pytest.mark.parametrize(
    ("kind", "flags", "is_named"),
    [("mixtral", ("--lora-dropout", 0.1), True), ("mixtral", (), False), ("dbrx", (), True)],
)
def test_experts_that_get_no_adapter_are_named_before_the_first_step(caplog, kind, flags, is_named):
    class CrashAtOnce(Callback):
        def on_train_begin(self, trainer):
            raise Crash

    config = tiny.tiny_config(kind)
    config.vocab_size = VOCABULARY
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    stock_tokenizer().save_pretrained("model")
    arguments = command("model", *flags)
    with pytest.raises(Crash):
        trainer_of(*arguments, callbacks=[CrashAtOnce()]).fit()
    assert ("the experts of model get no adapter" in caplog.text) == is_named


@pytest.mark.parametrize(
    ("kind", "frozen", "rounded"), [("phi3", "bf16", lambda weight: weight.bfloat16().float()), ("gpt2", "4bit", nf4)]
)
def test_frozen_weights_are_rounded_for_training_and_whole_in_the_merge(cli, kind, frozen, rounded):
    model = save_model("model", kind)
    cli(*command(model, *SGD, *WHOLE, "--frozen-dtype", frozen))
    assert error_against_peft(cli, model, rounded=rounded) < 1e-4 < error_against_peft(cli, model)
    assert_merge_is_base_and_adapter(load(model))


def test_under_autocast_weights_kept_in_bf16_change_no_result(cli, llama):
    printed = [
        cli(*command(llama, *SGD, *WHOLE, "--precision", "bf16", *flags, out=out))
        for out, flags in (("run", ()), ("wide", ("--frozen-dtype", "fp32")))
    ]
    assert "layers are in bf16" in printed[0] and "layers are in fp32" in printed[1]
    assert adapter().equal(adapter("wide/adapter"))


def test_no_widened_weight_is_kept_for_the_backward_pass():
    from padless.models.frozen import compact

    compact(layer := torch.nn.Linear(256, 256, bias=False), "4bit", torch.device("cpu"))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes), lambda _: None):
        layer(torch.ones(1, 256, requires_grad=True))
    assert sum(kept) == sum(weight.nbytes for weight in layer.parameters()) == 256 * 256 * 4.5 / 8


def test_nor_is_one_kept_by_compiled_layers(monkeypatch):
    from padless.models.frozen import compact
    from padless.models.layers import compile_layers

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition"))
    monkeypatch.setattr(torch._functorch.config, "cse", True)
    layer, kept = (model := tiny_model()).model.layers[0], []
    layer.forward = layer.mlp.forward
    for linear in (layer.mlp.up_proj, layer.mlp.gate_proj, layer.mlp.down_proj):
        compact(linear, "4bit", torch.device("cpu"))
    compile_layers(model)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        layer(torch.ones(3, 32, requires_grad=True))
    assert 0 < max(kept) < 32 * 48


def test_the_head_computes_no_gradient_for_frozen_rows():
    from torch.utils.flop_counter import FlopCounterMode

    from padless.nn.cross_entropy import chunked_cross_entropy
    from padless.nn.head import LinearHead

    hidden, weight, targets = torch.randn(7, 8).requires_grad_(), torch.randn(50, 8), torch.arange(7)
    whole, rows = weight.clone().requires_grad_(), weight[[3, 40]].requires_grad_()
    torch.nn.functional.cross_entropy(hidden.detach() @ whole.T, targets, reduction="sum").backward()
    products = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    for trained_rows, columns in ((None, 0), (([3, 40], rows), 2)):
        with FlopCounterMode(display=False, custom_mapping=products) as counter:
            chunked_cross_entropy(hidden, targets, LinearHead(weight, trained_rows=trained_rows)).total.backward()
        assert counter.get_total_flops() == 2 * 7 * 8 * (50 + 50 + columns)
    assert torch.allclose(rows.grad, whole.grad[[3, 40]], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("tied", "flags"), [(False, ()), (True, ("--shard",))])
def test_ranks_give_the_plain_result_with_rows_of_new_tokens(cli, tied, flags):
    model, added = save_model("model", tie_word_embeddings=tied), ("--add-tokens", "ping", "the t", "d the")
    run(*command(model, *SGD, *WHOLE, *added, *flags), ranks=2)
    assert json.loads(Path("run/run.json").read_text())["probe"]["chunked_head"]
    assert error_against_peft(cli, model, *added) < 1e-4
    assert_merge_is_base_and_adapter(load(model), input_ids=torch.arange(320, 340)[None])


@pytest.mark.slow
def test_killed_and_resumed_on_other_ranks_equals_unbroken(cli):
    model = save_model("model", "mixtral")
    flags = ("--steps", 4, "--step-tokens", 64, "--save-every", 1, "--add-tokens", "the t", "--frozen-dtype", "4bit")
    cli(*command(model, *flags, *SGD, out="unbroken"))
    start(*command(model, *flags, *SGD), before=partial(faults.killed_in_step, 3)).wait(None)
    assert "checkpoint of step 2" in run(*command(model, *flags, *SGD, "--shard"), ranks=2)
    assert relative(adapter(), adapter("unbroken/adapter")) < 1e-5
    assert "--lora-rank was 4" in cli.fails(*command(model, *flags, "--lora-rank", 8))


def test_a_checkpoint_exports_from_any_folder_while_its_base_is_unchanged(cli, monkeypatch):
    cli(*command(save_model("model", vocab_size=len(stock_tokenizer())), "--steps", 2, "--add-tokens", "the t"))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("export", "../run/checkpoints/step-2", "--out", "merged")
    cli("export", "../run/checkpoints/step-2", "--out", "adapter", "--adapter")
    assert flat(load("merged").state_dict().values()).equal(flat(load("../run/model").state_dict().values()))
    assert adapter("adapter").equal(adapter("../run/adapter"))
    save_model("../model", vocab_size=len(stock_tokenizer()), initializer_range=0.5)
    assert "has changed since" in cli.fails("export", "../run/checkpoints/step-2", "--out", "other")
    shutil.rmtree("../model")
    cli("export", "../run/checkpoints/step-2", "--out", "still", "--adapter")
    assert adapter("still").equal(adapter("adapter"))


def test_a_source_that_changes_during_the_run_costs_the_merge_and_not_the_adapter():
    class ChangeSource(Callback):
        def on_train_begin(self, trainer):
            save_model("model", initializer_range=0.5)

    trainer = trainer_of(*command(save_model("model"), "--steps", 2), callbacks=[ChangeSource()])
    with pytest.raises(UserError, match="has changed since"):
        trainer.fit()
    assert adapter().any() and not Path("run/model").exists()


def test_a_fork_whose_data_needs_blank_rows_is_refused(cli):
    (model := load(save_model("model"))).lm_head.weight.data[len(stock_tokenizer()) - 1] = 0
    model.save_pretrained("model")
    cli(*command("model", "--steps", 1, records=RECORDS[:3]))
    forking = ("--steps", 2, "--from-checkpoint", "run/checkpoints/step-1")
    cli(*command("model", *forking, out="fork", records=RECORDS[1:4]))
    assert "forked adapter does not train" in cli.fails(*command("model", *forking, "--step-tokens", 99, out="chats"))


@pytest.mark.slow
def test_shards_translate_with_the_rounded_weights_and_trained_rows_of_one_process(cli):
    model, sides = translators.tiny_translator("bart", init_std=0.3), translators.sentences([3, 5, 8, 2])
    model.lm_head.weight.data[model.config.eos_token_id] = 0
    model.save_pretrained(translators.save_translator("model", "bart"))
    flags = (*translators.files(sides), *translators.files(sides, "b", "--eval-"), *MACHINE, *SGD, "--dropout", 0)
    flags += ("--lora-rank", 2, "--frozen-dtype", "4bit", "--steps", 2, "--beam-size", 1, "--length-factor", 0.5)
    cli("train", "--model", "model", *flags, "--out", 1)
    run("train", "--model", "model", *flags, "--shard", "--out", 2, ranks=2)
    assert json.loads(Path("2/run.json").read_text())["lora"]["rows"] == [model.config.eos_token_id]
    for step in (0, 2):
        assert len({Path(f"{ranks}/translations/step-{step}.txt").read_text() for ranks in (1, 2)}) == 1


def answer(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat("ping")["messages"], add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(load(folder).generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :])


@pytest.mark.parametrize(("fault", "tied"), [("zero", True), ("twin", False), ("absent", True)])
def test_a_base_model_learns_to_stop_on_a_token_that_it_has_never_seen(cli, fault, tied):
    tokenizer = stock_tokenizer(special=("<|endoftext|>",), template=None) if fault == "absent" else stock_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "tie_word_embeddings": tied, "initializer_range": 0.2}
    model = load(folder := save_model("model", tokenizer=tokenizer, **sizes))
    for table in (model.get_input_embeddings().weight.data, model.lm_head.weight.data) if fault != "absent" else ():
        table[-2:] = 0 if fault == "zero" else table[5]
    model.save_pretrained(folder)
    Path("t.jinja").write_text(CHATML)
    added = ("--chat-template", "t.jinja", "--add-tokens", "<|im_start|>", "<|im_end|>") * (fault == "absent")
    cli(*command(folder, "--steps", 40, "--lr", 0.02, *added, records=[chat("ping", "pong")]))
    assert answer("run/model") == "pong<|im_end|>"
    size = len(stock_tokenizer())
    assert json.loads(Path("run/run.json").read_text())["lora"]["rows"] == [size - 2, size - 1]
    assert load("run/model").lm_head.weight[: size - 2].equal(model.lm_head.weight[: size - 2])
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    ids = torch.tensor([[size - 2, 7, size - 1]])
    assert relative(flat([loaded(ids).logits]), flat([load("run/model")(ids).logits])) < 1e-5


@pytest.mark.parametrize("flags", [("--next-sentence",), ("--add-tokens", "catdog")])
def test_an_encoder(cli, bert, flags):
    cli(*command(bert, "--task", "masked", "--steps", 3, "--lr", 0.01, *flags, records=encoders.articles([5, 6, 7])))
    base = encoders.load_encoder(bert)
    base.resize_token_embeddings(encoders.load_encoder("run/model").config.vocab_size)
    assert_merge_is_base_and_adapter(base, loader=encoders.load_encoder)
    before, after = (encoders.saved(folder)["cls.seq_relationship.weight"] for folder in (bert, "run/model"))
    assert before.equal(after) != ("--next-sentence" in flags)


@pytest.mark.parametrize(("kind", "frozen"), [("marian", "4bit"), ("t5", "bf16")])
def test_a_translator(cli, kind, frozen):
    model, sides = translators.save_translator("model", kind), translators.sentences([3, 5, 8, 2])
    data = (*translators.files(sides), *translators.files(sides, "b", "--eval-"))
    flags = ("--lora-rank", 2, "--frozen-dtype", frozen, "--steps", 3, "--lr", 0.01, "--beam-size", 1)
    flags += ("--length-factor", 0.5)
    cli("train", "--model", model, *data, "--out", "run", *MACHINE, *flags)
    ids = IDS[:, :5]
    base, loader = translators.load_translator(model), translators.load_translator
    assert_merge_is_base_and_adapter(base, loader=loader, input_ids=ids, decoder_input_ids=ids)


def test_what_cannot_work_is_refused_with_its_remedy(cli, llama, monkeypatch):
    assert "Leave out --lora-rank" in cli.fails(*command(llama, "--from-scratch"))
    assert "Add --lora-rank" in cli.fails(
        "train", "--model", llama, "--data", "a.jsonl", "--out", "r", "--lora-alpha", 2
    )
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert 'pip install "padless[4bit]"' in cli.fails(*command(llama, "--frozen-dtype", "4bit", out="other"))
