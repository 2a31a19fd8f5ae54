"""Real models on real data."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from benchmarks import data
from padless.files import hub
from padless.store.store import Store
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
    assert cli.json("verify", "--model", name)["path"] == "packed"
    _, loss_error, gradient_error = packed_errors(load(name).eval(), [70, 65, 12, 2])
    assert max(loss_error, gradient_error) < 1e-4


def test_real_chats_get_the_templates_ids_with_exactly_the_answers_trained(cli):
    records, tokenizer = (
        real(data.read, "chat/mtbench101.jsonl.gz"),
        transformers.AutoTokenizer.from_pretrained(data.SMOL_INSTRUCT),
    )
    cli("prepare", "--data", data.write(Path("a.jsonl"), records), "--tokenizer", data.SMOL_INSTRUCT, "--out", "store")
    for record, (ids, trained) in zip(records, Store(Path("store")), strict=True):
        assert ids.tolist() == tokenizer.apply_chat_template(record["messages"], return_dict=False)
        answers = "".join(m["content"] + "<|im_end|>" for m in record["messages"] if m["role"] == "assistant")
        assert tokenizer.decode(ids[trained]).split() == answers.replace("<|im_end|> ", "<|im_end|>").split()


def test_tuning_on_dolly_lowers_the_held_out_loss_and_the_model_stops(cli):
    records = real(data.dolly, chats=True)
    files = [data.write(Path(name), part) for name, part in (("a.jsonl", records[:80]), ("b.jsonl", records[80:110]))]
    flags = ["--epochs", 1, "--max-length", 512, "--step-tokens", 1024, "--lr", 5e-5]
    cli("train", "--model", data.SMOL_INSTRUCT, "--data", files[0], "--eval-data", files[1], "--out", "run", *flags)
    before, after = held_out_losses()
    print(f"Held-out loss: {before:.4f} before, {after:.4f} after")
    assert after < before

    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    model = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=150)[0, prompt["input_ids"].shape[1] :])
    assert ("Paris" in answer, answer.endswith("<|im_end|>")) == (True, True), answer


def test_continuing_on_wikipedia_lowers_the_held_out_loss(cli):
    articles = [record for record in real(data.read, "text/enwiki.jsonl.gz") if 1000 < len(record["text"]) < 3000][:40]
    flags = ["--eval-fraction", 0.25, "--max-length", 512, "--step-tokens", 1024, "--lr", 1e-4, "--precision", "fp32"]
    cli("train", "--model", data.SMOL, "--data", data.write(Path("a.jsonl"), articles), "--out", "run", *flags)
    before, after = held_out_losses()
    print(f"Held-out loss: {before:.4f} before, {after:.4f} after")
    assert after < before


def test_the_demo_learns_without_a_download(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    printed = subprocess.run(
        [sys.executable, "-m", "padless", "demo"], capture_output=True, text=True, check=True
    ).stdout
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", printed).groups())
    assert after < before - 1
    assert re.search(r"Sample: Return the\s*\S", printed)


def test_a_run_pins_its_models_revision(cli, monkeypatch):
    command = ["train", "--model", "distilbert/distilgpt2", "--data", data.write(Path("a.jsonl"), [{"text": "a b"}])]
    command += ["--out", "run", "--schedule", "constant", "--optimizer", "momentum"]
    cli(*command, "--steps", 1)
    (commit,) = re.findall(r"revision: '?([0-9a-f]{40})", Path("run/run.yaml").read_text())
    hub._download.cache_clear()
    asked, download = [], hub.snapshot_download
    monkeypatch.setattr(hub, "snapshot_download", lambda *a, **k: asked.append(k["revision"]) or download(*a, **k))
    assert "from the checkpoint of step 1" in cli(*command, "--steps", 2)
    assert asked == [commit]


def test_t5_is_tuned_with_its_instruction_and_translates(cli):
    sides = [["The house is small.", "A man is reading a book."], ["Das Haus ist klein.", "Ein Mann liest ein Buch."]]
    flags = ("--source-prefix", "translate English to German: ", "--steps", 1, "--keep-last", 0, "--out", "run")
    assert "padded" in cli("train", "--task", "translation", "--model", "google-t5/t5-small", *files(sides), *flags)
    assert cli("translate", "--model", "run/model", "a.en").splitlines() == sides[1]
