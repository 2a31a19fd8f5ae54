"""A field that changes what a record means is honoured, or refused by name."""

import json
from pathlib import Path

import pandas
import pytest

import padless
from padless.data.encoding.shapes import Dropped
from padless.errors import RecordError, UserError
from tests.support import chat, encode, jsonl, stock_tokenizer, stored, trained_texts

STOCK = stock_tokenizer()
PLAIN = stock_tokenizer(template=None)  # The plain format has a place for tools and reasoning.
QUESTION, ANSWER = chat("ping", "pong")["messages"]
CALL = {"name": "f", "arguments": {"city": "X"}}
FUNCTION = {"name": "f", "parameters": {}}


def text_of(record, stock=PLAIN, **flags):
    return stock.decode(encode(stock, record, **flags)[0].ids.tolist())


def targets_of(*messages):
    return trained_texts(STOCK, encode(STOCK, {"messages": list(messages)})[0])


REFUSED = [
    (chat("a", "b") | {"label": False}, "label", "bad answer"),
    (chat("a", "b") | {"kto_tag": "False"}, "kto_tag", "bad answer"),
    ({"prompt": "a", "completion": "b", "Label": "no"}, "label", "bad answer"),
    ({"input_ids": [5, 6], "label": False}, "label", "bad answer"),
    ({"messages": [QUESTION, ANSWER | {"label": False}]}, "label", "bad answer"),
    (chat("a", "b", "c") | {"rejected": ANSWER}, "rejected", "preference data"),
    ({"instruction": "a", "output": "b", "chosen": "c"}, "chosen", "preference data"),
    (chat("a", "b") | {"rejected_response": "c"}, "rejected_response", "preference data"),
    (chat("<image>a", "b") | {"images": ["cat.png"]}, "images", "trained blind"),
    ({"question": "a", "answer": "b", "audio": {"path": "a.wav"}}, "audio", "trained blind"),
    ({"messages": [QUESTION | {"images": ["AAAA"]}, ANSWER]}, "images", "trained blind"),
    ({"messages": [QUESTION, ANSWER | {"loss_weight": 0.5}]}, "loss_weight", "Give 0 or 1"),
    ({"messages": [QUESTION, ANSWER | {"channel": "analysis"}]}, "channel", "does not read it"),
    ({"question": "a", "choices": ["red", "blue"], "answer": 1}, "choices", "left out of the chat"),
    ({"prompt": "a", "context": "red", "response": "b"}, "context", "left out of the chat"),
    (chat("a", "b") | {"reasoning": "green"}, "reasoning", "left out of the chat"),
    (chat("a", "b", "c") | {"response": "green"}, "response", "left out of the chat"),
    (chat("a", "b") | {"enable_thinking": False}, "enable_thinking", "chat_template_kwargs"),
    (chat("a", "b") | {"loss_mask": [0, 0]}, "loss_mask", "belongs to a message"),
    ({"input_ids": [5, 6, 7, 8], "cu_seqlens": [0, 2, 4]}, "cu_seqlens", "position_ids"),
]


