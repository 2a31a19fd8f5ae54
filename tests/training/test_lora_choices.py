"""What gets an adapter and what is trained whole, narrow experts, and sources in 4 bits: against PEFT's own."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

from padless import UserError
from padless.config.options import LoraOptions
from padless.models.adapters import LoraSpec, adapt, freeze
from padless.models.devices import HOST
from padless.models.kernels import no_hub_kernels
from padless.models.lora_targets import chosen_settings
from tests.encoders import tiny_encoder
from tests.runs import column
from tests.support import flat, load, relative, save_model, stock_tokenizer, tiny_model
from tests.training.test_lora import (
    IDS,
    MACHINE,
    SGD,
    WHOLE,
    assert_merge_is_base_and_adapter,
    command,
    error_against_peft,
    nf4,
)
from tests.translators import files, plain_loss, save_translator, sentences, tiny_translator


def changed(source, out="run"):
    """The last names of the modules whose weights have moved."""
    before = load(source).state_dict()
    after = load(f"{out}/model").state_dict()
    return {name.split(".")[-2] for name in before if not before[name].equal(after[name])}


def test_chosen_layers_whole_modules_and_rank_stabilized_scaling_train_as_in_peft(cli):
    model = save_model("model", tie_word_embeddings=True)
    flags = (
        "--lora-targets",
        "q_proj",
        "layers.1.mlp",
        "--modules-to-save",
        "lm_head",
        "norm",
        "down_proj",
        "--rslora",
    )
    cli(*command(model, *SGD, *WHOLE, *flags))
    assert changed(model) == {"q_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head", "norm"}
    assert load("run/model").model.layers[0].mlp.up_proj.weight.equal(load(model).model.layers[0].mlp.up_proj.weight)
    assert json.loads(Path("run/model/config.json").read_text())["tie_word_embeddings"]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    assert adapted.model.model.layers[0].self_attn.q_proj.scaling == {"default": 8 / 4**0.5}
    assert error_against_peft(cli, model, *flags) < 1e-4
    assert_merge_is_base_and_adapter(load(model))
    cli("export", "run/checkpoints/step-3", "--out", "again/model")
    assert flat(load("again/model").parameters()).equal(flat(load("run/model").parameters()))
    assert "is for a new adapter" in cli.fails(*command("run/adapter", "--rslora", out="further"))
    cli(*command("run/adapter", "--lr", 0, "--steps", 1, out="further"))
    assert flat(load("further/model").parameters()).equal(flat(load("run/model").parameters()))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--lora-targets", "q_proj", "query"), "--lora-targets query: names no layer"),
        (("--lora-targets", "experts", "--lora-dropout", 0.1), "no --lora-dropout for stacked experts"),
        (("--modules-to-save", "lm_haed"), "lm_head"),
        (("--modules-to-save", "layers"), "is a collection of layers"),
        (("--modules-to-save", "q_proj", "self_attn"), "q_proj, which lies in model.layers.0.self_attn"),
    ],
)
def test_names_that_cannot_be_served_are_refused(cli, flags, message):
    assert message in cli.fails(*command(save_model("model", "mixtral"), *flags))


def tiny_classifier(kind):
    return transformers.AutoModelForSequenceClassification.from_config(tiny_encoder(kind).config)


@pytest.mark.parametrize(
    ("build", "kind", "name", "message"),
    [
        (tiny_encoder, "roberta", "lm_head", "would untie"),
        (tiny_encoder, "bert", "decoder", "would untie"),
        (tiny_encoder, "bert", "embeddings", "would untie"),
        (tiny_translator, "t5", "lm_head", "would untie"),
        (tiny_translator, "marian", "embed_positions", "sinusoids"),
        (tiny_classifier, "roberta", "out_proj", "which lies in classifier"),
    ],
)
def test_a_whole_module_that_could_not_be_saved_as_it_trained_is_refused(build, kind, name, message):
    with pytest.raises(UserError, match=message):
        chosen_settings(build(kind), LoraOptions(rank=2, modules_to_save=(name,)))


def test_a_mixer_whose_convolution_is_trained_whole_stays_packed(cli):
    model = save_model("model", "mamba2")
    flags = ("--modules-to-save", "conv1d", "--require-packed")
    cli(*command(model, *SGD, *WHOLE, *flags))
    assert changed(model) == {"in_proj", "conv1d"}
    assert error_against_peft(cli, model, *flags) < 1e-4


@pytest.mark.parametrize("flags", [("--lora-targets", "shared_expert"), ("--lora-dropout", 0.1)])
def test_peft_does_not_take_a_shared_experts_adapter_for_one_of_the_stacked(cli, flags):
    model = save_model("model", "qwen2_moe", num_experts=4, moe_intermediate_size=8, shared_expert_intermediate_size=8)
    cli(*command(model, *SGD, "--steps", 1, *flags))
    assert "up_proj" in changed(model) and "experts" not in changed(model)
    assert_merge_is_base_and_adapter(load(model))


@pytest.mark.parametrize(
    ("kind", "frozen", "rounded", "bytes_each"),
    [("gpt_oss", "bf16", lambda weight: weight.bfloat16().float(), 2), ("qwen3_moe", "4bit", nf4, 4.5 / 8)],
)
def test_narrow_experts_give_pefts_gradients_and_no_widened_copy_is_kept(kind, frozen, rounded, bytes_each):
    ours, theirs = (tiny_model(kind, num_local_experts=4, num_experts_per_tok=2) for _ in range(2))
    options = LoraOptions(rank=2, alpha=6, targets=("experts",), frozen=frozen)
    settings = chosen_settings(ours, options)
    adapt(ours, LoraSpec(options, "CAUSAL_LM", [], settings=settings), HOST)
    matrices = {name: weight for name, weight in theirs.named_parameters() if "layers" in name and "proj" in name}
    for weight in (weight for name, weight in matrices.items() if "bias" not in name):
        weight.data = rounded(weight.data)
    peft.get_peft_model(theirs, peft.LoraConfig(r=2, lora_alpha=6, **settings))
    trained = {name: weight for name, weight in ours.named_parameters() if weight.requires_grad}
    for name, weight in trained.items():
        theirs.get_parameter(name).data = weight.data.normal_().clone()

    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        loss = ours(IDS, labels=IDS).loss
    loss.backward()
    theirs(IDS, labels=IDS).loss.backward()
    expected = flat(theirs.get_parameter(name).grad for name in trained)
    assert relative(flat(weight.grad for weight in trained.values()), expected) < 1e-5
    whole = matrices["model.layers.0.mlp.experts.down_proj"]
    assert not any(sorted(tensor.shape) == sorted(whole.shape) for tensor in kept)
    stack = ours.model.layers[0].mlp.experts.get_base_layer()
    held = [weight for name, weight in stack.named_parameters() if name in ("down_proj", "down_proj_scales")]
    assert sum(weight.nbytes for weight in held) == bytes_each * whole.numel()


def test_a_large_stack_goes_through_bitsandbytes_in_pieces_and_gets_the_same_values(monkeypatch):
    ours, theirs = (tiny_model("mixtral") for _ in range(2))
    for name, weight in theirs.named_parameters():
        if "proj" in name:
            weight.data = nf4(weight.data)
    monkeypatch.setattr("padless.models.frozen.PIECE", 5 * 64)
    with torch.profiler.profile(record_shapes=True) as profile:
        freeze(ours, "4bit", HOST)
        logits = ours(IDS).logits
    assert logits.equal(theirs(IDS).logits)
    sizes = {(event.name, event.input_shapes[0][0]) for event in profile.events() if event.name.endswith("_4bit")}
    assert max(sizes) == ("bitsandbytes::quantize_4bit", 5 * 64)
    assert max(size for name, size in sizes if "dequantize" in name) == 5 * 64 // 2  # In bytes.


@pytest.mark.parametrize(
    ("kind", "frozen", "quantization"),
    [
        ("llama", "4bit", {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
        ("gpt2", "fp32", {"bnb_4bit_quant_type": "fp4"}),
    ],
)
@no_hub_kernels()
def test_a_source_in_4_bits_is_trained_on_its_own_values_and_its_adapter_loads_on_it(cli, kind, frozen, quantization):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, llm_int8_skip_modules=["lm_head", "v_proj"], **quantization
    )
    loader = transformers.AutoModelForCausalLM.from_pretrained
    loader(
        save_model("whole", kind, initializer_range=0.2), quantization_config=config, device_map="cpu"
    ).save_pretrained("model")
    stock_tokenizer().save_pretrained("model")
    printed = cli(*command("model", *SGD, "--steps", 1, "--eval-data", "a.jsonl"))
    assert f"layers are in {frozen}" in printed

    scores = json.loads(Path("run/run.json").read_text())["evaluations"]
    merged_score = cli.json("eval", "--model", "run/model", "--data", "a.jsonl", "--precision", "fp32")
    assert merged_score["loss"] == pytest.approx(scores[-1]["loss"], rel=1e-6)
    stock = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter", device_map="cpu")
    assert stock.is_quantized
    for layer in stock.modules():
        layer.support_avx512bf16_for_cpu = False  # That kernel rounds to bf16, and takes no tiny layers.
    assert relative(flat([load("run/model")(IDS).logits]), flat([stock(IDS).logits])) < 1e-5


@no_hub_kernels()
def test_layers_that_transformers_never_quantizes_stay_whole_in_a_source_in_4_bits(cli):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    loader = transformers.AutoModelForSeq2SeqLM.from_pretrained
    whole = save_translator("whole", "t5", num_layers=1)
    loader(whole, quantization_config=config, device_map="cpu").save_pretrained("model")
    sides = sentences([4, 7])
    data = (*files(sides), "--task", "translation", "--tokenizer", whole)
    unchanging = ("--steps", 1, "--step-tokens", 999, "--lr", 0, "--dropout", 0, "--label-smoothing", 0)
    cli("train", "--model", "model", *data, "--out", "run", "--lora-rank", 2, *unchanging, *MACHINE)
    assert column("loss") == pytest.approx([plain_loss(loader("run/model"), sides, whole).item()], rel=1e-6)
