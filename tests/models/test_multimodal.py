"""Models that also see, in the files in which they are published: text trains their text side, and the rest stays."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from benchmarks.architecture_table import tiny
from tests import processes
from tests.runs import broken_off
from tests.support import jsonl, numbered_records, relative

_OF_LLAVA = {r"model\.language_model": "language_model.model", "lm_head": "language_model.lm_head", r"model\.": ""}
# From a module's name to the one in the files on the Hub.
PUBLISHED_NAMES = {
    "gemma3": {r"model\.vision_tower(\.vision_model)?": "vision_tower.vision_model"} | _OF_LLAVA,
    "mistral3": _OF_LLAVA,
    "gemma4": {},
    "qwen3_5": {},
    "llama4": {},
}
# What the files hold, and transformers does not load: here, the head with which servers draft tokens.
SPARE = {"qwen3_5": {"mtp.fc.weight": torch.arange(12.0).view(3, 4).bfloat16()}}
STEP = ("--steps", 1, "--lr", 0.1, "--warmup-steps", 0, "--weight-decay", 0.5, "--device", "cpu", "--precision", "fp32")


def published(model_type):
    """Write the model in bf16, and return the flags that train it."""
    model = tiny.tiny_model(AutoModelForImageTextToText, tiny.tiny_config(model_type)).bfloat16()
    model.save_pretrained("start")
    tensors = dict(SPARE.get(model_type, {}))
    names = PUBLISHED_NAMES[model_type]
    for name in {*dict(model.named_parameters())} | (model.state_dict().keys() & dict(model.named_buffers())):
        pattern = next((pattern for pattern in names if re.match(pattern, name)), "")
        tensors[re.sub(pattern, names.get(pattern, ""), name, count=1)] = model.state_dict()[name]
    save_file(tensors, "start/model.safetensors", {"format": "pt"})
    data = jsonl("a.jsonl", numbered_records([30, 21, 9], first=10)[0])
    return ("--model", "start", "--tokenizer", tokenizer(), "--data", data, *STEP)


def tokenizer():
    backend = Tokenizer(models.WordLevel({str(n): n for n in range(tiny.FIRST_SPARE_ID)}, unk_token="5"))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="7").save_pretrained("tokenizer")
    return "tokenizer"


def assert_only_text_has_changed(folder):
    before = load_file("start/model.safetensors")
    after = {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}
    assert after.keys() == before.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed
    assert all("language_model" in name or "lm_head" in name for name in changed)
    model, info = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert json.loads(Path(folder, "config.json").read_text())["architectures"] == [type(model).__name__]
    return torch.cat([(after[name].double() - before[name].double()).flatten() for name in sorted(before)])


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [*((each, ()) for each in PUBLISHED_NAMES), ("gemma4", ("--lora-rank", 2)), ("llama4", ("--lora-rank", 2))],
)
def test_the_saved_model_has_the_published_names_and_the_other_towers_as_they_were(cli, model_type, flags):
    cli("train", *published(model_type), "--out", "run", "--require-packed", *flags)
    assert_only_text_has_changed("run/model")


def test_the_export_of_a_checkpoint_says_what_it_lacks(cli, caplog):
    broken_off("train", *published("qwen3_5"), "--steps", 2, "--out", "run", after=1)
    cli("export", "run/checkpoints/step-1", "--out", "exported")
    assert "match ^mtp" in caplog.text


@pytest.mark.parametrize("model_type", ["qwen3_5", "mistral3"])
def test_pefts_auto_class_puts_the_adapter_on_the_class_that_trained_it(cli, model_type):
    cli("train", *published(model_type), "--out", "run", "--lora-rank", 2, "--save-dtype", "fp32")
    cli("export", "run/adapter", "--out", "merged", "--save-dtype", "fp32")
    ids = torch.arange(10, 30)[None]
    found = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter", dtype=torch.float32)(ids).logits.detach()
    for folder in ("run/model", "merged"):
        assert relative(found, AutoModelForImageTextToText.from_pretrained(folder)(ids).logits.detach()) < 1e-5


def test_an_adapter_of_the_text_side_alone_is_merged_and_trained_further(cli):
    flags = published("qwen3_5")
    text_side = AutoModelForCausalLM.from_pretrained("start", dtype=torch.float32)
    config = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    theirs = peft.get_peft_model(text_side, config)
    theirs.save_pretrained("adapter")
    cli("train", *flags, "--model", "adapter", "--lr", 0, "--out", "run", "--save-dtype", "fp32")
    ids = torch.arange(10, 30)[None]
    merged = AutoModelForImageTextToText.from_pretrained("run/model")
    assert relative(merged(ids).logits.detach(), theirs(ids).logits.detach()) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "flags"), [("gemma3", ()), ("qwen3_5", ("--lora-rank", 2))])
def test_shards_train_and_save_it_as_one_process_does(cli, model_type, flags):
    flags = (*published(model_type), "--optimizer", "momentum", "--save-dtype", "fp32", *flags)
    cli("train", *flags, "--out", "one")
    processes.run("train", *flags, "--out", "two", "--shard", ranks=2)
    assert relative(assert_only_text_has_changed("two/model"), assert_only_text_has_changed("one/model")) < 1e-4