@pytest.mark.parametrize(("record", "name", "reason"), REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name_unless_it_is_ignored(record, name, reason):
    with pytest.raises(RecordError, match=f'its "{name}" .*{reason}.*--ignore-fields {name}'):
        encode(STOCK, record)
    assert encode(STOCK, record, ignore_fields=(name,))[0].trained.any()


@pytest.mark.parametrize(
    "record",
    [
        chat("ping", "pong") | {"label": True, "id": 0, "score": 0, "loss": 0.7, "images": [], "answer": "42"},
        chat("ping", "pong") | {"label": "sports", "instruction": "ping", "reasoning": "off", "chosen": None},
        chat("ping", "pong") | {"chosen": [QUESTION, ANSWER], "rejected": [QUESTION, QUESTION]},
        chat("ping", "pong") | {"rejected": False},
    ],
)
def test_metadata_is_only_listed(record):
    example, encoder = encode(STOCK, record)
    assert trained_texts(STOCK, example) == ["pong<|im_end|>"]
    assert set(encoder.shapes.unused) == record.keys() - {"messages"}


def test_a_label_of_0_may_be_a_class_and_so_is_never_skipped():
    records = [{"question": "a", "answer": name, "label": number} for number, name in enumerate(["bad", "good"])]
    with pytest.raises(UserError, match=r"a\.jsonl:1: .* either a bad answer or a class"):
        stored(jsonl("a.jsonl", records), on_error="skip")
    assert len(stored("a.jsonl", ignore_fields=("label",))) == 2


def test_openais_pairs_train_their_better_side_as_the_refusal_advises():
    record = {"input": {"messages": [QUESTION]}, "preferred_output": [ANSWER], "non_preferred_output": [QUESTION]}
    fields = {"prompt_field": "input.messages", "answer_field": "preferred_output"}
    for ignored in (None, ("non_preferred_output",)):
        written = text_of(record, STOCK, ignore_fields=ignored, **fields)
        assert written == STOCK.apply_chat_template([QUESTION, ANSWER], tokenize=False)


def test_a_document_is_whole_without_its_label():
    assert text_of({"text": "red", "label": 0, "image": "cat.png"}) == "red<|endoftext|>"


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("flags", [{}, {"templates": ('{"prompt": "Say {prompt}", "answer": "{completion}"}',)}])
def test_a_records_label_and_weight_count_in_any_format(suffix, flags):
    frame = pandas.DataFrame({"prompt": "a", "completion": ["b", "c", "d"], "weight": [1, 0, 1]})
    frame["label"] = [True, True, False]
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.to_csv("a.csv", index=False)
    frame.to_parquet("a.parquet")
    with pytest.raises(UserError, match=r'a\.\w+:[34]: its "label"'):
        stored(f"a.{suffix}", **flags)
    assert stored(f"a.{suffix}", on_error="skip", **flags).ledger.records_dropped == {"malformed": 1, "weight 0": 1}
    assert len(stored(f"a.{suffix}", ignore_fields=("label", "weight"), **flags)) == 3


def test_a_documents_or_a_pairs_weight_counts_too():
    assert len(stored(jsonl("a.jsonl", [{"text": "a", "weight": 0}, {"text": "b"}]))) == 1
    with pytest.raises(UserError, match='its "sample_weight" is 2'):
        stored(jsonl("b.jsonl", [{"text": "a", "sample_weight": 2}]))
    pairs = [{"source": "red", "target": "rot", "weight": weight} for weight in (0, 1)]
    store = padless.prepare(jsonl("c.jsonl", pairs), task="translation", pretokenized=True, out="pairs")
    assert store.ledger.records_dropped == {"weight 0": 1}


@pytest.mark.parametrize(
    "switch", [{"loss_mask": 0}, {"masked": True}, {"loss_weight": 0.0}, {"train": "false"}, {"loss": False}]
)
def test_a_message_that_is_switched_off_is_not_trained(switch):
    assert targets_of(QUESTION, ANSWER | switch, QUESTION, ANSWER | {"content": "red"}) == ["red<|im_end|>"]


@pytest.mark.parametrize(
    "answer",
    [
        {"content": [{"text": "red", "train": False}, {"text": " cat"}, {"text": " runs", "weight": 0}]},
        {"content": "red cat runs", "train_detail": [{"begin_offset": 3, "end_offset": 6, "train": True}]},
        {"content": [{"text": "red"}, {"text": " cat", "train": True}, {"text": " runs"}], "train": False},
    ],
)
def test_a_part_of_an_answer_that_is_switched_off_is_not_trained(answer):
    assert targets_of(QUESTION, ANSWER | answer) == [" cat", "<|im_end|>"]


def test_an_empty_answer_of_weight_0_leaves_the_other_turns_trained():
    assert targets_of(QUESTION, ANSWER | {"content": "", "weight": 0}, QUESTION, ANSWER) == ["pong<|im_end|>"]


@pytest.mark.parametrize(
    "record", [chat("", "b"), chat(None, "b"), chat("a", "b", " ", "c"), {"instruction": "", "output": "b"}]
)
def test_an_answer_to_an_empty_question_is_dropped(record):
    assert encode(STOCK, record)[0] == Dropped("empty question")


def test_a_completion_of_nothing_is_a_document_unless_it_would_be_an_answer():
    example = encode(PLAIN, {"input": "", "output": "red cat"})[0]
    assert (PLAIN.decode(example.ids.tolist()), len(example.cuts)) == ("red cat<|endoftext|>", 0)
    assert encode(STOCK, {"prompt": "", "completion": "red cat"})[0] == Dropped("empty question")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "ping", "chosen": [QUESTION, ANSWER], "rejected": [QUESTION, ANSWER]},
        {"prompt": [QUESTION], "chosen": [QUESTION, ANSWER]},
        {"prompt": [QUESTION], "chosen": {"from": "gpt", "value": "pong"}, "rejected": "no"},
    ],
)
def test_a_prompt_that_the_answer_field_repeats_is_written_once(record):
    written = text_of(record, STOCK, prompt_field="prompt", answer_field="chosen")
    assert written == STOCK.apply_chat_template([QUESTION, ANSWER], tokenize=False)


