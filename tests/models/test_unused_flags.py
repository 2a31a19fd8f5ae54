"""A flag that the task, the model or a store would make void is refused by name."""

from pathlib import Path

import pytest

from tests import translators
from tests.support import chat, documents, jsonl, save_model

PAIRS = "--source a.en --target a.de"


@pytest.fixture
def refusal(cli, llama):
    """The message for a command, in which LLAMA and DATA stand for a model and its documents."""
    translators.files(translators.sentences([3, 2]))
    data = jsonl("a.jsonl", documents([3]))
    return lambda words: cli.fails(*words.replace("LLAMA", str(llama)).replace("DATA", data).split())


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        (f"train --model LLAMA {PAIRS} --out run", "--vocab-size 99"),
        (f"train --model LLAMA {PAIRS} --out run", "--vocabs a.en"),
        (f"train --model transformer-tiny --tokenizer LLAMA {PAIRS} --out run", "--separate-vocabs"),
        (f"train --model transformer-tiny --vocabs a.en {PAIRS} --out run", "--vocab-size 99"),
        (f"train --model transformer-tiny {PAIRS} --out run", "--document-end x"),
        (f"eval --model LLAMA {PAIRS}", "--vocab-size 99"),
        (f"prepare --tokenizer LLAMA {PAIRS} --out store", "--vocab-size 99"),
        ("train --model LLAMA --data DATA --out run", "--vocab-size 99"),
        ("train --model LLAMA --data DATA --out run", "--beam-size 2"),
        ("train --model LLAMA --data DATA --out run", "--target-lang de"),
        ("train --model LLAMA --data DATA --out run", "--revision main"),
        ("train --model LLAMA --data DATA --out run", "--buffer-mb 2"),
        ("train --model LLAMA --data DATA --out run", "--shares-of examples"),
        ("train --model LLAMA --data DATA --out run --task masked", "--train-on last"),
        ("prepare --tokenizer LLAMA --data DATA --out store", "--sentences lines"),
        ("inspect --tokenizer LLAMA --data DATA", "--model-config hidden_size=8"),
    ],
)
def test_a_flag_of_another_task_or_kind_of_model(refusal, command, flag):
    assert f"{flag.split()[0]} would do nothing" in refusal(f"{command} {flag}")
    assert not Path("run/checkpoints").exists()


def test_a_flag_that_a_store_has_settled(cli, prepare, refusal, llama):
    cli("prepare", *PAIRS.split(), "--vocab-size", 60, "--out", "pairs")
    training = "train --model transformer-tiny --task translation --data pairs --out run"
    assert "the vocabulary is that of pairs" in refusal(f"{training} --vocab-size 99")
    prepare("a.jsonl", "--on-error", "skip")
    assert "--text-field would do nothing" in refusal("eval --model LLAMA --data store --text-field body")
    cli("inspect", "--model", llama, "--data", "store", "--on-error", "skip")
    assert "which is a store" in refusal("export store --out a.parquet --save-dtype bf16")
    assert "which is a checkpoint" in refusal("export run/checkpoints/step-1 --out model --pack")


def test_a_source_cannot_have_a_tokenizer_of_its_own(refusal):
    Path("mix.yaml").write_text("- {name: web, data: a.jsonl, chat_template: plain}")
    assert "Source web: chat_template" in refusal("train --model LLAMA --sources mix.yaml --out run")


def test_a_rate_of_masks_for_records_that_have_their_own(refusal, bert):
    jsonl("masked.jsonl", [{"input_ids": [2, 4, 9, 3], "masked_lm_positions": [1], "masked_lm_ids": [8]}])
    training = f"train --model {bert} --task masked --data masked.jsonl --out run"
    assert "comes with its own masks" in refusal(f"{training} --mask-rate 0.4")


@pytest.mark.parametrize(
    ("flag", "untouched", "touched"),
    [
        ("--train-on last", {"text": "red"}, chat("ping", "pong")),
        ("--plain-prompts", chat("ping", "pong"), {"prompt": "ping", "completion": "pong"}),
    ],
)
def test_a_flag_for_chats_that_touches_no_record_is_named(prepare, caplog, flag, untouched, touched):
    prepare(jsonl("some.jsonl", [untouched, touched]), *flag.split(), out="some")
    assert "changes no record" not in caplog.text
    prepare(jsonl("none.jsonl", [untouched]), *flag.split())
    assert f"{flag.split()[0]} changes no record of none.jsonl" in caplog.text


def test_dropout_for_a_model_that_has_none(refusal):
    save_model("mamba", "mamba")
    assert "has no dropout" in refusal("train --model mamba --data DATA --out run --dropout 0.1")
