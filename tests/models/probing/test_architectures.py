"""Models that differ from the usual ones in their config, their pooler or their attention: each trains as the stock
model does on one example at a time, or is refused with the true reason."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

import padless
from tests import encoders, support
from tests.support import flat, gradient, jsonl, relative

SIZES = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 128, "pad_token_id": 0}
DECODER = SIZES | {"num_key_value_heads": 4, "head_dim": 8}
LOCAL_AND_GLOBAL = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_4 = DECODER | LOCAL_AND_GLOBAL | {"global_head_dim": 16, "vocab_size_per_layer_input": 384}
TOP_KEYS = SIZES | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "kv_lora_rank": 16, "q_lora_rank": 16}
TOP_KEYS |= dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
TOP_KEYS |= {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 30}
MODERN = SIZES | dict.fromkeys(("bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"), 2)
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
BART = {"vocab_size": 384, "d_model": 32, "pad_token_id": 0}
for _side in ("encoder", "decoder"):
    BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 24}
ERGO = {"global_attention_every_n_layers": 2, "num_experts": 4, "num_experts_per_tok": 2}
ERGO |= dict.fromkeys(("first_dense_intermediate_size", "moe_intermediate_size", "shared_intermediate_size"), 16)
BERT = SIZES | {"model_type": "bert"}

# The task, the config, and the path that it takes.
MODELS = {
    "gemma4_text": ("causal", GEMMA_4 | {"hidden_size_per_layer_input": 8}, "packed"),
    "ergo": ("causal", DECODER | ERGO, "packed"),
    "deepseek_v32": ("causal", TOP_KEYS, "padded"),
    "doge": ("causal", SIZES | {"keep_window_size": 30}, "padded"),
    "albert": ("masked", SIZES | {"embedding_size": 16}, "packed"),
    "big_bird": ("masked", SIZES | {"attention_type": "original_full", "sep_token_id": 3}, "packed"),
    "esm": (
        "masked",
        SIZES | {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 4},
        "padded",
    ),
    "fnet": ("masked", SIZES, "padded"),
    "convbert": ("masked", SIZES | {"embedding_size": 32}, "padded"),
    "modernvbert": ("masked", {"text_config": MODERN, "vision_config": VISION}, "padded"),
    "t5gemma": ("translation", {"encoder": DECODER, "decoder": DECODER, "vocab_size": 384}, "packed"),
    "plbart": ("translation", BART, "packed"),
    "encoder-decoder": (
        "translation",
        {"encoder": BERT, "decoder": BERT | {"is_decoder": True, "add_cross_attention": True}}
        | {"decoder_start_token_id": 2, "pad_token_id": 0},
        "padded",
    ),
}
AUTO = {"causal": AutoModelForCausalLM, "masked": AutoModelForMaskedLM, "translation": AutoModelForSeq2SeqLM}
SGD = {"optimizer": "momentum", "lr": 1.0, "schedule": "constant", "warmup_steps": 0, "clip_norm": 0, "weight_decay": 0}


def saved_model(kind, task, settings):
    torch.manual_seed(0)
    model = AUTO[task].from_config(AutoConfig.for_model(kind, **copy.deepcopy(settings)), attn_implementation="eager")
    model.save_pretrained(kind)
    if task == "masked":
        encoders.save_tokenizer(kind)
    else:
        adds = "$A <|im_end|>" if task == "translation" else None
        support.stock_tokenizer(adds=adds, pad_token="<|endoftext|>").save_pretrained(kind)
    return model.eval()


def prepared(kind, task):
    texts = [support.sentence(length, length) for length in (60, 44, 9)]
    records = [{"text": text} for text in texts]
    if task == "translation":
        records = [{"source": text, "target": text[:40]} for text in texts]
    return padless.prepare(jsonl("a.jsonl", records), tokenizer=kind, out="store", task=task)


def stock_loss(model, step):
    """The mean over the step's targets, with each sequence alone."""
    total = 0
    for batch in step:
        lengths = batch.lengths.tolist()
        sources = batch.source.input_ids.split(batch.source.lengths.tolist()) if batch.source else None
        for number, (ids, labels) in enumerate(
            zip(batch.input_ids.split(lengths), batch.labels.split(lengths), strict=True)
        ):
            inputs = (
                {"input_ids": sources[number][None], "labels": labels[None]} if sources else {"input_ids": ids[None]}
            )
            total += F.cross_entropy(model(**inputs).logits[0], labels, reduction="sum")
    return total / step.targets