def test_a_whole_chat_that_lacks_its_prompt_is_refused():
    with pytest.raises(RecordError, match='"chosen" is a whole chat, and "prompt" is not part of it'):
        text_of({"prompt": "red", "chosen": [QUESTION, ANSWER]}, prompt_field="prompt", answer_field="chosen")


def test_a_system_prompt_reasoning_and_context_beside_a_question_are_used():
    record = {"system_prompt": "dog", "question": "ping", "context": "blue", "reasoning": "red", "reply": "pong"}
    assert text_of(record, prompt_field="question", answer_field="reply").rstrip() == (
        "System:\ndog\n\nUser:\nping\n\nblue\n\nAssistant:\nReasoning: red\n\npong<|endoftext|>"
    )


@pytest.mark.parametrize("answer", [{"thinking": "red"}, {"content": [{"type": "reasoning", "text": "red"}, "pong"]}])
def test_reasoning_is_ignored_under_any_of_its_names(answer):
    record = {"messages": [QUESTION, ANSWER | answer]}
    assert (
        text_of(record, ignore_fields=("reasoning_content",)).rstrip() == "User:\nping\n\nAssistant:\npong<|endoftext|>"
    )


def test_history_beside_a_prompt_is_used():
    record = {"prompt": "c", "response": "d", "history": [["a", "b"]]}
    assert text_of(record, STOCK) == STOCK.apply_chat_template(chat(*"abcd")["messages"], tokenize=False)


def test_functions_are_tools():
    record = {"messages": [QUESTION, {"role": "assistant", "function_call": CALL}], "functions": [FUNCTION]}
    assert text_of(record).startswith(f"Tools:\n{json.dumps([{'type': 'function', 'function': FUNCTION}])}")


def test_parts_with_a_type_and_a_value_are_read():
    parts = [{"type": "reasoning", "value": "red"}, {"type": "tool_call", "value": json.dumps(CALL)}]
    messages = [
        {"role": "user", "content": [{"type": "text", "value": "ping"}]},
        {"role": "assistant", "content": parts},
    ]
    assert text_of({"messages": messages}).rstrip() == (
        f"User:\nping\n\nAssistant:\nReasoning: red\n\nCall: {json.dumps(CALL)}<|endoftext|>"
    )
    with pytest.raises(RecordError, match='has the type "image_url"'):
        text_of({"messages": [{"role": "user", "content": [{"type": "image_url", "value": "cat.png"}]}, ANSWER]})


@pytest.mark.parametrize(
    "packing",
    [
        {"position_ids": [0, 1, 2, 0, 1, 0]},
        {"seq_lengths": [3, 2, 1]},
        {"attention_mask": [1, 1, 1, 2, 2, 0]},
        {"position_ids": [0, 1, 2, 0, 1, 0], "loss_mask": [0, 0, 1, 1, 1, 0]},
    ],
)
def test_the_sequences_of_a_packed_row_do_not_read_each_other(packing):
    store = stored(jsonl("a.jsonl", [{"input_ids": [4, 5, 6, 7, 8, 0], **packing}]))
    (batch,) = padless.Loader(store, step_tokens=64, shuffle=False).step(0)
    assert (batch.input_ids.tolist(), batch.cu_seqlens.tolist()) == ([4, 5, 6, 7, 8], [0, 3, 5])
    assert batch.labels.tolist() == [-100 if "loss_mask" in packing else 5, 6, -100, 8, -100]


def test_the_command_names_the_place_and_the_field(prepare):
    jsonl("a.jsonl", [chat("a", "b") | {"label": label} for label in (True, False)])
    assert prepare.fails("a.jsonl").startswith('padless: a.jsonl:2: its "label" is false')
    assert not Path("store").exists()
    assert prepare("a.jsonl", "--ignore-fields", "label")["unused_fields"] == ["label"]
