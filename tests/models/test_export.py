"""The saved folder is its source with new weights."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support import (
    VOCABULARY,
    chat,
    documents,
    jsonl,
    save_model,
    stock_tokenizer,
    tiny_config,
    tiny_model,
    train,
)

ONE_STEP = {"steps": 1}


def read(file):
    return json.loads(Path(file).read_text())


def edit(file, drop=(), **changes):
    Path(file).write_text(json.dumps({key: value for key, value in read(file).items() if key not in drop} | changes))


def test_settings_shapes_and_tokenizer_files_are_the_sources():
    source = save_model("start", use_cache=True, attention_dropout=0.1)
    edit("start/config.json", drop=["rope_parameters"], rope_theta=123456.0, own_key=[1])
    Path("start/tokenizer.model").write_bytes(b"kept as it is")
    _, weights = train(source, documents([5]), plan=ONE_STEP, dropout=0.0, machine={"activation_checkpointing": True})
    assert read("run/model/config.json").items() >= read("start/config.json").items()
    assert len(weights["model.embed_tokens.weight"]) == VOCABULARY > len(stock_tokenizer())
    for name in ("tokenizer.json", "tokenizer.model", "chat_template.jinja"):
        assert Path("run/model", name).read_bytes() == (source / name).read_bytes()
    generic = {"tokenizer_class": "PreTrainedTokenizerFast"}  # By its name in transformers 4.
    assert read("run/model/tokenizer_config.json").items() >= (read("start/tokenizer_config.json") | generic).items()


def test_a_config_with_only_the_new_rope_keys_gains_the_older_ones():
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 123456.0}
    train(save_model("start", rope_parameters=rope), documents([5]), plan=ONE_STEP)
    saved = read("run/model/config.json")
    assert (saved["rope_theta"], saved["rope_scaling"]) == (123456.0, {"rope_type": "linear", "factor": 2.0})
    assert transformers.AutoConfig.from_pretrained("run/model").rope_parameters == rope


@pytest.mark.parametrize(
    ("flags", "dtype"), [([], "bfloat16"), (["--save-dtype", "fp16"], "float16"), (["--from-scratch"], "float32")]
)
def test_the_saved_precision(cli, flags, dtype):
    tiny_model().bfloat16().save_pretrained(save_model("start"))
    cli("train", "--model", "start", "--data", jsonl("a.jsonl", documents([5])), "--out", "run", *flags)
    assert {tensor.dtype for tensor in load_file("run/model/model.safetensors").values()} == {getattr(torch, dtype)}
    assert read("run/model/config.json")["dtype"] == read("run/model/config.json")["torch_dtype"] == dtype


def test_a_tuned_model_stops_in_plain_transformers_despite_inherited_sampling_settings():
    stock, model = stock_tokenizer(pad_token="<|im_end|>"), tiny_model()
    stop = stock.convert_tokens_to_ids("<|im_end|>")
    model.get_input_embeddings().weight.data[stop] = 0  # As in a base model.
    model.save_pretrained(save_model("start", tokenizer=stock))
    edit("start/generation_config.json", temperature=0.9, do_sample=False)
    train(
        "start",
        [chat("ping", "pong"), chat("red", "green cat")],
        plan={"steps": 60, "step_tokens": 99},
        optimizer={"lr": 0.01},
    )

    assert read("run/model/generation_config.json").items() >= {"eos_token_id": [stop, 0], "temperature": 0.9}.items()
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    prompt = tokenizer.apply_chat_template(chat("ping")["messages"], add_generation_prompt=True, return_tensors="pt")
    written = transformers.AutoModelForCausalLM.from_pretrained("run/model").generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(written[0, prompt["input_ids"].shape[1] :]) == "pong<|im_end|>"


def test_a_given_template_is_saved_with_the_model():
    source = save_model("start", tokenizer=stock_tokenizer(template=None))
    Path("mine.jinja").write_text(template := stock_tokenizer().chat_template)
    train(source, [chat("ping", "pong")], data={"chat_template": "mine.jinja"}, plan=ONE_STEP)
    assert transformers.AutoTokenizer.from_pretrained("run/model").chat_template == template


def test_a_multimodal_model_trains_its_text_tower_and_keeps_the_rest():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text").to_dict(),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(save_model("start"))
    Path("start/preprocessor_config.json").write_text("{}")
    run, _ = train("start", documents([9, 5]), plan={"steps": 1, "step_tokens": 99}, optimizer={"weight_decay": 0.5})

    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("start", "run/model"))
    assert run.model.probe.path == "packed"
    assert run.model.probe.chunked_head
    assert after.keys() == before.keys()
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        n for n in before if "language" in n
    }
    saved, source = (transformers.AutoConfig.from_pretrained(folder) for folder in ("run/model", "start"))
    assert saved.architectures == ["Gemma3ForConditionalGeneration"]
    assert saved.text_config.rope_parameters == source.text_config.rope_parameters
    assert Path("run/model/preprocessor_config.json").exists()
