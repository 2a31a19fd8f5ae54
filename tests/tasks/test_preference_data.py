"""Records of preference data, against the ids that the stock tokenizer gives their sides."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

import padless
from padless.config.options import DataOptions, PreferenceOptions
from padless.data.encoding.tokenizer import load_tokenizer
from padless.data.preparing.prepare import prepare
from padless.planning.account import select
from padless.tasks.preference.encoder import BARE_TEXTS
from padless.tasks.preference.pairs import PairData
from padless.tasks.preference.task import TASK
from tests.pages import ROOT, blocks, lines
from tests.runs import FP32, column
from tests.support import chat, jsonl, sentence, stock_tokenizer

ASKED = chat("ping", "pong", "Colour")["messages"]
GOOD = {"role": "assistant", "content": "the red"}
BAD = {"role": "assistant", "content": "the dog runs"}
SHAREGPT = [{"from": ("human", "gpt")[n % 2], "value": message["content"]} for n, message in enumerate(ASKED)]
TRANSCRIPT = "\n\nHuman: ping\n\nAssistant: pong\n\nHuman: Colour\n\nAssistant:"
TEXTS = {"chosen": "the red", "rejected": "the dog runs"}
WHOLE = {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}
SHAPES = {
    "messages": {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    "messages and strings": {"prompt": ASKED, **TEXTS},
    "whole chats": WHOLE,
    "whole chats and their first turn": {"prompt": "ping", "messages": WHOLE["chosen"], **WHOLE},
    "turns with ids": {name: [turn | {"id": name} for turn in turns] for name, turns in WHOLE.items()},
    "other names": {"text_chosen": WHOLE["chosen"], "Text_Rejected": WHOLE["rejected"]},
    "transcripts": {name: f"{TRANSCRIPT} {text}" for name, text in TEXTS.items()},
    "a transcript as the prompt": {"prompt": TRANSCRIPT, "chosen": " the red", "rejected": " the dog runs"},
    "sharegpt": {"conversations": SHAREGPT} | {name: {"from": "gpt", "value": text} for name, text in TEXTS.items()},
    "openai": {"input": {"messages": ASKED}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "alpaca": {"instruction": "Colour", "input": "", "output": "cat", "history": [["ping", "pong"]], **TEXTS},
    "a rejected response": {"messages": WHOLE["chosen"], "rejected_response": "the dog runs"},
}


def stored(llama, data, out="store", **options):
    return padless.prepare(data, tokenizer=llama, task="preference", out=out, **options)


def sides_of(store, example=0):
    """Return each side's ids, and the text of its targets."""
    tokenizer = stock_tokenizer()
    return [(ids.tolist(), tokenizer.decode(ids[trained])) for ids, trained in store.sequences(example)]


def expected(*chats):
    tokenizer = stock_tokenizer()
    return [(tokenizer.apply_chat_template(each)["input_ids"], each[-1]["content"] + "<|im_end|>") for each in chats]


