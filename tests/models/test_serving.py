"""How a model was trained to be prompted, to stop and to search travels with it, into stock transformers too."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from padless.reports.terminal import harmless
from tests import translators
from tests.support import CHATML, CHATML_TOKENS, chat, documents, examples, jsonl, load, save_model, stock_tokenizer

STILL = ("--steps", 1, "--lr", 0, "--keep-last", 0, "--device", "cpu", "--precision", "fp32")
MOODY = "{% macro mood() %}{{ tone if tone is defined else 'calm' }}{% endmacro %}{{ mood() }}" + CHATML
QUESTION = chat("ping")["messages"]


def train(cli, model, records, *flags, out="run"):
    cli("train", "--model", model, "--data", jsonl("a.jsonl", records), "--out", out, *STILL, *flags)
    return transformers.AutoTokenizer.from_pretrained(f"{out}/model")


def prompt(tokenizer, messages=QUESTION, **arguments):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **arguments)


def read(file):
    return json.loads(Path(file).read_text())


def greedy(folder, text, **settings):
    """What stock transformers writes after `text`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text, return_tensors="pt")
    written = load(folder).generate(**ids, **settings)[0, ids["input_ids"].shape[1] :]
    return harmless(tokenizer.decode(written, skip_special_tokens=True)) + "\n"


@pytest.mark.parametrize("template", [MOODY, {"default": MOODY, "tool_use": "tools " + MOODY}], ids=["one", "named"])
def test_template_arguments_are_the_saved_templates_defaults(cli, prepare, template):
    source = stock_tokenizer(template=template)
    model = save_model("start", tokenizer=source, initializer_range=0.5)
    prepare(jsonl("a.jsonl", [chat("ping", "pong")]), "--template-args", "tone=it's", tokenizer=model)
    cli("train", "--model", model, "--data", "store", "--out", "run", *STILL)
    saved = transformers.AutoTokenizer.from_pretrained("run/model")
    assert prompt(saved) == prompt(source, tone="it's") != prompt(source)
    assert prompt(saved, tone="loud") == prompt(source, tone="loud")
    assert prompt(saved, tools=[{"name": "f"}]) == prompt(source, tools=[{"name": "f"}], tone="it's")
    said = cli("generate", "--model", "run/model", "--prompt", "ping", "--max-new-tokens", 4)
    assert said == greedy("run/model", prompt(source, tone="it's"), max_new_tokens=4)
    of_files, of_store = (cli.json("eval", "--model", "run/model", "--data", data) for data in ("a.jsonl", "store"))
    assert of_files["loss"] == of_store["loss"]


@pytest.mark.parametrize(
    ("record", "separator"),
    [({"prompt": "ping", "completion": " pong"}, ""), ({"instruction": "ping", "output": "pong"}, "\n\n")],
    ids=["joined", "separated"],
)
def test_plain_prompts_are_written_by_the_saved_template(cli, prepare, record, separator):
    source = stock_tokenizer(special=("<s>", *CHATML_TOKENS), adds="<s> $A")
    model = save_model("start", tokenizer=source)
    saved = train(cli, model, [record], "--plain-prompts")
    assert prompt(saved) == f"<s>ping{separator}"
    longer = [{"role": "system", "content": "blue"}, *chat("ping", "pong", "red")["messages"]]
    assert prompt(saved, longer) == f"<s>blue\n\nping{separator}pong<|endoftext|>red{separator}"
    assert prompt(saved, tools=[{"name": "f"}]) == prompt(source)
    assert saved.eos_token == "<|endoftext|>"
    prepare("a.jsonl", "--plain-prompts", tokenizer=model, out="trained")
    prepare("a.jsonl", tokenizer="run/model", out="scored")
    assert examples("scored") == examples("trained")


def test_a_trained_stop_becomes_the_eos_and_the_template_and_documents_keep_the_old_one(cli, prepare):
    source = stock_tokenizer(template="{{ eos_token }}" + CHATML, eos_token="<|endoftext|>")
    saved = train(cli, save_model("start", tokenizer=source), [chat("ping", "pong")], "--lora-rank", 2)
    stop = source.convert_tokens_to_ids("<|im_end|>")
    assert saved.eos_token_id == transformers.AutoTokenizer.from_pretrained("run/adapter").eos_token_id == stop
    assert transformers.AutoConfig.from_pretrained("run/model").eos_token_id == stop
    assert prompt(saved) == prompt(source)
    prepare(jsonl("b.jsonl", documents([3])), tokenizer="run/model")
    assert examples("store")[0][0][-1] == source.eos_token_id


def test_a_chosen_end_of_documents_travels(cli, prepare, llama):
    saved = train(cli, llama, documents([3]), "--document-end", "<|im_start|>")
    prepare("a.jsonl", tokenizer="run/model")
    assert examples("store")[0][0][-1] == saved.eos_token_id == saved.convert_tokens_to_ids("<|im_start|>")


def test_generate_goes_by_the_models_own_settings_unless_told_otherwise(cli):
    model = save_model("model", initializer_range=0.5)
    own = {"do_sample": True, "temperature": 5.0, "max_new_tokens": 6, "eos_token_id": 0}
    Path("model/generation_config.json").write_text(json.dumps(own))
    trying = ("generate", "--model", model, "--prompt", "red", "--no-chat", "--device", "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    stock = load(model)
    torch.manual_seed(3)
    sampled = tokenizer.decode(stock.generate(**tokenizer("red", return_tensors="pt"))[0], skip_special_tokens=True)
    assert "red" + cli(*trying, "--seed", 3) == harmless(sampled) + "\n"
    assert cli(*trying, "--temperature", 0) == greedy(model, "red", do_sample=False)


def test_a_translators_search_is_saved_and_used_by_every_command(cli, monkeypatch):
    data = translators.files(translators.sentences([3, 2]))
    search = ("--beam-size", 2, "--length-penalty", 0.5, "--length-factor", 1, "--max-length", 20)
    cli("train", "--model", translators.save_translator("model", "bart"), *data, *search, *STILL, "--out", "run")
    cli("train", "--model", "run/model", *data, "--max-length", 20, *STILL, "--out", "again")
    stock = transformers.GenerationConfig.from_pretrained("again/model")
    assert (stock.num_beams, stock.length_penalty, stock.max_length) == (2, 0.5, 1 * 20 + 5)

    searches = []
    generate = transformers.GenerationMixin.generate

    def recording(model, *inputs, **settings):
        searches.append((settings["num_beams"], settings["length_penalty"]))
        return generate(model, *inputs, **settings)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", recording)
    cli("translate", "--model", "run/model", "a.en")
    cli("eval", "--model", "run/model", *data)
    assert set(searches) == {(2, 0.5)}
    cli("translate", "--model", "run/model", "a.en", "--beam-size", 4)
    assert searches[-1] == (4, 0.5)


def test_settings_that_an_older_model_keeps_in_its_config_are_not_lost(cli):
    model = save_model("start")
    Path("start/generation_config.json").unlink()
    Path("start/config.json").write_text(json.dumps(read("start/config.json") | {"no_repeat_ngram_size": 3}))
    train(cli, model, documents([3]))
    assert load("run/model").generation_config.no_repeat_ngram_size == 3
