"""Real models on real data."""

import json
import re
from pathlib import Path

import huggingface_hub.constants
import pytest
import transformers

from benchmarks import data
from padless.data.store.store import Store
from padless.files import hub
from tests.real.served import served
from tests.support import load, packed_errors
from tests.translators import files

pytestmark = pytest.mark.slow


def real(read, *arguments, **settings):
    try:
        return read(*arguments, **settings)
    except FileNotFoundError as error:
        pytest.skip(str(error))


def held_out_losses():
    return [score["loss"] for score in json.loads(Path("run/run.json").read_text())["evaluations"]]


@pytest.mark.parametrize("name", [data.SMOL, "distilbert/distilgpt2"])
def test_packed_equals_alone(cli, name):
    result, loss_error, gradient_error = packed_errors(load(served(name)).eval(), [33, 12, 2])
    assert result.path == "packed"
    assert max(loss_error, gradient_error) < 1e-4


def test_real_chats_get_the_templates_ids_with_exactly_the_answers_trained(cli):
    records = real(data.read, "chat/mtbench101.jsonl.gz")[::4]
    served(data.SMOL_INSTRUCT)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(data.SMOL_INSTRUCT)  # tokenizer.json as it is.
    cli("prepare", "--data", data.write(Path("a.jsonl"), records), "--tokenizer", data.SMOL_INSTRUCT, "--out", "store")
    for record, (ids, trained) in zip(records, Store(Path("store")), strict=True):
        assert ids.tolist() == tokenizer.apply_chat_template(record["messages"], return_dict=False)
        answers = "".join(m["content"] + "<|im_end|>" for m in record["messages"] if m["role"] == "assistant")
        assert tokenizer.decode(ids[trained]).split() == answers.replace("<|im_end|> ", "<|im_end|>").split()


def test_tuning_on_dolly_lowers_the_held_out_loss_and_the_model_stops(cli):
    records = [record for record in real(data.dolly, chats=True) if len(str(record)) < 400]
    files = [data.write(Path(name), part) for name, part in (("a.jsonl", records[:16]), ("b.jsonl", records[16:24]))]
    flags = ["--epochs", 1, "--max-length", 128, "--step-examples", 4, "--lr", 5e-5, "--keep-last", 0]
    cli(
        "train",
        "--model",
        served(data.SMOL_INSTRUCT),
        "--data",
        files[0],
        "--eval-data",
        files[1],
        "--out",
        "run",
        *flags,
    )
    before, after = held_out_losses()
    print(f"Held-out loss: {before:.4f} before, {after:.4f} after")
    assert after < before

    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    model = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=150)[0, prompt["input_ids"].shape[1] :])
    assert ("Paris" in answer, answer.endswith("<|im_end|>")) == (True, True), answer


def test_continuing_on_wikipedia_lowers_the_held_out_loss_and_pins_the_models_revision(cli, monkeypatch):
    articles = [record for record in real(data.read, "text/enwiki.jsonl.gz") if 500 < len(record["text"]) < 1000][:12]
    command = ["train", "--model", served("distilbert/distilgpt2"), "--data", data.write(Path("a.jsonl"), articles)]
    command += ["--eval-fraction", 0.25, "--max-length", 128, "--step-tokens", 384, "--precision", "fp32"]
    command += ["--out", "run", "--schedule", "constant", "--optimizer", "momentum", "--lr", 0.005]
    cli(*command, "--steps", 3)
    before, after = held_out_losses()
    print(f"Held-out loss: {before:.4f} before, {after:.4f} after")
    assert after < before

    (commit,) = re.findall(r"revision: '?([0-9a-f]{40})", Path("run/run.yaml").read_text())
    hub._download.cache_clear()
    asked, download = [], hub.snapshot_download
    monkeypatch.setattr(hub, "snapshot_download", lambda *a, **k: asked.append(k["revision"]) or download(*a, **k))
    assert "already finished" in cli(*command, "--steps", 3)
    assert asked == [commit]


def test_the_demo_learns_without_a_download(cli, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    printed = cli("demo", "--steps", 50)
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", printed).groups())
    assert after < before - 1
    assert re.search(r"Sample: Return the\s*\S", printed)


def test_t5_is_tuned_with_its_instruction_and_its_adapter_translates(cli):
    sides = [["The house is small.", "A man is reading a book."], ["Das Haus ist klein.", "Ein Mann liest ein Buch."]]
    flags = ("--source-prefix", "translate English to German: ", "--steps", 1, "--keep-last", 0, "--out", "run")
    flags += ("--max-length", 32, "--lora-rank", 1)
    cli("train", "--task", "translation", "--model", "google-t5/t5-small", *files(sides), *flags, "--require-packed")
    assert cli("translate", "--model", "run/adapter", "a.en").splitlines() == sides[1]