def test_every_shape_gives_the_same_pair_whose_answers_start_at_their_turn(llama):
    names = list(dict.fromkeys(name for record in SHAPES.values() for name in record if name != "Text_Rejected"))
    with Path("table.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*names, "Text_Rejected"])
        writer.writeheader()
        for record in SHAPES.values():
            writer.writerow(
                {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in record.items()}
            )
    for data in (jsonl("pairs.jsonl", SHAPES.values()), "table.csv"):
        store = stored(llama, data, out=f"{data}-store")
        found = {name: sides_of(store, example) for example, name in enumerate(SHAPES)}
        assert found == dict.fromkeys(SHAPES, expected(*WHOLE.values()))


def test_the_documented_shapes_all_give_one_pair(llama):
    pairs, answers = (block for language, block in blocks(ROOT / "docs/reference/preference.md") if language == "jsonl")
    sides = expected(*(chat("Which bird hovers?", bird)["messages"] for bird in ("The kestrel.", "The heron.")))
    store = stored(llama, list(map(json.loads, lines(pairs))))
    assert [sides_of(store, number) for number in range(len(lines(pairs)))] == [sides] * len(lines(pairs))
    store = stored(llama, list(map(json.loads, lines(answers))), out="answers")
    assert sides_of(store, 0) + sides_of(store, 1) == sides


def test_a_single_answer_is_judged_on_its_last_turn(llama, cli):
    records = [{"messages": WHOLE["chosen"], "label": True}, {"prompt": ASKED, "completion": [BAD], "kto_tag": "false"}]
    store = stored(llama, jsonl("answers.jsonl", records))
    assert sides_of(store, 0) + sides_of(store, 1) == expected(*WHOLE.values())
    shown = [json.loads(line)["extras"]["label"] for line in cli("show", "store", "--json").splitlines()]
    assert shown == [1, 0]
    assert "trained, label 0" in cli("show", "store")
    kto = replace(TASK, preference=PreferenceOptions(loss="kto", desirable_weight=3))
    assert "good answers weigh 3 times as much" in kto.describe([store.ledger])[-1][1]
    with pytest.raises(padless.UserError, match=r"answers.jsonl:1: .* Give --task preference --loss kto"):
        padless.train(llama, store, task="preference", out="run")


def test_chats_that_fork_early_are_judged_on_every_answer_from_there(llama):
    forked = chat("ping", "cat", "Colour", "blue")["messages"]
    repeated_name = {"chosen": f"{TRANSCRIPT} red\n\nAssistant: blue", "rejected": f"{TRANSCRIPT} dog"}
    store = stored(llama, [WHOLE | {"rejected": forked}, repeated_name])
    assert [text for _, text in sides_of(store)] == ["pong<|im_end|>the red<|im_end|>", "cat<|im_end|>blue<|im_end|>"]
    assert sides_of(store, 1)[0][1] == "red\n\nAssistant: blue<|im_end|>"


def test_fields_of_other_names_are_read_through_a_template(llama):
    template = '{"prompt": "{q}", "chosen": "{a}", "rejected": "{b}"}'
    store = stored(llama, [{"q": "ping", "a": "red", "b": "dog"}], templates=[template])
    assert sides_of(store) == expected(chat("ping", "red")["messages"], chat("ping", "dog")["messages"])
    named = {"prompt_field": "q", "answer_field": "a", "out": "named"}
    store = stored(llama, [{"q": "ping", "a": "red", "label": False}], **named)
    assert sides_of(store) == expected(chat("ping", "red")["messages"])
    with pytest.raises(padless.UserError, match="is a pair, and"):
        stored(llama, [{"q": "ping", "a": "red", **TEXTS}], **named)


def test_a_pair_with_no_prompt_is_compared_whole_and_noted(llama):
    store = stored(llama, [TEXTS, {"prompt": "ping", **TEXTS}])
    assert [ids for ids, _ in sides_of(store)] == [
        stock_tokenizer().encode(f"{t}<|endoftext|>") for t in TEXTS.values()
    ]
    assert store.ledger.notes[BARE_TEXTS] == 1


def test_inspect_pads_both_sides_of_a_pair_as_rows_of_one_batch(llama, cli):
    lengths = [len(ids) for ids, _ in expected(*WHOLE.values())]
    command = ["--task", "preference", "--model", llama, "--data", jsonl("a.jsonl", [WHOLE] * 3), "--max-length", 64]
    costs = cli.json("inspect", *command)["costs"]
    assert costs["padless"] == 3 * sum(lengths)
    assert costs["padding"] == costs["length_grouping"] == 6 * max(lengths)
    assert costs["padded_to_limit"] == 6 * 64


def test_bad_pairs_are_dropped_whole_and_counted(llama, cli):
    pair = {"prompt": "ping", **TEXTS}
    records = [
        pair,
        pair | {"rejected": "the red"},
        {
            "prompt": ASKED,
            "chosen": [GOOD | {"score": 2}],
            "rejected": [GOOD | {"score": 1}],
        },  # The template writes both alike.
        pair | {"chosen": " "},
        {"chosen": f"{TRANSCRIPT} ", "rejected": f"{TRANSCRIPT} red"},
        WHOLE | {"rejected": chat("cat", "dog")["messages"]},
        pair | {"rejected": sentence(80)},
        {"prompt": "", "chosen": "red", "rejected": "dog"},
        {"prompt": "ping", "completion": "red", "label": None},
    ]
    command = ["--task", "preference", "--model", llama, "--data", jsonl("a.jsonl", records), "--max-length", 64]
    assert "1 pair dropped, as a side does not fit" in " ".join(cli("inspect", *command).split())
    cli("train", *command, "--loss", "simpo", "--out", "run", *FP32)
    account = json.loads(Path("run/run.json").read_text())["data"]
    once = dict.fromkeys(("different prompts", "empty question", "no label"), 1)
    assert account["ledger"]["records_dropped"] == {"equal sides": 2, "empty answer": 2, **once}
    assert [Path(place).name for place in account["first_dropped"]] == ["a.jsonl:7"]
    assert column("targets") == [1]


@pytest.mark.parametrize(
    ("task", "record", "message"),
    [
        ("causal", WHOLE, "Give --task preference"),
        ("token-classification", WHOLE, "Give --task preference"),
        ("causal", {"messages": WHOLE["rejected"], "label": False}, "--task preference --loss kto"),
        ("preference", chat("ping", "pong"), "give --task causal"),
        ("preference", {"text": "ping", "label": 1}, "give --task classification"),
        ("preference", chat("ping", "pong") | {"label": 3}, "Give true for a good answer"),
        ("preference", WHOLE | {"prompt": "table"}, "is no part of the chats"),
        ("preference", {"query": "ping", "chosen": "red", "rejected": "dog"}, '"query" may be the prompt'),
        ("preference", {"chosen": f"{TRANSCRIPT} red", "rejected": "dog"}, "Write both alike"),
        ("preference", WHOLE | {"margin": "wide"}, "Give a number"),
        ("preference", WHOLE | {"images": ["a.png"]}, "trained blind"),
        ("preference", {"prompt": "ping", "chosen": "red"}, "has neither"),
    ],
)
def test_a_record_for_another_task_is_refused_with_its_place(llama, task, record, message):
    with pytest.raises(padless.UserError, match=f"a.jsonl:1: .*{message}"):
        padless.prepare(jsonl("a.jsonl", [record]), tokenizer=llama, task=task, out="store")


def test_an_encoder_reads_a_prompt_and_its_answer_as_a_pair_of_texts(bert):
    file = jsonl("a.jsonl", [{"prompt": "the cat", "margin": 1.5, **TEXTS}])
    store = prepare(PairData(), DataOptions(paths=(file,)), load_tokenizer(str(bert)), Path("store"))
    selection = select(store, PairData().store_splitter(store, 64)).selection
    host = selection.splitter.read(store, selection.block(0).sequences)
    chosen, rejected = (transformers.AutoTokenizer.from_pretrained(bert)("the cat", text) for text in TEXTS.values())
    assert host.ids.tolist() == chosen.input_ids + rejected.input_ids
    assert host.token_type_ids.tolist() == chosen.token_type_ids + rejected.token_type_ids
    assert host.extras["margin"].tolist() == [1.5, 1.5]
