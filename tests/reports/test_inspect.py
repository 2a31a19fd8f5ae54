"""`inspect` says what `train` then does."""

import json
import tracemalloc
from pathlib import Path

import pytest

import padless
from tests import encoders, translators
from tests.support import chat, counting, documents, jsonl, numbered_records, read_jsonl, sentence

RECORDS = [*documents([90, 2, 9, 17, 1]), chat(sentence(80), "red"), chat("ping", "pong", sentence(80), "blue")]


def test_lengths_targets_and_costs_are_those_worked_by_hand(cli):
    data = jsonl("a.jsonl", numbered_records([2, 8, 3, 7, 4, 5, 16])[0])
    flags = ("--tokenizer", counting(), "--max-length", 10, "--no-shuffle", "--padded-batch", 2, "--step-tokens", 16)
    found = cli.json("inspect", data, *flags)
    # The last is split into sequences of 10 and 7.
    assert found["data"]["lengths"] == {"2": 1, "4": 2, "8": 3, "16": 1}
    assert (found["steps"], found["data"]["tally"]["documents_split"]) == (3, 1)
    assert found["target_share"] == (46 - 8) / 46
    costs = {
        "padless": 46,
        "padding": 2 * (8 + 7 + 5 + 10),
        "length_grouping": 2 * (10 + 7 + 5 + 3),
        "padded_to_limit": 80,
    }
    assert found["costs"] == costs | {"batch": 2, "is_estimate": False}
    assert found["examples"][0] == {"place": f"{Path.cwd()}/a.jsonl:1", "ids": [0, 1], "trained": [0, 1]}


@pytest.mark.parametrize("job", ["causal", "mixture", "masked", "translation"])
def test_it_foretells_the_run(cli, llama, bert, job):
    Path("mix.yaml").write_text("- {name: a, data: a.jsonl, repeats: 2}\n- {name: b, data: b.jsonl, share: 0.3}\n")
    files = jsonl("a.jsonl", RECORDS), jsonl("b.jsonl", encoders.articles([5, 9, 30, 2]))
    flags = {
        "causal": lambda: ("--model", llama, "--data", files[0], "--eval-fraction", 0.1, "--epochs", 2),
        "mixture": lambda: ("--model", llama, "--sources", "mix.yaml"),
        "masked": lambda: ("--model", bert, "--data", files[1], "--task", "masked", "--epochs", 1),
        "translation": lambda: (
            *("--model", translators.save_translator("model"), "--epochs", 2),
            *translators.files(translators.sentences([3, 50, 8, 20, 30])),
        ),
    }[job]()
    flags += ("--max-length", 40, "--step-tokens", 64, "--out", "run")
    found = cli.json("inspect", *flags)
    assert not Path("run").exists()
    cli("train", *flags)
    summary, steps = json.loads(Path("run/run.json").read_text()), read_jsonl("run/metrics.jsonl")
    assert found["steps"] == len(steps) and found["costs"]["padless"] == sum(step["tokens"] for step in steps)
    assert all(found.get(key) == summary.get(key) for key in ("data", "sources", "held_out"))
    assert cli.json("inspect", "run/run.yaml") == found
    assert f"{len(steps)} steps" in cli("inspect", *flags)


def test_a_huge_document_is_never_held_as_python_objects(cli):
    store = padless.prepare([{"input_ids": [300, 301] * 10**6}], tokenizer=counting(), out="store")
    cli("inspect", store.folder, "--limit", 0)
    tracemalloc.start()
    printed = cli("inspect", store.folder)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "[... 1,999,899 tokens ...]" in printed
    assert peak < 8 * 2 * 10**6  # A list of its ids would take 40 bytes for each.
    (example,) = cli.json("inspect", store.folder)["examples"]
    assert len(example["ids"]) + example["omitted"] == 2 * 10**6


def test_a_store_needs_nothing_else_and_its_text_stays_text(cli, prepare):
    prepare(jsonl("a.jsonl", [chat("[bold]ping\x1b[31m", "pong"), {"text": sentence(400)}]))
    printed = cli("inspect", "store")
    assert "[bold]ping\\x1b[31m" in printed and "\x1b" not in printed and "⟦pong<|im_end|>⟧" in printed
    assert "tokens ...]" in printed
    assert "0 steps" not in cli("inspect", encoders.masked_store(encoders.articles([3, 4]), "masked").folder)
    assert "--tokenizer" in cli.fails("inspect", "a.jsonl")
