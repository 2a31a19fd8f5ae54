"""Models that differ from the usual ones in their config, their pooler or their attention: each trains as the stock
model does on one example at a time, or is refused with the true reason."""

import copy
import math
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

import padless
from benchmarks.architecture_table import page, step, tiny
from benchmarks.architecture_table.step import FAMILIES
from padless.batching.assignment import BatchLayout
from padless.batching.sharing import Sharing
from padless.models.kinds import DECODER as DECODER_KIND
from padless.models.probing import probe as probing
from padless.nn.attention.metadata import AttentionMetadata
from tests import encoders, support
from tests.support import gradient, jsonl, relative

SIZES = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 128, "pad_token_id": 0}
DECODER = SIZES | {"num_key_value_heads": 4, "head_dim": 8}
TOP_KEYS = SIZES | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "kv_lora_rank": 16, "q_lora_rank": 16}
TOP_KEYS |= dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
TOP_KEYS |= {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 30}
BART = {"vocab_size": 384, "d_model": 32, "pad_token_id": 0}
for _side in ("encoder", "decoder"):
    BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 24}
MODELS = {
    "t5gemma": ("translation", {"encoder": DECODER, "decoder": DECODER, "vocab_size": 384}),
    "plbart": ("translation", BART),
}
AUTO = {"causal": AutoModelForCausalLM, "masked": AutoModelForMaskedLM, "translation": AutoModelForSeq2SeqLM}
# One for each mechanism, and those that once failed.
RESULTS = {
    ("causal", "ergo"): step.SHARED,
    ("causal", "roberta"): step.SHARED,  # Its positions begin after its padding id.
    ("causal", "mpt"): step.PACKED,  # It computes attention itself, and its rate of dropout is an integer.
    ("causal", "stablelm"): step.PACKED,  # Its layers hand no boundaries on.
    ("causal", "recurrent_gemma"): step.PACKED,  # Its mixer has no kernels.
    ("multimodal", "qwen4"): step.PACKED,  # It keeps its top keys, beside mixers.
    ("causal", "minimax"): step.PACKED,  # Its layers differ in their masks.
    ("masked", "albert"): step.PACKED,
    ("masked", "mpnet"): step.PACKED,
    ("masked", "convbert"): step.PACKED,  # Padding changes its attention.
    ("masked", "modernvbert"): step.PACKED,
    ("masked", "esm"): step.PACKED,  # It scales each sequence by its share of mask tokens.
    ("masked", "fnet"): step.PADDED,
    ("encoder-decoder", "plbart"): step.PACKED,
    ("encoder-decoder", "umt5"): step.PACKED,  # Each layer has a bias of its own.
    ("encoder-decoder", "nllb-moe"): step.PADDED,  # Evaluation changes its experts' capacity.
    ("encoder-decoder", "encoder-decoder"): step.PADDED,
    ("multimodal", "gemma4"): step.SHARED,
    ("multimodal", "llama4"): step.PACKED,  # It attends within chunks.
}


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


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    step.prepare_data(folder)
    return folder


@pytest.mark.parametrize(("family", "model_type"), RESULTS)
def test_a_step_is_that_of_the_stock_model(family, model_type, data):
    outcome = step.check(FAMILIES[family], model_type, data)
    assert outcome.result == RESULTS[family, model_type], outcome.reason
    assert outcome.error < 1e-4


@pytest.mark.parametrize("model_type", ["llama4_text", "glm_moe_dsa"])
def test_recomputed_layers_get_what_the_patches_hand_on(model_type, data):
    outcome = step.check(FAMILIES["causal"], model_type, data, activation_checkpointing=True)
    assert (outcome.result, outcome.error < 1e-4) == (step.PACKED, True)


def test_control_a_leak_that_the_probe_overlooks_is_wrong(data, monkeypatch):
    monkeypatch.setattr(AttentionMetadata, "in_chunks", lambda self, size: self)
    monkeypatch.setattr(probing, "TOLERANCE", math.inf)
    assert step.check(FAMILIES["causal"], "llama4_text", data).result == step.WRONG


def test_llama_4_shares_prefixes_within_one_chunk():
    model = tiny.tiny_model(AutoModelForCausalLM, tiny.tiny_config("llama4_text"))
    layout = BatchLayout(4096, sharing=Sharing())
    assert probing.probe(model, DECODER_KIND, "tiny", "fp32", layout, tiny.WINDOW).result.shares_prefixes


def test_the_page_holds_no_fault_and_is_read_as_it_was_written():
    outcomes = page.read(page.PAGE)
    assert {key: outcomes[key].result for key in RESULTS} == RESULTS
    assert not {outcome.result for outcome in outcomes.values()} & {step.WRONG, step.CRASHED}
    installed = {key: outcome for key, outcome in outcomes.items() if key[1] in FAMILIES[key[0]].model_types}
    page.write(Path("page.md"), outcomes)
    assert page.read(Path("page.md")) == installed


@pytest.mark.parametrize(("kind", "start"), [("t5gemma", 2), ("plbart", 332)])
def test_the_decoder_starts_as_in_training_where_the_config_does_not_say_how(kind, start):
    from padless.models.layers import decoder_start

    model = saved_model(kind, *MODELS[kind])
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


def test_a_wrapped_model_whose_result_padding_changes_gets_no_padding():
    model = saved_model("deepseek_v32", "causal", TOP_KEYS)
    (batches,) = padless.Loader(prepared("deepseek_v32", "causal"), max_length=120, step_tokens=999, micro_tokens=999)
    step.stock_loss(model, batches).backward()
    expected = gradient(model)
    sum(map(padless.wrap(model), batches)).backward()
    assert relative(gradient(model), expected) < 1e-5


def test_a_head_that_is_tied_to_the_decoders_own_table_survives_a_merge():
    model = saved_model("t5gemma", *MODELS["t5gemma"])
    store = prepared("t5gemma", "translation")
    padless.train(model="t5gemma", data=store, task="translation", out="run", steps=1, lora_rank=2, max_length=120)
    merged = AutoModelForSeq2SeqLM.from_pretrained("run/model")
    assert torch.equal(merged.get_output_embeddings().weight, model.get_output_embeddings().weight)