@pytest.mark.parametrize("kind", MODELS)
def test_a_step_is_that_of_the_stock_model(kind, cli):
    task, settings, path = MODELS[kind]
    model = saved_model(kind, task, settings)
    store = prepared(kind, task)
    plan = {"max_length": 120, "step_tokens": 999}
    stock_loss(model, padless.Loader(store, **plan).step(0)).backward()
    flags = [word for name, value in (plan | SGD).items() for word in (f"--{name.replace('_', '-')}", value)]
    flags += ["--task", task, "--steps", 1, "--dropout", 0, "--precision", "fp32", "--device", "cpu"]
    assert f" {path}" in cli("train", "--model", kind, "--data", "store", "--out", "run", *flags)
    change = flat(AUTO[task].from_pretrained("run/model").parameters()) - flat(model.parameters())
    assert relative(change, -gradient(model)) < 1e-4


@pytest.mark.parametrize(("kind", "start"), [("t5gemma", 2), ("plbart", 332)])
def test_the_decoder_starts_as_in_training_where_the_config_does_not_say_how(kind, start):
    from padless.models.layers import decoder_start

    model = saved_model(kind, *MODELS[kind][:2])
    assert decoder_start(model, [332]) == start


@pytest.mark.parametrize(
    ("kind", "settings", "flags", "message"),
    [
        (
            "funnel",
            {"vocab_size": 384, "d_model": 16, "n_head": 2, "d_inner": 8, "block_sizes": [1, 1, 1]},
            (),
            "runs on 32 tokens but not on 2",
        ),
        ("big_bird", SIZES | {"sep_token_id": 3}, (), "replaces its own layers when it meets a short sequence"),
        ("albert", SIZES, ("--next-sentence",), "no place for BERT's next-sentence head"),
    ],
)
def test_a_model_that_cannot_train_as_asked_is_refused_with_the_true_reason(cli, kind, settings, flags, message):
    saved_model(kind, "masked", settings)
    data = jsonl("a.jsonl", encoders.articles([5, 6, 7]))
    assert message in cli.fails("train", "--task", "masked", "--model", kind, "--data", data, "--out", "run", *flags)


def test_a_stock_model_that_fails_in_the_probe_is_refused():
    class NoBackward(transformers.LlamaForCausalLM):
        def forward(self, *arguments, **keywords):
            with torch.no_grad():
                return super().forward(*arguments, **keywords)

    with pytest.raises(padless.UserError, match="the model itself fails on a short example"):
        padless.wrap(NoBackward(support.tiny_config()))


def test_a_wrapped_model_whose_result_padding_changes_runs_one_example_at_a_time():
    model = saved_model("deepseek_v32", "causal", TOP_KEYS)
    step = padless.Loader(prepared("deepseek_v32", "causal"), max_length=120, step_tokens=999, micro_tokens=999).step(0)
    stock_loss(model, step).backward()
    expected = gradient(model)
    sum(map(padless.wrap(model), step)).backward()
    assert relative(gradient(model), expected) < 1e-5


def test_a_head_that_is_tied_to_the_decoders_own_table_survives_a_merge():
    model = saved_model("t5gemma", *MODELS["t5gemma"][:2])
    store = prepared("t5gemma", "translation")
    padless.train(model="t5gemma", data=store, task="translation", out="run", steps=1, lora_rank=2, max_length=120)
    merged = AutoModelForSeq2SeqLM.from_pretrained("run/model")
    assert torch.equal(merged.get_output_embeddings().weight, model.get_output_embeddings().weight)
